"""FedPer-Meta, which is Per-FedAvg (Fallah et al. 2020) and unrelated to FedPer."""

from fedpersonal.config.methods import FedPerMetaSettings
from fedpersonal.learning.learner import Tensors
from fedpersonal.strategies.base import PersonalizedStrategy


class FedPerMeta(PersonalizedStrategy[FedPerMetaSettings]):
    """w <- the unweighted mean of the users' weights after their local meta-steps."""

    settings_type = FedPerMetaSettings

    def step(self, server_round: int, current: Tensors, mean: Tensors) -> Tensors:
        return mean

    def why_not_private(self) -> str | None:
        return None
