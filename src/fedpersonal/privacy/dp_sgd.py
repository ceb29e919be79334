"""DP-SGD (Abadi et al. 2016): gradients from a Poisson sample of rows, each clipped, plus noise."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Learner
from fedpersonal.core.stacks import stack_weights
from fedpersonal.core.tensors import Tensors, as_leaves, descend, gradient, summed
from fedpersonal.privacy.clipping import COUNT_SHARE, UNDER, Clip
from fedpersonal.privacy.noise import Noise

COUNT, NORM = "privacy/rows", "privacy/log of the norm"
# Of the rows' gradients that are in memory together.
VALUES_AT_ONCE = 2**23

Loss = Callable[[Tensors, Examples], Tensor]


class DPSGD:
    """Gives `steps` gradients and no more. The number of rows is a secret too, so each row also
    adds to a noisy count, by which the sum is divided."""

    def __init__(
        self, noise_multiplier: float, sampling_rate: float, steps: int, clip: Clip, noise: Noise
    ) -> None:
        self.noise_multiplier, self.sampling_rate = noise_multiplier, sampling_rate
        self.steps, self.clip, self._noise = steps, replace(clip, spare=COUNT_SHARE), noise
        self.taken, self._counted, self._vectorized = 0, 0.0, True

    @property
    def batch_size(self) -> float:
        """The mean noisy count so far. It is kept above the noise, which would blow up a step."""
        mean = self._counted / max(self.taken, 1)
        return max(mean, self.noise_multiplier / math.sqrt(COUNT_SHARE), 1)

    @property
    def rows(self) -> float:
        """A private estimate."""
        return self.batch_size / self.sampling_rate

    def figures(self, device: torch.device) -> Tensors:
        """What the server averages beside the weights."""
        return {NORM: torch.tensor(math.log(self.clip.norm), device=device)}

    def gradient(
        self, loss: Loss, weights: Tensors, names: Iterable[str], rows: Examples
    ) -> Tensors:
        """Of the mean loss. `loss` gets one row at a time, and may use no other private value."""
        if self.taken == self.steps:
            raise RuntimeError(f"DP-SGD is paid for {self.steps} steps, and no more")
        batch = rows[self._noise.sample(len(rows), self.sampling_rate)]
        # With dropout from a known seed, one more row would change the masks of all after it.
        torch.manual_seed(self._noise.seed())
        total = self.clipped_sum(loss, weights, tuple(names), batch)
        total = self._noise.added(total, self.noise_multiplier)
        self.taken += 1
        self._counted += float(total.pop(COUNT)) / math.sqrt(COUNT_SHARE)
        size, clip = self.batch_size, self.clip
        if clip.adapts:
            under, deviation = float(total.pop(UNDER)) / size, self.noise_multiplier / size
            self.clip = replace(clip, norm=clip.next_norm(under, deviation, self.taken))
        return {name: tensor * (clip.scale / size) for name, tensor in total.items()}

    def train(
        self,
        learner: Learner,
        weights: Tensors,
        rows: Examples,
        rate: float | Tensors,
        penalty: Callable[[Tensors], Tensor] | None = None,
    ) -> Tensors:
        """All the steps. A `penalty` reads no row, so its gradient needs no noise."""
        names, buffers = learner.trainable, learner.network.buffers

        def loss(own: Tensors, row: Examples) -> Tensor:
            """What a row writes into a buffer would reach other rows' gradients unclipped."""
            return learner.loss(own | {name: own[name].clone() for name in buffers}, row)

        for _ in range(self.steps):
            moved = descend(weights, self.gradient(loss, weights, names, rows), rate)
            if penalty:
                moved = descend(moved, gradient(penalty(weights), weights, names), rate)
            weights = as_leaves(moved, names)
        return weights

    def clipped_sum(
        self, loss: Loss, weights: Tensors, names: Sequence[str], batch: Examples
    ) -> Tensors:
        """Before any noise. One row moves it by a length of 1 at most."""
        zeros = {name: torch.zeros_like(weights[name]) for name in names}
        total = {name: t * 0 for name, t in self.clip.contribution(zeros).items()}
        size = max(VALUES_AT_ONCE // max(sum(map(torch.numel, zeros.values())), 1), 1)
        for at in range(0, len(batch) if names else 0, size):
            each = self._row_gradients(loss, weights, names, batch[at : at + size])
            # A row that raised the alarm with a NaN would be known to be there.
            each = {name: tensor.nan_to_num(0, 0, 0) for name, tensor in each.items()}
            clipped = torch.vmap(self.clip.contribution)(each)
            total = summed([total, {name: tensor.sum(0) for name, tensor in clipped.items()}])
        return total | {COUNT: torch.tensor(len(batch) * math.sqrt(COUNT_SHARE))}

    def _row_gradients(
        self, loss: Loss, weights: Tensors, names: Sequence[str], batch: Examples
    ) -> Tensors:
        def of_row(own: Tensors, inputs: Tensor, targets: Tensor) -> Tensor:
            return loss(weights | own, Examples(inputs[None], targets[None]))

        trained = {name: weights[name] for name in names}
        if self._vectorized:
            stack = as_leaves(stack_weights(trained, len(batch)), names)
            try:
                each = torch.vmap(of_row, randomness="different")
                return gradient(each(stack, batch.inputs, batch.targets), stack, names)
            except RuntimeError:  # vmap has no rule for some layers, such as recurrent ones
                self._vectorized = False
        own, rows = as_leaves(trained, names), zip(batch.inputs, batch.targets, strict=True)
        found = [gradient(of_row(own, *row), own, names) for row in rows]
        return {name: torch.stack([each[name] for each in found]) for name in names}
