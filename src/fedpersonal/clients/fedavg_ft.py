"""FedAvg-FT's client: plain SGD in training, and fine-tuning of every weight to personalize."""

from collections.abc import Iterator
from typing import TypeVar

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import AveragingSettings, FedAvgFTSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner, Tensors
from fedpersonal.core.sgd import SGD, Outcome

S = TypeVar("S", bound=AveragingSettings)


class Averaging(ClientMethod[S]):
    needs_query = False

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        return self.train(self.learner, weights, rows.all, self.settings.local_epochs, generator)

    def train(
        self, learner: Learner, weights: Tensors, rows: Examples, epochs: int, generator: Randomness
    ) -> Outcome:
        size = self.settings.batch_size
        batches = (batch for _ in range(epochs) for batch in rows.batches(size, generator))
        return SGD(self.settings.local_rate, size).steps(learner, weights, batches)

    @property
    def finetuning(self) -> SGD:
        return SGD(self.settings.finetune_rate, self.settings.batch_size)

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        return self.finetuning.epochs(self.learner, weights, examples, generator)

    def weight(self, rows: TrainRows) -> float:
        return len(rows.all)

    def rows_per_pass(self, rows: TrainRows) -> tuple[int, int]:
        return len(rows.all), 0


class FedAvgFT(Averaging[FedAvgFTSettings]):
    @property
    def _reptile_steps(self) -> int | None:
        return self.settings.reptile_steps if self.settings.phase(self.round) == "reptile" else None

    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        if not self._reptile_steps:
            return super().update(weights, rows, generator)
        size = self.settings.batch_size
        batches = (rows.all.sample(size, generator) for _ in range(self._reptile_steps))
        return SGD(self.settings.local_rate, size).steps(self.learner, weights, batches)

    def weight(self, rows: TrainRows) -> float:
        return 1.0 if self._reptile_steps else len(rows.all)

    def rows_per_pass(self, rows: TrainRows) -> tuple[int, int]:
        limit = self.settings.batch_size if self._reptile_steps else len(rows.all)
        return min(len(rows.all), limit), 0
