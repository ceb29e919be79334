"""How the users' updates of a round become one."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from fedpersonal.component import Component
from fedpersonal.core.aggregation import WeightedMean
from fedpersonal.core.tensors import Tensors
from fedpersonal.registry import AGGREGATORS, Registry


class Aggregator(Component):
    """The weighted mean. A subclass replaces any of its three steps, and serves every method.

    `origin` is the update of a user who changed nothing: the shared weights where a method sends
    weights, and zeros where it sends gradients. So `update - origin` is what to clip.
    """

    registry: ClassVar[Registry] = AGGREGATORS

    def per_user(self, update: Tensors, origin: Tensors) -> Tensors:
        """On the node, before a user's update is averaged with the node's others."""
        return update

    def per_node(self, mean: Tensors, weight: float, origin: Tensors) -> Tensors:
        """On the node: what it sends, from its users' weighted mean and their total weight."""
        return mean

    def finish(
        self, updates: Sequence[Tensors], weights: Sequence[float], origin: Tensors
    ) -> Tensors:
        """On the server: the round's one update, from each node's."""
        mean = WeightedMean()
        for update, weight in zip(updates, weights, strict=True):
            mean.add(update, weight)
        return mean.result()


AnyAggregator = Annotated[
    SerializeAsAny[Aggregator],
    BeforeValidator(lambda given: Aggregator.resolve(given, "aggregator")),
]
