"""FedAvg, then fine-tuning (Jiang et al. 2019)."""

from fedpersonal.config.methods import FedAvgFTSettings
from fedpersonal.learning.aggregation import ServerOptimizer
from fedpersonal.learning.learner import Tensors
from fedpersonal.strategies.base import PersonalizedStrategy


class FedAvgFT(PersonalizedStrategy[FedAvgFTSettings]):
    """w <- w + server_rate * (mean of the users' weights, weighted by examples - w).

    The rounds after `reptile_after` are Reptile's: every user takes the same number of steps and
    counts the same, and the server gives w - mean to Adam.
    """

    settings_type = FedAvgFTSettings

    def make_optimizer(self) -> ServerOptimizer | None:
        rate = self.settings.reptile_rate
        return ServerOptimizer("adam", rate) if rate else None

    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        if self.optimizer and self.settings.phase(server_round) == "reptile":
            return self.optimizer.step(current, {name: current[name] - mean[name] for name in mean})
        return {name: current[name].lerp(mean[name], self.settings.server_rate) for name in mean}
