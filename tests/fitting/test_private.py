import json
import math

import numpy as np
import pandas as pd
import pytest

import fedpersonal
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.fitting.api import check, train
from fedpersonal.privacy.accountant import Mechanism, epsilon_of
from fedpersonal.privacy.ledger import Ledger
from fedpersonal.report.privacy import privacy_notes
from fedpersonal.report.results import read_results
from fedpersonal.storage import load_tensors
from fedpersonal.strategies.private_sums import NoisySums

COLUMNS = {"user": "person", "label": "answer"}
PRIVATE = ["privacy.epsilon=8"]
DECLARED = ["dataset.declared={answer: ['no', 'yes'], hours: {low: 0, high: 12}, colour: [red]}"]


def people(users=12, each=12, seed=0):
    draw = np.random.default_rng(seed)
    owner, hours = np.repeat(np.arange(users), each), draw.uniform(0, 12, users * each).round(2)
    answer = hours + draw.normal(0, 1, users)[owner] + draw.normal(0, 1, len(owner)) > 6
    colour = draw.choice(["red", "blue"], len(owner))
    found = {"person": owner, "hours": hours, "colour": colour}
    return pd.DataFrame(found | {"answer": np.where(answer, "yes", "no")})


def fit(rows, out, settings=(*PRIVATE, *DECLARED), columns=COLUMNS, update=False):
    return train(rows, columns, out, list(settings), report=False, update=update)


def scores(folder):
    rows = read_results(folder).rows
    return {row.method: np.mean([*row.trials[0].final_scores("seen").values()]) for row in rows}


def spent(folder):
    return json.loads((folder / "run.json").read_text())["privacy"]


def shared_files(folder):
    files = [folder / "models/selected/shared.safetensors", *folder.glob("models/*/frozen-*")]
    files += [*folder.glob("models/0*/shared.safetensors"), *folder.glob("checkpoints/blend-*")]
    return {file.relative_to(folder): load_tensors(file, "") for file in files}


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    rows = people(100)
    rows.loc[rows.person == 7, ["colour", "hours"]] = "only-seven-has-it", 987654.0
    out = tmp_path_factory.mktemp("private") / "fit"
    return fit(rows, out, [*PRIVATE, "privacy.seeded=true"]), rows


def test_one_setting_gives_a_useful_fit_whose_releases_compose_to_the_epsilon(selected):
    privacy, found = spent(selected[0]), scores(selected[0])
    releases = privacy["releases"]
    assert [each["what"] for each in releases] == [
        *("the schema", "shared: sizes", "shared: moments", "shared: gradients"),
        "mixed: variances",
    ]
    assert all(each["begun"] == each["steps"] for each in releases)
    each = [Mechanism(r["noise_multiplier"], r["sampling_rate"], r["steps"]) for r in releases]
    again = epsilon_of(each, 1e-5 - sum(r["delta"] for r in releases))
    assert 7.9 < again == privacy["epsilon"] <= 8
    assert found["selected"] < min(found["local"], 0.4)


def test_what_one_user_alone_has_is_in_no_shared_file(selected):
    book = json.loads(text := (selected[0] / "codebook.json").read_text())
    colour, hours = book["columns"]
    assert colour["categories"] == ["blue", "red"] and 4 < hours["scaling"]["center"] < 8
    assert "seven" not in text + (selected[0] / "config.yaml").read_text()


def test_adapting_spends_nothing_and_changes_nothing_that_is_shared(selected):
    folder, newcomer = selected[0], people(1, 30, seed=1).assign(person="new")
    before = spent(folder), Ledger.read(folder), repr(shared_files(folder))
    assert fedpersonal.adapt(folder, newcomer).keys() == {"new"}
    assert (fedpersonal.predict(folder, newcomer).prediction == newcomer.answer).mean() > 0.75
    assert (spent(folder), Ledger.read(folder), repr(shared_files(folder))) == before


@pytest.mark.parametrize("unit", ["user", "row"])
def test_the_shared_files_follow_from_the_noisy_sums_alone(tmp_path, monkeypatch, unit):
    """Other rows give the same files, once they are made to give the same sums."""
    real, sums = NoisySums.next, []
    settings = [*PRIVATE, *DECLARED, f"privacy.unit={unit}"]
    monkeypatch.setattr(NoisySums, "next", lambda *a: sums.append(real(*a)) or sums[-1])
    first = fit(people(6), tmp_path / "first", settings)
    monkeypatch.setattr(NoisySums, "next", lambda *a: sums.pop(0))
    second = fit(people(6, each=31, seed=5), tmp_path / "second", settings)
    ours, theirs = shared_files(first), shared_files(second)
    assert not sums and len(ours) == 5 and ours.keys() == theirs.keys()
    for name, (tensors, notes) in ours.items():
        assert notes == theirs[name][1]
        assert all(tensor.equal(theirs[name][0][key]) for key, tensor in tensors.items())
    for name in ("codebook.json", "config.yaml"):
        assert (first / name).read_text() == (second / name).read_text()


