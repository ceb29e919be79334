"""The interface of every method: its settings, client step, server step and personalization."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import isfunction
from itertools import repeat
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self

import torch
from pydantic import BeforeValidator, SerializeAsAny, field_validator, model_validator
from torch import Tensor

from fedpersonal.component import Component
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.network import NO_HEAD
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.registry import METHODS, Registry
from fedpersonal.schema import NetworkInfo, Role, Schema
from fedpersonal.settings import Count, Natural

MAX_LABEL_LENGTH = 60


class UserStore(Protocol):
    """Tensors that a node keeps for one user in one trial. They never leave by themselves."""

    def has(self, what: str) -> bool: ...

    def get(self, what: str) -> Tensors: ...

    def put(self, what: str, tensors: Tensors) -> None: ...


@dataclass(frozen=True)
class Client:
    """What a method sees of one user. It never holds test rows.

    `weights` is the user's own copy of the shared tensors, with its personal ones in their place.
    `learner.loss(weights, batch)` runs the network on any such tensors. Where users are stacked,
    every tensor has a first axis with a place for each of them.

    `role`, `validation` and `borrowed`, which are rows of other users, are given to an
    `ExchangeMethod` alone. `dp_sgd` is given in the rounds to one that has `dp_sgd_epochs`.
    Under an epsilon, an `ExchangeMethod` keeps its noised answers in `store`.
    """

    learner: Learner
    weights: Tensors
    rows: TrainRows
    generator: Randomness
    schema: Schema
    round: int = 0
    role: Role = Role.TRAINING
    validation: Examples | None = None
    borrowed: Examples | None = None
    dp_sgd: DPSGD | None = None
    store: UserStore | None = None


class ClientUpdate(NamedTuple):
    """New weights or a gradient, the loss on the way to it, and each user's weight in the mean."""

    tensors: Tensors
    loss: Tensor
    weight: float | Sequence[float] = 1.0


@dataclass
class Server:
    """What a method sees on the server. `state` lasts from round to round, and is checkpointed."""

    network: NetworkInfo
    seed: int
    rounds: int | None
    round: int = 0
    state: Tensors = field(default_factory=dict)
    schema: Schema | None = None
    users: int = 0  # all training users


