"""The forest against scikit-learn."""

import pytest
import torch
from helpers import (
    examples,
)
from methods.references import (
    model_after,
)
from sklearn.ensemble import ExtraTreesRegressor

from fedpersonal.methods.forest import as_tensors
from fedpersonal.models.forest import Trees
from fedpersonal.schema import Schema, Task


def test_a_forest_predicts_as_scikit_learns_trees_do():
    rows, new = examples(60, dtype=torch.float32), examples(40, 1, dtype=torch.float32).inputs
    targets = rows.inputs.sum(1)
    theirs = ExtraTreesRegressor(7, random_state=0).fit(rows.inputs, targets)
    schema = Schema(Task.REGRESSION, (4,), 1)
    ours = Trees(schema)
    ours.load_state_dict(as_tensors([each.tree_ for each in theirs.estimators_], None, schema))
    assert ours(new)[:, 0].tolist() == pytest.approx(theirs.predict(new).tolist(), abs=1e-5)

    rows = rows[(rows.targets != 1).nonzero()[:, 0]]
    torch.manual_seed(0)
    grown = model_after({"name": "forest", "trees": 5}, rows)
    assert torch.equal(grown(rows.inputs).argmax(1), rows.targets)
