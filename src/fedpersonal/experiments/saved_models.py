"""Opening a model that a run saved."""

import os
from pathlib import Path

from torch import nn

from fedpersonal.errors import BadInputError
from fedpersonal.experiments.storage import load_tensors
from fedpersonal.models.networks import build_network
from fedpersonal.schema import Schema, Task

REMEDY = "name a .safetensors file under a run's models/ folder"


def load_model(path: str | os.PathLike[str]) -> nn.Module:
    """A file from a run's `models/` as a plain network, ready to predict."""
    if Path(path).is_dir():
        raise BadInputError(f"{path} is a folder; {REMEDY}")
    tensors, notes = load_tensors(Path(path), REMEDY)
    if "network" not in notes:
        raise BadInputError(f"{path} is not a model; {REMEDY}")
    stored = notes["schema"]
    schema = Schema(Task(stored["task"]), tuple(stored["input_shape"]), stored["outputs"])
    network = build_network(schema, 0, **notes["network"])
    network.load_state_dict({name: tensors[name] for name in network.state_dict()})
    return network.eval()
