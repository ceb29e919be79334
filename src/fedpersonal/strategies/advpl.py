"""AdvPL: adversarial personalized learning."""

from typing import Any

from fedpersonal.strategies.borrowing import Borrowing


class AdvPL(Borrowing):
    """Each user borrows samples that its GAN's discriminator takes for its own, and trains on
    them with an adversary that makes the two sets' features alike.

    Raw samples leave their owners, so a node takes part only if its own config allows it.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{"name": "advpl"} | settings)
