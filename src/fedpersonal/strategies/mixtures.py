"""After the rounds of their `start`, these servers only hand out the model."""

from fedpersonal.config.rivals import KNNPerSettings, NGramMixSettings
from fedpersonal.strategies.personal import PersonalStrategy


class KNNPer(PersonalStrategy[KNNPerSettings]):
    pass


class NGramMix(PersonalStrategy[NGramMixSettings]):
    pass
