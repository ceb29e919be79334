"""Training one user's model on its own rows and borrowed ones (AdvPL, Equations 5 to 7).

The encoder is the paper's F, the head its C, and D2 the adversary. Each loss moves only its own:

    D2: -log D2(F(own)) - log(1 - D2(F(borrowed)))
    C:  L_C = the loss on both sets
    F:  L_C - lambda * log D2(F(borrowed))

Everything draws from torch's global generator, which is seeded for each user.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import losses
from fedpersonal.core.tensors import Tensors, all_finite, cloned
from fedpersonal.methods.advpl.autoencoders import perceptron
from fedpersonal.methods.advpl.backprop import Adam, Backprop, logistic_gradient
from fedpersonal.methods.advpl.cache import cached
from fedpersonal.methods.base import Client
from fedpersonal.schema import Schema, Task

VALIDATE_EVERY = 20


@dataclass
class Adversary:
    """D2. `weight` is lambda. In the `paper`'s form F never gets L_C, and D2 sees no label."""

    weight: float
    importance: float
    paper: bool
    _discriminator: "_Discriminator | None" = None

    def step(
        self,
        features: Tensor,
        labels: Tensor,
        own: int,
        schema: Schema,
        rate: float,
        progress: float,
    ) -> tuple[Tensor | None, Tensor]:
        """One step of D2 on a batch whose first `own` rows are the user's.

        Returns a term with the gradient of F's penalty, if any, and the borrowed rows' weights.
        """
        # Of a row with several positions, D2 sees the last.
        if features.dim() > 2:
            features = features.flatten(1, -2)[:, -1]
        if labels.dim() == 2:
            labels = labels[:, -1]
        if self._discriminator is None:
            classes = 0 if self.paper or schema.task is Task.REGRESSION else schema.outputs
            self._discriminator = _Discriminator(features, classes, rate)
        seen = features.detach()
        logits = self._discriminator.step(seen, labels, own)

        # D2's odds estimate how much likelier a row is among the user's than among the borrowed.
        odds = logits[own:, 0].clamp(-3, 3).mul_(self.importance).exp_()
        weight, penalty = self.weight * (1 if self.paper else progress), None
        if weight:
            gradient = self._discriminator.fooling_gradient(seen[own:], labels[own:])
            penalty = (features[own:] * gradient.mul_(weight)).sum()
        return penalty, odds.div_(odds.mean())


class _Discriminator:
    """Given the label, it cannot win by the two sets' different mixes of labels alone."""

    def __init__(self, features: Tensor, classes: int, rate: float) -> None:
        first = nn.Linear(features.shape[1], 100)
        # An embedding draws its weights, and a seed's later draws follow from that.
        tables = [nn.Embedding(classes, 100)] if classes else []
        self._label = [table.weight.detach().zero_().to(features) for table in tables]
        self._layers = Backprop(nn.ModuleList([first, perceptron(100, 50, 1)]).to(features))
        self._optimizer = Adam([*self._layers.weights, *self._label], rate)

    def step(self, features: Tensor, labels: Tensor, own: int) -> Tensor:
        """Returns the logits from before the step."""
        logits = self._logits(features, labels)
        deltas = self._layers.backward(logistic_gradient(logits, real=own))
        of_label = [torch.zeros_like(each).index_add_(0, labels, deltas[0]) for each in self._label]
        self._optimizer.step([*self._layers.weight_gradients(deltas), *of_label])
        return logits

    def fooling_gradient(self, features: Tensor, labels: Tensor) -> Tensor:
        """Of the mean of -log D2, by the features."""
        d_logits = logistic_gradient(self._logits(features, labels), real=len(features))
        return self._layers.input_gradient(self._layers.backward(d_logits))

    def _logits(self, features: Tensor, labels: Tensor) -> Tensor:
        return self._layers.forward(features, *(t.index_select(0, labels) for t in self._label))


