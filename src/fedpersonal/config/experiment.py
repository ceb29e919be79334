"""An experiment's settings, and the trials that its methods, seeds and sweep spell out."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from fedpersonal.aggregator import Aggregator, AnyAggregator
from fedpersonal.config import datasets
from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.config.keys import assign, method_label
from fedpersonal.config.models import ModelSettings
from fedpersonal.config.own import OwnSettings, TextsSettings
from fedpersonal.errors import BadInputError
from fedpersonal.methods.base import AnyMethod, Method
from fedpersonal.metrics import MetricNames, is_built_in
from fedpersonal.privacy.aggregators import check_aggregator
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.registry import AGGREGATORS, DATASETS, METHODS
from fedpersonal.schema import Role
from fedpersonal.settings import (
    Count,
    Natural,
    Positive,
    Settings,
    Several,
    Share,
    listed,
    named_keys,
    nearest,
)
from fedpersonal.storage import file_name

DATASET_SETTINGS: dict[str, type[DatasetSettings]] = {
    "digits": datasets.DigitsSettings,
    "cifar100": datasets.Cifar100Settings,
    "shakespeare": datasets.ShakespeareSettings,
    "schonlau": datasets.SchonlauSettings,
    "sinusoid": datasets.SinusoidSettings,
    "own": OwnSettings,
    "texts": TextsSettings,
}


def parse_dataset(given: Any) -> DatasetSettings:
    """It imports no loader, so a server and a node with a shard need not have one."""
    if isinstance(given, DatasetSettings):
        return given
    keys = named_keys(given, DATASET_SETTINGS, "dataset")
    name = DATASETS.check(keys["name"], "dataset")
    return DATASET_SETTINGS.get(name, datasets.ImportedSettings).parse(keys, "dataset")


Population = Literal["unseen", "seen"]
Populations = Annotated[list[Population], BeforeValidator(listed)]
Device = Literal["auto", "cpu", "cuda"]
StackUsers = Literal[True, False, "always"]
AnyDataset = Annotated[SerializeAsAny[DatasetSettings], BeforeValidator(parse_dataset)]

SWEEPABLE = ("dataset.", "model.", "methods.", "rounds", "users_per_round", "failure_rate")


class EvaluationSettings(Settings):
    """Who is scored, when, and by which metrics."""

    every: Count = 20
    """The rounds between two scorings of the validation data. Each comes with a checkpoint."""
    epochs: Several[Natural] = [0, 1, 5]
    """The numbers of personalization epochs after which users are scored."""
    populations: Populations = ["unseen", "seen"]
    """Who is scored on test rows at the end. With `[]` no test row is read, as tuning needs."""
    metrics: MetricNames | None = None
    """By default `accuracy`, or `mse` for regression. The first chooses rounds and settings."""
    refit: bool = False
    """Whether final models learn from validation rows too, unless the method stops on them."""
    against: Annotated[list[str], BeforeValidator(listed)] | None = None
    """The labels of the methods that all others are compared with, user by user. By default it is
    whichever of the listed floors (`local`, `nearest`, `pl`) is best on validation data."""


class RuntimeSettings(Settings):
    """Where a run executes. These change its scores only through rounding."""

    engine: Literal["auto", "inline", "processes", "ray"] = "auto"
    """The nodes run `inline` in the command's own process, in forked `processes`, or on `ray`.
    `auto` takes the first of these that can use all the processors."""
    workers: Count | None = None
    """How many processes work. By default, one for each CPU or GPU, up to `users_per_round`."""
    threads: Count | None = None
    """Torch's threads in each worker; 1 by default."""
    nodes: Count | None = None
    """How many Flower nodes the users are spread over. By default there is one for each worker."""
    device: Device = "auto"
    """Where users train. `auto` takes a GPU if there is one."""
    gpus_per_worker: Annotated[float, Field(gt=0, le=1)] | None = None
    """A worker's share of a GPU. By default the workers share the GPUs evenly."""
    stack_users: StackUsers = True
    """Whether to train several users as one tensor program, where that is quicker. On a GPU, `true`
    does so only for the methods that have been tried there, and `always` for all that can."""
    address: Annotated[str, Field(min_length=1)] | None = None
    """The Ray cluster to join, as `HOST:PORT` or `auto`. Without one, a run is on this machine."""
    timeout: Positive = 3600.0
    """The seconds to wait for the nodes' answers. Users whose node is late are left out."""
    wait: Positive = 600.0
    """The seconds to wait for a node to connect, or to return."""
    min_nodes: Count | None = None
    """Begin once this many nodes have answered; others may join later. By default all must."""

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        of_workers = (self.workers or 1) > 1 or self.gpus_per_worker or self.address
        if self.engine == "inline" and of_workers:
            raise ValueError(
                "`engine: inline` has no workers; remove `workers`, `gpus_per_worker` and `address`"
            )
        if self.engine == "processes" and self.address:
            raise ValueError("`address` names a Ray cluster; remove it, or `engine: processes`")
        return self


