"""The server of methods that need only the mean of their users' weights."""

from typing import TypeVar

from fedpersonal.config.methods import MethodSettings
from fedpersonal.core.learner import Tensors
from fedpersonal.strategies.base import PersonalizedStrategy

S = TypeVar("S", bound=MethodSettings)


class AveragingStrategy(PersonalizedStrategy[S]):
    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        return mean
