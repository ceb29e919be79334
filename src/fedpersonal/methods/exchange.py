"""Methods that make each user's model at one go, after any exchange between the users."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import isfunction
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, field_validator
from pydantic.functional_validators import AfterValidator
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.seeding import sample_cohort
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import one_line
from fedpersonal.methods.base import Client, Method
from fedpersonal.metrics import MAX_SCORE
from fedpersonal.privacy.budget import Budget
from fedpersonal.privacy.settings import PrivacySettings, Unit
from fedpersonal.privacy.sums import PrivateSums
from fedpersonal.schema import Schema, UserInfo

MIN_MESSAGE_BYTES = 2**12
MIN_SAMPLED_USERS = 100
# Where shared tensors have learned from validation rows too, this names them as they were before.
UNREFITTED = "unrefitted:"
# Before the name of a task whose results are summed.
COHORT = "sum of "
# Under an epsilon, a user's rows are fetched from this entry of its store, and from nowhere else.
NOISED_ROWS = "noised rows"
# In a payload, the seed of a simulation's noise. A real node drops it.
NOISE_SEED = "noise seed"

Reason = Annotated[str, AfterValidator(one_line)]
Score = Annotated[float, Field(gt=-MAX_SCORE, lt=MAX_SCORE)]
F = TypeVar("F", bound=Callable[..., Any])


class Skip(Exception):
    """Raised in a task: this user has nothing to give, for the reason stated. It is no failure."""


class Call(NamedTuple):
    """A task for one user. Several calls may share a `payload`, which then travels once.

    `reply_bytes` is what to leave room for. `check` raises if the reply's tensors are unfit.
    """

    user: str
    payload: Tensors | None = None
    reply_bytes: int = 0
    check: Callable[[Tensors], object] | None = None


class Result(BaseModel):
    """What became of one call. `error` says why it failed, and `note` why it did less than asked.

    A user who trained has a `weight`. `scores` are by epochs and metric, on `examples` rows.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    error: Reason = ""
    note: Reason = ""
    weight: Annotated[float, Field(gt=0)] | None = None
    loss: Score | None = None
    flops: Annotated[int, Field(ge=0, lt=2**56)] = 0
    stacked: bool = False
    examples: int = 0
    scores: dict[int, dict[str, Score]] = Field(default_factory=dict)
    tensors: dict[str, Tensor] = Field(default_factory=dict, exclude=True)


@dataclass(frozen=True)
class Cohort:
    """Some users of one node, who take a step together. It is on the CPU, and has no test rows.

    `state` is as the previous `aggregate` left it for these users, and never leaves the node.
    `candidate(number)` has each one's validation outputs by that trial of a fit, or None for a
    user who has no model of it.
    """

    schema: Schema
    shared: Tensors
    train: list[Examples]
    validation: list[Examples]
    state: Tensors = field(default_factory=dict)
    candidate: Callable[[int], list[Tensors | None]] = lambda number: []
    unit: Unit | None = None


@dataclass
class UserRecord:
    """One user's line in `sharing/`. `parts` counts the deliveries that wait on its node."""

    received: int = 0
    parts: int = 0
    auc: float | None = None
    validation: float | None = None
    notes: list[str] = field(default_factory=list)
    error: str = ""


