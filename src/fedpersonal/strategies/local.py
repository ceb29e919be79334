"""No federation: the floor of every comparison."""

from fedpersonal.config.methods import LocalSettings
from fedpersonal.core.learner import Tensors
from fedpersonal.strategies.base import PersonalizedStrategy


class Local(PersonalizedStrategy[LocalSettings]):
    """Runs no rounds. It only hands out the initial weights, to be scored like any other."""

    settings_type = LocalSettings

    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        return current
