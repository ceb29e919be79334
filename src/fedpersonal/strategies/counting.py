"""`ngram`: counts from the pool, if it has any weight, to which each user adds its own."""

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedpersonal.config.personal import NGramSettings
from fedpersonal.learning.learner import Tensors
from fedpersonal.strategies.personal import PersonalStrategy
from fedpersonal.strategies.pooled import Pooled
from fedpersonal.strategies.roster import Roster


class Counting(Pooled):
    settings: NGramSettings

    def begin(
        self, grid: Grid, roster: Roster, config: ConfigRecord, weights: Tensors, timeout: float
    ) -> None:
        begin = Pooled.begin if self.settings.pooled_weight else PersonalStrategy.begin
        begin(self, grid, roster, config, {}, timeout)
