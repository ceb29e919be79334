"""Training one user's model on its own rows and borrowed ones (AdvPL, Equations 5 to 7).

The network's `encoder` is the paper's F and its `classifier` C. Each loss moves only its own:

    D2: -log D2(F(own)) - log(1 - D2(F(borrowed)))
    C:  L_C = the loss on both sets
    F:  L_C - lambda * log D2(F(borrowed))

Everything draws from torch's global generator, which the caller seeds.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import SCORING_BATCH, all_finite, losses, score
from fedpersonal.schema import Schema, Task

CHECK_EVERY = 20


@dataclass(frozen=True)
class Adversary:
    """`weight` is lambda. In the paper's form F never gets L_C, and D2 sees no label."""

    weight: float
    form: Literal["ours", "paper"]
    importance: float


@dataclass(frozen=True)
class Recipe:
    batch_size: int
    dropout: float


class PersonalTrainer:
    """Trains `network` in place. After each phase it has the weights that validated best."""

    def __init__(
        self, network: nn.Module, schema: Schema, recipe: Recipe, validation: Examples
    ) -> None:
        self._network, self._schema, self._recipe = network, schema, recipe
        self._encoder, self._classifier = map(network.get_submodule, ("encoder", "classifier"))
        self._validation = validation

    def train_jointly(
        self,
        own: Examples,
        borrowed: Examples,
        steps: int,
        rate: float,
        *,
        own_share: float,
        adversary: Adversary | None = None,
        second_head: bool = False,
    ) -> None:
        """With `second_head`, borrowed rows are a task with a classifier of its own."""
        size = self._recipe.batch_size
        own_size = max(round(own_share * size), 1)
        mine, theirs = _batches(own, own_size), _batches(borrowed, max(size - own_size, 1))
        head = copy.deepcopy(self._classifier) if second_head else self._classifier
        game = _Game(adversary, self._schema, rate) if adversary else None

        def loss(progress: float) -> Tensor:
            batches = next(mine), next(theirs)
            both = self._encoder(torch.cat([batch.inputs for batch in batches]))
            features = both.split([len(batch) for batch in batches])
            penalty, weights = both.new_zeros(()), both.new_ones(())
            if game:
                penalty, weights = game.play(features, batches, progress)
                if game.adversary.form == "paper":
                    features = tuple(part.detach() for part in features)
            own_loss = self._losses(self._classifier, features[0], batches[0]).mean()
            borrowed_loss: Tensor = (self._losses(head, features[1], batches[1]) * weights).mean()
            return torch.add(borrowed_loss.lerp(own_loss, own_share), penalty)

        # Undone, the paper's stage would leave a model of own rows alone under the paper's name.
        literal = adversary is not None and adversary.form == "paper"
        self._run(loss, steps, rate, also=head, may_undo=not literal)

    def train(self, rows: Examples, steps: int, rate: float) -> None:
        batches = _batches(rows, self._recipe.batch_size)

        def loss(progress: float) -> Tensor:
            batch = next(batches)
            return self._losses(self._classifier, self._encoder(batch.inputs), batch).mean()

        self._run(loss, steps, rate)

    def _losses(self, head: nn.Module, features: Tensor, batch: Examples) -> Tensor:
        """One for each row."""
        outputs = head(nn.functional.dropout(features, self._recipe.dropout))
        return losses(self._schema.task, outputs, batch.targets).reshape(len(batch), -1).mean(1)

    def _run(
        self,
        loss: Callable[[float], Tensor],
        steps: int,
        rate: float,
        also: nn.Module | None = None,
        may_undo: bool = True,
    ) -> None:
        """Adam, at a rate that falls in a line to nothing."""
        if not steps:
            return
        trained = nn.ModuleList(filter(None, [self._network, also])).train()
        optimizer = torch.optim.Adam(trained.parameters(), rate, fused=True)
        best = self._merit() if may_undo else -math.inf
        kept = copy.deepcopy(self._network.state_dict())
        for step in range(1, steps + 1):
            optimizer.param_groups[0]["lr"] = rate * (1 - (step - 1) / steps)
            optimizer.zero_grad()
            loss(step / steps).backward()
            optimizer.step()
            if (step % CHECK_EVERY == 0 or step == steps) and (merit := self._merit()) >= best:
                best, kept = merit, copy.deepcopy(self._network.state_dict())
        if not all_finite(self._network.state_dict()):
            raise FloatingPointError("its model is not finite; try a lower rate")
        self._network.load_state_dict(kept)

    def _merit(self) -> float:
        """Without validation rows, every later state counts as no worse."""
        rows, task = self._validation, self._schema.task
        if not len(rows):
            return 0.0
        outputs = predict(self._network, rows.inputs)
        if task is Task.REGRESSION:
            return -score(task, outputs, rows.targets)
        # The chance given to the right answer: steadier than accuracy on few rows, and unlike the
        # loss it is not decided by the few labels that nobody could have known.
        return float((-losses(task, outputs, rows.targets)).exp().mean())


