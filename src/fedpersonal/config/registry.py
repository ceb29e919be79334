"""The registry, which finds a data set's settings, and a method's with its two halves, by name."""

import pkgutil
from typing import Any, Literal, NamedTuple

from fedpersonal.config import datasets, personal, rivals
from fedpersonal.config.methods import (
    AFMLSettings,
    FedAvgFTSettings,
    FedMAMLSettings,
    FedPerMetaSettings,
    LocalSettings,
    MethodSettings,
)
from fedpersonal.config.own import OwnSettings
from fedpersonal.settings import parse_named

DATASETS: dict[str, type[datasets.DatasetSettings]] = {
    "digits": datasets.DigitsSettings,
    "cifar100": datasets.Cifar100Settings,
    "shakespeare": datasets.ShakespeareSettings,
    "schonlau": datasets.SchonlauSettings,
    "sinusoid": datasets.SinusoidSettings,
    "own": OwnSettings,
}


class Method(NamedTuple):
    """The halves are named, not imported: a server never loads client code, nor the reverse."""

    settings: type[MethodSettings]
    module: str
    class_name: str

    def load(self, side: Literal["strategies", "clients"]) -> Any:
        return pkgutil.resolve_name(f"fedpersonal.{side}.{self.module}:{self.class_name}")


METHODS = {
    "fedavg-ft": Method(FedAvgFTSettings, "fedavg_ft", "FedAvgFT"),
    "fedmaml": Method(FedMAMLSettings, "fedmaml", "FedMAML"),
    "fedper-meta": Method(FedPerMetaSettings, "fedper_meta", "FedPerMeta"),
    "afml": Method(AFMLSettings, "afml", "AFML"),
    "fedper": Method(rivals.FedPerSettings, "shared_encoder", "FedPer"),
    "fedrep": Method(rivals.FedRepSettings, "shared_encoder", "FedRep"),
    "fedbabu": Method(rivals.FedBABUSettings, "shared_encoder", "FedBABU"),
    "ditto": Method(rivals.DittoSettings, "ditto", "Ditto"),
    "knn-per": Method(rivals.KNNPerSettings, "mixtures", "KNNPer"),
    "ngram-mix": Method(rivals.NGramMixSettings, "mixtures", "NGramMix"),
    "proto-maml": Method(rivals.ProtoMAMLSettings, "prototypes", "ProtoMAML"),
    "proto-prior": Method(rivals.ProtoPriorSettings, "prototypes", "ProtoPrior"),
    "local": Method(LocalSettings, "local", "Local"),
    "advpl": Method(personal.AdvPLSettings, "advpl", "AdvPL"),
    "advpl-paper": Method(personal.PaperAdvPLSettings, "advpl", "AdvPL"),
    "pl": Method(personal.AloneSettings, "alone", "Alone"),
    "pl-rand": Method(personal.RandomSettings, "borrowing", "Borrowing"),
    "pl-euc": Method(personal.NearSettings, "borrowing", "Borrowing"),
    "pl-cos": Method(personal.NearSettings, "borrowing", "Borrowing"),
    "pl-sim": Method(personal.SimilarSettings, "borrowing", "Borrowing"),
    "pl-multi": Method(personal.SimilarSettings, "borrowing", "Borrowing"),
    "global": Method(personal.GlobalSettings, "pooled", "Pooled"),
    "global-ft": Method(personal.TunedGlobalSettings, "pooled", "Pooled"),
    "ngram": Method(personal.NGramSettings, "counting", "Counting"),
    "forest": Method(personal.ForestSettings, "forest", "Planting"),
}


def parse_dataset(given: Any) -> datasets.DatasetSettings:
    if isinstance(given, datasets.DatasetSettings):
        return given
    kind, keys = parse_named(given, DATASETS, "dataset")
    return kind.parse(keys, "dataset")


def parse_method(given: Any) -> MethodSettings:
    if isinstance(given, MethodSettings):
        return given
    kinds = {name: method.settings for name, method in METHODS.items()}
    kind, keys = parse_named(given, kinds, "methods")
    return kind.parse(keys, f"methods.{keys.get('label') or keys['name']}")
