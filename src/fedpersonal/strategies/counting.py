"""`ngram`: counts from the pool, if it has any weight, to which each user adds its own."""

from fedpersonal.config.personal import NGramSettings
from fedpersonal.strategies.pooled import Pooled


class Counting(Pooled):
    settings: NGramSettings

    def prepare(self) -> None:
        if self.settings.shares_samples:
            super().prepare()
