"""An aggregator of one's own, under a method that sends weights and one that sends gradients."""

import pytest
import torch
from helpers import Federation, assert_same, split_network, unequal_users

from fedpersonal import Aggregator
from fedpersonal.core.tensors import descend, norm, scaled
from fedpersonal.errors import MethodFailedError

pytestmark = pytest.mark.usefixtures("made_up_flops")

# With these settings, the weights change by the aggregated update or by its negative.
METHODS = {
    "fedavg-ft": {},
    "fedmaml": {"server_optimizer": "sgd", "server_rate": 1.0, "clip_norm": None},
}
USERS = {name: own for name, own in unequal_users().items() if name.startswith("t")}
every_method = pytest.mark.parametrize("method", METHODS)


class Clipped(Aggregator):
    limit: float

    def per_user(self, update, origin):
        change = descend(update, origin, 1)
        return descend(origin, scaled(change, (self.limit / norm(change)).clamp(max=1)), -1)


class Median(Aggregator):
    def finish(self, updates, weights, origin):
        return {name: torch.stack([u[name] for u in updates]).median(0).values for name in origin}


class Halved(Aggregator):
    def per_node(self, mean, weight, origin):
        return {name: mean[name].lerp(origin[name], 0.5) for name in mean}


class Broken(Aggregator):
    def finish(self, updates, weights, origin):
        raise KeyError("a slip")


def change(method, users=USERS, nodes=1, stack=None, **schedule):
    federation = Federation(users, nodes=nodes, stack=stack)
    trained = federation.start(method, **METHODS[method], **schedule)
    stacked = federation.result.train_metrics_clientapp[1]["stacked"]
    assert stacked == (len(users) if stack else 0)
    return descend(trained, federation.initial, 1)


def each_alone(method):
    return [change(method, {name: own}) for name, own in USERS.items()]


@every_method
def test_each_user_is_clipped_before_the_mean_stacked_or_not(method):
    alone = each_alone(method)
    limit = float(torch.stack(list(map(norm, alone))).median())  # so that only some are clipped
    sizes = [len(own.train.all) if method == "fedavg-ft" else 1 for own in USERS.values()]
    parts = [
        scaled(own, min(limit / norm(own), 1) * size / sum(sizes))
        for own, size in zip(alone, sizes, strict=True)
    ]
    expected = {name: sum(part[name] for part in parts) for name in parts[0]}
    for layout in ({}, {"stack": "cpu"}, {"nodes": 2}):
        assert_same(change(method, aggregator=Clipped(limit=limit), **layout), expected, 1e-12)


@every_method
def test_the_server_may_take_a_median_of_the_nodes(method):
    alone = each_alone(method)
    expected = {name: torch.stack([a[name] for a in alone]).median(0).values for name in alone[0]}
    assert_same(change(method, nodes=5, aggregator=f"{__name__}:Median"), expected, 1e-12)


@every_method
@pytest.mark.parametrize("stack", [None, "cpu"])
def test_a_node_may_change_what_it_sends(method, stack):
    expected = scaled(change(method), 0.5)
    assert_same(change(method, stack=stack, aggregator=Halved()), expected, 1e-12)


@pytest.mark.parametrize("aggregator", [Clipped(limit=0.01), Halved(), Median()], ids=repr)
def test_counters_pass_it_by(aggregator):
    def steps(**schedule):
        federation = Federation(USERS, split_network(torch.nn.BatchNorm1d(5)), nodes=5)
        trained = federation.start("fedavg-ft", batch_size=4, **schedule)
        return trained["encoder.1.num_batches_tracked"].item()

    assert steps(aggregator=aggregator) == steps() > 1


def test_a_fault_in_it_is_the_methods_failure():
    with pytest.raises(MethodFailedError, match=r"`finish` failed\. KeyError: 'a slip'"):
        change("fedavg-ft", aggregator=Broken())
