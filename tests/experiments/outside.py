"""Methods, metrics, data sets, networks and an aggregator, as someone else would write them."""

import torch
from torch import nn

from fedpersonal import Aggregator, Metric
from fedpersonal.datasets import InMemoryDataset, UserData
from fedpersonal.methods import FedAvgFT

# The steps of `Fragile` that fail; those of a round only after round 3.
BROKEN = set()


class Halved(FedAvgFT):
    def server_update(self, weights, mean, server):
        return {name: weights[name].lerp(mean[name], 0.5) for name in mean}


class Fragile(FedAvgFT):
    def _fail(self, step, due=True):
        if due and step in BROKEN:
            raise KeyError(f"a bug in {step}")

    def init(self, weights, server):
        self._fail("init")
        return super().init(weights, server)

    def client_update(self, client):
        self._fail("client_update", client.round > 3)
        return super().client_update(client)

    def server_update(self, weights, mean, server):
        self._fail("server_update", server.round > 3)
        return super().server_update(weights, mean, server)

    def personalize(self, client):
        self._fail("personalize")
        return super().personalize(client)


class Halving(Aggregator):
    share: float = 0.5

    def finish(self, updates, weights, origin):
        mean = super().finish(updates, weights, origin)
        return {name: origin[name].lerp(mean[name], self.share) for name in mean}


ERROR_RATE = Metric(
    lambda targets, outputs: int((outputs.argmax(1) != targets).sum()) / len(targets),
    higher_is_better=False,
    title="Error rate",
    percent=True,
)


def _rows(count, generator, classes=2):
    targets = torch.arange(count) % classes
    return torch.randn(count, 3, generator=generator) + targets[:, None], targets


def _users(count, seed, wrap=lambda inputs: inputs):
    generator = torch.Generator().manual_seed(seed)

    def part(rows):
        inputs, targets = _rows(rows, generator)
        return wrap(inputs), targets

    return {f"user {at}": UserData(part(12), part(6), part(8)) for at in range(count)}


def blobs(users=5):
    return InMemoryDataset(_users(users, 0))


def seeded_blobs(seed):
    return InMemoryDataset(_users(5, seed))


def blobs_in_parts():
    return InMemoryDataset(_users(5, 0, lambda rows: {"left": rows[:, :1], "right": rows[:, 1:]}))


def blobs_and_a_user_of_one_class():
    generator = torch.Generator().manual_seed(1)
    plain = UserData(*(_rows(8, generator, classes=1) for _ in range(3)))
    return InMemoryDataset(_users(4, 0) | {"plain": plain})


def linear(shape, outputs):
    return nn.Linear(shape[0], outputs)


class InParts(nn.Module):
    """As `linear`, for the inputs of `blobs_in_parts`."""

    def __init__(self, shapes, outputs):
        super().__init__()
        self.layer = nn.Linear(shapes["left"][0] + shapes["right"][0], outputs)

    def forward(self, left, right):
        return self.layer(torch.cat([left, right], -1))


def partly_frozen(shape, outputs):
    first = nn.Linear(shape[0], 6).requires_grad_(False)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(6, outputs))
