"""Training one user's model on its own rows and borrowed ones (AdvPL, Equations 5 to 7).

The encoder is the paper's F, the head its C, and D2 the adversary. Each loss moves only its own:

    D2: -log D2(F(own)) - log(1 - D2(F(borrowed)))
    C:  L_C = the loss on both sets
    F:  L_C - lambda * log D2(F(borrowed))

Everything draws from torch's global generator, which is seeded for each user.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import losses
from fedpersonal.core.tensors import Tensors, all_finite, cloned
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
        features: Sequence[Tensor],
        batches: Sequence[Examples],
        schema: Schema,
        rate: float,
        progress: float,
    ) -> tuple[Tensor, Tensor]:
        """One step of D2 on own and borrowed rows. Returns F's penalty and the rows' weights."""
        both, own = torch.cat(list(features)), len(batches[0])
        labels = torch.cat([batch.targets for batch in batches])
        if self._discriminator is None:
            classes = 0 if self.paper or schema.task is Task.REGRESSION else schema.outputs
            self._discriminator = _Discriminator(both.shape[-1], classes).to(both)
            self._optimizer = torch.optim.Adam(self._discriminator.parameters(), rate, fused=True)
        logits = self._discriminator(both.detach(), labels)
        self._optimizer.zero_grad()
        (softplus(-logits[:own]).mean() + softplus(logits[own:]).mean()).backward()
        self._optimizer.step()

        # D2's odds estimate how much likelier a row is among the user's than among the borrowed.
        odds = (self.importance * logits[own:].detach().clamp(-3, 3)).exp()
        weight, penalty = self.weight * (1 if self.paper else progress), both.new_zeros(())
        if weight:
            penalty = weight * softplus(-self._discriminator(features[1], labels[own:])).mean()
        return penalty, odds / odds.mean()


class _Discriminator(nn.Module):
    """Given the label, it cannot win by the two sets' different mixes of labels alone."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(width, 100)
        self.label = nn.Embedding(classes, 100) if classes else None
        if self.label:
            nn.init.zeros_(self.label.weight)
        self.rest = nn.Sequential(
            nn.LeakyReLU(0.2), nn.Linear(100, 50), nn.LeakyReLU(0.2), nn.Linear(50, 1)
        )

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """A logit for each row, from its last position if it has several."""
        hidden = self.first(features.reshape(len(features), -1, features.shape[-1])[:, -1])
        if self.label:
            hidden = hidden + self.label(labels[:, -1] if labels.dim() == 2 else labels)
        logits: Tensor = self.rest(hidden)[:, 0]
        return logits


class Trainer:
    """After each stage, `weights` are those that did best on the user's validation rows."""

    def __init__(self, client: Client, batch_size: int, dropout: float) -> None:
        self._learner, self._schema = client.learner, client.schema
        self._validation, self._batch_size, self._dropout = client.validation, batch_size, dropout
        self.weights = cloned({name: client.weights[name] for name in client.learner.network.names})

    def train(self, rows: Examples, steps: int, rate: float) -> None:
        batches, weights = _batches(rows, self._batch_size), self._leaves()

        def loss(progress: float) -> Tensor:
            batch = next(batches)
            return self._losses(weights, self._learner.encoder(weights, batch.inputs), batch).mean()

        self._run(loss, steps, rate, weights)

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
        mine, theirs = _batches(own, own_size), _batches(borrowed, other_size)
        weights = self._leaves()
        other_head = self._leaves() if second_head else weights
        paper = adversary is not None and adversary.paper

        def loss(progress: float) -> Tensor:
            batches = next(mine), next(theirs)
            both = self._learner.encoder(weights, torch.cat([batch.inputs for batch in batches]))
            features = both.split([len(batch) for batch in batches])
            penalty, shares = both.new_zeros(()), both.new_ones(())
            if adversary:
                penalty, shares = adversary.step(features, batches, self._schema, rate, progress)
            if paper:
                features = tuple(part.detach() for part in features)
            own_loss = self._losses(weights, features[0], batches[0]).mean()
            borrowed_loss = (self._losses(other_head, features[1], batches[1]) * shares).mean()
            return torch.add(borrowed_loss.lerp(own_loss, own_share), penalty)

        # Undone, the paper's stage would leave a model of own rows alone under the paper's name.
        self._run(loss, steps, rate, weights, other_head if second_head else {}, undo=not paper)

    def _leaves(self) -> Tensors:
        return self._learner.working_copy(cloned(self.weights))

    def _losses(self, weights: Tensors, features: Tensor, batch: Examples) -> Tensor:
        """One for each row."""
        outputs = self._learner.head(weights, nn.functional.dropout(features, self._dropout))
        return losses(self._schema.task, outputs, batch.targets).reshape(len(batch), -1).mean(1)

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
        optimizer = torch.optim.Adam(trained, rate, fused=True)
        best = self._validate(weights) if undo else -math.inf
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = rate * (1 - (step - 1) / steps)
            optimizer.zero_grad()
            loss(step / steps).backward()
            optimizer.step()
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


def _batches(rows: Examples, size: int) -> Iterator[Examples]:
    """Whole ones only: a few rows left over would take as long a step as a full batch."""
    while True:
        for batch in rows.batches(size, torch.default_generator):
            if len(batch) == min(size, len(rows)):
                yield batch
