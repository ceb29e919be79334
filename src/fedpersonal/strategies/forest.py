"""`forest`: nothing is shared."""

from fedpersonal.config.personal import ForestSettings
from fedpersonal.strategies.personal import PersonalStrategy


class Planting(PersonalStrategy[ForestSettings]):
    pass
