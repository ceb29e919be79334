"""`global` and `global-ft`: one model from the pooled rows, then perhaps each user's tuning."""

from torch import nn

from fedpersonal.clients.alone import PersonalMethod
from fedpersonal.config.personal import GlobalSettings, TunedGlobalSettings
from fedpersonal.learning.examples import Examples
from fedpersonal.learning.learner import Tensors
from fedpersonal.learning.personal import PersonalTrainer, Recipe


class Pooled(PersonalMethod[GlobalSettings]):
    def _trainer(self, network: nn.Module, validation: Examples) -> PersonalTrainer:
        recipe = Recipe(self.settings.batch_size, self.settings.dropout)
        return PersonalTrainer(network, self.schema, recipe, validation)

    def pool(self, shared: Tensors, rows: Examples) -> Tensors:
        network = self.model(shared, {})
        self._trainer(network, rows[:0]).train(rows, self.settings.pooled_steps, self.settings.rate)
        return network.state_dict()

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        settings = self.settings
        if not isinstance(settings, TunedGlobalSettings):
            return {}
        network = self.model(shared, {})
        self._trainer(network, validation).train(own, settings.closing_steps, settings.closing_rate)
        return network.state_dict()
