"""Audits the stated epsilon from one run, with planted users (Steinke et al. 2023).

A coin decides for each planted user whether it takes part. Its update is a long random direction
(Andrew et al. 2024). The auditor sees only the first and the last shared model, and guesses who
took part. So many right guesses are unlikely unless epsilon is at least the bound that is printed.
"""

import argparse
import logging
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from fedpersonal.clients import UserData, serve
from fedpersonal.methods import Client, ClientUpdate, FedAvgFT
from fedpersonal.privacy.noise import Noise
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import PersonalizedStrategy

CONFIDENCE, GUESSED_SHARE = 0.95, 0.7
LENGTH, ROWS = 100, 20


class Finding(NamedTuple):
    stated: float
    right: int
    guesses: int
    lower_bound: float


def direction(number: int, size: int) -> Tensor:
    drawn = torch.randn(size, generator=torch.Generator().manual_seed(number))
    return drawn / drawn.norm()


class Planted(FedAvgFT):
    """A planted user is known by its first pixel, which is minus its number."""

    def client_update(self, client: Client) -> ClientUpdate:
        if (number := -int(client.rows.all.inputs[0, 0])) <= 0:
            return super().client_update(client)
        weights = {name: client.weights[name] for name in client.learner.trainable}
        sizes = [tensor.numel() for tensor in weights.values()]
        parts = zip(weights.items(), direction(number, sum(sizes)).split(sizes), strict=True)
        moved = {name: own + LENGTH * part.view_as(own) for (name, own), part in parts}
        return ClientUpdate(moved, torch.zeros(()))


def lower_bound(right: int, guesses: int, planted: int, delta: float) -> float:
    """The largest epsilon that the guesses refute, by the paper's Corollary 5.4."""

    def excess(epsilon: float) -> float:
        guessing, fewer = binom(guesses, expit(epsilon)), np.arange(1, right + 1)
        by_delta = (guessing.pmf(right - fewer).cumsum() / fewer).max(initial=0)
        return guessing.sf(right - 1) + 2 * planted * delta * by_delta - (1 - CONFIDENCE)

    return brentq(excess, 0, 20) if excess(0) < 0 else 0.0


def audit(
    epsilon: float, planted: int, users: int, rate: float, rounds: int, width: int, quieter: float
) -> Finding:
    """With the noise turned down by the factor `quieter`, which the run knows nothing of."""
    digits, random = load_digits(), np.random.default_rng(0)
    inputs, labels = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
    chosen = torch.tensor(random.integers(len(labels), size=(users, ROWS)))
    data = {f"user {at}": UserData((inputs[own], labels[own])) for at, own in enumerate(chosen)}
    takes_part = random.random(planted) < 0.5
    for number in takes_part.nonzero()[0] + 1:
        data[f"planted {number}"] = UserData((torch.full((2, 64), -float(number)), labels[:2]))

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    first, app = parameters_to_vector(network.parameters()).detach(), ClientApp()
    serve(app, network, lambda context: data)
    strategy = PersonalizedStrategy(
        Planted(local_epochs=1),
        users_per_round=round(rate * len(data)),
        evaluate_every=0,
        privacy={"epsilon": epsilon, "clip_norm": 0.1},
    )
    added = Noise.added
    with patch.object(Noise, "added", lambda noise, sums, size: added(noise, sums, size / quieter)):
        result = strategy.start(InlineGrid(app, 1), ArrayRecord(network.state_dict()), rounds)
    change = parameters_to_vector(result.arrays.to_torch_state_dict().values()) - first

    order = np.argsort([change @ direction(n, len(change)) for n in range(1, planted + 1)])
    each = round(GUESSED_SHARE * planted / 2)
    right = int(takes_part[order[-each:]].sum() + (~takes_part[order[:each]]).sum())
    bound = lower_bound(right, 2 * each, planted, strategy.privacy["delta"])
    return Finding(strategy.privacy["epsilon"], right, 2 * each, bound)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=4)
    parser.add_argument("--planted", type=int, default=1000)
    parser.add_argument("--users", type=int, default=20)
    parser.add_argument("--rate", type=float, default=0.25)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--width", type=int, default=600)
    asked = vars(parser.parse_args())
    logging.getLogger("flwr").setLevel(logging.WARNING)
    for quieter, title in [(1, "As it is"), (10, "A tenth of the noise")]:
        stated, right, guesses, bound = audit(**asked, quieter=quieter)
        verdict = "REFUTED" if bound > stated else "not refuted"
        print(
            f"{title}: {right} of {guesses} guesses are right, so epsilon is at least "
            f"{bound:.2f}. The stated {stated:.2f} is {verdict}."
        )


if __name__ == "__main__":
    main()
