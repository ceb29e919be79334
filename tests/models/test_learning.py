"""Learning from each token after predicting it, against a model that is made anew for each."""

from functools import partial

import pytest
import torch
from helpers import token_rows

from fedpersonal.core.examples import Examples
from fedpersonal.core.inputs import SCORING_BATCH
from fedpersonal.core.tensors import with_prefix
from fedpersonal.methods.shared_counts import count_runs, shared_counts
from fedpersonal.models.factory import build_network
from fedpersonal.models.learning import can_learn, learning
from fedpersonal.models.token_counts import History
from fedpersonal.schema import Schema, Task

SCHEMA = Schema(Task.LAST_TOKEN, (6,), 5)
STREAM = torch.randint(1, 5, (SCORING_BATCH + 70,), generator=torch.Generator().manual_seed(0))
ROWS, FITTED = token_rows(STREAM, 6), 40


def ngram(rows):
    model = build_network(SCHEMA, 0, "ngram", order=4, smoothing=0.5)
    model.count(rows)
    return model


def ngram_cache(rows):
    model = build_network(SCHEMA, 0, "ngram", order=3, smoothing=2, cache_weight=3)
    model.count(rows)
    return model


def ngram_mix(rows):
    counts = {"order": 3, "smoothing": 1, "network_share": 0.4}
    model = build_network(SCHEMA, 0, "lstm", latent=3, hidden=4, counts=counts)
    model.counts.count(rows)
    return model


def context_mixing(rows):
    model = build_network(SCHEMA, 0, "context-mixing", width=8)
    shared = shared_counts(5, 2, partial(count_runs, [ROWS[:FITTED]]))
    tables = with_prefix("shared_", shared._asdict()) | with_prefix(
        "own_", History.of(rows)._asdict()
    )
    model.load_state_dict(model.state_dict() | tables)
    for layer in model.mixer.of_row, model.mixer.of_cache:
        layer.weight.data[:, -1] = 0  # its input that says whether it is learning
    return model


def learned(model, rows):
    return torch.cat(list(learning(model, rows, 5)))


with_each_model = pytest.mark.parametrize(
    "made_from", [ngram, ngram_cache, ngram_mix, context_mixing]
)


@with_each_model
def test_each_answer_is_that_of_a_model_of_all_earlier_rows(made_from):
    model = made_from(ROWS[:FITTED])
    before = model(ROWS.inputs)
    found = learned(model, ROWS[FITTED:])
    for at in 0, 1, 2, 100, SCORING_BATCH - 1, SCORING_BATCH, len(found) - 1:
        expected = made_from(ROWS[: FITTED + at])(ROWS.inputs[FITTED + at][None])
        torch.testing.assert_close(found[at], expected[0])
    assert can_learn(model) and torch.equal(model(ROWS.inputs), before)


@with_each_model
@pytest.mark.parametrize("other", [1, 5])
def test_no_token_is_seen_before_it_is_predicted(made_from, other):
    model, changed = made_from(ROWS[:FITTED]), STREAM.clone()
    changed[FITTED + 30 :] = other
    first, second = (learned(model, token_rows(s, 6)[FITTED:]).exp() for s in (STREAM, changed))
    torch.testing.assert_close(first[:31], second[:31, :5])
    assert not torch.allclose(first[40], second[40, :5], atol=1e-3)
    torch.testing.assert_close(second.sum(1), torch.ones(len(second)))


@with_each_model
def test_a_token_beyond_the_vocabulary_has_a_chance_once_it_has_occurred(made_from):
    rows = token_rows(torch.tensor([1, 2, 6, 1, 2, 6, 1, 5]), 6)
    possible = learned(made_from(ROWS[:FITTED]), rows).exp() > 1e-20
    assert possible[:, 6].tolist() == [False] * 3 + [True] * 5 and not possible[:, 5].any()


def test_an_unknown_target_teaches_nothing():
    model, rows = ngram(ROWS[:FITTED]), ROWS[FITTED : FITTED + 9]
    unknown = Examples(rows.inputs, torch.full_like(rows.targets, -100))
    torch.testing.assert_close(learned(model, unknown), model(rows.inputs))


def test_a_network_stays_frozen():
    model = build_network(SCHEMA, 0, "lstm", latent=3, hidden=4)
    found = learned(model, token_rows(torch.tensor([1, 5, 2]), 6))
    torch.testing.assert_close(found[:, :5], model(token_rows(torch.tensor([1, 0, 2]), 6).inputs))
    assert not can_learn(model) and not found[:, 5].exp().any()