class Federation(Protocol):
    """How a method on the server reaches its users. It batches, retries and validates."""

    @property
    def schema(self) -> Schema: ...

    @property
    def seed(self) -> int: ...

    @property
    def training_users(self) -> Sequence[str]: ...

    @property
    def users(self) -> list[str]:
        """Of all roles."""

    @property
    def refits(self) -> bool:
        """Whether the final models may learn from validation rows too."""

    @property
    def budget(self) -> Budget | None:
        """The method's part of the privacy budget, in a run with an epsilon."""

    def info(self, user: str) -> UserInfo: ...

    def consents(self, user: str) -> bool:
        """Whether the user's node lets samples leave."""

    def record(self, user: str) -> UserRecord: ...

    def call(self, task: str, calls: Sequence[Call], shared: Tensors | None = None) -> list[Result]:
        """A result for each call, in order. The task sees `shared` as `client.weights`."""

    def aggregate(
        self,
        task: str,
        shared: Tensors | None = None,
        refit: bool = False,
        users: Sequence[str] | None = None,
    ) -> Tensors:
        """The sum of a `cohort_task` over all training users, or over some `users` of them.

        No user's own part leaves its node. With `refit`, validation rows count as train rows.
        It is refused in a run with an epsilon.
        """

    def private_sums(self, task: str, share: float = 1.0, steps: int = 1) -> PrivateSums:
        """Charges a `share` of the method's budget for so many noisy sums of a `bounded_task`.

        They are over all training users, and over validation rows too if the run `refits`.
        """

    def relay(self, wanted: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
        """Moves train rows, given by receiver and giver, as far as their nodes consent.

        The receiver's next task sees them as `client.borrowed`, and then they are deleted.
        """


def task(name: str, noised: bool = False) -> Callable[[F], F]:
    """Marks `function(self, client, payload) -> tensors` as one that a Federation may call.

    Torch's global generator is seeded for it from the run's seed, `name` and the user. A run with
    an epsilon calls only those that are `noised`: the budget has paid for all that they return.
    """

    def mark(function: F) -> F:
        function.__dict__.update(task=name, noised=noised)
        return function

    return mark


def cohort_task(name: str) -> Callable[[F], F]:
    """Marks `function(self, cohort) -> tensors` as one that a Federation may aggregate.

    The tensors must be sums over the cohort's users, so that it does not matter who is with whom.
    """
    return task(COHORT + name)


def bounded_task(name: str) -> Callable[[F], F]:
    """Marks `function(self, cohort)` as one for `Federation.private_sums`.

    It yields blocks with a row for each of some units, which are users or rows as `cohort.unit`
    says. A unit must come once, and its values must depend on no other unit's data. The node clips
    each to a length of 1.
    """
    return task(COHORT + name, noised=True)


class ExchangeMethod(Method):
    """`personalize` yields one model, which the user's node keeps.

    Before that the server runs `prepare` once, and `exchange` for each batch of users.
    """

    by_epochs: ClassVar[bool] = False
    # False where the validation rows are needed to stop on, so that `evaluation.refit` cannot help.
    refits: ClassVar[bool] = True
    # About how many rounds' time one user's model takes, for the progress bar.
    rounds_per_user: ClassVar[float] = 1
    # Users who go through an exchange together. It bounds the scores and samples on the server.
    users_at_once: ClassVar[int] = 10

    message_bytes: Annotated[int, Field(ge=MIN_MESSAGE_BYTES)] = 2**26
    """The most bytes in one message. A reply whose size follows the data is not counted."""

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        """The tensors that all users start from, given the first weights or the last round's."""
        return shared

    def prepare_after(self, federation: Federation, earlier: Tensors) -> Tensors:
        """In place of `prepare`, given the tensors of the method that it `starts_from`."""
        return earlier

    def exchange(self, federation: Federation, users: Sequence[str], shared: Tensors) -> None:
        """Bring these users whatever they need from the others."""

    def personalize(self, client: Client) -> Iterator[Tensors]:
        """The tensors in which the user's model differs from the shared one."""
        yield {}

    def find_task(self, name: str) -> Callable[..., Any]:
        for kind in type(self).__mro__:
            for attribute, member in vars(kind).items():
                if isfunction(member) and getattr(member, "task", None) == name:
                    found: Callable[..., Any] = getattr(self, attribute)
                    return found
        raise LookupError(f"`{self.name}` has no task {name!r}")

    @property
    def max_message_bytes(self) -> float:
        return self.message_bytes

    def validation_epochs(self, asked: list[int]) -> list[int]:
        return []

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        if self.shares_samples:
            return "it moves raw samples, which no noise on a sum hides"
        if type(self).prepare is not ExchangeMethod.prepare and not self.privacy_weight:
            return "what it gathers from the users has no bound, so no noise can hide it"
        return None

    def why_not_private(self) -> str | None:
        if self.shares_samples:
            return f"{type(self).__name__} moves raw samples, which no noise hides; use FedAvgFT"
        return "Flower's wrappers run only rounds, and this method does more; use FedAvgFT"


class CohortMethod(ExchangeMethod):
    """One that makes the models of many users at once.

    Its model must also take a user's own tensors with a first axis for the rows.
    """

    rounds_per_user: ClassVar[float] = 0.05
    users_at_once: ClassVar[int] = 1000

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        """For each user, the tensors in which its model differs from the shared one."""
        raise NotImplementedError


def is_noised(method: ExchangeMethod, name: str) -> bool:
    return bool(getattr(method.find_task(name), "noised", False))


def some_users(federation: Federation, rows: int) -> list[str]:
    """A seeded sample of the training users with about so many train rows, or all of them."""
    users = federation.training_users
    total = sum(federation.info(user).train_rows for user in users)
    count = max(len(users) * rows // max(total, 1), MIN_SAMPLED_USERS)
    return sample_cohort(users, count, federation.seed, 0)


class WarmStartMethod(ExchangeMethod):
    """One that can begin from a federated model."""

    start: SerializeAsAny[Method] | None = None
    """A federated method, by name or as a mapping, whose rounds come first. Its model then takes
    the place of the first weights. Its keys are `methods.LABEL.start.KEY`."""
    after: str | None = None
    """The label of an earlier method, whose shared model serves without more rounds."""

    @field_validator("start", mode="before")
    @classmethod
    def _parse_start(cls, given: Any) -> Method | None:
        start = None if given is None else Method.resolve(given)
        if start is not None and not start.federated:
            raise ValueError(f"`{start.name}` trains no shared model; name a federated method")
        return start

    @property
    def round_method(self) -> Method | None:
        return self.start and self.start.model_copy(update={"label": self.label})

    @property
    def starts_from(self) -> str | None:
        return self.after

    def check_rounds(self, rounds: int) -> None:
        if self.start:
            self.start.check_rounds(rounds)
