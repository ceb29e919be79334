"""`pl`: each user on its own rows, with the same trainer and steps as those who borrow."""

from fedpersonal.config.personal import AloneSettings
from fedpersonal.strategies.personal import PersonalStrategy


class Alone(PersonalStrategy[AloneSettings]):
    pass
