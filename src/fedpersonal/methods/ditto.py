"""Ditto (Li et al. 2021): FedAvg, and beside it a personal v on L(v) + pull / 2 * |v - w|^2."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import ClassVar

from torch import Tensor

from fedpersonal.core.sgd import SGD
from fedpersonal.core.tensors import Tensors, as_leaves, descend, scaled, under_prefix, with_prefix
from fedpersonal.methods.base import Client, ClientUpdate
from fedpersonal.methods.fedavg import Averaging
from fedpersonal.settings import Natural, NonNegative

# The personal model's tensors have this prefix. They are not shared ones, so the user keeps them.
OWN = "own/"


class Ditto(Averaging):
    """FedAvg, and for each user a personal model that is pulled towards the shared one."""

    keeps_state: ClassVar[bool] = True
    stacks: ClassVar[bool] = True
    uses_dp_sgd: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("local_rate", "finetune_rate", "pull")

    pull: NonNegative = 0.1
    """The paper's lambda: how strongly a personal model is pulled towards the shared one."""
    personal_epochs: Natural = 1
    """A sampled user's epochs on its personal model in a round."""

    def client_update(self, client: Client) -> ClientUpdate:
        # Copied first, because training changes buffers in place.
        before = replace(client, weights=client.learner.working_copy(client.weights))
        update = super().client_update(client)
        # Under DP-SGD a user without rows takes part too.
        epochs = self.personal_epochs if len(client.rows.all) else 0
        for own in islice(self.personalize(before), epochs):
            update = update._replace(tensors=update.tensors | with_prefix(OWN, own))
        return update

    def first_state(self, shared: Tensors) -> Tensors:
        return with_prefix(OWN, shared)

    def personal_model(self, client: Client) -> Tensors:
        own = client.weights | under_prefix(OWN, client.weights)
        return client.learner.working_copy({n: own[n] for n in client.learner.network.names})

    def personalize(self, client: Client) -> Iterator[Tensors]:
        own, names = self.personal_model(client), client.learner.trainable
        sgd = SGD(self.finetune_rate, self.batch_size)
        while True:
            for batch in self.batches(client, 1):
                away = {name: (own[name] - client.weights[name]).detach() for name in names}
                if isinstance(present := batch.present, Tensor):  # padding is no step
                    away = client.learner.per_user(scaled)(away, present)
                moved, _ = sgd.step(client.learner, own, batch)
                own = as_leaves(descend(moved, away, self.finetune_rate * self.pull), names)
            yield own
