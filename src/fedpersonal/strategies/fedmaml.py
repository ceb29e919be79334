"""FedMAML: FedMeta with MAML or Meta-SGD (Chen et al. 2019)."""

import torch

from fedpersonal.config.methods import FedMAMLSettings
from fedpersonal.learning.learner import Tensors
from fedpersonal.learning.maml import LEARNED_RATE
from fedpersonal.strategies.meta_gradient import MetaGradientStrategy


class FedMAML(MetaGradientStrategy[FedMAMLSettings]):
    """Learns a start from which a few steps on a user's support set fit its query set."""

    settings_type = FedMAMLSettings

    def initial_extras(self, trainable: Tensors, latent_width: int | None) -> Tensors:
        settings = self.settings
        return {
            LEARNED_RATE + name: torch.full_like(tensor, settings.inner_rate)
            for name, tensor in trainable.items()
            if settings.learn_rates and (settings.adapt == "all" or name.startswith("classifier."))
        }
