"""Methods in which only the encoder is averaged. The classifier that goes out is the first one."""

import torch
from torch import nn

from fedpersonal.config.rivals import FedBABUSettings, FedPerSettings, FedRepSettings
from fedpersonal.core.learner import Tensors
from fedpersonal.core.seeding import derive_seed
from fedpersonal.strategies.averaging import AveragingStrategy


class FedPer(AveragingStrategy[FedPerSettings]):
    settings_type = FedPerSettings


class FedRep(AveragingStrategy[FedRepSettings]):
    settings_type = FedRepSettings


class FedBABU(AveragingStrategy[FedBABUSettings]):
    settings_type = FedBABUSettings

    def shared_tensors(self, weights: Tensors) -> Tensors:
        """No gradient passes a fixed layer of zeros, so it gets the paper's orthogonal rows."""
        generator = torch.Generator().manual_seed(derive_seed(self.schedule.seed, "fixed head"))
        drawn = {
            name: nn.init.orthogonal_(torch.empty_like(tensor), generator=generator)
            for name, tensor in sorted(weights.items())
            if not self.settings.uploads(name) and tensor.dim() == 2 and not tensor.any()
        }
        return super().shared_tensors(weights | drawn)
