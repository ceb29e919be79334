"""An organizer or an invited site, on a federation that `shard` wrote."""

import sys
from pathlib import Path


def organizer(federation, port):
    from fedpersonal.config.files import read_experiment
    from fedpersonal.deployment.organizer import organize
    from fedpersonal.experiments.folder import RunFolder
    from fedpersonal.experiments.runner import run_experiment

    server = federation / "server"
    experiment = read_experiment(server / "app/experiment.yaml")
    with (
        organize(server, ["node-0", "node-1"], "127.0.0.1", int(port)) as own,
        RunFolder.open(server / "run", experiment) as folder,
        folder.running({}),
    ):
        run_experiment(experiment, folder, own.grid)


def site(federation, name):
    from fedpersonal.client_app import app
    from fedpersonal.deployment.invitations import read_invitation
    from fedpersonal.deployment.site import serve

    invitation = read_invitation(federation / f"server/invitations/{name}.json")
    serve(
        invitation, federation / name, app, {"shard": str(federation / name / "shard.safetensors")}
    )


if __name__ == "__main__":
    {"organizer": organizer, "site": site}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
