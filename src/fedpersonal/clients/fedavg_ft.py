"""FedAvg-FT's client: plain SGD in training, and fine-tuning of every weight to personalize."""

from collections.abc import Iterator

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import FedAvgFTSettings
from fedpersonal.learning.examples import Examples, Randomness, TrainRows
from fedpersonal.learning.learner import Tensors
from fedpersonal.learning.sgd import SGD, Outcome


class FedAvgFT(ClientMethod[FedAvgFTSettings]):
    needs_query = False

    @property
    def _reptile_steps(self) -> int | None:
        return self.settings.reptile_steps if self.settings.phase(self.round) == "reptile" else None

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        size = self.settings.batch_size
        if self._reptile_steps:
            batches = (rows.all.sample(size, generator) for _ in range(self._reptile_steps))
        else:
            epochs = range(self.settings.local_epochs)
            batches = (batch for _ in epochs for batch in rows.all.batches(size, generator))
        return SGD(self.settings.local_rate, size).steps(self.learner, weights, batches)

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        sgd = SGD(self.settings.finetune_rate, self.settings.batch_size)
        return sgd.epochs(self.learner, weights, examples, generator)

    def weight(self, rows: TrainRows) -> float:
        return 1.0 if self._reptile_steps else len(rows.all)

    def rows_per_pass(self, rows: TrainRows) -> tuple[int, int]:
        limit = self.settings.batch_size if self._reptile_steps else len(rows.all)
        return min(len(rows.all), limit), 0
