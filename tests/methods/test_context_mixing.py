"""Context mixing: its counts against counting by hand, and what its training may not see."""

from collections import Counter
from functools import partial

import pytest
import torch
from helpers import SCHEMAS, Federation, assert_same, network, task_of, token_rows

from fedpersonal import BadInputError, protocol
from fedpersonal.core.examples import TrainRows
from fedpersonal.core.tensors import under_prefix
from fedpersonal.datasets.users import User
from fedpersonal.methods import shared_counts as counting
from fedpersonal.methods.context_mixing import held_out_chances
from fedpersonal.models.context_mixing import SHARED_COLUMNS, ContextMixer, Mixer, candidates
from fedpersonal.models.token_counts import (
    LATEST,
    LENGTHS,
    NO_TOKEN,
    SHARED_LENGTHS,
    History,
    SharedCounts,
    context_hashes,
)
from fedpersonal.schema import Schema, Task

VOCABULARY, WINDOW = 6, 20
SCHEMA = Schema(Task.LAST_TOKEN, (WINDOW,), VOCABULARY)


def random_rows(seed, count=150, kinds=3):
    """Token 0 is a token as any other, and a window is never padded."""
    stream = torch.randint(kinds, (count + WINDOW,), generator=torch.Generator().manual_seed(seed))
    return token_rows(stream, WINDOW)[WINDOW:]


def counted(users, min_count=2):
    return counting.shared_counts(VOCABULARY, min_count, partial(counting.count_runs, users))


def runs_of(rows, length):
    pairs = zip(rows.inputs.tolist(), rows.targets.tolist(), strict=True)
    return [(*window[WINDOW - length :], target) for window, target in pairs]


def whole_streams(seeds, count=150):
    """Rows from each stream's start, so that every run's beginning is counted too."""
    streams = (random_rows(seed, count).targets + 1 for seed in seeds)
    return [token_rows(stream, WINDOW) for stream in streams]


@pytest.mark.parametrize("min_count", [1, 3])
def test_shared_counts_are_those_of_all_rows_together(min_count):
    users = whole_streams(range(3))
    shared, asked = counted(users, min_count), users[0][WINDOW:]
    found = shared.followers(context_hashes(asked.inputs, SHARED_LENGTHS))
    assert (
        shared.totals.tolist() == torch.cat([u.targets for u in users]).bincount(None, 6).tolist()
    )
    for place, length in enumerate(SHARED_LENGTHS):
        each = [Counter(runs_of(own, length)) for own in users]
        total = sum(each, Counter())
        for row, run in enumerate(runs_of(asked, length)):
            expected = {
                (token, total[longer] - min_count + 1, sum(longer in own for own in each))
                for token in range(VOCABULARY)
                if total[longer := (*run[:-1], token)] >= min_count
            }
            entries = zip(*(part[row, place].tolist() for part in found), strict=True)
            assert set(entries) - {(NO_TOKEN, 0, 0)} == expected


def test_much_data_keeps_the_commonest_runs_within_the_bounds(monkeypatch):
    monkeypatch.setattr(counting, "MAX_LISTED", 12)
    monkeypatch.setattr(counting, "MAX_KEPT", 8)
    noise = random_rows(0, 200, kinds=VOCABULARY).targets
    rows, sizes = token_rows(torch.cat([noise, torch.tensor([1, 2, 3] * 60)]), WINDOW), []

    def sums(asked):
        sizes.append(len(asked["runs"]))
        return counting.count_runs([rows], asked)

    shared = counting.shared_counts(VOCABULARY, 1, sums)
    assert max(sizes) <= 12 and len(shared.contexts) <= 8 * len(SHARED_LENGTHS)
    found = shared.followers(context_hashes(rows.inputs[-1:], SHARED_LENGTHS))
    assert found.tokens[0, :, 0].tolist() == [3] * len(SHARED_LENGTHS)


def test_a_history_gives_what_followed_before_a_time_with_the_latest_first():
    rows, now = random_rows(0), torch.arange(150).flip(0)
    history = History.of(rows[:40]).extended(rows[40:])
    found = history.followers(context_hashes(rows.inputs), now)
    for place, length in enumerate(LENGTHS):
        runs = runs_of(rows, length)
        for row, run in enumerate(runs):
            earlier = [other[-1] for other in runs[: now[row]] if other[:-1] == run[:-1]]
            assert found[row, place].tolist() == (earlier[::-1] + [NO_TOKEN] * LATEST)[:LATEST]


