"""Personalized federated learning on Flower, PyTorch and Ray."""

import pkgutil
from typing import TYPE_CHECKING, Any

from fedpersonal.errors import BadInputError

if TYPE_CHECKING:
    from fedpersonal.aggregator import Aggregator
    from fedpersonal.experiments.saved_models import load_model
    from fedpersonal.exporting.api import export
    from fedpersonal.fitting.api import adapt, encode, fit, predict
    from fedpersonal.fitting.estimators import PersonalizedClassifier, PersonalizedRegressor
    from fedpersonal.metrics import Metric

__all__ = [
    "Aggregator",
    "BadInputError",
    "Metric",
    "PersonalizedClassifier",
    "PersonalizedRegressor",
    "adapt",
    "encode",
    "export",
    "fit",
    "load_model",
    "predict",
]
_MODULES = {
    "Aggregator": "aggregator",
    "Metric": "metrics",
    "PersonalizedClassifier": "fitting.estimators",
    "PersonalizedRegressor": "fitting.estimators",
    "export": "exporting.api",
    "load_model": "experiments.saved_models",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `fedpersonal --help` and a node's process do not pay for them.
    if name in __all__:
        return pkgutil.resolve_name(f"{__name__}.{_MODULES.get(name, 'fitting.api')}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