def predict(network: nn.Module, inputs: Tensor) -> Tensor:
    was_training = network.training
    with torch.no_grad():
        outputs = torch.cat([network.eval()(part) for part in inputs.split(SCORING_BATCH)])
    network.train(was_training)
    return outputs


def _batches(rows: Examples, size: int) -> Iterator[Examples]:
    """Whole ones only: a few rows left over would take as long a step as a full batch."""
    while True:
        for batch in rows.batches(size, torch.default_generator):
            if len(batch) == min(size, len(rows)):
                yield batch


class _Game:
    """D2, which tells the features of the user's own rows from those of borrowed ones."""

    def __init__(self, adversary: Adversary, schema: Schema, rate: float) -> None:
        self.adversary, self._rate = adversary, rate
        conditional = adversary.form == "ours" and schema.task is not Task.REGRESSION
        self._classes = schema.outputs if conditional else 0
        self._judge: _Judge | None = None

    def play(
        self, features: tuple[Tensor, ...], batches: tuple[Examples, Examples], progress: float
    ) -> tuple[Tensor, Tensor]:
        """One step of D2. Then F's penalty, and each borrowed row's weight."""
        both, own = torch.cat(features), len(batches[0])
        labels = torch.cat([batch.targets for batch in batches])
        if self._judge is None:
            self._judge = _Judge(both.shape[-1], self._classes).to(both)
            self._optimizer = torch.optim.Adam(self._judge.parameters(), self._rate, fused=True)
        logits = self._judge(both.detach(), labels)
        self._optimizer.zero_grad()
        (softplus(-logits[:own]).mean() + softplus(logits[own:]).mean()).backward()
        self._optimizer.step()

        # D2's odds estimate how much likelier a row is among the user's than among the borrowed.
        odds = (self.adversary.importance * logits[own:].detach().clamp(-3, 3)).exp()
        weight = self.adversary.weight * (progress if self.adversary.form == "ours" else 1)
        if not weight:
            return both.new_zeros(()), odds / odds.mean()
        return weight * softplus(-self._judge(features[1], labels[own:])).mean(), odds / odds.mean()


class _Judge(nn.Module):
    """Given the label, it cannot win by the two sets' different mixes of labels alone."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.first, self.label = (
            nn.Linear(width, 100),
            nn.Embedding(classes, 100) if classes else None,
        )
        if self.label:
            nn.init.zeros_(self.label.weight)
        self.rest = nn.Sequential(
            nn.LeakyReLU(0.2), nn.Linear(100, 50), nn.LeakyReLU(0.2), nn.Linear(50, 1)
        )

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """A logit for each row, from its last position if it has several."""
        hidden = self.first(features[:, -1] if features.dim() == 3 else features)
        if self.label:
            hidden = hidden + self.label(labels[:, -1] if labels.dim() == 2 else labels)
        logits: Tensor = self.rest(hidden)[:, 0]
        return logits
