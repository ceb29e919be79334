"""Personalized federated learning on Flower, PyTorch and Ray."""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedpersonal.errors import BadInputError

if TYPE_CHECKING:
    from fedpersonal.experiments.saved_models import load_model

__all__ = ["BadInputError", "load_model"]


def __getattr__(name: str) -> Any:
    # On demand, so that `fedpersonal --help` and a node's process do not pay for it.
    if name == "load_model":
        return pkgutil.resolve_name("fedpersonal.experiments.saved_models:load_model")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
