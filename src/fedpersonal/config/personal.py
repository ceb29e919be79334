"""The settings of AdvPL and its baselines: methods that end with a model kept by each user."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from fedpersonal.config.datasets import DatasetSettings, SequenceSettings
from fedpersonal.config.methods import MethodSettings
from fedpersonal.config.own import OwnSettings
from fedpersonal.errors import BadInputError
from fedpersonal.settings import Count, Natural, NonNegative, Positive, Share

MIN_MESSAGE_BYTES = 2**12


class PersonalSettings(MethodSettings):
    federated: ClassVar[bool] = False
    moves_samples: ClassVar[bool] = True
    # Whether a user's model holds what it has seen, and so has no fixed shapes.
    sized_by_data: ClassVar[bool] = False
    # About how many rounds' time one user's model takes, for the progress bar.
    rounds_per_user: ClassVar[float] = 10

    message_bytes: Annotated[int, Field(ge=MIN_MESSAGE_BYTES)] = 2**26

    def judged_epochs(self, asked: list[int]) -> list[int]:
        return []

    @property
    def shares_samples(self) -> bool:
        return self.moves_samples

    def check_data(self, dataset: DatasetSettings) -> None:
        if self.shares_samples and dataset.relabels:
            raise ValueError(
                "a relabelled user's samples have wrong labels for anyone else; "
                "set dataset.zeta to 1"
            )


class TrainedSettings(PersonalSettings):
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    batch_size: Count = 64
    rate: Positive = 0.03
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.4

    @property
    def needs_parts(self) -> bool:
        return True


class ClosingSettings(TrainedSettings):
    tuned: ClassVar[tuple[str, ...]] = ("rate", "closing_rate")

    closing_steps: Natural = 40
    closing_rate: Positive = 2e-3


class StartedSettings(PersonalSettings):
    """`start` is a federated method, whose model then takes the place of the first weights.

    `after` names an earlier method of the run, whose model does so without more rounds.
    """

    start: SerializeAsAny[MethodSettings] | None = None
    after: str | None = None

    @property
    def starts_from(self) -> str | None:
        return self.after

    @field_validator("start", mode="before")
    @classmethod
    def _parse_start(cls, given: Any) -> MethodSettings | None:
        from fedpersonal.config.registry import parse_method  # which imports this module

        start = None if given is None else parse_method(given)
        if start is not None and not start.federated:
            raise ValueError(f"`{start.name}` trains no shared model; name a federated method")
        return start

    @property
    def in_rounds(self) -> MethodSettings | None:
        return self.start and self.start.model_copy(update={"label": self.label})

    def check_rounds(self, rounds: int) -> None:
        if self.start:
            self.start.check_rounds(rounds)


class AloneSettings(ClosingSettings, StartedSettings):
    moves_samples: ClassVar[bool] = False

    name: str = "pl"
    warm_steps: Natural = 20
    joint_steps: Natural = 300


class BorrowingSettings(AloneSettings):
    """`threshold` is the paper's tau. It and `band` apply to a sample's likeness."""

    moves_samples: ClassVar[bool] = True

    budget: Count = 1000
    threshold: Share = 0.0
    band: Annotated[list[Share], Field(min_length=2, max_length=2)] | None = None
    neighbours: Any = "all"
    pick: Literal["diverse", "top", "random"] = "top"
    own_share: Annotated[float, Field(gt=0, lt=1)] = 0.3

    @field_validator("neighbours")
    @classmethod
    def _check_neighbours(cls, given: Any) -> Any:
        listed = isinstance(given, list) and given and all(isinstance(x, str) for x in given)
        if not (given == "all" or listed or (type(given) is int and given > 0)):
            raise ValueError(
                f"must be `all`, a number or a list of users' ids, but it is {given!r:.80}"
            )
        return given

    def check_users(self, training_users: Sequence[str]) -> None:
        listed = self.neighbours if isinstance(self.neighbours, list) else ()
        for stranger in sorted(set(listed) - set(training_users)):
            raise BadInputError(
                f"methods.{self.label}.neighbours: no training user is called {stranger!r}; "
                f"one is called {training_users[0]!r}"
            )

    @field_validator("band")
    @classmethod
    def _check_band(cls, band: list[float] | None) -> list[float] | None:
        if band and band[0] >= band[1]:
            raise ValueError(f"must be [lowest, highest], but it is {band}")
        return band


class RandomSettings(BorrowingSettings):
    name: Literal["pl-rand"] = "pl-rand"
    pick: Literal["random"] = "random"

    @model_validator(mode="after")
    def _refuse_scores(self) -> Self:
        if self.band or self.threshold:
            raise ValueError("it scores nothing; remove `threshold` and `band`")
        return self


class NearSettings(BorrowingSettings):
    name: Literal["pl-euc", "pl-cos"]


class SimilarSettings(BorrowingSettings):
    """The `paper`'s selector codes whole inputs, and its D1 sees no fakes but G's."""

    name: str = "pl-sim"
    pick: Literal["diverse", "top", "random"] = "diverse"
    selector: Literal["ours", "paper"] = "ours"
    selector_steps: Annotated[int, Field(ge=3)] = 300
    code: Annotated[int, Field(ge=2)] = 64
    autoencoder_width: Annotated[int, Field(ge=2)] = 128
    autoencoder_layers: Count | None = None
    snippet: Count | None = None
    usefulness: bool = False

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(self.selector == "paper", "`selector: paper`", autoencoder_layers=1)
        self._only_when(self.selector == "ours", "`selector: ours`", snippet=5)
        if self.usefulness and self.pick != "diverse":
            raise ValueError("`usefulness` has no effect without `pick: diverse`; remove it")
        return self


class AdvPLSettings(SimilarSettings):
    """`adversary_weight` is lambda, and `importance` the power of D2's odds in a row's weight."""

    tuned: ClassVar[tuple[str, ...]] = ("rate", "closing_rate", "adversary_weight")

    name: str = "advpl"
    adversary: Literal["ours", "paper"] = "ours"
    adversary_weight: NonNegative = 0.03
    importance: NonNegative = 0.1


class PaperAdvPLSettings(AdvPLSettings):
    name: str = "advpl-paper"
    selector: Literal["ours", "paper"] = "paper"
    pick: Literal["diverse", "top", "random"] = "top"
    threshold: Share = 0.5
    autoencoder_width: Annotated[int, Field(ge=2)] = 32
    own_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    warm_steps: Natural = 240
    closing_steps: Natural = 0
    adversary: Literal["ours", "paper"] = "paper"
    adversary_weight: NonNegative = 1.0
    importance: NonNegative = 0.0


class GlobalSettings(TrainedSettings):
    name: str = "global"
    pooled_steps: Count = 3000


class TunedGlobalSettings(GlobalSettings, ClosingSettings):
    name: str = "global-ft"
    closing_steps: Natural = 100


class NGramSettings(PersonalSettings):
    """A pooled count is worth `pooled_weight` of the user's own."""

    rounds_per_user: ClassVar[float] = 0.5
    sized_by_data: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "pooled_weight")

    name: Literal["ngram"] = "ngram"
    order: Annotated[int, Field(ge=1, le=32)] = 7
    smoothing: Positive = 0.3
    pooled_weight: NonNegative = 0.03

    @property
    def shares_samples(self) -> bool:
        return self.pooled_weight > 0

    @property
    def own_network(self) -> dict[str, Any]:
        return self.model_dump(include={"name", "order", "smoothing"})

    def check_data(self, dataset: DatasetSettings) -> None:
        if not isinstance(dataset, SequenceSettings | OwnSettings):
            raise ValueError(f"it counts tokens, and {dataset.name} has none")
        super().check_data(dataset)


class ForestSettings(PersonalSettings):
    """`features` is the share of the inputs that each split may choose from."""

    moves_samples: ClassVar[bool] = False
    rounds_per_user: ClassVar[float] = 2
    sized_by_data: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("features",)

    name: Literal["forest"] = "forest"
    trees: Count = 100
    features: Annotated[float, Field(gt=0, le=1)] = 0.4

    @property
    def own_network(self) -> dict[str, Any]:
        return {"name": "forest"}

    def check_data(self, dataset: DatasetSettings) -> None:
        if isinstance(dataset, SequenceSettings):
            raise ValueError(f"it cannot read the tokens of {dataset.name}")
