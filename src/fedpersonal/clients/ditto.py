"""Ditto (Li et al. 2021): FedAvg, and beside it a personal v on L(v) + pull / 2 * |v - w|^2."""

from collections.abc import Iterator
from itertools import islice

from fedpersonal.clients.fedavg_ft import Averaging
from fedpersonal.config.rivals import OWN, DittoSettings
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Tensors, as_leaves, descend, under_prefix, with_prefix
from fedpersonal.core.sgd import Outcome


class Ditto(Averaging[DittoSettings]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        # Copied first, because training changes buffers in place.
        start = self.learner.working_copy(weights)
        trained, loss = super().update(weights, rows, generator)
        for own in islice(
            self.personalize(start, rows.all, generator), self.settings.personal_epochs
        ):
            trained = trained | with_prefix(OWN, own)
        return Outcome(trained, loss)

    def own_model(self, weights: Tensors) -> Tensors:
        own = weights | under_prefix(OWN, weights)
        return self.learner.working_copy({name: own[name] for name in self.learner.names})

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        own, sgd, names = self.own_model(weights), self.finetuning, self.learner.trainable
        while True:
            for batch in examples.batches(sgd.batch_size, generator):
                away = {name: (own[name] - weights[name]).detach() for name in names}
                moved, _ = sgd.step(self.learner, own, batch)
                own = as_leaves(
                    descend(moved, away, self.settings.finetune_rate * self.settings.pull), names
                )
            yield own