class Job(Settings):
    """What a node must know to find its users and build the network."""

    dataset: AnyDataset
    model: ModelSettings
    seed: int
    device: Device
    stack_users: StackUsers
    failure_rate: Share = 0.0


@dataclass(frozen=True)
class Trial:
    """One method with one seed at one point of the sweep."""

    method: Method
    seed: int
    point: dict[str, Any]
    settings: "Experiment"
    number: int

    @property
    def name(self) -> str:
        """Of its files."""
        return file_name(self.number, self.method.label)

    @property
    def rounds(self) -> int:
        return self.method.rounds_of(self.settings.rounds)

    @property
    def round_numbers(self) -> range:
        """A method without rounds is validated from the first weights, as its round 0."""
        return range(1, self.rounds + 1) or range(self.method.by_epochs)

    def validates(self, server_round: int) -> bool:
        return server_round % self.settings.evaluation.every == 0 or server_round == self.rounds

    @property
    def job(self) -> Job:
        settings = self.settings
        return Job(
            dataset=settings.dataset,
            model=settings.model,
            seed=self.seed,
            device=settings.runtime.device,
            stack_users=settings.runtime.stack_users,
            failure_rate=settings.failure_rate,
        )


class Experiment(Settings):
    """The data, the network, the methods to compare, and how they are trained and scored."""

    dataset: AnyDataset
    """The data and its users."""
    model: ModelSettings
    """The network. By default it is the data set's usual one."""
    methods: Annotated[list[AnyMethod], BeforeValidator(listed), Field(min_length=1)]
    """The methods to compare."""
    rounds: Count = 100
    """How many rounds of training each federated method gets."""
    users_per_round: Count = 10
    """How many training users are sampled in each round."""
    aggregator: AnyAggregator = Aggregator()
    """How a round's updates become one: their weighted `mean`, or an aggregator of your own."""
    privacy: PrivacySettings = PrivacySettings()
    """Differential privacy and secure sums."""
    quorum: Share = 0.5
    """The share of a round's users who must succeed, or else the shared model stays as it was."""
    max_weight_ratio: Annotated[float, Field(ge=1)] | None = 1000.0
    """A user who weighs over this many times the round's median is left out. `null` is no limit."""
    failure_rate: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a sampled user drops out of a round. It is for studying failures."""
    seeds: Several[Natural] = [0]
    """Every method runs with each. A seed gives the partition, first weights, cohorts and noise."""
    added_seeds: list[Natural] = Field([], exclude_if=lambda seeds: not seeds)
    """Those of `seeds` that were added to a run later, whose trials come last. The run sets it."""
    sweep: dict[str, Several[Any]] = {}
    """Lists of values for dotted keys. Every combination is run."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Who is scored, when, and by which metrics."""
    save_personal_models: Populations = []
    """Whose personal models the run folder keeps: those of `unseen` users, `seen` users or both."""
    runtime: RuntimeSettings = RuntimeSettings()
    """Where the run executes."""

    @classmethod
    def _meant_by(cls, key: object) -> str:
        """A key of a section is easily given without it."""
        sections: list[tuple[str, type[Settings]]] = [
            ("runtime", RuntimeSettings),
            ("evaluation", EvaluationSettings),
            ("privacy", PrivacySettings),
            ("model", ModelSettings),
            *(("dataset", kind) for kind in DATASET_SETTINGS.values()),
        ]
        paths = {f"`{name}.{key}`" for name, kind in sections if key in kind.model_fields}
        return f"did you mean {' or '.join(sorted(paths))}?" if paths else super()._meant_by(key)

    @model_validator(mode="before")
    @classmethod
    def _default_network(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "dataset" not in given:
            return given
        model = given.get("model", {})
        if isinstance(model, str):
            model = {"name": model}
        if isinstance(model, dict):
            model = {"name": parse_dataset(given["dataset"]).networks[0]} | model
        return given | {"model": model}

    @field_validator("sweep")
    @classmethod
    def _check_swept_keys(cls, sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
        for key in sweep:
            renames = key.endswith((".label", ".name")) and key != "model.name"
            if renames or not key.startswith(SWEEPABLE):
                raise ValueError(
                    f"cannot sweep `{key}`; sweep rounds, users_per_round, failure_rate, "
                    "model.KEY, or dataset.KEY and methods.LABEL.KEY other than names"
                )
        return sweep

    @model_validator(mode="after")
    def _embed_own_data(self) -> Self:
        """As a default, which `resolved` leaves out where a sweep varies the model."""
        if isinstance(self.dataset, OwnSettings) and self.model.is_pretrained:
            self.__dict__["dataset"] = self.dataset.model_copy()
            self.dataset.__dict__.update(self.model.for_own_data)
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        dataset = self.dataset
        is_ours = not (self.model.is_imported or self.model.is_pretrained)
        if is_ours and self.model.name not in dataset.networks:
            raise ValueError(
                f"model.name: `{self.model.name}` cannot read {dataset.name}; "
                f"use {' or '.join(dataset.networks)}"
            )
        federated = any(method.round_method and not method.one_round for method in self.methods)
        training_users = dataset.user_counts.get(Role.TRAINING, self.users_per_round)
        if federated and self.users_per_round > training_users:
            raise ValueError(
                f"users_per_round: {self.users_per_round} is more than "
                f"dataset.training_users, which is {training_users}"
            )
        if getattr(dataset, "lazy", False) and self.runtime.min_nodes:
            raise ValueError("runtime.min_nodes: `dataset.lazy` needs every node; remove it")
        check_aggregator(self.aggregator, self.privacy)
        if self.privacy.schema_share and not isinstance(dataset, OwnSettings):
            raise ValueError(f"privacy.schema_share: {dataset.name} has no schema to select")
        if isinstance(dataset, OwnSettings) and self.privacy.unit not in (
            None,
            dataset.privacy_unit,
        ):
            keys = dataset.model_dump(exclude_unset=True) | {"privacy_unit": self.privacy.unit}
            self.__dict__["dataset"] = OwnSettings.parse(keys, "dataset")
        labels = [method.label for method in self.methods]
        for label in self.evaluation.against or ():
            if label not in labels:
                raise ValueError(
                    f"evaluation.against: no method is called `{label}`; {nearest(label, labels)}"
                )
        for at, method in enumerate(self.methods):
            earlier = [other.label for other in self.methods[:at] if method.can_start_from(other)]
            if method.starts_from not in (None, *earlier):
                kind = "federated" if method.uses_network else f"such `{method.name}`"
                raise ValueError(
                    f"methods.{method.label}.after: no {kind} method before it "
                    f"is called `{method.starts_from}`"
                )
            if method.starts_from and method.starts_from in map(method_label, self.sweep):
                raise ValueError(f"methods.{method.label}.after: `{method.starts_from}` is swept")
            if labels.count(method.label) > 1:
                raise ValueError(f"methods: two are called `{method.label}`; give each a `label`")
            try:
                method.check_rounds(self.rounds)
                _check_data(method, dataset)
                method.check_secure_sums(self.privacy)
                if self.privacy.epsilon and (cause := method.why_no_epsilon(self.privacy)):
                    raise ValueError(f"it cannot run with `privacy.epsilon`: {cause}")
            except ValueError as error:
                raise ValueError(f"methods.{method.label}: {error}") from None
        return self

    @property
    def floors(self) -> list[str]:
        """The labels of the methods that train alone or, failing those, go on alone."""
        floors = [method for method in self.methods if method.is_floor]
        alone = [method for method in floors if not (method.starts_from or method.round_method)]
        return [method.label for method in alone or floors[:1]]

    @property
    def baselines(self) -> list[str]:
        """Those that every other method is compared with, until validation names the best floor."""
        return self.floors[:1] if self.evaluation.against is None else self.evaluation.against

    @property
    def imports(self) -> list[str]:
        """The names of others' code and pretrained models that a real node must allow."""
        names = {name for name in self.evaluation.metrics or () if not is_built_in(name)}
        if isinstance(self.dataset, OwnSettings) and (encoder := self.dataset.chosen_encoder):
            names.add(encoder.name)
        for trial in self.trials:
            methods = filter(None, (trial.method, trial.method.round_method))
            names |= {method.name for method in methods} - METHODS.built_in.keys()
            model = trial.settings.model
            names |= {model.name} if model.is_imported or model.is_pretrained else set()
        return sorted(names | {self.aggregator.name} - AGGREGATORS.built_in.keys())

    def privacy_share(self, trial: Trial) -> float:
        """Of the run's budget. All trials learn from the same people, so they divide it."""
        weights = sum(each.method.privacy_weight for each in self.trials)
        left = 1 - (self.privacy.schema_share or 0)
        return left * trial.method.privacy_weight / (weights or 1)

    @property
    def or_other_encoder(self) -> str:
        """For a message that says why the data's hash differs."""
        embeds = self.model.is_pretrained or getattr(self.dataset, "encoder", None)
        return " or with another revision of its encoder" * bool(embeds)

    def has_first_data(self, trial: Trial) -> bool:
        """Whether its data has the first trial's hash. Someone's own loader may draw other rows."""
        own, first = ((each.seed, each.settings.dataset) for each in (trial, self.trials[0]))
        return self.dataset.name in DATASETS.built_in or own == first

    @cached_property
    def trials(self) -> list[Trial]:
        """In the order of running: trials that share their users follow each other."""
        given = self.model_dump(exclude_unset=True, exclude={"sweep"})
        labels = [method.label for method in self.methods]
        for key in self.sweep:  # refuses a label that no method has
            assign(copy.deepcopy(given), key, None)
        spelt_out = (
            (position, seed, shared | own)
            for shared in self._points(None)
            for seed in self.seeds
            for position, label in enumerate(labels)
            for own in self._points(label)
        )
        # A trial's number names its files, so an added seed must not change any.
        turns = {seed: turn for turn, seed in enumerate(self.added_seeds, 1)}
        ordered = sorted(spelt_out, key=lambda trial: turns.get(trial[1], 0))
        return [self._trial(given, number, *trial) for number, trial in enumerate(ordered)]

    def predecessor(self, trial: Trial) -> Trial | None:
        """The trial whose shared model this one starts from."""
        earlier = reversed(self.trials[: trial.number])
        return next((c for c in earlier if c.method.label == trial.method.starts_from), None)

    def _points(self, label: str | None) -> Iterator[dict[str, Any]]:
        keys = [key for key in self.sweep if method_label(key) == label]
        for values in itertools.product(*(self.sweep[key] for key in keys)):
            yield dict(zip(keys, values, strict=True))

    @staticmethod
    def _trial(
        given: dict[str, Any], number: int, position: int, seed: int, point: dict[str, Any]
    ) -> Trial:
        keys = copy.deepcopy(given)
        for key, value in point.items():
            assign(keys, key, value)
        try:
            settings = Experiment.parse(keys)
        except BadInputError as error:
            raise BadInputError(f"sweep at {point}: {error}") from None
        return Trial(settings.methods[position], seed, point, settings, number)

    def resolved(self) -> dict[str, Any]:
        """Every setting that all trials share, defaults included. Parsing it gives these trials."""
        resolved = self.model_dump()
        for section in ("dataset", "model"):
            variants = [getattr(trial.settings, section).model_dump() for trial in self.trials]
            _drop_varying_defaults(resolved[section], getattr(self, section), variants)
        for keys, method in zip(resolved["methods"], self.methods, strict=True):
            own = [trial.method for trial in self.trials if trial.method.label == method.label]
            _drop_varying_defaults(keys, method, [variant.model_dump() for variant in own])
        return resolved


def _check_data(method: Method, dataset: DatasetSettings) -> None:
    if {method.reads_tokens, dataset.has_tokens} == {True, False}:
        if method.reads_tokens:
            raise ValueError(f"it counts tokens, and {dataset.name} has none")
        raise ValueError(f"it cannot read the tokens of {dataset.name}")
    if method.shares_samples and dataset.relabels:
        raise ValueError(
            "a relabelled user's samples have wrong labels for anyone else; set dataset.zeta to 1"
        )


def _drop_varying_defaults(
    keys: dict[str, Any], settings: Settings, variants: list[dict[str, Any]]
) -> None:
    """A default can follow a swept key, as widths follow `size`; writing it down would pin it."""
    for key in keys.keys() - settings.model_fields_set:
        if any(key not in variant or variant[key] != keys[key] for variant in variants):
            del keys[key]
