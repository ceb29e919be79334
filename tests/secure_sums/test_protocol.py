"""The protocol itself, with each node's state and each message passed through JSON."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter
from scipy import stats

from fedpersonal.errors import BadMessageError
from fedpersonal.secure_sums import keys
from fedpersonal.secure_sums.messages import Answer, Mask, Share, Step, Unmask
from fedpersonal.secure_sums.node import Participant
from fedpersonal.secure_sums.ring import NARROW, WIDE, added, negated, to_bytes
from fedpersonal.secure_sums.server import Coordinator, TooFewNodesError

STEPS, STEP = ["share", "mask", "unmask"], TypeAdapter(Step)
RINGS = pytest.mark.parametrize("ring", [NARROW, WIDE], ids=["narrow", "wide"])


class Nodes:
    """Those that are `missing` go silent at the step `at`. `change` may alter an answer."""

    def __init__(self, values, ring=NARROW, missing=(), at=None, change=None):
        self.ring, self.missing, self.at, self.change = ring, missing, at, change
        self.vectors = [ring.encode(own, len(values)) for own in values]
        self.states = [Participant().model_dump_json() for _ in values]
        self.keys = [Participant.model_validate_json(own).public_keys() for own in self.states]
        self.asked, self.answers, self.masked = {}, {}, {}

    def ask(self, steps):
        found = {}
        for place, step in steps.items():
            self.asked[step.step, place] = step
            node = Participant.model_validate_json(self.states[place])
            answer = node.answer(STEP.validate_json(step.model_dump_json()))
            self.states[place], vector = node.model_dump_json(), None
            self.answers[step.step, place] = answer
            if step.step == "mask":
                vector = self.masked[place] = node.masked(self.vectors[place])
            if not (step.step == self.at and place in self.missing):
                found[place] = Answer.model_validate_json(answer.model_dump_json()), vector
        return self.change(step.step, found) if self.change else found

    def sum(self, threshold, fewest=0):
        self.server = Coordinator(self.keys, threshold, self.ask, fewest)
        return self.ring.decode(self.server.sum(*self.vectors[0].shape))


def normal(nodes, length=50):
    return np.random.default_rng(0).normal(size=(nodes, length))


def is_uniform(vector):
    """A chi-squared test of each byte of the words. A sound mask fails once in 10**8."""
    data = np.frombuffer(to_bytes(vector), np.uint8).reshape(-1, 8)
    return all(stats.chisquare(np.bincount(own, minlength=256)).pvalue > 1e-9 for own in data.T)


@RINGS
@pytest.mark.parametrize("at", STEPS)
def test_with_a_third_gone_at_any_step_it_is_the_sum_of_those_who_count(ring, at):
    nodes = Nodes(values := normal(9), ring, missing={0, 4, 8}, at=at)
    total = nodes.sum(threshold=6)
    counted = list(range(9)) if at == "unmask" else [1, 2, 3, 5, 6, 7]
    assert nodes.server.survivors == counted
    assert np.abs(total - values[counted].sum(0)).max() <= 9 * ring.step / 2 + 1e-14


@pytest.mark.parametrize("at", STEPS)
def test_below_the_threshold_nothing_is_unmasked(at):
    nodes = Nodes(normal(6), missing={0, 1, 5}, at=at)
    with pytest.raises(TooFewNodesError, match="3 of the 4"):
        nodes.sum(threshold=4)
    assert {step for step, _ in nodes.asked} == set(STEPS[: STEPS.index(at) + 1])


def test_a_sum_that_needs_every_node_is_not_unmasked_without_one():
    nodes = Nodes(normal(4), missing={2}, at="mask")
    with pytest.raises(TooFewNodesError):
        nodes.sum(threshold=2, fewest=4)
    assert ("unmask", 0) not in nodes.asked


@RINGS
def test_a_message_is_uniform_even_with_all_that_the_server_learns(ring):
    nodes = Nodes(normal(4, 20_000), ring, missing={3}, at="mask")
    nodes.sum(threshold=3)
    assert not is_uniform(nodes.vectors[0])
    assert is_uniform(nodes.masked[0])

    def seed(owner):
        return keys.combine({at: nodes.answers["unmask", at].revealed[owner] for at in range(3)})

    def less_pair(vector, other):
        mask = keys.pair_mask(seed(3), nodes.keys[other].for_masks, False, vector)
        return added(vector, mask)

    bare = [
        added(own := nodes.masked[at], negated(keys.own_mask(seed(at), own))) for at in range(3)
    ]
    bare = [less_pair(own, at) for at, own in enumerate(bare)]
    assert is_uniform(bare[0]) and is_uniform(added(bare[0], bare[1]))
    assert not is_uniform(added(added(bare[0], bare[1]), bare[2]))
    # The fourth node's vector came late, after the server had restored its key.
    late = nodes.masked[3]
    for other in range(3):
        mask = keys.pair_mask(seed(3), nodes.keys[other].for_masks, False, late)
        late = added(late, negated(mask))
    assert is_uniform(late)


def test_masks_follow_no_seed():
    def masked():
        np.random.seed(0)
        nodes = Nodes(normal(2))
        nodes.sum(threshold=2)
        return nodes.masked[0]

    assert (masked() != masked()).all()


def test_a_step_that_comes_again_gets_the_same_answer_and_another_gets_none():
    nodes = Nodes(normal(3))

    def twice(steps):
        first, second = nodes.ask(steps), nodes.ask(steps)
        np.testing.assert_equal(first, second)
        return second

    Coordinator(nodes.keys, 2, twice).sum(1, 50)
    for step in (Unmask(survivors=[0, 1]), nodes.asked["mask", 0], nodes.asked["share", 0]):
        with pytest.raises(BadMessageError, match="out of turn"):
            nodes.ask({0: step})
    done = Participant.model_validate_json(nodes.states[0])
    assert not (done.own_seed or done.for_masks or done.for_shares or done.held)


def test_a_node_refuses_a_sum_over_too_few():
    nodes = Nodes(normal(4))
    with pytest.raises(BadMessageError, match="needs this node and 2"):
        nodes.ask({0: Share(keys=nodes.keys[:2], threshold=3)})
    with pytest.raises(BadMessageError, match="keys must differ"):
        nodes.ask({0: Share(keys=[nodes.keys[0]] * 3, threshold=3)})
    shared = nodes.ask(dict.fromkeys(range(4), Share(keys=nodes.keys, threshold=3)))
    sealed = {other: shared[other][0].sealed[0] for other in (1, 2, 3)}
    with pytest.raises(BadMessageError, match="needs this node and 2"):
        nodes.ask({0: Mask(sealed={1: sealed[1]})})
    with pytest.raises(BadMessageError, match="damaged"):
        nodes.ask({0: Mask(sealed=sealed | {1: shared[0][0].sealed[1]})})
    nodes.ask({0: Mask(sealed=sealed)})
    with pytest.raises(BadMessageError, match="needs this node and 2"):
        nodes.ask({0: Unmask(survivors=[0, 0, 1])})


@pytest.mark.parametrize("at", STEPS)
def test_a_node_with_a_malformed_answer_is_dropped(at):
    def change(step, found):
        return found | {1: (Answer(), np.zeros((1, 3), np.uint64))} if step == at else found

    nodes = Nodes(values := normal(4), change=change)
    total = nodes.sum(threshold=3)
    assert nodes.server.malformed == {1}
    np.testing.assert_allclose(total, values.sum(0) - (at != "unmask") * values[1], atol=1e-8)


def test_a_damaged_share_is_an_error_and_not_a_wrong_sum():
    def change(step, found):
        if step == "unmask":
            found[0][0].revealed[1] = bytes(16)
        return found

    with pytest.raises(BadMessageError, match="do not cancel"):
        Nodes(normal(3), change=change).sum(threshold=2)


@RINGS
@pytest.mark.parametrize("nodes", [2, 3, 4, 100])
def test_a_value_out_of_range_is_an_error_and_all_within_it_add_up(ring, nodes):
    limit = ring.limit(nodes)
    for value in (limit, -limit, 1e308, np.inf, np.nan):
        with pytest.raises(OverflowError, match="range of a secure sum"):
            ring.encode(np.array([0.0, value]), nodes)
    largest = np.nextafter(limit, 0) * np.array([1, -1])
    total = np.zeros((ring.words, 2), np.uint64)
    for _ in range(2 * nodes):
        total = added(total, ring.encode(largest, nodes))
    np.testing.assert_allclose(ring.decode(total), 2 * nodes * largest, rtol=1e-15)


@RINGS
@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=6))
def test_sums_in_the_ring_are_those_of_exact_arithmetic(ring, values):
    total = np.zeros((ring.words, 1), np.uint64)
    for value in values:
        total = added(total, ring.encode(np.array([value]), len(values)))
    steps = sum(round(Fraction(value) * 2**ring.fraction_bits) for value in values)
    assert int.from_bytes(to_bytes(total), "little", signed=True) == steps
    assert ring.decode(total)[0] == pytest.approx(steps * ring.step, rel=1e-15, abs=0)
