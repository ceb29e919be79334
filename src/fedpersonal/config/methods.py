"""What every method's settings share, and those of the methods that train in rounds."""

from typing import Any, ClassVar, Literal, Self

from pydantic import field_validator, model_validator

from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.settings import (
    Count,
    Natural,
    NonNegative,
    Positive,
    Settings,
    Several,
)

MAX_LABEL_LENGTH = 60


class MethodSettings(Settings):
    # False for a method without rounds, which is scored from the initial weights.
    federated: ClassVar[bool] = True
    # Whether a user keeps, from round to round, what it trained and did not upload.
    keeps_state: ClassVar[bool] = False
    # Whether the client's half is written for a stack of users as well as for one.
    stacks: ClassVar[bool] = True
    # The keys that `fedpersonal tune` searches.
    tuned: ClassVar[tuple[str, ...]] = ()

    name: str
    label: str = ""

    @field_validator("label")
    @classmethod
    def _check_label(cls, label: str) -> str:
        # A spreadsheet would run a label that starts with = + - or @.
        if not (label[:1].isalnum() and label.isprintable() and len(label) <= MAX_LABEL_LENGTH):
            raise ValueError(
                f"must be one line of at most {MAX_LABEL_LENGTH} characters "
                f"that starts with a letter or digit, but it is {label!r:.80}"
            )
        return label

    @model_validator(mode="after")
    def _label_by_name(self) -> Self:
        self.__dict__["label"] = self.label or self.name
        return self

    def judged_epochs(self, asked: list[int]) -> list[int]:
        """The personalization epochs whose mean score on validation users judges this method."""
        return [epochs for epochs in asked if epochs > 0] or asked

    def phase(self, server_round: int) -> str:
        """Rounds of one phase have the same update rule."""
        return self.name

    @property
    def in_rounds(self) -> "MethodSettings | None":
        """The method whose rounds are run."""
        return self if self.federated else None

    @property
    def starts_from(self) -> str | None:
        """The label of an earlier method, whose shared model stands in for the first weights."""
        return None

    @property
    def own_network(self) -> dict[str, Any] | None:
        """The arguments of `build_network`, where the method's models are not the run's network."""
        return None

    @property
    def needs_parts(self) -> bool:
        """Whether it runs the network's `encoder` and `classifier` apart."""
        return False

    def personal_network(self, shared: dict[str, Any] | None) -> dict[str, Any] | None:
        """The same for a user's own model, given those of the run's network."""
        return self.own_network or shared

    def uploads(self, name: str) -> bool:
        """Whether users send this tensor's update to the server."""
        return True

    def check_data(self, dataset: DatasetSettings) -> None:
        """Raise ValueError if this method cannot work on such data."""

    def check_rounds(self, rounds: int) -> None:
        """Raise ValueError if these settings do not fit a run of this length."""


class SGDSettings(MethodSettings):
    """`epochs` are those of personalization at which the method is judged and saved."""

    batch_size: Count = 20
    epochs: Natural | None = None

    def judged_epochs(self, asked: list[int]) -> list[int]:
        return super().judged_epochs(asked) if self.epochs is None else [self.epochs]


class LocalSettings(SGDSettings):
    federated: ClassVar[bool] = False

    tuned: ClassVar[tuple[str, ...]] = ("rate", "epochs")

    name: Literal["local"] = "local"
    rate: Positive = 0.1
    epochs: Count = 50
    after: str | None = None

    @property
    def starts_from(self) -> str | None:
        return self.after


class AveragingSettings(SGDSettings):
    """Users take epochs of SGD, and the server averages their weights."""

    tuned: ClassVar[tuple[str, ...]] = ("local_rate", "finetune_rate")

    local_epochs: Count = 3
    local_rate: Positive = 0.1
    finetune_rate: Positive = 0.1


class FedAvgFTSettings(AveragingSettings):
    name: Literal["fedavg-ft"] = "fedavg-ft"
    server_rate: Positive = 1.0
    reptile_after: Natural | None = None
    reptile_steps: Count | None = None
    reptile_rate: Positive | None = None

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        reptile = self.reptile_after is not None
        self._only_when(reptile, "`reptile_after`", reptile_steps=5, reptile_rate=1e-3)
        return self

    def phase(self, server_round: int) -> Literal["fedavg", "reptile"]:
        closing = self.reptile_after is not None and server_round > self.reptile_after
        return "reptile" if closing else "fedavg"

    def check_rounds(self, rounds: int) -> None:
        if self.reptile_after is not None and self.reptile_after >= rounds:
            raise ValueError(f"`reptile_after` must be less than `rounds`, which is {rounds}")


class FedPerMetaSettings(SGDSettings):
    """`inner_rate` and `outer_rate` are Per-FedAvg's alpha and beta."""

    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "outer_rate")

    name: Literal["fedper-meta"] = "fedper-meta"
    order: Literal["hessian-free", "first-order", "exact"] = "hessian-free"
    local_steps: Count = 5
    inner_rate: NonNegative = 0.15
    outer_rate: Positive = 0.5
    clip_norm: Positive | None = 1.0
    probe_distance: Positive | None = None

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(self.order == "hessian-free", "`order: hessian-free`", probe_distance=0.1)
        return self


class MetaGradientSettings(SGDSettings):
    """`clip_norm` bounds each user's gradient, or the few largest would decide every round."""

    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "server_rate")

    inner_rate: NonNegative = 0.3
    server_optimizer: Literal["adam", "sgd"] = "adam"
    server_rate: Positive = 6e-3
    server_decay: bool = False
    clip_norm: Positive | None = 1.0


class InnerLoopSettings(MetaGradientSettings):
    loss_after_epochs: Several[Count] = [1, 5]


class MAMLSettings(InnerLoopSettings):
    inner_rate: NonNegative = 0.15
    order: Literal["exact", "first-order"] = "exact"
    adapt: Literal["all", "head"] = "all"
    learn_rates: bool = False

    @property
    def needs_parts(self) -> bool:
        return self.adapt == "head"


class FedMAMLSettings(MAMLSettings):
    name: Literal["fedmaml"] = "fedmaml"


class AFMLSettings(InnerLoopSettings):
    """The paper's alpha, beta and gamma: `latent_kl_weight`, `weight_kl_weight`, `shift_rate`."""

    name: Literal["afml"] = "afml"
    latent_kl_weight: NonNegative = 0.05
    weight_kl_weight: NonNegative = 0.01
    shift_rate: NonNegative = 1e-4
    kl_reduction: Literal["mean", "sum"] = "mean"
    noise: bool = True
    initial_weight_scale: Positive = 1e-3
    initial_latent_scale: Positive = 0.05

    @property
    def needs_parts(self) -> bool:
        return True
