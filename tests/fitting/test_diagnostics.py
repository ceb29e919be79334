"""The figures of a fit's report, held to scikit-learn's, for models whose behaviour is known."""

from statistics import fmean

import numpy as np
import pandas as pd
import pytest
import torch
from fitting.making import read
from sklearn import metrics

from fedpersonal.fitting.diagnostics import Collector
from fedpersonal.models.ngram import NGramModel
from fedpersonal.report import diagnostics as names
from fedpersonal.report.diagnostics import KEPT, Diagnostics

USERS, ROWS = 12, 60


class Linear(torch.nn.Module):
    """Of some inputs alone."""

    def __init__(self, dataset, weights):
        super().__init__()
        self.weights = torch.zeros(*dataset.schema.input_shape, dataset.schema.outputs)
        starts = np.cumsum([0, *(column.width for column in dataset.schema.columns)])
        for start, column in zip(starts, dataset.schema.columns, strict=False):
            self.weights[start] = torch.tensor(weights.pop(column.name, 0.0))

    def forward(self, inputs):
        return inputs @ self.weights

    def interval(self, inputs, outputs):
        return outputs - 0.5, outputs + 0.5


def people(tmp_path, label, **keys):
    chance, user = np.random.default_rng(0), np.repeat(np.arange(USERS), ROWS)
    frame = pd.DataFrame({"person": user, "age": chance.normal(size=USERS)[user]})
    frame[["dose", "noise"]] = chance.normal(size=(len(user), 2))
    frame["day"] = np.tile(np.arange(ROWS) // 2, USERS)
    frame["y"] = label(2 * frame.dose + 2 * frame.age + chance.normal(size=len(user)))
    frame.to_csv(tmp_path / "a.csv", index=False)
    return frame, read(tmp_path / "a.csv", user="person", label="y", **keys)


def collected(dataset, model, users=slice(None)):
    collector, outputs = Collector(dataset), {}
    for user, own in list(dataset.splits.items())[users]:
        outputs[user] = model(torch.from_numpy(dataset.encode(own.held_out)))
        collector.add(user, model, outputs[user])
    return Diagnostics.model_validate_json(collector.sums().model_dump_json()), outputs


def learned_and_test(dataset):
    return [(np.append(*own[1:3]), own.held_out) for own in dataset.splits.values()]


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    frame, dataset = people(tmp_path_factory.mktemp("two"), lambda z: 1 * (z > 1))
    return frame, dataset, Linear(dataset, {"dose": [0, 4.0], "age": [0, 4.0]})


def test_two_classes(two):
    frame, dataset, model = two
    sums, outputs = collected(dataset, model)
    truths = [frame.y.to_numpy()[test] for _, test in learned_and_test(dataset)]
    chances = [own.softmax(1)[:, 1].numpy() for own in outputs.values()]
    truth, chance, kept = np.concatenate(truths), np.concatenate(chances), sums.scores[KEPT]
    assert kept.by_row["accuracy"].value == metrics.accuracy_score(truth, chance > 0.5)
    assert kept.by_row["log-loss"].value == pytest.approx(metrics.log_loss(truth, chance), 1e-4)
    assert sums.auc(KEPT) == pytest.approx(metrics.roc_auc_score(truth, chance), abs=1e-3)
    both = [pair for pair in zip(truths, chances, strict=True) if len(set(pair[0])) == 2]
    areas = [metrics.roc_auc_score(*pair) for pair in both]
    assert kept.by_user["auc"] == pytest.approx((sum(areas), len(areas)))
    balanced = metrics.balanced_accuracy_score(truth, chance > 0.5)
    assert sums.balanced_accuracy(KEPT) == pytest.approx(balanced)
    confusions = [[sums.pairs[true].get(said, 0) for said in (0, 1)] for true in (0, 1)]
    assert confusions == metrics.confusion_matrix(truth, chance > 0.5).tolist()
    lowest, order = sums.calibration(4)[0], chance.argsort()
    assert lowest.rows == pytest.approx(len(truth) / 4, abs=2)
    first = order[: lowest.rows]
    assert lowest[1:] == pytest.approx((chance[first].sum(), truth[first].sum()), 1e-4)


def test_columns_matter_as_the_model_uses_them_even_if_constant_within_users(two):
    found = collected(*two[1:])[0].importance
    assert found["noise"].rise == pytest.approx(0, abs=1e-4)
    assert min(found[name].rise / found[name].loss for name in ("dose", "age")) > 0.5
    assert (found["age"].users_varying, found["dose"].users_varying) == (0, USERS)


def test_the_files_of_two_groups_of_users_add_up(two):
    def added(a, b):
        if isinstance(a, dict):
            return a | b | {key: added(a[key], b[key]) for key in a.keys() & b.keys()}
        return tuple(map(added, a, b)) if isinstance(a, tuple) else a + b

    def flat(found, path=()):
        if not isinstance(found, dict | tuple):
            return {path: found}
        parts = found.items() if isinstance(found, dict) else enumerate(found)
        return {k: v for key, part in parts for k, v in flat(part, (*path, key)).items()}

    first, rest, whole = (
        collected(*two[1:], users)[0].model_dump(exclude={"format"}, exclude_none=True)
        for users in (slice(5), slice(5, None), slice(None))
    )
    assert flat(added(first, rest)) == pytest.approx(flat(whole))


def test_the_commonest_answer_is_the_users_own_and_ratings_count_as_numbers(tmp_path):
    frame, dataset = people(tmp_path, lambda z: (z / 2 + 3).round().clip(1, 5).astype(int))
    sums, outputs = collected(dataset, Linear(dataset, {"dose": [-2.0, -1, 0, 1, 2]}))
    parts = learned_and_test(dataset)
    overall = frame.y[np.concatenate([learned for learned, _ in parts])].value_counts()
    hits, misses = [], []
    for (learned, test), logits in zip(parts, outputs.values(), strict=True):
        hits += list(frame.y[test] == max(frame.y[learned].mode(), key=overall.get))
        misses += list(frame.y[test] - logits.softmax(1).numpy() @ np.arange(1, 6))
    assert sums.scores[names.OWN_USUAL].by_row["accuracy"].value == fmean(hits)
    assert sums.scores[KEPT].by_row["mae"].value == pytest.approx(fmean(map(abs, misses)), 1e-5)


def test_a_quantity_over_time(tmp_path):
    frame, dataset = people(tmp_path, lambda z: 100 + 10 * z, time="day", lags=2)
    sums, outputs = collected(dataset, Linear(dataset, {"dose": 0.8, "age": 0.8}))
    target, parts = dataset.book.target, learned_and_test(dataset)
    truth = np.concatenate([frame.y[test] for _, test in parts])
    said = torch.cat(list(outputs.values())).flatten().numpy() * target.scale + target.center
    kept = sums.scores[KEPT].by_row
    assert kept["mae"].value == pytest.approx(metrics.mean_absolute_error(truth, said), 1e-4)
    assert sums.r_squared(KEPT, target.scale) == pytest.approx(metrics.r2_score(truth, said), 1e-4)
    assert kept["coverage"].value == fmean(abs(truth - said) <= target.scale / 2)
    assert kept["width"].value == pytest.approx(target.scale)
    assert sums.scores[names.OWN_USUAL].by_row["mse"].value == pytest.approx(
        fmean(np.concatenate([(frame.y[t] - frame.y[own].mean()) ** 2 for own, t in parts])), 1e-4
    )
    # Each day has two rows, and neither may see the other.
    for name, known in (names.LAST, np.append), (names.LAST_FROZEN, lambda learned, _: learned):
        errors = [
            frame.y[row] - earlier.y.iloc[-2:].mean()
            for learned, test in parts
            for row in test
            for earlier in [frame.loc[known(learned, test)].query(f"day < {frame.day[row]}")]
        ]
        wanted = fmean(np.square(errors))
        assert sums.scores[name].by_row["mse"].value == pytest.approx(wanted, 1e-4)


def test_a_model_of_the_last_label_scores_as_that_rule_does_with_either_history(tmp_path):
    _, dataset = people(tmp_path, lambda z: z.cumsum(), time="day", lags=2)
    sums = collected(dataset, Linear(dataset, {dataset.book.lags.name: 1.0}))[0]
    errors = {name: own.by_row["mse"].value for name, own in sums.scores.items()}
    assert errors[KEPT] == pytest.approx(errors[names.LAST], 1e-4)
    assert errors[names.FROZEN] == pytest.approx(errors[names.LAST_FROZEN], 1e-4)
    assert errors[names.FROZEN] > 2 * errors[KEPT]
    assert [name for name, own in sums.importance.items() if own.rise > 1e-3] == ["earlier y"]


def test_learning_from_each_token_is_scored_apart(tmp_path):
    (tmp_path / "ann").write_text("ls\ncd\n" * 40 + "vi\n" * 21)
    dataset = read(tmp_path)
    model = NGramModel(dataset.schema, order=2)
    model.count(dataset.load(0).train.all)
    right = {n: own.by_row["accuracy"] for n, own in collected(dataset, model)[0].scores.items()}
    assert right[KEPT].size == right[names.LEARNING].size == 20
    assert right[KEPT].value == right[names.OWN_USUAL].value == 0
    assert right[names.LAST].value == 1 > right[names.LEARNING].value > 0.5
