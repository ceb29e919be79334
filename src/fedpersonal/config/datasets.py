"""Each data set's settings."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedpersonal.config.base import Count, Natural, Positive, Settings, Share, parse_named
from fedpersonal.schema import Role

DEFAULT_ZETA = 0.2


class DatasetSettings(Settings):
    # The networks that can read this data; the first is the default.
    networks: ClassVar[tuple[str, ...]]

    name: str
    partition: str
    zeta: Share | None = None
    support: Annotated[float, Field(gt=0, lt=1)] = 0.2
    training_users: Count
    validation_users: Natural
    unseen_users: Natural

    @model_validator(mode="after")
    def _resolve_zeta(self) -> Self:
        self._only_when(self.sc_non_iid, "`partition: sc-non-iid`", zeta=DEFAULT_ZETA)
        return self

    @property
    def sc_non_iid(self) -> bool:
        return self.partition == "sc-non-iid"

    @property
    def user_counts(self) -> dict[Role, int]:
        return {
            Role.TRAINING: self.training_users,
            Role.VALIDATION: self.validation_users,
            Role.UNSEEN: self.unseen_users,
        }


class ImageSettings(DatasetSettings):
    """`max_classes` is the paper's T, `support` its P, `concentration` Dirichlet's alpha."""

    usual_max_classes: ClassVar[int]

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
            max_classes=self.usual_max_classes,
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
    usual_max_classes: ClassVar[int] = 5

    name: Literal["digits"] = "digits"
    training_users: Count = 200
    validation_users: Natural = 40
    unseen_users: Natural = 60
    examples_per_user: Annotated[int, Field(ge=2)] = 40


class Cifar100Settings(ImageSettings):
    networks: ClassVar[tuple[str, ...]] = ("vgg", "mlp")
    usual_max_classes: ClassVar[int] = 10

    name: Literal["cifar100"] = "cifar100"
    training_users: Count = 500
    validation_users: Natural = 100
    unseen_users: Natural = 100


class ShakespeareSettings(DatasetSettings):
    networks: ClassVar[tuple[str, ...]] = ("lstm",)

    name: Literal["shakespeare"] = "shakespeare"
    partition: Literal["sc-non-iid", "natural"] = "sc-non-iid"
    training_users: Count = 528
    validation_users: Natural = 52
    unseen_users: Natural = 52
    window: Count = 80
    max_characters: Count | None = None


DATASETS: dict[str, type[DatasetSettings]] = {
    "digits": DigitsSettings,
    "cifar100": Cifar100Settings,
    "shakespeare": ShakespeareSettings,
}


def parse_dataset(given: Any) -> DatasetSettings:
    if isinstance(given, DatasetSettings):
        return given
    kind, keys = parse_named(given, DATASETS, "dataset")
    return kind.parse(keys, "dataset")
