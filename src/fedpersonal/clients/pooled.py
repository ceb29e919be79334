"""`global` and `global-ft`: one model from the pooled rows, then perhaps each user's tuning."""

from fedpersonal.clients.alone import Trained
from fedpersonal.config.personal import GlobalSettings, TunedGlobalSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors


class Pooled(Trained[GlobalSettings]):
    def pool(self, shared: Tensors, rows: Examples) -> Tensors:
        network = self.model(shared, {})
        self.trainer(network, rows[:0]).train(rows, self.settings.pooled_steps, self.settings.rate)
        return network.state_dict()

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        settings = self.settings
        if not isinstance(settings, TunedGlobalSettings):
            return {}
        network = self.model(shared, {})
        self.trainer(network, validation).train(own, settings.closing_steps, settings.closing_rate)
        return network.state_dict()
