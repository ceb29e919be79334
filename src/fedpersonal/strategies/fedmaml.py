"""FedMAML: FedMeta with MAML or Meta-SGD (Chen et al. 2019)."""

from typing import ClassVar

import torch
from flwr.app import ArrayRecord
from flwr.serverapp import Grid

from fedpersonal.config.methods import FedMAMLSettings, MAMLSettings
from fedpersonal.core.learner import Tensors
from fedpersonal.core.maml import LEARNED_RATE
from fedpersonal.errors import BadInputError
from fedpersonal.strategies.meta_gradient import MetaGradientStrategy


class FedMAML(MetaGradientStrategy[MAMLSettings]):
    """Learns a start from which a few steps on a user's support set fit its query set."""

    settings_type: ClassVar[type[MAMLSettings]] = FedMAMLSettings

    def personalize(
        self, grid: Grid, arrays: ArrayRecord, timeout: float = 3600
    ) -> dict[str, float]:
        if self.settings.learn_rates and not self.last_round:
            raise BadInputError(
                "the learned rates are not in the arrays; use the strategy that trained"
            )
        return super().personalize(grid, arrays, timeout)

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        settings = self.settings
        return {
            LEARNED_RATE + name: torch.full_like(tensor, settings.inner_rate)
            for name, tensor in trainable.items()
            if settings.learn_rates and (settings.adapt == "all" or name.startswith("classifier."))
        }