def test_a_fit_that_was_cut_off_keeps_its_schema_and_its_noise(tmp_path, monkeypatch):
    rows, real, asked = people(2, 600), NoisySums._total, []
    settings = [*PRIVATE, "privacy.unit=row"]

    def total(*arguments):
        if len(asked) == 5 and not (tmp_path / "cut").exists():
            (tmp_path / "cut").touch()
            raise KeyboardInterrupt
        asked.append(real(*arguments))
        return asked[-1]

    monkeypatch.setattr(NoisySums, "_total", total)
    with pytest.raises(KeyboardInterrupt):
        fit(rows, out := tmp_path / "fit", settings)
    before = (out / "config.yaml").read_text()
    assert Ledger.read(out).epsilon("row") == pytest.approx(8, rel=0.01)
    fit(rows, out, settings)
    assert len(asked) == 14 and (out / "config.yaml").read_text() == before
    assert 7.9 < spent(out)["epsilon"] <= 8 and not spent(out)["seeded"]

    (out / "codebook.json").unlink()  # so that it is rebuilt
    for lost in [*out.glob("checkpoints/*.sums/003-*"), *out.glob("checkpoints/*.users.*")]:
        lost.unlink()
    with pytest.raises(RunFailedError, match=r"sum 3 of `shared: gradients` is lost"):
        fit(rows, out, settings)


def test_an_update_adds_to_the_total_and_says_so(tmp_path):
    out = fit(people(4), tmp_path / "fit")
    with pytest.raises(BadInputError, match="spends a new budget, add --update"):
        fit(people(5), out)
    fit(people(5), out, [], update=True)
    noise = sum(r["steps"] / r["noise_multiplier"] ** 2 for r in spent(out)["releases"]) ** -0.5
    total = Ledger.read(out).epsilon("user")
    assert total == pytest.approx(epsilon_of([Mechanism(noise, 1, 2)], 1e-5)) and total > 12
    notes = " ".join(privacy_notes(read_results(out)))
    assert f"2 runs of this folder together have epsilon {math.ceil(total * 100) / 100:g}" in notes
    assert "shared.safetensors" in notes and "outside the guarantee" in notes


def test_an_earlier_fit_without_privacy_voids_the_total(tmp_path):
    out = fit(people(3), tmp_path / "fit", ["methods=[]"])
    fit(people(3), out, [*PRIVATE, *DECLARED], update=True)
    assert Ledger.read(out).epsilon("user") == math.inf
    assert "together have no guarantee" in " ".join(privacy_notes(read_results(out)))


def test_a_quantity_with_times_has_lags_and_intervals(tmp_path):
    rows = people(12).assign(answer=lambda own: 10 * own.hours, day=lambda own: own.index % 12)
    declared = "{answer: {low: 0, high: 120}, hours: {low: 0, high: 12}, day: {low: 0, high: 12}}"
    settings = ["privacy.epsilon=100", f"dataset.declared={declared}", "dataset.drop=[colour]"]
    out = fit(rows, tmp_path / "fit", settings, COLUMNS | {"time": "day"})
    assert json.loads((out / "codebook.json").read_text())["lags"]["count"] == 3
    answers = fedpersonal.predict(out, rows)
    assert rows.answer.between(answers.lower, answers.upper).mean() > 0.8
    assert scores(out)["selected"] < rows.answer.var() / 5


def test_tokens_get_what_others_typed_and_no_token_of_one_user(tmp_path):
    draw, cycle = np.random.default_rng(0), ["ls", "cd", "make", "run", "edit", "save", "quit"]
    (data := tmp_path / "logs").mkdir()
    for user in range(30):
        lines = [cycle[(at + user) % 7] for at in range(draw.integers(6, 9))]
        (data / f"{user}.txt").write_text("\n".join(["secret"] * 50 * (user == 0) + lines))
    settings = ["privacy.epsilon=100", "privacy.seeded=true"]
    with pytest.raises(BadInputError, match="say what a token is"):
        fit(data, tmp_path / "fit", settings, {})
    out = fit(data, tmp_path / "fit", [*settings, "dataset.tokens=lines"], {})
    assert json.loads((out / "codebook.json").read_text())["labels"][1:] == sorted(cycle)
    found = scores(out)
    assert found["private-counts"] < found["local"] - 0.3
    with pytest.raises(BadInputError, match="a token is also the input of those after it"):
        fit(data, tmp_path / "rows", [*settings, "dataset.tokens=lines", "privacy.unit=row"], {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], r"too little data to select two values of `answer`.*dataset\.declared\.answer"),
        ([*DECLARED, "methods=[boosting]"], "a sum for each level of each tree"),
        ([*DECLARED, "methods=[gp]"], "its kernel"),
        ([*DECLARED, "privacy.unit=row", "dataset.time=hours"], "one row decides"),
        (["dataset.declared.color=[red]"], "`color` is no input or label; did you mean `colour`"),
        (["dataset.declared.answer=[yes, no]"], "put it in quotation marks"),
        (["dataset.declared.hours={low: 3, high: 3}"], "`high` must be above `low`"),
        (["dataset.declared.hours=7"], "give a list of values, a range"),
        ([*DECLARED, "dataset.task=regression"], "the task regression needs a range"),
    ],
)
def test_what_cannot_be_private_is_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(BadInputError, match=message):
        fit(people(3), tmp_path / "fit", [*PRIVATE, *settings])
    assert not (tmp_path / "fit").exists()


def test_a_check_spends_nothing_and_names_what_would_be_selected():
    lines = check(people(3), COLUMNS, [*PRIVATE, "dataset.declared.colour=[red]"])
    assert lines[1:3] == ["Declared:   colour", "Selected:   hours, answer, with 30% of the budget"]
