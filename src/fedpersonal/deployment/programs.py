"""What the scripts that `deploy` writes run, each in its own machine's folder."""

import pkgutil
import secrets
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.app import Context, RecordDict, UserConfig

from fedpersonal.clients import consent, node_factory
from fedpersonal.deployment import credentials, site
from fedpersonal.deployment.addresses import EVERYWHERE, LOOPBACK
from fedpersonal.deployment.files import occupied
from fedpersonal.deployment.flower import public_bytes
from fedpersonal.deployment.grids import ACCESS, Access, LoopbackGrid
from fedpersonal.deployment.invitations import Invitation, Sites
from fedpersonal.deployment.link import Link
from fedpersonal.deployment.machines import NEW_KEYS
from fedpersonal.deployment.server import listen, serving
from fedpersonal.deployment.services import write_unit
from fedpersonal.deployment.shards import APP, SHARD
from fedpersonal.deployment.status import Status
from fedpersonal.errors import BadInputError, RunFailedError, describe

_TEXTS = consent.FOLDER, consent.IMPORTS, consent.NETWORK


def run_server(folder: Path, host: str, port: int) -> None:
    credentials.check_dates(folder / credentials.SERVER_CERTIFICATE, NEW_KEYS)
    with occupied(folder), listen(host, port) as listener:
        write_unit(folder, "server", sys.argv[1:])
        own = LOOPBACK if host == EVERYWHERE else host
        access = Access(address=f"{own}:{port}", secret=secrets.token_urlsafe())
        access.write(folder / ACCESS)
        link = Link(folder, Status(title=f"Server on port {port}"))
        with serving(link, listener, folder, access.secret):
            print(f"Listening on {host}:{port}", flush=True)
            threading.Event().wait()


def register(folder: Path, keys: Sequence[Path]) -> None:
    for path in keys:
        try:
            key = credentials.checked_key(load_ssh_public_key, path.read_bytes())
        except (BadInputError, OSError) as error:
            raise BadInputError(f"cannot register {path}: {error}") from None
        Sites(folder).register(path.stem, public_bytes(key).decode())
        print(f"Registered {path.stem}")


def run_app(folder: Path, out: Path, overrides: Sequence[str]) -> None:
    """The app is an ordinary Flower app, but only its ServerApp runs, and here."""
    grid = LoopbackGrid(folder)
    grid.get_node_ids()  # so that nothing is written if the server is not there
    sys.path.insert(0, str(folder / APP))
    config: UserConfig = {
        "experiment": "experiment.yaml",
        "set": " ".join(overrides),
        "out": str(out),
    }
    context = Context(grid.run.run_id, 0, {}, RecordDict(), config)
    try:
        pkgutil.resolve_name("flower_app:server_app")(grid, context)
    except BadInputError as error:  # run.sh has always exited with 1
        raise RunFailedError(str(error)) from None


def run_node(folder: Path, address: str, pairs: Sequence[str]) -> None:
    config = {node_factory.SHARD: str(folder / SHARD)} | node_config(pairs)
    key = credentials.read_node_key(folder / credentials.NODE_KEY, "copy this node's folder again")
    authority = (folder / credentials.AUTHORITY).read_text()
    write_unit(folder, "node", sys.argv[1:])
    site.serve(
        Invitation(site="", secret="", address=address, authority=authority),
        folder,
        pkgutil.resolve_name("fedpersonal.client_app:app"),
        config,
        tell_error=describe,  # whoever wrote the shards has seen the data
        key=key,
    )


def node_config(pairs: Sequence[str]) -> UserConfig:
    config: UserConfig = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if key == consent.CAP and text.replace("_", "").isdecimal():
            config[key] = int(text)
        elif key == consent.EXPORT and text in ("true", "false"):
            config[key] = text == "true"
        elif key in _TEXTS and equals:
            config[key] = text
        else:
            raise BadInputError(
                f"{pair}: give share-samples=NUMBER, export-models=true or false, state-dir=PATH, "
                "imports=NAMES or network=NAME"
            )
    return config
