"""Each data set's settings."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedpersonal.schema import Role
from fedpersonal.settings import Count, Natural, Positive, Settings, Share

DEFAULT_ZETA = 0.2


class DatasetSettings(Settings):
    # The networks that can read this data; the first is the default.
    networks: ClassVar[tuple[str, ...]] = ("auto", "mlp", "vgg", "recurrent", "lstm", "plain")
    # Whether each seed makes up other users under the same ids.
    seeds_redraw_users: ClassVar[bool] = False
    # None where only the data can tell.
    has_tokens: ClassVar[bool | None] = None

    name: str

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that are the same on every machine."""
        return self.model_dump(exclude={"path"})

    @property
    def user_counts(self) -> dict[Role, int]:
        """Empty where only the data can tell."""
        return {}

    @property
    def relabels(self) -> bool:
        return False


class ImportedSettings(DatasetSettings):
    """A data set of someone's own code. Every key but `name` is an argument of its loader."""

    model_config = ConfigDict(extra="allow")


class SplitSettings(DatasetSettings):
    """Data whose users and rows we split into roles and parts."""

    support: Annotated[float, Field(gt=0, lt=1)] = 0.2
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    validation_users: Natural
    unseen_users: Natural


class SimulatedSettings(SplitSettings):
    """A built-in data set, of which we make as many users as are asked for."""

    has_tokens: ClassVar[bool | None] = False

    training_users: Count

    @property
    def user_counts(self) -> dict[Role, int]:
        return {
            Role.TRAINING: self.training_users,
            Role.VALIDATION: self.validation_users,
            Role.UNSEEN: self.unseen_users,
        }


class SinusoidSettings(SimulatedSettings):
    """`shots` are the points that validation and unseen users adapt on."""

    networks: ClassVar[tuple[str, ...]] = ("plain", "mlp")
    seeds_redraw_users: ClassVar[bool] = True

    name: Literal["sinusoid"] = "sinusoid"
    training_users: Count = 20_000
    validation_users: Natural = 600
    unseen_users: Natural = 2_000
    support: Annotated[float, Field(gt=0, lt=1)] = 0.5
    examples_per_user: Annotated[int, Field(ge=2)] = 20
    shots: Count = 5


class PartitionedSettings(SimulatedSettings):
    partition: str
    zeta: Share | None = None

    @model_validator(mode="after")
    def _resolve_zeta(self) -> Self:
        self._only_when(self.sc_non_iid, "`partition: sc-non-iid`", zeta=DEFAULT_ZETA)
        return self

    @property
    def sc_non_iid(self) -> bool:
        return self.partition == "sc-non-iid"

    @property
    def relabels(self) -> bool:
        return self.zeta not in (None, 1)


class ImageSettings(PartitionedSettings):
    """`max_classes` is the paper's T, `support` its P, `concentration` Dirichlet's alpha."""

    default_max_classes: ClassVar[int]
    seeds_redraw_users: ClassVar[bool] = True

    partition: Literal["sc-non-iid", "iid", "dirichlet"] = "sc-non-iid"
    examples_per_user: Annotated[int, Field(ge=2)] = 100
    seen_test_examples: Count = 25
    max_classes: Annotated[int, Field(ge=2)] | None = None
    relabel: Literal["compact", "permute"] | None = None
    augment: bool | None = None
    concentration: Positive | None = None

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(
            self.sc_non_iid,
            "`partition: sc-non-iid`",
            max_classes=self.default_max_classes,
            relabel="compact",
            augment=True,
        )
        self._only_when(self.partition == "dirichlet", "`partition: dirichlet`", concentration=0.5)
        if self.max_classes and self.examples_per_user < 2 * self.max_classes:
            raise ValueError(
                f"`examples_per_user` must be at least twice `max_classes` ({self.max_classes}), "
                "so that each class has a support row and a query row"
            )
        return self


class DigitsSettings(ImageSettings):
    networks: ClassVar[tuple[str, ...]] = ("mlp", "vgg")
    default_max_classes: ClassVar[int] = 5

    name: Literal["digits"] = "digits"
    training_users: Count = 200
    validation_users: Natural = 40
    unseen_users: Natural = 60
    examples_per_user: Annotated[int, Field(ge=2)] = 40


class Cifar100Settings(ImageSettings):
    networks: ClassVar[tuple[str, ...]] = ("vgg", "mlp")
    default_max_classes: ClassVar[int] = 10

    name: Literal["cifar100"] = "cifar100"
    training_users: Count = 500
    validation_users: Natural = 100
    unseen_users: Natural = 100


class SequenceSettings(PartitionedSettings):
    """`labels` says which positions of a window are trained on, and `scored` which are tested."""

    has_tokens: ClassVar[bool | None] = True
    default_scored: ClassVar[str]

    partition: Literal["sc-non-iid", "natural"]
    window: Count
    stride: Count | None = None
    labels: Literal["every", "last"] = "every"
    scored: Literal["every", "last"] | None = None
    split: Literal["in-order", "random"] = "in-order"
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(self.labels == "every", "`labels: every`", scored=self.default_scored)
        if self.gap and self.split == "random":
            raise ValueError(
                "with this `stride` windows overlap, and a random `split` would put test tokens "
                "into train rows; use `split: in-order`"
            )
        return self

    @property
    def step(self) -> int:
        return self.stride or self.window + 1

    @property
    def gap(self) -> int:
        """How many windows after one share a token with it."""
        return self.window // self.step


class ShakespeareSettings(SequenceSettings):
    networks: ClassVar[tuple[str, ...]] = ("lstm", "recurrent")
    default_scored: ClassVar[str] = "every"

    name: Literal["shakespeare"] = "shakespeare"
    partition: Literal["sc-non-iid", "natural"] = "sc-non-iid"
    training_users: Count = 528
    validation_users: Natural = 52
    unseen_users: Natural = 52
    window: Count = 80
    max_characters: Count | None = None
    longest_role: Count | None = None


class SchonlauSettings(SequenceSettings):
    networks: ClassVar[tuple[str, ...]] = ("recurrent", "lstm")
    default_scored: ClassVar[str] = "last"

    name: Literal["schonlau"] = "schonlau"
    partition: Literal["sc-non-iid", "natural"] = "natural"
    training_users: Count = 50
    validation_users: Natural = 0
    unseen_users: Natural = 0
    window: Count = 29
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.15
    drop_masquerades: bool = False
