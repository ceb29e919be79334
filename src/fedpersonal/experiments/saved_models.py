"""Opening a model that a run or a node saved."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.swap import whole_run
from fedpersonal.frozen import Frozen
from fedpersonal.models.blend import BlendedModel
from fedpersonal.models.factory import BLEND, TABLES, WRAPPED, build_network, wrapped
from fedpersonal.records import MODELS, SELECTED
from fedpersonal.schema import Schema
from fedpersonal.storage import load_tensors, model_file, open_tensors

REMEDY = (
    "name a .safetensors file under a models/ folder, "
    "or run `fedpersonal fit` again to rebuild a fit's"
)


def load_model(
    path: str | os.PathLike[str],
    user: str | None = None,
    *,
    method: str | None = None,
    network: nn.Module | None = None,
) -> nn.Module:
    """A saved model as a plain network, ready to predict.

    `path` is its file, or the folder of a run, a fit or a node. There it is `user`'s model, or
    without one the shared model; `method` is a label, needed where there are several. A model of a
    plug-in is loaded into `network`.
    """
    file = Path(path).expanduser()
    if not file.is_dir():
        return network_of(file, REMEDY, network)
    with whole_run(file) as folder:
        file = ModelFolder(folder, method).file_of(None if user is None else str(user))
        return network_of(file, REMEDY, network)


def network_of(file: Path, remedy: str, network: nn.Module | None = None) -> nn.Module:
    tensors, notes = load_tensors(file, remedy)
    if "network" not in notes:
        raise BadInputError(f"{file} is not a model; {REMEDY}")
    if network is None and notes["network"] is None:
        raise BadInputError(f"{file} is of an app's own network; give one as `network`")
    frozen = Frozen.of(file, notes).tensors
    tensors = frozen | with_prefix(WRAPPED, frozen) | tensors
    arguments = notes["network"] or notes.get("architecture", {})
    try:
        return restored(Schema(**notes["schema"]), arguments, tensors, network)
    except (KeyError, RuntimeError) as error:
        raise BadInputError(f"{file} does not fit this network: {error}") from None


def restored(
    schema: Schema, arguments: dict[str, Any], tensors: Tensors, network: nn.Module | None = None
) -> nn.Module:
    """The model that `arguments` describe. A given `network` takes the place of the named one."""
    model = _built(schema, arguments, network)
    # A tied tensor is saved under one of its names.
    state = model.state_dict(keep_vars=True)
    saved = {id(own): tensors[name] for name, own in state.items() if name in tensors}
    model.load_state_dict(
        {n: saved[id(t)] if id(t) in saved else tensors[n] for n, t in state.items()}
    )
    return model.eval()


def _built(schema: Schema, arguments: dict[str, Any], network: nn.Module | None) -> nn.Module:
    if arguments.get("name") == BLEND:
        parts = {
            key: _built(schema, own, deepcopy(network)) for key, own in arguments["parts"].items()
        }
        return BlendedModel(schema, parts, arguments["spread"])
    if network is None or arguments.get("name") in TABLES:
        return build_network(schema, 0, **arguments)
    return wrapped(network, schema, arguments)


class ModelFolder:
    """Of a node's runs of one method the latest counts, and of a fit the selected models."""

    def __init__(self, folder: Path, method: str | None = None) -> None:
        self._folder, self._method = folder, method
        self._trials = sorted((folder / MODELS).glob("*/"))
        if (selected := folder / MODELS / SELECTED) in self._trials:
            self._trials = [c for c in self._trials if (c == selected) == (method is None)]

    def find(self, user: str | None) -> Path | None:
        name = model_file(user)
        files = (trial / part / name for trial in self._trials for part in ("", "seen", "unseen"))
        notes = {file: open_tensors(file, REMEDY)[1] for file in files if file.exists()}
        found = [
            file for file, own in notes.items() if self._method in (None, own["method"]["label"])
        ]
        if len(kinds := sorted({notes[file]["method"]["label"] for file in found})) > 1:
            raise BadInputError(f"{self._folder} has models of {', '.join(kinds)}; name a `method`")
        found.sort(key=lambda file: file.stat().st_mtime_ns)
        runs = [notes[file].get("run", "").partition("/")[0] for file in found]
        if runs and runs.count(runs[-1]) > 1:
            raise BadInputError(f"{self._folder} has several such models; name one, as {found[-1]}")
        return found[-1] if found else None

    def file_of(self, user: str | None) -> Path:
        if file := self.find(user):
            return file
        whose = "no shared model" if user is None else f"no model for the user {user!r}"
        raise BadInputError(
            f"{self._folder} has {whose}" + (f" by `{self._method}`" if self._method else "")
        )
