"""Writing a Flower app that runs the installed fedpersonal."""

from pathlib import Path

from fedpersonal.config.files import DEMO
from fedpersonal.errors import BadInputError
from fedpersonal.storage import replace_file

_PACKAGE = Path(__file__).parents[1]
# A wheel has the repository's experiments inside the package, and a clone has them beside src/.
_IN_WHEEL, _IN_CLONE = _PACKAGE / "presets", _PACKAGE.parents[1] / "experiments"

_PROJECT = """\
[project]
name = "federation"
version = "1.0.0"
description = "Runs the fedpersonal that is installed on each machine"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedpersonal"

[tool.flwr.app.components]
serverapp = "flower_app:server_app"
clientapp = "flower_app:client_app"

[tool.flwr.app.config]
experiment = "experiment.yaml"
set = ""
out = ""
"""
_MODULE = """\
from pathlib import Path

from fedpersonal.client_app import app as client_app
from fedpersonal.server_app import app_in

server_app = app_in(Path(__file__).parent)

__all__ = ["client_app", "server_app"]
"""


def check_empty(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise BadInputError(f"{folder} is not empty; choose another folder")


def write_app(folder: Path, experiment: str) -> None:
    files = {"pyproject.toml": _PROJECT, "flower_app.py": _MODULE, "experiment.yaml": experiment}
    for name, text in files.items():
        replace_file(folder / name, text)


def write_project(folder: Path) -> None:
    """An app with the demo as its experiment, and the published experiments beside it."""
    check_empty(folder)
    write_app(folder, DEMO.read_text())
    # Or Flower would pack the runs' results into the app.
    replace_file(folder / ".gitignore", "runs/\n")
    presets = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CLONE
    for path in presets.rglob("*.yaml"):
        replace_file(folder / "experiments" / path.relative_to(presets), path.read_bytes())
