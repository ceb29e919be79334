"""AFML's client: a noisy, shifted encoder under a classifier that adapts."""

from collections.abc import Iterator

from fedpersonal.clients.method import ClientMethod
from fedpersonal.config.methods import AFMLSettings
from fedpersonal.core.afml import AFMLObjective, shift_encoder
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Tensors, as_leaves, gradient
from fedpersonal.core.maml import InnerLoop, head_only_epochs
from fedpersonal.core.sgd import SGD, Outcome


class AFML(ClientMethod[AFMLSettings]):
    def update(self, weights: Tensors, rows: TrainRows, generator: Randomness) -> Outcome:
        settings, learner = self.settings, self.learner
        names = [name for name in weights if name not in learner.buffers]
        shifted = shift_encoder(learner, weights, (rows.support, rows.query), settings.shift_rate)
        # The shift is a constant, so the gradient at mu_c is the gradient for mu.
        shifted = as_leaves(shifted, names)
        sgd = SGD(settings.inner_rate, settings.batch_size, "exact")
        objective = AFMLObjective(
            InnerLoop(sgd, settings.loss_after_epochs),
            settings.latent_kl_weight,
            settings.weight_kl_weight,
            settings.kl_reduction,
            settings.noise,
        )
        total, query_loss = objective(learner, shifted, rows, generator)
        slope = gradient(total, shifted, names)
        return Outcome(learner.clipped(slope, settings.clip_norm), query_loss)

    def personalize(
        self, weights: Tensors, examples: Examples, generator: Randomness
    ) -> Iterator[Tensors]:
        settings = self.settings
        shifted = shift_encoder(self.learner, weights, [examples], settings.shift_rate)
        sgd = SGD(settings.inner_rate, settings.batch_size)
        return head_only_epochs(sgd, self.learner, shifted, examples, generator)
