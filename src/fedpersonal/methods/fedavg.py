"""FedAvg (McMahan et al. 2017), then fine-tuning (Jiang et al. 2019)."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor

from fedpersonal.core.aggregation import adam_step
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client, ClientUpdate, Server, SGDMethod
from fedpersonal.settings import Count, Natural, Positive


class Averaging(SGDMethod):
    """Users take epochs of SGD, the server averages their weights, and each user fine-tunes."""

    stacks: ClassVar[bool] = True
    uses_dp_sgd: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("local_rate", "finetune_rate")

    local_epochs: Count = 3
    """A sampled user's epochs of SGD in a round."""
    local_rate: Positive = 0.1
    """The learning rate of those epochs."""
    finetune_rate: Positive = 0.1
    """The learning rate in personalizing."""

    def client_update(self, client: Client) -> ClientUpdate:
        return self.train(client, self.batches(client, self.local_epochs))

    def personalize(self, client: Client) -> Iterator[Tensors]:
        sgd = SGD(self.finetune_rate, self.batch_size)
        return sgd.epochs(client.learner, client.weights, client.rows.all, client.generator)

    def regularizer(self, weights: Tensors, shared: Tensors) -> Tensor:
        """Override it to add a term to the loss of a round's steps.

        It gets one user's trainable tensors, as they are now and as the round began.
        """
        raise NotImplementedError

    def batches(self, client: Client, epochs: int) -> Iterator[Examples]:
        for _ in range(epochs):
            yield from client.rows.all.batches(self.batch_size, client.generator)

    def train(self, client: Client, batches: Iterable[Examples]) -> ClientUpdate:
        learner = client.learner

        def penalty(weights: Tensors) -> Tensor:
            own = {name: weights[name] for name in learner.trainable}
            shared = {name: client.weights[name].detach() for name in learner.trainable}
            return learner.per_user(self.regularizer)(own, shared)

        regularized = type(self).regularizer is not Averaging.regularizer
        sgd = SGD(self.local_rate, self.batch_size, penalty=penalty if regularized else None)
        if client.dp_sgd:
            rows = client.rows.all
            weights = client.dp_sgd.train(learner, client.weights, rows, sgd.rate, sgd.penalty)
            return ClientUpdate(weights, torch.zeros(()))
        return ClientUpdate(*sgd.steps(learner, client.weights, batches), client.rows.all.counts)

    @property
    def dp_sgd_epochs(self) -> int | None:
        return self.local_epochs

    def rows_per_pass(self, rows: TrainRows, server_round: int) -> tuple[int, int]:
        return len(rows.all), 0


class FedAvgFT(Averaging):
    """FedAvg, then fine-tuning: w <- w + server_rate * (the users' mean by examples - w).

    The rounds after `reptile_after` are Reptile's (Nichol et al. 2018): every user takes the same
    number of steps and counts the same, and the server gives w - mean to Adam.
    """

    stacks: ClassVar[bool] = True
    uses_dp_sgd: ClassVar[bool] = True
    only_averages: ClassVar[bool] = True  # unless `why_not_private` says otherwise

    server_rate: Positive = 1.0
    """How far the server moves towards the users' mean."""
    reptile_after: Natural | None = None
    """The rounds after this one are Reptile's. By default none are."""
    reptile_steps: Count | None = None
    """A user's steps in a Reptile round; 5 by default."""
    reptile_rate: Positive | None = None
    """The rate of the server's Adam in a Reptile round; 0.001 by default."""

    def client_update(self, client: Client) -> ClientUpdate:
        if not self.reptile_steps or self.phase(client.round) == "fedavg":
            return super().client_update(client)
        rows, steps = client.rows.all, range(self.reptile_steps)
        batches = (rows.sample(self.batch_size, client.generator) for _ in steps)
        return self.train(client, batches)._replace(weight=1.0)

    def server_update(self, weights: Tensors, mean: Tensors, server: Server) -> Tensors:
        if not self.reptile_rate or self.phase(server.round) == "fedavg":
            return {name: weights[name].lerp(mean[name], self.server_rate) for name in mean}
        gradient = {name: weights[name] - mean[name] for name in mean}
        return adam_step(weights, gradient, self.reptile_rate, server.state)

    def phase(self, server_round: int) -> Literal["fedavg", "reptile"]:
        closing = self.reptile_after is not None and server_round > self.reptile_after
        return "reptile" if closing else "fedavg"

    def rows_per_pass(self, rows: TrainRows, server_round: int) -> tuple[int, int]:
        whole = self.phase(server_round) == "fedavg"
        return len(rows.all) if whole else min(len(rows.all), self.batch_size), 0

    def check_rounds(self, rounds: int) -> None:
        if self.reptile_after is not None and self.reptile_after >= rounds:
            raise ValueError(f"`reptile_after` must be less than `rounds`, which is {rounds}")

    def why_not_private(self) -> str | None:
        if self.reptile_rate:
            return "the server's Adam would remember updates without noise; remove `reptile_after`"
        if self.server_rate > 1:
            return "a `server_rate` over 1 outgrows the noise"
        return super().why_not_private()

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        reptile = self.reptile_after is not None
        self._only_when(reptile, "`reptile_after`", reptile_steps=5, reptile_rate=1e-3)
        return self
