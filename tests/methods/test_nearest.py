"""The nearest rows against scikit-learn."""

import pytest
from helpers import (
    SCHEMAS,
    Federation,
    examples,
    network,
    user,
)
from methods.references import (
    model_after,
)
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from fedpersonal.core.examples import Examples
from fedpersonal.errors import BadInputError
from fedpersonal.models.factory import build_network
from fedpersonal.schema import Schema, Task


@pytest.mark.parametrize("neighbours", [1, 5])
def test_classes_get_the_neighbours_shares(neighbours):
    rows, new = examples(30), examples(40, 1).inputs
    model = model_after({"name": "nearest", "neighbours": neighbours}, rows)
    theirs = KNeighborsClassifier(neighbours).fit(rows.inputs, rows.targets)
    assert model(new).argmax(1).tolist() == theirs.predict(new).tolist()
    assert model(new).exp().numpy() == pytest.approx(theirs.predict_proba(new), abs=1e-4)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("neighbours", "used"), [(1, 1), (4, 4), (99, 30)])
def test_quantities_get_the_neighbours_mean(neighbours, used, outputs):
    inputs, new = examples(30).inputs, examples(40, 1).inputs
    rows = Examples(inputs, inputs[:, :outputs].sin().squeeze(1))
    schema = Schema(Task.REGRESSION, (4,), outputs)
    model = model_after({"name": "nearest", "neighbours": neighbours}, rows, schema=schema)
    theirs = KNeighborsRegressor(used).fit(inputs, rows.targets).predict(new)
    assert model(new).numpy() == pytest.approx(theirs.reshape(40, outputs))


def test_each_user_is_scored_on_its_own_rows_and_none_leaves():
    users = {f"t{seed}": user(seed, kind="vgg") for seed in range(3)}
    federation = Federation(users, network("vgg"), schema=SCHEMAS["vgg"])
    federation.start("nearest")
    scores = federation.strategy.personalize(federation.grid, federation.result.arrays)
    for name, own in users.items():
        rows, new = own.train.all, own.held_out
        theirs = KNeighborsClassifier(1).fit(rows.inputs.flatten(1), rows.targets)
        assert scores[name] == theirs.score(new.inputs.flatten(1), new.targets)
    assert not federation.strategy.federation.ledger


def test_tokens_are_refused():
    with pytest.raises(BadInputError, match="their floor is `ngram`"):
        build_network(SCHEMAS["lstm"], 0, "nearest", neighbours=1)
