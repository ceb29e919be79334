"""What a method's client half provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Generic, Self, TypeVar

from fedpersonal.config.methods import MethodSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner, Tensors
from fedpersonal.core.sgd import Outcome

S = TypeVar("S", bound=MethodSettings)


class ClientMethod(ABC, Generic[S]):
    """One round's view of a method. `weights` is a working copy, for one user or a stack."""

    needs_query: ClassVar[bool] = True

    def __init__(self, settings: S, learner: Learner, server_round: int) -> None:
        self.settings, self.learner, self.round = settings, learner, server_round

    @abstractmethod
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        """What the user sends for each trained tensor: its new value or its gradient."""

    @abstractmethod
    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        """The user's own weights after each further epoch."""

    def own_model(self, weights: Tensors) -> Tensors:
        """The user's weights before any further epoch, from the shared ones and its state."""
        return weights

    def weight(self, rows: TrainRows) -> float:
        """The user's weight in the server's mean."""
        return 1.0

    def rows_per_pass(self, rows: TrainRows) -> tuple[int, int]:
        """How many support and query rows `update` works on. Its FLOPs are affine in both."""
        return rows.support_size, len(rows.all) - rows.support_size

    def with_batch_size(self, batch_size: int) -> Self:
        settings = self.settings.model_copy(update={"batch_size": batch_size})
        return type(self)(settings, self.learner, self.round)
