"""FedPer, FedRep and FedBABU, in which only the encoder is averaged."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from torch import nn

from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client, ClientUpdate, Server
from fedpersonal.methods.fedavg import Averaging
from fedpersonal.schema import NetworkInfo
from fedpersonal.settings import Count


class FedPer(Averaging):
    """Arivazhagan et al. 2019: the encoder trains together with each user's own head."""

    needs_head: ClassVar[bool] = True
    stacks: ClassVar[bool] = True

    adapt: Literal["all", "head"] = "head"
    """Which weights personalizing trains."""

    def personal(self, network: NetworkInfo) -> Collection[str]:
        return network.head

    def personalize(self, client: Client) -> Iterator[Tensors]:
        if self.adapt == "all":
            return super().personalize(client)
        sgd = SGD(self.finetune_rate, self.batch_size)
        return sgd.head_epochs(client.learner, client.weights, client.rows.all, client.generator)

    def train_encoder(self, client: Client) -> ClientUpdate:
        learner = client.learner.training_only(client.learner.encoder.trainable)
        return super().client_update(replace(client, learner=learner))


class FedRep(FedPer):
    """Collins et al. 2021: a user trains its own head first, and then the encoder under it."""

    stacks: ClassVar[bool] = True

    head_epochs: Count = 10
    """Epochs on the head, before the encoder's `local_epochs`."""

    def client_update(self, client: Client) -> ClientUpdate:
        with torch.no_grad():
            features = client.learner.encode(client.weights, client.rows.all).inputs
        head = replace(client, learner=client.learner.head, rows=client.rows.with_inputs(features))
        weights = self.train(head, self.batches(head, self.head_epochs)).tensors
        return self.train_encoder(replace(client, weights=weights))


class FedBABU(FedPer):
    """Oh et al. 2022: the encoder trains under one random head, which stays as it is."""

    keeps_state: ClassVar[bool] = False
    stacks: ClassVar[bool] = True
    uses_dp_sgd: ClassVar[bool] = True

    adapt: Literal["all", "head"] = "all"

    def init(self, weights: Tensors, server: Server) -> Tensors:
        """No gradient passes a fixed layer of zeros, so it gets the paper's orthogonal rows."""
        generator = torch.Generator().manual_seed(derive_seed(server.seed, "fixed head"))
        return {
            name: nn.init.orthogonal_(torch.empty_like(weights[name]), generator=generator)
            for name in sorted(server.network.head)
            if weights[name].dim() == 2 and not weights[name].any()
        }

    def client_update(self, client: Client) -> ClientUpdate:
        return self.train_encoder(client)
