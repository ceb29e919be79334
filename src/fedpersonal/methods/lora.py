"""LoRA (Hu et al. 2022) among users: a layer's weight is W + BA, and W stays as it is.

The mean of the users' A times the mean of their B is not the mean of their BA. So in the rounds all
users have one A, which stays as it was drawn (FFA-LoRA, Sun et al. 2024).
"""

import math
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fedpersonal.core.aggregation import adam_step
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.inputs import evaluating
from fedpersonal.core.learner import Learner
from fedpersonal.core.tensors import Tensors, as_leaves, cloned, gradient
from fedpersonal.errors import BadInputError
from fedpersonal.methods.base import Client, ClientUpdate, SGDMethod
from fedpersonal.methods.exchange import ExchangeMethod, WarmStartMethod
from fedpersonal.models.factory import OWN_FACTORS, is_factor_a, personal_network
from fedpersonal.schema import NetworkInfo
from fedpersonal.settings import Count, Natural, Positive

# A user without validation rows sets this share of its rows aside.
VALIDATION_SHARE = 0.2
# The head's steps are on all rows at once, whose features are computed only once.
HEAD_STEPS, HEAD_CHECKS = 10, 20


class Adam:
    """One user's optimizer, whose moments last from call to call."""

    def __init__(self, learner: Learner, rate: float) -> None:
        self._learner, self._rate = learner, rate
        self._moments: Tensors = {}

    def steps(self, weights: Tensors, batches: Iterable[Examples]) -> tuple[Tensors, Tensor]:
        """The new weights, and the mean loss."""
        names, losses = self._learner.trainable, []
        for batch in batches:
            weights = as_leaves(weights, names)
            loss = self._learner.loss(weights, batch)
            gradients = gradient(loss, weights, names)
            with torch.no_grad():
                weights = adam_step(weights, gradients, self._rate, self._moments)
            losses.append(loss.detach())
        return weights, torch.stack(losses).mean()


class FFALoRA(SGDMethod):
    """One adapter and one head for all. Users train B and the head, and the server averages them.

    A stays as it was drawn, so the shared BA is exactly the mean of the users' BA.
    """

    keeps_state: ClassVar[bool] = False
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    batch_size: Count = 8
    local_steps: Count = 10
    """A sampled user's steps of Adam in a round. It takes fewer if one epoch has fewer."""
    rate: Positive = 0.002
    """Adam's learning rate, in the rounds and in personalizing."""

    def personal(self, network: NetworkInfo) -> Collection[str]:
        """A `peft` model's A requires gradients. It is not trained, and so not uploaded."""
        return list(filter(is_factor_a, network.trainable))

    def client_update(self, client: Client) -> ClientUpdate:
        batches = client.rows.all.batches(self.batch_size, client.generator)
        found = self._adam(client).steps(client.weights, islice(batches, self.local_steps))
        return ClientUpdate(*found, client.rows.all.counts)

    def personalize(self, client: Client) -> Iterator[Tensors]:
        adam, weights = self._adam(client), client.weights
        while True:
            batches = client.rows.all.batches(self.batch_size, client.generator)
            yield (weights := adam.steps(weights, batches)[0])

    def _adam(self, client: Client) -> Adam:
        names = (name for name in client.learner.trainable if not is_factor_a(name))
        return Adam(client.learner.training_only(names), self.rate)

    def rows_per_pass(self, rows: TrainRows, server_round: int) -> tuple[int, int]:
        return min(len(rows.all), self.local_steps * self.batch_size), 0

    def check_network(self, network: NetworkInfo) -> None:
        _check_adapter(self.label, network)


