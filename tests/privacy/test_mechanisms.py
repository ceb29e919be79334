"""Sensitivity on neighbouring data sets, the size of the noise, and an audit."""

import runpy
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch
from experiments.running import FEDPROX
from helpers import BUILT_IN, Federation, examples, learner_of, network, user
from scipy.stats import kstest

from fedpersonal import protocol
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.tensors import descend, gradient, norm, summed
from fedpersonal.methods.base import Method
from fedpersonal.methods.fedper import FedBABU
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.clipping import UNDER, Clip
from fedpersonal.privacy.dp_sgd import DPSGD
from fedpersonal.privacy.noise import Noise

WITH_ROUNDS = [name for name in BUILT_IN if Method.resolve(name).federated]
USERS = {f"t{seed}": user(seed) for seed in range(3)}


def imported(path, monkeypatch):
    module = ModuleType(path.stem)
    monkeypatch.setitem(sys.modules, path.stem, module)
    vars(module).update(runpy.run_path(str(path), run_name=path.stem))
    return module


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def adapted():
    torch.manual_seed(0)
    layers = {"lora_A": torch.nn.Linear(4, 30), "lora_B": torch.nn.Linear(30, 3)}
    return torch.nn.Sequential(OrderedDict(layers)).double()


def sent(users, method, rounds=2, **privacy):
    """The federation, and for each round the sum of what its nodes sent."""
    federation = Federation(users, adapted() if method == "ffa-lora" else None)
    privacy = {"epsilon": 4, "clip_norm": 1e-3} | privacy
    federation.start(method, rounds, users_per_round=9, evaluate_every=0, privacy=privacy)
    sums = [[] for _ in range(rounds)]
    for message, reply in federation.exchanges(protocol.TRAIN):
        sums[int(message.metadata.group_id) - 1].append(protocol.read_tensors(reply.content))
    return federation, list(map(summed, sums))


@pytest.mark.parametrize("method", [*WITH_ROUNDS, "ffa-lora", "fedprox:FedProx"])
def test_one_user_moves_the_sum_by_the_sensitivity_and_noise_has_its_size(method, monkeypatch):
    imported(FEDPROX, monkeypatch)
    noise, finish = [], Gaussian.finish

    def watched(self, updates, weights, origin):
        mean = finish(self, updates, weights, origin)
        told = {name: (mean[name] - origin[name]) * self.users / self.clip.scale for name in origin}
        noise.append(flat(told) - flat(summed(updates)))
        return mean

    monkeypatch.setattr(Gaussian, "finish", watched)
    _, (without, _) = sent(USERS, method)
    noise.clear()
    federation, (total, _) = sent(USERS | {"t9": user(9, rows=60)}, method)
    assert norm(descend(total, without, 1)) == pytest.approx(1, abs=1e-6)
    (release,) = federation.strategy.privacy["releases"]
    values = torch.cat(noise) / release["noise_multiplier"]
    assert values.std() == pytest.approx(1, abs=3 / len(values) ** 0.5)
    assert len(noise) == release["steps"] == len({float(own[0]) for own in noise})


def test_the_adapting_norm_is_inside_the_same_sensitivity():
    for length in (0.0, 0.5, 2.0, 1e30):
        part = Clip(2.0, adapts=True).contribution({"w": torch.tensor([0.6, 0.8]) * length})
        assert norm(part) <= 1 + 1e-6
        assert (part[UNDER] > 0) == (length <= 2)


@pytest.mark.parametrize("first", [0.01, 100.0])
def test_the_norm_finds_the_median(first):
    lengths, noise, clip = torch.linspace(1, 5, 200), Noise(0), Clip(first, adapts=True)
    for step in range(1, 60):
        parts = torch.vmap(clip.contribution)({"w": lengths[:, None]})
        under = noise.added({UNDER: parts[UNDER].sum()}, 1.0)[UNDER] / 200
        clip = replace(clip, norm=clip.next_norm(float(under), 1 / 200, step))
    assert clip.norm == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("seed", [None, 0])
def test_noise_is_gaussian_and_samples_are_poisson(seed):
    values = Noise(seed).added({"w": torch.ones(50_000)}, 3.0)["w"]
    assert kstest(values, "norm", (1, 3)).pvalue > 1e-7
    sizes = torch.tensor([len(noise.sample(400, 0.25)) for noise in [Noise(seed)] * 500]).float()
    assert sizes.mean() == pytest.approx(100, abs=2.5)
    assert sizes.var() == pytest.approx(75, abs=30)


