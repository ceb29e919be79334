"""No federation: each user trains the network on its own rows."""

from collections.abc import Iterator
from typing import ClassVar

from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client, SGDMethod
from fedpersonal.settings import Count, Positive


class Local(SGDMethod):
    """Each user trains the network on its own rows alone. It is a floor for the other methods."""

    stacks: ClassVar[bool] = True
    is_floor: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("rate", "epochs")

    epochs: Count = 50
    """Each user's epochs of SGD."""
    rate: Positive = 0.1
    """Their learning rate."""
    after: str | None = None
    """The label of an earlier method, whose shared model takes the place of the first weights."""

    @property
    def starts_from(self) -> str | None:
        return self.after

    def personalize(self, client: Client) -> Iterator[Tensors]:
        sgd = SGD(self.rate, self.batch_size)
        return sgd.epochs(client.learner, client.weights, client.rows.all, client.generator)
