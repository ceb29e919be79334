"""The server of every method whose users reply with a meta-gradient."""

from typing import TypeVar

from fedpersonal.config.methods import MetaGradientSettings
from fedpersonal.core.aggregation import ServerOptimizer
from fedpersonal.core.learner import Tensors
from fedpersonal.strategies.base import PersonalizedStrategy

S = TypeVar("S", bound=MetaGradientSettings)


class MetaGradientStrategy(PersonalizedStrategy[S]):
    """One step of SGD or Adam on the unweighted mean of the users' gradients."""

    optimizer: ServerOptimizer

    def make_optimizer(self) -> ServerOptimizer:
        return ServerOptimizer(self.settings.server_optimizer, self.settings.server_rate)

    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        if self.settings.server_decay and self.total_rounds:
            left = 1 - (server_round - 1) / self.total_rounds
            self.optimizer.rate = self.settings.server_rate * left
        return self.optimizer.step(current, mean)