class Trainer:
    """After each stage, `weights` are those that did best on the user's validation rows."""

    def __init__(self, client: Client, batch_size: int, dropout: float) -> None:
        self._learner, self._schema = client.learner, client.schema
        self._validation, self._batch_size, self._dropout = client.validation, batch_size, dropout
        self.weights = cloned({name: client.weights[name] for name in client.learner.network.names})

    def train(self, rows: Examples, steps: int, rate: float) -> None:
        batches, weights = _batches(len(rows), self._batch_size), self._leaves()

        def loss(progress: float) -> Tensor:
            batch = rows[next(batches)]
            features = dropout(self._learner.encoder(weights, batch.inputs), self._dropout)
            return self._losses(self._learner.head(weights, features), batch).mean()

        self._run(loss, steps, rate, weights)

    def train_once(self, rows: Examples, steps: int, rate: float) -> None:
        """As `train`, for a stage that other trials are likely to take too."""

        def work() -> Tensors:
            self.train(rows, steps, rate)
            return self.weights

        if steps:
            parts = [rows, self._validation] if self._validation else [rows]
            inputs = [*self.weights.values(), *(t for p in parts for t in (p.inputs, p.targets))]
            settings = "stage", steps, rate, self._batch_size, self._dropout
            self.weights = cached(self._learner.network, settings, inputs, work)

    def train_jointly(
        self,
        own: Examples,
        borrowed: Examples,
        steps: int,
        rate: float,
        own_share: float,
        adversary: Adversary | None = None,
        second_head: bool = False,
    ) -> None:
        own_size = max(round(own_share * self._batch_size), 1)
        other_size = max(self._batch_size - own_size, 1)
        mine, theirs = _batches(len(own), own_size), _batches(len(borrowed), other_size)
        sizes = [min(own_size, len(own)), min(other_size, len(borrowed))]
        rows, learner, weights = Examples.joined([own, borrowed]), self._learner, self._leaves()
        other_head = self._leaves() if second_head else {}
        paper = adversary is not None and adversary.paper
        # What each row counts for in the loss.
        counts = zip((own_share, 1 - own_share), sizes, strict=True)
        shares = torch.tensor([x / n for x, n in counts for _ in range(n)], dtype=torch.float64)
        shares = shares.to(rows.inputs.device)

        def loss(progress: float) -> Tensor:
            batch = rows[torch.cat([next(mine), next(theirs) + len(own)])]
            features, penalty = learner.encoder(weights, batch.inputs), None
            weighted = shares.to(features, copy=True)
            if adversary:
                penalty, odds = adversary.step(
                    features, batch.targets, sizes[0], self._schema, rate, progress
                )
                weighted[sizes[0] :].mul_(odds)
            parts = (features.detach() if paper else features).split(sizes)
            dropped = [dropout(part, self._dropout) for part in parts]
            if second_head:
                outputs = torch.cat(list(map(learner.head, (weights, other_head), dropped)))
            else:
                outputs = learner.head(weights, torch.cat(dropped))
            total = (self._losses(outputs, batch) * weighted).sum()
            return total if penalty is None else total + penalty

        # Undone, the paper's stage would leave a model of own rows alone under the paper's name.
        self._run(loss, steps, rate, weights, other_head, undo=not paper)

    def _leaves(self) -> Tensors:
        return self._learner.working_copy(cloned(self.weights))

    def _losses(self, outputs: Tensor, batch: Examples) -> Tensor:
        """One for each row."""
        each = losses(self._schema.task, outputs, batch.targets)
        return each.flatten(1).mean(1) if each.dim() > 1 else each

    def _run(
        self,
        loss: Callable[[float], Tensor],
        steps: int,
        rate: float,
        weights: Tensors,
        others: Tensors | None = None,
        undo: bool = True,
    ) -> None:
        """Adam on `weights` and any `others`, at a rate that falls in a line to nothing."""
        if not steps:
            return
        trained = [w for w in (*weights.values(), *(others or {}).values()) if w.requires_grad]
        optimizer = Adam(trained, rate)
        best = self._validate(weights) if undo else -math.inf
        for step in range(1, steps + 1):
            optimizer.rate = rate * (1 - (step - 1) / steps)
            optimizer.minimize(loss(step / steps))
            due = step % VALIDATE_EVERY == 0 or step == steps
            if due and (score := self._validate(weights)) >= best:
                best, self.weights = score, cloned(weights)
        if not all_finite(weights):
            raise FloatingPointError("its model is not finite; try a lower rate")

    def _validate(self, weights: Tensors) -> float:
        """Higher is better. Without validation rows, every later state counts as no worse."""
        rows, task = self._validation, self._schema.task
        if not rows:
            return 0.0
        loss = losses(task, self._learner.predict(weights, rows.inputs), rows.targets)
        # The chance given to the right answer: steadier than accuracy on few rows, and unlike the
        # loss it is not decided by the few labels that nobody could have known.
        return float(-loss.mean() if task is Task.REGRESSION else (-loss).exp().mean())


def _batches(rows: int, size: int) -> Iterator[Tensor]:
    """Whole ones only: a few rows left over would take as long a step as a full batch."""
    while True:
        order = torch.randperm(rows) if rows > size else torch.arange(rows)
        yield from order.split(size)[: max(rows // size, 1)]
