"""Finding a method, metric, data set, network or aggregator by its name.

A name is built in, or an entry point in the group `fedpersonal.KIND`, or `package.module:name`.
"""

import pkgutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from fedpersonal.errors import BadInputError, describe
from fedpersonal.settings import nearest

_allowed: ContextVar[tuple[Collection[str], str] | None] = ContextVar("allowed", default=None)


@contextmanager
def importing_only(
    names: Collection[str] | None, remedy: str = "start the node with imports="
) -> Iterator[None]:
    """For a real node, which runs no code at a message's word. None allows any name."""
    token = _allowed.set(None if names is None else (names, remedy))
    try:
        yield
    finally:
        _allowed.reset(token)


def check_allowed(name: str, refusal: str = "imports no code") -> None:
    names, remedy = _allowed.get() or ([name], "")
    if name not in names:
        raise BadInputError(
            f"a node {refusal} at the server's word; to allow `{name}`, {remedy}{name}"
        )


@dataclass(frozen=True)
class Registry:
    """`built_in` gives paths within this package, so that only what is used is imported."""

    kind: str
    built_in: dict[str, str]
    # Those that the product uses by itself, and does not offer.
    internal: dict[str, str] = field(default_factory=dict)

    def check(self, name: object, where: str) -> str:
        """Returns the name if it could be loaded, and imports nothing."""
        if isinstance(name, str) and (name in self._paths or ":" in name):
            return name
        known = [*self.built_in, *sorted(self._entry_points().names)]
        if name not in known:
            raise BadInputError(
                f"{where}: unknown name `{name}`; {nearest(name, known)}, or package.module:name"
            )
        return str(name)

    def load(self, name: object, where: str) -> Any:
        name = self.check(name, where)
        if name in self._paths:
            return pkgutil.resolve_name(f"fedpersonal.{self._paths[name]}")
        check_allowed(name)
        if "" not in sys.path:  # the working directory, as under `python -m`
            sys.path.append("")
        try:
            return pkgutil.resolve_name(name) if ":" in name else self._entry_points()[name].load()
        except Exception as error:
            raise BadInputError(
                f"{where}: cannot import `{name}` ({describe(error)}); its module must be "
                "installed, or lie in the working directory"
            ) from None

    def name_of(self, kind: type) -> str:
        path = f"{kind.__module__}:{kind.__qualname__}"
        own = path.removeprefix("fedpersonal.")
        return next((name for name, each in self._paths.items() if each == own), path)

    @property
    def _paths(self) -> dict[str, str]:
        return self.built_in | self.internal

    def _entry_points(self) -> metadata.EntryPoints:
        return metadata.entry_points(group=f"fedpersonal.{self.kind}")


METHODS = Registry(
    "methods",
    {
        "fedavg-ft": "methods.fedavg:FedAvgFT",
        "fedmaml": "methods.fedmaml:FedMAML",
        "fedper-meta": "methods.fedper_meta:FedPerMeta",
        "afml": "methods.afml:AFML",
        "fedper": "methods.fedper:FedPer",
        "fedrep": "methods.fedper:FedRep",
        "fedbabu": "methods.fedper:FedBABU",
        "ditto": "methods.ditto:Ditto",
        "knn-per": "methods.knn_per:KNNPer",
        "ngram-mix": "methods.ngram:NGramMix",
        "proto-maml": "methods.proto_maml:ProtoMAML",
        "proto-prior": "methods.proto_prior:ProtoPrior",
        "ffa-lora": "methods.lora:FFALoRA",
        "lora": "methods.lora:LoRA",
        "lora-local": "methods.lora:LocalLoRA",
        "local": "methods.local:Local",
        "nearest": "methods.nearest:Nearest",
        "advpl": "methods.advpl.method:AdvPL",
        "advpl-paper": "methods.advpl.method:PaperAdvPL",
        "pl": "methods.advpl.stages:PL",
        "pl-rand": "methods.advpl.baselines:PLRandom",
        "pl-euc": "methods.advpl.baselines:PLEuclidean",
        "pl-cos": "methods.advpl.baselines:PLCosine",
        "pl-sim": "methods.advpl.method:PLSimilar",
        "pl-multi": "methods.advpl.baselines:PLMultiTask",
        "global": "methods.advpl.baselines:Global",
        "global-ft": "methods.advpl.baselines:GlobalFT",
        "ngram": "methods.ngram:NGram",
        "ngram-cache": "methods.ngram:NGramCache",
        "context-mixing": "methods.context_mixing:ContextMixing",
        "private-counts": "methods.private_counts:PrivateCounts",
        "forest": "methods.forest:Forest",
        "gp": "methods.gaussian_process:GaussianProcess",
        "ridge": "methods.ridge:Ridge",
        "class-means": "methods.lda:ClassMeans",
        "lda": "methods.lda:LDA",
        "mixed": "methods.mixed.method:Mixed",
        "boosting": "methods.boosting.method:Boosting",
    },
    {"blend": "methods.blend.method:Blend", "private-blend": "methods.blend.private:PrivateBlend"},
)
AGGREGATORS = Registry(
    "aggregators",
    {"mean": "aggregator:Aggregator"},
    {"gaussian": "privacy.aggregators:Gaussian", "dp-sgd": "privacy.aggregators:RowGaussian"},
)
METRICS = Registry(
    "metrics",
    {
        "accuracy": "metrics:ACCURACY",
        "balanced-accuracy": "metrics:BALANCED_ACCURACY",
        "macro-f1": "metrics:MACRO_F1",
        "log-loss": "metrics:LOG_LOSS",
        "auc": "metrics:AUC",
        "top-5": "metrics:TOP_5",
        "perplexity": "metrics:PERPLEXITY",
        "mse": "metrics:MSE",
        "mae": "metrics:MAE",
    },
)
DATASETS = Registry(
    "datasets",
    {
        name: f"datasets.{name}:load"
        for name in ("digits", "cifar100", "shakespeare", "schonlau", "sinusoid", "own", "texts")
    },
)
NETWORKS = Registry(
    "networks",
    {name: f"models.networks:{name}" for name in ("vgg", "mlp", "lstm", "recurrent", "plain")},
    {"head": "models.networks:head", "adapted": "models.adapters:adapted"},
)
