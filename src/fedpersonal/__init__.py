"""Personalized federated learning on Flower, PyTorch and Ray."""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedpersonal.errors import BadInputError

if TYPE_CHECKING:
    from fedpersonal.experiments.saved_models import load_model
    from fedpersonal.fitting.api import adapt, encode, fit, predict

__all__ = ["BadInputError", "adapt", "encode", "fit", "load_model", "predict"]


def __getattr__(name: str) -> Any:
    # On demand, so that `fedpersonal --help` and a node's process do not pay for them.
    if name in __all__:
        module = "experiments.saved_models" if name == "load_model" else "fitting.api"
        return pkgutil.resolve_name(f"{__name__}.{module}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