@pytest.mark.parametrize("kind", ["mlp", "lstm"])
def test_dp_sgd_clips_each_row_and_noises_the_sum(kind):
    learner, rows = learner_of(network(kind), kind), examples(9, kind=kind)
    weights, names = learner.working_copy(learner.network.weights()), learner.trainable

    def sums(limit, own):
        return DPSGD(2.0, 1, 1, Clip(limit, True), Noise(0)).clipped_sum(
            learner.loss, weights, names, own
        )

    assert norm(descend(sums(1e-3, rows), sums(1e-3, rows[1:]), 1)) == pytest.approx(1, abs=1e-5)
    sgd = DPSGD(2.0, 1, 1, Clip(1e3), Noise(0))
    scale, plain = sgd.clip.scale, gradient(learner.loss(weights, rows), weights, names)
    clean = sgd.clipped_sum(learner.loss, weights, names, rows)
    torch.testing.assert_close({name: clean[name] * scale / 9 for name in names}, plain)
    noisy = sgd.gradient(learner.loss, weights, names, rows)
    noise = flat({name: noisy[name] * sgd.batch_size / scale - clean[name] for name in names})
    assert noise.std() == pytest.approx(2, rel=3 / len(noise) ** 0.5)
    with pytest.raises(RuntimeError, match="no more"):
        sgd.gradient(learner.loss, weights, names, rows)


class Centring(torch.nn.Linear):
    """It subtracts a running mean of its inputs."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 3, dtype=torch.float64)
        self.register_buffer("mean", torch.zeros(4, dtype=torch.float64))

    def forward(self, inputs):
        if self.training:
            self.mean.add_((inputs.mean(0) - self.mean) / 100)
        return super().forward(inputs - self.mean)


def test_under_dp_sgd_no_row_reaches_another_through_a_buffer(monkeypatch):
    sums, learner, rows = [], learner_of(Centring()), examples(30)
    monkeypatch.setattr(Noise, "added", lambda self, own, _: sums.append(dict(own)) or own)
    rows.inputs[0] = 1e4
    for own in (rows, rows[1:]):
        weights = learner.working_copy(learner.network.weights())
        DPSGD(1.0, 1, 1, Clip(1e-3), Noise(0)).train(learner, weights, own, 0.1)
    assert norm(descend(*sums, 1)) <= 1 + 1e-6


def test_a_replaced_step_is_not_taken_for_dp_sgd():
    class Own(FedBABU):
        def train_encoder(self, client):
            raise NotImplementedError

    assert FedBABU.uses_dp_sgd and not Own.uses_dp_sgd


@pytest.mark.parametrize(
    ("method", "what"),
    [
        *((name, "gradients of rows") for name in ("fedavg-ft", "fedper", "ditto", "fedbabu")),
        *((name, "whole updates") for name in ("fedrep", "fedmaml")),
    ],
)
def test_for_rows_each_node_adds_its_own_noise(method, what, monkeypatch):
    """A head that is fitted without noise, or a support set, rules DP-SGD out."""
    noised, added = [], Noise.added

    def watched(self, sums, deviation):
        noised.append((sums, deviation))
        return added(self, sums, deviation)

    monkeypatch.setattr(Noise, "added", watched)
    rows = USERS["t0"].train.all
    other = Examples(torch.cat([rows.inputs[:-1], 1e3 * rows.inputs[-1:]]), rows.targets)
    firsts = []
    for own in (rows, other):
        noised.clear()
        users = {"t0": replace(USERS["t0"], train=TrainRows(own, 5)), "t1": USERS["t1"]}
        federation, _ = sent(users, method, unit="row", sampling_rate=1)
        firsts.append(noised[0][0])
    record = federation.strategy.privacy
    (release,), whole = record["releases"], what == "whole updates"
    assert release["what"].startswith(what)
    assert [size for _, size in noised] == [release["noise_multiplier"] * (1 + whole)] * (
        2 * release["steps"]
    )
    # Another value for a row is two steps from it: one row less, and one more.
    assert 0 < norm(descend(*firsts, 1)) <= 2 + 1e-6
    assert record["epsilon_against_server"] == record["epsilon"] <= 4


def test_the_audit_passes_a_run_and_catches_a_tenth_of_its_noise(monkeypatch):
    audit = imported(Path(__file__).parents[2] / "experiments/audit.py", monkeypatch).audit
    sizes = {"planted": 200, "users": 4, "rate": 1, "rounds": 2, "width": 60}
    honest, quiet = (audit(2, **sizes, quieter=factor) for factor in (1, 10))
    assert honest.lower_bound < honest.stated < quiet.lower_bound
