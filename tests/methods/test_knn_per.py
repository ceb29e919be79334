"""kNN-Per against scikit-learn."""

import pytest
import torch
from helpers import (
    examples,
    run,
    split_network,
    user_rows,
)
from methods.references import (
    model_after,
)
from sklearn.neighbors import KNeighborsClassifier

from fedpersonal import load_model

pytestmark = pytest.mark.usefixtures("made_up_flops")


def test_knn_per_mixes_the_network_with_the_neighbours_vote():
    base, rows, new = split_network(), examples(30), examples(9, 1).inputs
    model = model_after({"name": "knn-per", "nearest": 4, "bandwidth": 0.5}, rows, base)
    model.share.fill_(0.25)
    with torch.no_grad():
        knn = KNeighborsClassifier(4, weights=lambda d: torch.tensor(-d / 0.5).exp().numpy())
        votes = knn.fit(base.encoder(rows.inputs), rows.targets).predict_proba(base.encoder(new))
        expected = 0.75 * base(new).softmax(1) + 0.25 * torch.tensor(votes)
        torch.testing.assert_close(model(new).exp(), expected)


def test_knn_per_after_fedavg_equals_its_own_start_and_its_models_load(tmp_path):
    methods = (
        "methods=[{name: fedavg-ft}, {name: knn-per, label: after, after: fedavg-ft}, knn-per]"
    )
    folder = run(tmp_path, methods, "save_personal_models=[unseen]")
    after, own = (
        [row["value"] for row in user_rows(folder) if row["method"] == label]
        for label in ("after", "knn-per")
    )
    assert after == own and len(own) == 17
    assert len(load_model(folder, "unseen-000", method="knn-per").keys) >= 4
