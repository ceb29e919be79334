"""FedMAML's client: adapt on the support set, and send the query loss's gradient."""

from collections.abc import Iterator

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import FedMAMLSettings
from fedpersonal.learning.examples import Examples, Randomness, TrainRows
from fedpersonal.learning.learner import Tensors, as_leaves, gradient, under_prefix
from fedpersonal.learning.maml import LEARNED_RATE, InnerLoop, head_only_epochs
from fedpersonal.learning.sgd import SGD, Order, Outcome


class FedMAML(ClientMethod[FedMAMLSettings]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        rates = [name for name in weights if name.startswith(LEARNED_RATE)]
        weights = as_leaves(weights, rates)
        inner = InnerLoop(self._sgd(weights, self.settings.order), self.settings.loss_after_epochs)
        objective = inner.head_only_loss if self.settings.adapt == "head" else inner.loss
        loss = objective(self.learner, weights, rows, generator)
        slope = gradient(loss, weights, [*self.learner.trainable, *rates])
        return Outcome(self.learner.clipped(slope, self.settings.clip_norm), loss.detach())

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        sgd = self._sgd(weights, "plain")
        if self.settings.adapt == "head":
            return head_only_epochs(sgd, self.learner, weights, examples, generator)
        return sgd.epochs(self.learner, weights, examples, generator)

    def _sgd(self, weights: Tensors, order: Order) -> SGD:
        learned = under_prefix(LEARNED_RATE, weights)
        return SGD(learned or self.settings.inner_rate, self.settings.batch_size, order)
