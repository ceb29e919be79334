"""Secure sums with an epsilon: the nodes' shares of the noise, and what the server can claim."""

import math
from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord
from helpers import Federation, assert_same, distance, user
from secure_sums.dropping import SECURE, dropping, step_of, steps
from torch import nn

from fedpersonal import protocol
from fedpersonal.errors import BadInputError, MethodFailedError
from fedpersonal.methods.exchange import ExchangeMethod, bounded_task
from fedpersonal.privacy.accountant import Mechanism, epsilon_of
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.secure_sums.ring import NARROW, Ring
from fedpersonal.secure_sums.summands import Updates, check_request
from fedpersonal.secure_sums.wire import SumRequest
from fedpersonal.strategies import PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

USERS = {f"t{at}": user(at) for at in range(6)}
PRIVATE = SECURE | {"epsilon": 4.0, "clip_norm": 0.5}


class Padded(nn.Sequential):
    """No gradient reaches `spare`, so all that a round adds to it is noise."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 3))
        self.spare = nn.Parameter(torch.zeros(40_000))


def federation(nodes=6):
    return Federation(USERS, Padded().double(), nodes)


def noise_of(found, users_per_round=6, **privacy):
    """On the sum, in units of the noise that a trusted server would add."""
    settings = {"users_per_round": users_per_round, "evaluate_every": 0}
    spare = found.start("fedavg-ft", privacy=PRIVATE | privacy, **settings)["spare"]
    (release,) = found.strategy.privacy["releases"]
    return spare * users_per_round / PRIVATE["clip_norm"] / release["noise_multiplier"]


@pytest.mark.parametrize(
    ("gone", "settings", "variance"),
    [
        ((), {}, 6 / 4),
        ((1, 2), {}, 1),
        ((), {"threshold": 6}, 1),
        ((1, 2), {"colluders": 1}, 4 / 3),
        ((), {"threshold": 5, "colluders": 2, "seeded": False}, 6 / 3),
    ],
)
def test_the_fewest_nodes_less_the_colluders_add_the_whole_noise(gone, settings, variance):
    noise = noise_of(dropping(federation(), gone, "mask"), **settings)
    assert noise.var() == pytest.approx(variance, rel=0.05)
    assert abs(noise.mean()) < 0.05


def test_nodes_without_a_sampled_user_add_their_noise_too():
    found = federation()
    assert noise_of(found, users_per_round=1).var() == pytest.approx(6 / 4, rel=0.05)
    assert steps(found).count("mask") == 6


def test_the_noise_allows_for_each_nodes_rounding(monkeypatch):
    coarse = Ring(1, 10)
    monkeypatch.setattr(Updates, "ring", coarse)
    sensitivity = 1 + 3 * coarse.step * math.sqrt(40_015)
    assert noise_of(federation(3), threshold=3).std() == pytest.approx(sensitivity, rel=0.03)
    assert sensitivity > 1.5 and NARROW.step < coarse.step


def test_under_the_noise_lies_the_clipped_sum_and_a_row_less_changes_no_noise():
    def trained(users, **privacy):
        found = Federation(users, Padded().double(), 3)
        return found.start("fedavg-ft", users_per_round=6, privacy=PRIVATE | privacy)

    rows = USERS["t0"].train
    other = USERS | {"t0": replace(USERS["t0"], train=replace(rows, all=rows.all[1:]))}
    secure, trusted = (
        {name: own - trained(other, secure_sums=on)[name] for name, own in first.items()}
        for on in (True, False)
        for first in [trained(USERS, secure_sums=on)]
    )
    assert_same(secure, trusted, NARROW.step)
    assert max(float(own.abs().max()) for own in secure.values()) > 1e-4


def test_a_real_nodes_noise_follows_no_seed():
    def trained(simulated):
        found = federation(3)
        for node in found.grid.get_node_ids():
            found.grid._host.context(node).node_config["simulated"] = simulated
        return found.start("fedavg-ft", users_per_round=6, privacy=PRIVATE)

    assert_same(trained(True), trained(True))
    assert distance(trained(False), trained(False)) > 0.1


def test_against_the_server_sampling_counts_for_nothing():
    found = federation(3)
    found.start("fedavg-ft", 4, users_per_round=2, privacy=PRIVATE)
    record = found.strategy.privacy
    (release,) = record["releases"]
    whole = epsilon_of([Mechanism(release["noise_multiplier"], 1, 4)], 1e-5)
    assert release["noised_by"] == "nodes" and release["sampling_rate"] == pytest.approx(1 / 3)
    assert record["epsilon"] <= 4 < record["epsilon_against_server"] == whole


@pytest.mark.exhaustive
def test_what_dp_sgd_has_noised_is_only_masked():
    plain, secure = (
        federation(3).start("fedavg-ft", privacy=PRIVATE | {"unit": "row", "secure_sums": on})
        for on in (False, True)
    )
    assert_same(secure, plain, NARROW.step)


class Ones(ExchangeMethod):
    """Each user adds 1 to the first value."""

    @property
    def privacy_weight(self):
        return 1.0

    def prepare(self, federation, shared):
        sums = federation.private_sums("ones")
        self.__dict__["found"] = sums.next({}, 40_000), sums.deviation
        return shared

    @bounded_task("ones")
    def ones(self, cohort):
        yield [torch.eye(1, 40_000).expand(len(cohort.train), -1)]


@pytest.mark.parametrize(("colluders", "variance"), [(0, 1), (1, 3 / 2)])
def test_a_cohorts_noise_is_shared_by_all_honest_nodes(colluders, variance):
    found, privacy = federation(3), SECURE | {"epsilon": 50.0, "colluders": colluders}
    strategy = PersonalizedStrategy(method := Ones(), privacy=privacy)
    strategy.start(found.grid, ArrayRecord(found.initial))
    (total, deviation), (release,) = method.__dict__["found"], strategy.privacy["releases"]
    assert deviation == pytest.approx(release["noise_multiplier"] * math.sqrt(variance))
    assert total[1:].std() == pytest.approx(deviation, rel=0.02)
    assert total[0] == pytest.approx(len(USERS), abs=6 * deviation)


def test_a_node_lets_no_share_of_the_noise_pass_for_the_whole():
    found = federation()
    deliver = found.grid.deliver

    def altered(message):
        if step_of(message) == "unmask":
            body = protocol.read_body(message.content, SumRequest)
            body.step.survivors = body.step.survivors[:3]
            message.content = protocol.write(body)
        return deliver(message)

    found.grid.deliver = altered
    with pytest.raises(MethodFailedError, match="fewer nodes are left"):
        found.start("fedavg-ft", users_per_round=6, privacy=PRIVATE)
    request = protocol.read_body(found.traffic[6][0].content, protocol.Request)
    with pytest.raises(BadInputError, match="a share of the noise is too little"):
        check_request(request.model_copy(update={"privacy": PrivacySettings(epsilon=4.0)}))
