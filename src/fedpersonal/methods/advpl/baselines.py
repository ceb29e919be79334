"""The AdvPL paper's other baselines: simpler selectors, a second head, and pooling."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.advpl.borrowing import Borrowing
from fedpersonal.methods.advpl.method import PLSimilar
from fedpersonal.methods.advpl.selectors import Selector
from fedpersonal.methods.advpl.stages import AdamTraining, FineTuning
from fedpersonal.methods.base import Client
from fedpersonal.methods.pooling import Pooling
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.schema import Schema
from fedpersonal.settings import Count, Natural


class MeanSelector(Selector):
    """Compares a row's values, or its mean one-hot token, with the mean of the user's rows."""

    mean: Tensor
    private_steps = 20

    def __init__(self, schema: Schema, cosine: bool) -> None:
        super().__init__()
        self._tokens, self._cosine = schema.task.reads_tokens, cosine
        width = schema.outputs if self._tokens else torch.Size(schema.input_shape).numel()
        self.register_buffer("mean", torch.zeros(width))

    def _vectors(self, rows: Examples) -> Tensor:
        if not self._tokens:
            return rows.inputs.flatten(1).float()
        counts = self.mean.new_zeros(len(rows), len(self.mean))
        return counts.scatter_(1, rows.inputs, 1 / rows.inputs.shape[1], reduce="add")

    def fit(self, rows: Examples) -> None:
        self.mean.copy_(self._vectors(rows).mean(0))

    def fit_privately(self, rows: Examples, dp_sgd: Callable[[int], DPSGD]) -> None:
        """At the rate 1/t, descent on the squared distance is a running mean."""

        def loss(weights: Tensors, row: Examples) -> Tensor:
            return (weights["mean"] - row.inputs).square().sum() / 2

        vectors, private = rows.with_inputs(self._vectors(rows)), dp_sgd(self.private_steps)
        for step in range(1, private.steps + 1):
            weights = {"mean": self.mean}
            self.mean -= private.gradient(loss, weights, weights, vectors)["mean"] / step

    def forward(self, rows: Examples) -> Tensor:
        vectors = self._vectors(rows)
        if self._cosine:
            similarity = (1 + cosine_similarity(vectors, self.mean[None]).clamp(-1, 1)) / 2
        else:
            similarity = 1 / (1 + (vectors - self.mean).norm(dim=1))
        return similarity[:, None].expand(-1, 2)


class PLRandom(Borrowing):
    """Borrowing at random."""

    pick: Literal["random"] = "random"

    def new_selector(self, schema: Schema) -> Selector:
        return Selector()

    @model_validator(mode="after")
    def _refuse_scores(self) -> Self:
        if self.band or self.threshold:
            raise ValueError("it scores nothing; remove `threshold` and `band`")
        return self


class PLEuclidean(Borrowing):
    """Borrowing the rows that are nearest to the user's mean row, by Euclidean distance."""

    def new_selector(self, schema: Schema) -> Selector:
        return MeanSelector(schema, cosine=False)


class PLCosine(Borrowing):
    """Borrowing the rows that are nearest to the user's mean row, by cosine."""

    def new_selector(self, schema: Schema) -> Selector:
        return MeanSelector(schema, cosine=True)


class PLMultiTask(PLSimilar):
    """Borrowing by AdvPL's selector, with a second head for the borrowed rows."""

    second_head: ClassVar[bool] = True


class Global(AdamTraining, Pooling):
    """One model for all users, trained on their pooled rows."""

    pooled_steps: Count = 3000
    """The steps on the pooled rows."""

    def train_pooled(self, client: Client, rows: Examples) -> Tensors:
        trainer = self.trainer(replace(client, validation=None))
        trainer.train_once(rows, self.pooled_steps, self.rate)
        return trainer.weights


class GlobalFT(Global, FineTuning):
    """The pooled model, fine-tuned by each user."""

    tuned: ClassVar[tuple[str, ...]] = FineTuning.tuned

    closing_steps: Natural = 100

    def personalize(self, client: Client) -> Iterator[Tensors]:
        trainer = self.trainer(client)
        trainer.train(client.rows.all, self.closing_steps, self.closing_rate)
        yield trainer.weights
