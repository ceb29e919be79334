"""kNN-Per: after the rounds of its `start`, the server only hands out the model."""

from fedpersonal.config.rivals import KNNPerSettings
from fedpersonal.strategies.personal import PersonalStrategy


class KNNPer(PersonalStrategy[KNNPerSettings]):
    pass
