"""Writes the fixtures of a release. Run it once, with that release first on the import path:

PYTHONPATH=RELEASE/src:tests python -m releases.write tests/releases/COMMIT.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import torch
from releases import program, scenarios

import fedpersonal
from fedpersonal.config.files import read_experiment
from fedpersonal.deployment.shards import write_shards


def write_all():
    scenarios.write_data(Path("data"), ["ann", "bo", "007", "di", "ed"])
    scenarios.write_data(Path("newcomers"), ["flo"])
    for name, settings in scenarios.RUNS.items():
        scenarios.run(f"runs/{name}", settings)
    for name, (methods, *stop) in scenarios.STOPPED.items():
        settings = scenarios.with_methods(methods)
        scenarios.run(f"unbroken/{name}", settings)
        scenarios.until_written(*stop, partial(scenarios.run, f"stopped/{name}", settings))

    experiment = read_experiment(None, scenarios.with_methods(scenarios.ON_NODES))
    for federation in ("unbroken/federation", "stopped/federation"):
        write_shards(experiment, 2, Path(federation))
    scenarios.on_nodes("unbroken/federation", "unbroken/on-nodes")
    work = partial(scenarios.on_nodes, "stopped/federation", "stopped/on-nodes")
    scenarios.until_written("000-ditto.safetensors", 1, work)

    expected = {name: program.plug_in(name, f"plug-ins/{name}") for name in program.STRATEGIES}
    for name, (data, columns, settings) in scenarios.FITS.items():
        keys = scenarios.SMALL_FIT | settings
        folder = fedpersonal.fit(f"data/{data}", out=f"fits/{name}", settings=keys, **columns)
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copytree(folder, Path(scratch, name))
            expected[name] = program.use_fit(copy, f"data/{data}", f"newcomers/{data}")
    # A node names its users' state by a hash of this text.
    methods = read_experiment(None, scenarios.RUNS["digits"]).methods
    methods += read_experiment(None, scenarios.RUNS["tokens"]).methods[3:]
    expected["settings"] = [method.model_dump_json() for method in methods]
    Path("expected.json").write_text(json.dumps(expected))


def without_drawings(member):
    """They are most of the bytes, and `report` draws them again."""
    member.uname = member.gname = ""
    return None if member.name.endswith(("/figures", "/tables", "/report.html")) else member


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_all()
        with tarfile.open(archive, "w:xz") as file:
            file.add(".", filter=without_drawings)