class OwnAdapter(ExchangeMethod):
    """Each user trains its head, and then both factors too, while its validation loss falls."""

    refits: ClassVar[bool] = False
    rounds_per_user: ClassVar[float] = 0.5
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    epochs: Natural = 5
    """The most epochs on a user's own adapter. With 0, a user trains only its head."""
    patience: Count = 1
    """A user stops after this many epochs in a row that do not lower its validation loss."""
    rate: Positive = 0.001
    """Adam's learning rate."""
    batch_size: Count = 8
    """The rows in one step."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {OWN_FACTORS: True}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        """Only the tensors that validation prefers to the shared ones."""
        network = personal_network(client.learner.network, client.schema, self.architecture)
        learner = Learner(network, client.schema.task)
        rows, checks = _train_and_validation(client)
        best = shared = network.weights() | client.weights
        if network.info.head:
            best = self._with_own_head(learner, best, rows, checks)

        def trajectory(weights: Tensors) -> Iterator[Tensors]:
            adam = Adam(learner, self.rate)
            for _ in range(self.epochs):
                batches = rows.batches(self.batch_size, client.generator)
                # Training changes buffers in place, and an earlier epoch may be the one to keep.
                yield (weights := adam.steps(learner.working_copy(weights), batches)[0])

        if self.epochs:
            best = _best(learner, best, trajectory(best), checks, self.batch_size, self.patience)
        yield cloned({n: best[n] for n in network.names if not torch.equal(best[n], shared[n])})

    def _with_own_head(
        self, learner: Learner, weights: Tensors, rows: Examples, checks: Examples
    ) -> Tensors:
        rows, checks = (
            each.with_inputs(learner.encoder.predict(weights, each.inputs))
            for each in (rows, checks)
        )

        def trajectory(weights: Tensors) -> Iterator[Tensors]:
            adam = Adam(learner.head, self.rate)
            for _ in range(HEAD_CHECKS):
                yield (weights := adam.steps(weights, [rows] * HEAD_STEPS)[0])

        return _best(learner.head, weights, trajectory(weights), checks, len(checks), HEAD_CHECKS)

    def check_network(self, network: NetworkInfo) -> None:
        super().check_network(network)
        _check_adapter(self.label, network)


class LoRA(OwnAdapter, WarmStartMethod):
    """From a shared adapter, each user trains a head and an adapter of its own, as far as it pays.

    Without `start` or `after`, the shared adapter is that of `ffa-lora`.
    """

    shrinks: ClassVar[bool] = True

    @model_validator(mode="after")
    def _start_from_ffa_lora(self) -> Self:
        if not self.start and not self.after:
            self.__dict__["start"] = FFALoRA()
        return self


class LocalLoRA(OwnAdapter):
    """No federation: each user trains a head and an adapter from the stock model. It is a floor."""

    is_floor: ClassVar[bool] = True

    rate: Positive = 0.002


def _train_and_validation(client: Client) -> tuple[Examples, Examples]:
    """A lone row serves as both."""
    rows = client.rows.all
    if client.validation or len(rows) == 1:
        return rows, client.validation or rows
    count = math.ceil(len(rows) * VALIDATION_SHARE)
    return rows[:-count], rows[-count:]


def _best(
    learner: Learner,
    start: Tensors,
    trajectory: Iterable[Tensors],
    checks: Examples,
    batch_size: int,
    patience: int,
) -> Tensors:
    """The weights with the lowest loss on `checks`, which may be the `start`."""

    def loss(weights: Tensors) -> float:
        batches = (checks[at : at + batch_size] for at in range(0, len(checks), batch_size))
        with torch.no_grad(), evaluating(learner.network.layers):
            return sum(float(learner.loss(weights, batch)) * len(batch) for batch in batches)

    best, lowest, waited = start, loss(start), 0
    for weights in trajectory:
        if (found := loss(weights)) < lowest:
            best, lowest, waited = weights, found, 0
        elif (waited := waited + 1) == patience:
            break
    return best


def _check_adapter(label: str, network: NetworkInfo) -> None:
    if not any(map(is_factor_a, (*network.trainable, *network.frozen))):
        raise BadInputError(
            f"`{label}` needs a network with an adapter: set model.name=hf:NAME and "
            "model.adapter=lora, or give a `peft` model with LoRA"
        )
