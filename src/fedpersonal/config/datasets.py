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
    """A built-in data set's name, an entry point's, or `package.module:function`."""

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
    """The share of a user's rows that it adapts on: its support set, and the AFML paper's P."""
    validation_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of a training user's rows, test rows aside, that is kept for validation."""
    validation_users: Natural
    """How many users take no part in training, and serve to choose rounds and settings."""
    unseen_users: Natural
    """How many users take no part in training, and are scored once, at the end."""


class SimulatedSettings(SplitSettings):
    """A built-in data set, of which we make as many users as are asked for."""

    has_tokens: ClassVar[bool | None] = False

    training_users: Count
    """How many users train the shared model."""

    @property
    def user_counts(self) -> dict[Role, int]:
        return {
            Role.TRAINING: self.training_users,
            Role.VALIDATION: self.validation_users,
            Role.UNSEEN: self.unseen_users,
        }


class SinusoidSettings(SimulatedSettings):
    """MAML's regression task, in which each user is a sine wave."""

    networks: ClassVar[tuple[str, ...]] = ("plain", "mlp")
    seeds_redraw_users: ClassVar[bool] = True

    name: Literal["sinusoid"] = "sinusoid"
    training_users: Count = 20_000
    validation_users: Natural = 600
    unseen_users: Natural = 2_000
    support: Annotated[float, Field(gt=0, lt=1)] = 0.5
    examples_per_user: Annotated[int, Field(ge=2)] = 20
    """How many points a training user has."""
    shots: Count = 5
    """How many points validation and unseen users adapt on."""


class PartitionedSettings(SimulatedSettings):
    partition: str
    """How users differ. Under `sc-non-iid`, some have their own names for the classes."""
    zeta: Share | None = None
    """For `sc-non-iid`, the share of users whose labels are left as they are; 0.2 by default."""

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
    """Labelled images, which are dealt out to made-up users."""

    default_max_classes: ClassVar[int]
    seeds_redraw_users: ClassVar[bool] = True

    partition: Literal["sc-non-iid", "iid", "dirichlet"] = "sc-non-iid"
    examples_per_user: Annotated[int, Field(ge=2)] = 100
    """How many images a user has."""
    seen_test_examples: Count = 25
    """How many test images a training user gets besides."""
    max_classes: Annotated[int, Field(ge=2)] | None = None
    """For `sc-non-iid`, a user has from 2 to this many classes: the AFML paper's T. By default it
    is 5 for `digits` and 10 for `cifar100`."""
    relabel: Literal["compact", "permute"] | None = None
    """For `sc-non-iid`: `compact`, the default, maps a relabelled user's t classes to 0..t-1, and
    `permute` permutes all labels."""
    augment: bool | None = None
    """For `sc-non-iid`, whether relabelled users get a fixed change to images; true by default."""
    concentration: Positive | None = None
    """For `dirichlet`, the distribution's alpha; 0.5 by default."""
    # Left out unless it is on, so that earlier shards and nodes' state are still known as theirs.
    lazy: bool = Field(False, exclude_if=lambda lazy: not lazy)
    """Whether a training user is drawn only when it is sampled, so that there can be millions.
    A seed then gives other training users than it does otherwise."""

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
    """The small images of handwritten digits that come with scikit-learn."""

    networks: ClassVar[tuple[str, ...]] = ("mlp", "vgg")
    default_max_classes: ClassVar[int] = 5

    name: Literal["digits"] = "digits"
    training_users: Count = 200
    validation_users: Natural = 40
    unseen_users: Natural = 60
    examples_per_user: Annotated[int, Field(ge=2)] = 40


class Cifar100Settings(ImageSettings):
    """CIFAR-100's colour photographs."""

    networks: ClassVar[tuple[str, ...]] = ("vgg", "mlp")
    default_max_classes: ClassVar[int] = 10

    name: Literal["cifar100"] = "cifar100"
    training_users: Count = 500
    validation_users: Natural = 100
    unseen_users: Natural = 100


class SequenceSettings(PartitionedSettings):
    """Each user's tokens, cut into windows. The task is to predict the next token."""

    has_tokens: ClassVar[bool | None] = True
    default_scored: ClassVar[str]

    partition: Literal["sc-non-iid", "natural"]
    window: Count
    """How many input tokens a row has."""
    stride: Count | None = None
    """The distance from one row's start to the next one's. By default rows do not overlap."""
    labels: Literal["every", "last"] = "every"
    """Whether training predicts the next token at `every` position of a window, or the `last`."""
    scored: Literal["every", "last"] | None = None
    """The same for test rows, where `labels` is `every`. By default it is `every` for `shakespeare`
    and `last` for `schonlau`."""
    split: Literal["in-order", "random"] = "in-order"
    """How each user's rows are split. `random` needs rows that do not overlap."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of a training user's windows that are test rows."""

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
    """Shakespeare's plays, with a user for each speaking role."""

    networks: ClassVar[tuple[str, ...]] = ("lstm", "recurrent")
    default_scored: ClassVar[str] = "every"

    name: Literal["shakespeare"] = "shakespeare"
    partition: Literal["sc-non-iid", "natural"] = "sc-non-iid"
    training_users: Count = 528
    validation_users: Natural = 52
    unseen_users: Natural = 52
    window: Count = 80
    max_characters: Count | None = None
    """Use only this many characters of each role's text. By default all are used."""
    longest_role: Count | None = None
    """Leave out the roles that say more than this many characters."""


class SchonlauSettings(SequenceSettings):
    """The UNIX commands that 50 people typed."""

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
    """Whether to leave out the commands that someone other than the user typed."""