def test_the_window_is_counted_as_a_history_of_its_own():
    rows, nothing = random_rows(0, 30, kinds=2), counted([random_rows(0, 1)])
    contexts = context_hashes(rows.inputs)
    own = History.of(rows[:0]).followers(contexts, rows.targets)
    found = candidates(rows.inputs, own, nothing.followers(contexts[:, 1:7]), torch.ones(6))
    first = 3 * len(LENGTHS) + 3 * len(SHARED_LENGTHS)
    for window, tokens, features in zip(rows.inputs.tolist(), *found[:2], strict=True):
        assert set(tokens.tolist()) == {*window, NO_TOKEN}
        for token, own in zip(tokens[:2].tolist(), features, strict=False):
            expected = [
                sum(
                    window[at : at + n + 1] == [*window[WINDOW - n :], token]
                    for at in range(WINDOW)
                )
                for n in LENGTHS
            ]
            assert own[first : first + len(LENGTHS)].expm1().tolist() == pytest.approx(
                expected, 1e-4
            )


@pytest.mark.parametrize(("known", "kept"), [(100, 100), (120, 60), (10, 0)])
def test_training_sees_the_counts_that_a_fit_without_the_later_rows_would_have(known, kept):
    own, *others = whole_streams(range(3))
    at, seen, mixer = torch.arange(120, 150), [], Mixer(4)
    mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    times = torch.full_like(at, known), torch.full_like(at, kept), at < 0
    held_out_chances(mixer, counted([own, *others]), own, at, *times)

    shared, contexts = counted([own[:kept], *others]), context_hashes(own.inputs[at])
    history = History.of(own[:known]).followers(contexts, at)
    followers = shared.followers(contexts[:, SHARED_COLUMNS])
    expected = candidates(own.inputs[at], history, followers, shared.totals)
    torch.testing.assert_close(seen[0], expected)


def federation_of(streams, nodes=2):
    users = {
        f"t{at}": User(TrainRows(rows[:-100], 1), rows[-100:])
        for at, rows in enumerate(token_rows(stream, WINDOW) for stream in streams)
    }
    return Federation(users, network("lstm", torch.float32), nodes, SCHEMA)


def test_it_learns_a_rule_of_each_user_and_nothing_from_noise():
    cycles = [torch.randperm(6, generator=torch.Generator().manual_seed(s)) for s in range(3)]
    noise = [random_rows(seed, 300, VOCABULARY).targets for seed in range(3)]
    federation = federation_of([*(cycle.repeat(50) for cycle in cycles), *noise])
    shared = federation.start("context-mixing", steps=20, metrics=["log-loss"])
    results = federation.strategy.evaluate(list(federation.users), shared, [0]).values()
    losses = [result.scores[0]["log-loss"] for result in results]
    assert max(losses[:3]) < 0.1
    assert losses[3:] == pytest.approx([torch.tensor(6.0).log().item()] * 3, abs=0.15)


def test_only_sums_reach_the_server_and_the_layout_does_not_matter():
    streams = [random_rows(seed, 200).targets for seed in range(4)]
    one, three = federation_of(streams, nodes=1), federation_of(streams, nodes=3)
    shared = one.start("context-mixing", steps=3)
    assert_same(shared, three.start("context-mixing", steps=3), 1e-3)
    assert len(SharedCounts(**under_prefix("shared_", shared)).contexts)
    for message, reply in one.traffic:
        sent = protocol.read_tensors(reply.content) if reply.content.array_records else {}
        assert len(protocol.by_number(sent)) == task_of(message).startswith("sum of ")


def test_other_data_and_newer_models_are_refused():
    with pytest.raises(BadInputError, match="the one token that follows"):
        ContextMixer(SCHEMAS["lstm"], 4)
    with pytest.raises(BadInputError, match="upgrade fedpersonal"):
        ContextMixer(SCHEMA, 4, version=2)
