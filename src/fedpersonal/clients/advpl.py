"""AdvPL's client: borrowing by the GAN's scores, and training against D2."""

from fedpersonal.clients.borrowing import Borrowing
from fedpersonal.config.personal import AdvPLSettings
from fedpersonal.core.personal import Adversary


class AdvPL(Borrowing[AdvPLSettings]):
    @property
    def adversary(self) -> Adversary:
        settings = self.settings
        return Adversary(settings.adversary_weight, settings.adversary, settings.importance)
