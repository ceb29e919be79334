"""The settings of methods from outside the two papers, and of our own recipe."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedpersonal.config.methods import (
    AveragingSettings,
    FedAvgFTSettings,
    MAMLSettings,
    MetaGradientSettings,
)
from fedpersonal.config.personal import StartedSettings
from fedpersonal.settings import Count, Natural, NonNegative, Positive

OWN = "own/"


class SharedEncoderSettings(AveragingSettings):
    stacks: ClassVar[bool] = False

    adapt: Literal["all", "head"] = "head"

    @property
    def needs_parts(self) -> bool:
        return True

    def uploads(self, name: str) -> bool:
        return not name.startswith("classifier.")


class FedPerSettings(SharedEncoderSettings):
    keeps_state: ClassVar[bool] = True

    name: Literal["fedper"] = "fedper"


class FedRepSettings(SharedEncoderSettings):
    keeps_state: ClassVar[bool] = True

    name: Literal["fedrep"] = "fedrep"
    head_epochs: Count = 10


class FedBABUSettings(SharedEncoderSettings):
    name: Literal["fedbabu"] = "fedbabu"
    adapt: Literal["all", "head"] = "all"


class DittoSettings(AveragingSettings):
    """`pull` is the paper's lambda."""

    keeps_state: ClassVar[bool] = True
    stacks: ClassVar[bool] = False
    tuned: ClassVar[tuple[str, ...]] = ("local_rate", "finetune_rate", "pull")

    name: Literal["ditto"] = "ditto"
    pull: NonNegative = 0.1
    personal_epochs: Natural = 1

    def uploads(self, name: str) -> bool:
        return not name.startswith(OWN)


class MixtureSettings(StartedSettings):
    """A shared network's answer is mixed with one from the user's own rows."""

    moves_samples: ClassVar[bool] = False
    sized_by_data: ClassVar[bool] = True
    rounds_per_user: ClassVar[float] = 0.2

    @model_validator(mode="after")
    def _start_from_fedavg(self) -> Self:
        if not self.start and not self.after:
            self.__dict__["start"] = FedAvgFTSettings()
        return self


class NGramMixSettings(MixtureSettings):
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "network_share")

    name: Literal["ngram-mix"] = "ngram-mix"
    order: Annotated[int, Field(ge=1, le=32)] = 9
    smoothing: Positive = 1.0
    network_share: Annotated[float, Field(ge=0, le=1)] = 0.5

    def personal_network(self, shared: dict[str, Any] | None) -> dict[str, Any] | None:
        counts = self.model_dump(include={"order", "smoothing", "network_share"})
        return shared and shared | {"counts": counts}


class KNNPerSettings(MixtureSettings):
    tuned: ClassVar[tuple[str, ...]] = ("nearest", "bandwidth")

    name: Literal["knn-per"] = "knn-per"
    nearest: Count = 10
    bandwidth: Positive = 1.0

    def personal_network(self, shared: dict[str, Any] | None) -> dict[str, Any] | None:
        return shared and shared | {"memory": self.model_dump(include={"nearest", "bandwidth"})}


class ProtoMAMLSettings(MAMLSettings):
    """`sharpness` scales the squared distances that make the first logits."""

    stacks: ClassVar[bool] = False
    tuned: ClassVar[tuple[str, ...]] = ("inner_rate", "server_rate", "sharpness")

    name: Literal["proto-maml"] = "proto-maml"
    adapt: Literal["all", "head"] = "head"
    inner_rate: NonNegative = 0.05
    sharpness: Positive = 0.03


class ProtoPriorSettings(MetaGradientSettings):
    stacks: ClassVar[bool] = False

    name: Literal["proto-prior"] = "proto-prior"
    inner_rate: NonNegative = 0.003
    server_rate: Positive = 1e-2
    server_decay: bool = True
    episodes: Annotated[int, Field(ge=1, le=100)] = 5
    shared_weight: NonNegative = 1.0
    jitter: Natural = 0
    mirror: bool = False
