"""No federation: each user trains the initial network on its own rows."""

from collections.abc import Iterator

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import LocalSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Tensors
from fedpersonal.core.sgd import SGD, Outcome


class Local(ClientMethod[LocalSettings]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        raise ValueError("`local` shares no update")

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        sgd = SGD(self.settings.rate, self.settings.batch_size)
        return sgd.epochs(self.learner, weights, examples, generator)
