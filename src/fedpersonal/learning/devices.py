"""Where the maths runs."""

import torch

from fedpersonal.errors import BadInputError


def choose_device(setting: str) -> torch.device:
    available = torch.cuda.is_available()
    if setting == "cuda" and not available:
        raise BadInputError("runtime.device: torch finds no CUDA device here; use `auto` or `cpu`")
    return torch.device("cuda" if available and setting != "cpu" else "cpu")
