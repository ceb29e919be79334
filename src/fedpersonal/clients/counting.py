"""`ngram`: a user keeps its own counts, and adds the pool's when it predicts."""

from torch import nn

from fedpersonal.clients.alone import PersonalMethod
from fedpersonal.config.personal import NGramSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors
from fedpersonal.core.ngram import NGram
from fedpersonal.models.networks import ngram


class Counting(PersonalMethod[NGramSettings]):
    def _empty(self) -> NGram:
        device = next(self._template.parameters()).device
        return ngram(self.schema, order=self.settings.order, smoothing=self.settings.smoothing).to(
            device
        )

    def _counted(self, rows: Examples, weight: float) -> Tensors:
        model = self._empty()
        model.count(rows, weight)
        return model.state_dict()

    def pool(self, shared: Tensors, rows: Examples) -> Tensors:
        return self._counted(rows, self.settings.pooled_weight)

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        return self._counted(own, 1.0)

    def model(self, shared: Tensors, kept: Tensors) -> nn.Module:
        model = self._empty()
        for table in filter(None, (shared, kept)):
            model.add(**table)
        return model