class Method(Component):
    """A subclass declares its settings as fields, and overrides the steps that it needs.

    A round samples users, runs `client_update` for each, averages the results, and hands the mean
    to `server_update`. Afterwards `personalize` makes each user's own model.
    """

    registry: ClassVar[Registry] = METHODS

    # Whether `client_update` returns new weights. Otherwise it returns a gradient or the like.
    sends_weights: ClassVar[bool] = True
    # Whether a user needs both a support set and a query set in order to train.
    needs_query: ClassVar[bool] = False
    # Whether it runs the network's encoder and head apart.
    needs_head: ClassVar[bool] = False
    # Whether `personalize` reads the tensors that `init` adds to the network's.
    needs_extras: ClassVar[bool] = True
    # Whether rows leave their owners, which needs the consent of each real node.
    shares_samples: ClassVar[bool] = False
    # Whether a user keeps what `client_update` returns for its personal tensors.
    keeps_state: ClassVar[bool] = False
    # Whether `client_update` and `personalize` are right for a stack of users as well as for one.
    stacks: ClassVar[bool] = False
    # Whether the server's step is the plain mean, for which Flower's privacy wrappers size noise.
    only_averages: ClassVar[bool] = True
    # Whether, given `client.dp_sgd`, what it sends has learned from rows in no other way.
    uses_dp_sgd: ClassVar[bool] = False
    # Whether one round of all training users is the whole of its training.
    one_round: ClassVar[bool] = False
    # Whether `personalize` goes on epoch by epoch. An ExchangeMethod's gives one model.
    by_epochs: ClassVar[bool] = True
    # True for a method of tokens alone, and False for one that cannot read them.
    reads_tokens: ClassVar[bool | None] = None
    # Whether it is a floor: training alone, which every other method must beat.
    is_floor: ClassVar[bool] = False
    # Whether a user's model stays near the shared one as far as the user has few rows.
    shrinks: ClassVar[bool] = False
    # The settings that `fedpersonal tune` searches.
    tuned: ClassVar[tuple[str, ...]] = ()

    label: str = ""
    """What the method is called in results; by default its name. Needed to list one twice."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        """What was true of a parent's step is not assumed of the step that replaces it."""
        super().__init_subclass__(**keywords)
        if cls._replaced_since("stacks") - _STACK_SAFE:
            cls.stacks = False
        if "server_update" in cls._replaced_since("only_averages"):
            cls.only_averages = False
        if cls._replaced_since("uses_dp_sgd") & {"client_update", "train", "train_encoder"}:
            cls.uses_dp_sgd = False
        if "personal" in cls._replaced_since("keeps_state"):
            cls.keeps_state = True

    @classmethod
    def _replaced_since(cls, flag: str) -> set[str]:
        """The functions of the class that set `flag`, for which this one has others."""
        setter = next(kind for kind in cls.__mro__ if flag in vars(kind))
        functions = {name: f for kind in setter.__mro__[::-1] for name, f in vars(kind).items()}
        return {n for n, f in functions.items() if isfunction(f) and getattr(cls, n) is not f}

    # The steps

    def init(self, weights: Tensors, server: Server) -> Tensors:
        """Tensors to share beside the network's first weights, or in place of some of them."""
        return {}

    def personal(self, network: NetworkInfo) -> Collection[str]:
        """The names of the tensors, of the network or from `init`, that stay with each user."""
        return ()

    def client_update(self, client: Client) -> ClientUpdate:
        """One sampled user's work in a round. A method that lacks it has no rounds."""
        raise NotImplementedError(f"`{self.name}` has no rounds")

    def server_update(self, weights: Tensors, mean: Tensors, server: Server) -> Tensors:
        """New values for the shared `weights`, from the mean of the users' updates."""
        return mean

    def personalize(self, client: Client) -> Iterator[Tensors]:
        """The user's own weights after each further epoch on `client.rows.all`."""
        return repeat(self.personal_model(client))

    def personal_model(self, client: Client) -> Tensors:
        """The user's weights before any such epoch."""
        return client.weights

    # What the framework asks of a method. Few need to override any of it.

    @property
    def architecture(self) -> dict[str, Any]:
        """Where a user's model is more than the network, the arguments that say how it is built.

        One with a `name` takes the network's place; see `models.factory`.
        """
        return {}

    @property
    def uses_network(self) -> bool:
        return "name" not in self.architecture

    @property
    def can_stack(self) -> bool:
        return self.stacks and not self.architecture

    @property
    def max_message_bytes(self) -> float:
        return math.inf

    @property
    def federated(self) -> bool:
        return type(self).client_update is not Method.client_update

    @property
    def round_method(self) -> "Method | None":
        """The method whose rounds are run."""
        return self if self.federated else None

    def rounds_of(self, asked: int) -> int:
        """How many of the rounds that an experiment asks for it runs."""
        method = self.round_method
        return 0 if method is None else 1 if method.one_round else asked

    @property
    def starts_from(self) -> str | None:
        """The label of an earlier method, whose shared model stands in for the first weights."""
        return None

    def can_start_from(self, earlier: "Method") -> bool:
        return earlier.federated

    def validation_epochs(self, asked: list[int]) -> list[int]:
        """The epochs whose mean score chooses the round. Models are saved after the largest."""
        return [epochs for epochs in asked if epochs > 0] or asked

    def rows_per_pass(self, rows: TrainRows, server_round: int) -> tuple[int, int]:
        """How many support and query rows an update works on. Its FLOPs are affine in both."""
        return rows.support_size, len(rows.all) - rows.support_size

    def phase(self, server_round: int) -> str:
        """Rounds of one phase have the same update rule."""
        return self.name

    def first_state(self, shared: Tensors) -> Tensors:
        """What a user starts with beside the shared tensors, if it `keeps_state` of other names."""
        return {}

    def origin(self, shared: Tensors, buffers: Collection[str]) -> Tensors:
        """The update of a user who changed nothing."""
        if self.sends_weights:
            return shared
        return {name: t if name in buffers else torch.zeros_like(t) for name, t in shared.items()}

    def check_network(self, network: NetworkInfo) -> None:
        for method in filter(None, (self, self.round_method)):
            if method.needs_head and not network.head:
                raise BadInputError(f"`{self.label}` needs {NO_HEAD}")

    def check_rounds(self, rounds: int) -> None:
        """Raise ValueError if these settings do not fit a run of this length."""

    def check_users(self, training_users: Sequence[str]) -> None:
        """Raise BadInputError if these settings name a user who is not there."""

    @property
    def privacy_weight(self) -> float:
        """Its claim on a run's privacy budget, beside other methods'. 0 if it sends nothing."""
        return float(self.round_method is not None)

    @property
    def rounds_share(self) -> float:
        """How much of its own budget the rounds get."""
        return 1.0

    @property
    def first_clip_norm(self) -> float:
        """Where the clipping norm starts. Too small a guess costs a few rounds, and too large a
        one leaves its noise in the model. A run of one round keeps it."""
        return 0.1

    @property
    def dp_sgd_epochs(self) -> int | None:
        """With `uses_dp_sgd`, how often a round goes over a user's rows."""
        return None

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        """Why it cannot run with `privacy.epsilon`. Rounds always can, whatever they send."""
        return None

    def check_secure_sums(self, privacy: PrivacySettings) -> None:
        if privacy.secure_sums and self.shares_samples:
            raise BadInputError(
                f"`{self.label}` cannot run with `privacy.secure_sums`: it moves samples from user "
                "to user through the server, and those are no sum"
            )

    def why_not_private(self) -> str | None:
        """Flower's wrappers clip `reply - weights`, and size their noise for the plain mean."""
        if not self.sends_weights:
            return f"the replies of {type(self).__name__} are gradients, not weights; use FedAvgFT"
        return None if self.only_averages else "its server does more than take the mean"

    @field_validator("label")
    @classmethod
    def _check_label(cls, label: str) -> str:
        if not _is_label(label):
            raise ValueError(
                f"must be one line of at most {MAX_LABEL_LENGTH} characters "
                f"that starts with a letter or digit, but it is {label!r:.80}"
            )
        return label

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if not self.sends_weights and type(self).server_update is Method.server_update:
            raise ValueError("its updates are not weights, so it needs a `server_update`")
        return self

    @model_validator(mode="after")
    def _label_by_name(self) -> Self:
        usual = self.name if _is_label(self.name) else type(self).__name__.lstrip("_")
        self.__dict__["label"] = self.label or usual
        return self


# The functions that never see a stack's tensors.
_STACK_SAFE = {*vars(Method), "regularizer"} - {"client_update", "personalize", "personal_model"}


def _is_label(text: str) -> bool:
    # A spreadsheet would run one that starts with = + - or @.
    return text[:1].isalnum() and text.isprintable() and len(text) <= MAX_LABEL_LENGTH


class SGDMethod(Method):
    """A method whose users take steps of SGD."""

    batch_size: Count = 20
    """The rows in one step."""
    epochs: Natural | None = None
    """The personalization epochs at which the method is validated and saved. By default they are
    those of `evaluation.epochs`."""

    def validation_epochs(self, asked: list[int]) -> list[int]:
        return super().validation_epochs(asked) if self.epochs is None else [self.epochs]


AnyMethod = Annotated[SerializeAsAny[Method], BeforeValidator(lambda given: Method.resolve(given))]
