"""FedProx (Li et al. 2020), as an example of a method of your own.

Copy this file to mine.py, and run it from the same folder:

    fedpersonal run --set 'methods=[{name: "mine:FedProx", mu: 0.1}, fedavg-ft]'
"""

from pydantic import Field
from torch import Tensor

from fedpersonal.methods import FedAvgFT


class FedProx(FedAvgFT):
    """FedAvg, in which each user's loss has the term mu / 2 * |w - shared|^2."""

    tuned = ("mu", "local_rate", "finetune_rate")

    mu: float = Field(default=0.01, ge=0)

    def regularizer(self, weights: dict[str, Tensor], shared: dict[str, Tensor]) -> Tensor:
        distance = sum((weights[name] - shared[name]).square().sum() for name in weights)
        return self.mu / 2 * distance
