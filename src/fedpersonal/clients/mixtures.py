"""Users who train nothing, and mix the shared network with what they remember of their rows."""

from torch import nn

from fedpersonal.clients.alone import PersonalMethod
from fedpersonal.config.rivals import KNNPerSettings, NGramMixSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors
from fedpersonal.core.memory import Remembering
from fedpersonal.core.ngram import Mixture
from fedpersonal.errors import BadInputError
from fedpersonal.models.networks import mixture
from fedpersonal.schema import Task


class KNNPer(PersonalMethod[KNNPerSettings]):
    def _empty(self, shared: Tensors) -> Remembering:
        if self.schema.task is Task.REGRESSION:
            raise BadInputError("`knn-per` votes on classes, and regression has none")
        network, settings = super().model(shared, {}), self.settings
        device = next(network.parameters()).device
        return Remembering(network, settings.nearest, settings.bandwidth).to(device)

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        model = self._empty(shared)
        model.remember(own, validation)
        return dict(model.named_buffers(recurse=False))

    def model(self, shared: Tensors, kept: Tensors) -> nn.Module:
        model = self._empty(shared)
        model.load_state_dict(model.state_dict() | kept)
        return model


class NGramMix(PersonalMethod[NGramMixSettings]):
    def model(self, shared: Tensors, kept: Tensors) -> Mixture:
        network, settings = super().model(shared, {}), self.settings
        model = mixture(
            self.schema, network, settings.order, settings.smoothing, settings.network_share
        )
        if kept:
            model.counts.load_state_dict(kept)
        return model.to(next(network.parameters()).device)

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        counts = self.model(shared, {}).counts
        counts.count(own)
        return counts.state_dict()
