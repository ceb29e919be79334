"""A fit among sites is `fit`: every site leaves with a folder that works as a fit's does."""

import json
import re
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
import torch
from fitting.making import write
from PIL import Image
from sites.together import COLUMNS, FLOORS, HEADER, NETWORK, Together, rows, tables

import fedpersonal
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.api import train
from fedpersonal.report import write_report
from fedpersonal.report.diagnostics import read_diagnostics
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.fit.page import fit_parts
from fedpersonal.report.results import read_results
from fedpersonal.storage import open_tensors, read_table

SHARING = {"scores": True}


def scores(folder):
    found = read_results(folder).rows
    return {row.method: row.trials[0].final_scores("seen") for row in found}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """South writes its file in another way, and east does not share its scores."""
    folder = tmp_path_factory.mktemp("usual")
    parts = {
        name: rows(at, [f"{name}-ann", f"{name}-bo"], 60)
        for at, name in enumerate(["north", "south", "east"])
    }
    files = {name: write(folder / f"{name}.csv", own, HEADER) for name, own in parts.items()}
    turned = [[cell.replace(".", ",") for cell in row[::-1]] for row in parts["south"]]
    write(files["south"], turned, [name.upper() for name in HEADER[::-1]], delimiter=";")
    write(folder / "all.csv", [row for own in parts.values() for row in own], HEADER)
    return Together(folder, files, [], north=SHARING, south=SHARING).run()


def test_each_method_scores_as_in_a_fit_of_the_joined_table(usual):
    whole = scores(train(usual.folder / "all.csv", COLUMNS, usual.folder / "fit", [], report=False))
    apart = [scores(usual.folder / site) for site in usual.files]
    assert len(whole) > 4
    for method, by_user in whole.items():
        ours = {user: score for site in apart for user, score in site[method].items()}
        assert ours.keys() == by_user.keys()
        assert fmean(ours.values()) == pytest.approx(fmean(by_user.values()), abs=0.03), method


def test_a_sites_folder_predicts_adapts_and_loads_by_real_ids(usual, tmp_path):
    folder, table = usual.folder / "south", pd.read_csv(usual.files["south"], sep=";", decimal=",")
    said = fedpersonal.predict(folder, usual.files["south"])
    assert (said["prediction"] == table.ANSWER).mean() > 0.9
    inputs = fedpersonal.encode(folder, usual.files["south"])[:60]
    chances = fedpersonal.load_model(folder, "south-ann")(inputs).softmax(1).max(1).values
    assert chances.tolist() == pytest.approx(said["probability"][:60], abs=1e-4)
    assert fedpersonal.load_model(folder, method="shared")(inputs).shape == (60, 2)
    more = write(tmp_path / "more.csv", rows(3, ["south-ann", "new"]), HEADER)
    assert fedpersonal.adapt(folder, more, append=True).keys() == {"south-ann", "new"}
    assert all(row.trials[0].validation for row in read_results(folder).rows[:-1])
    with pytest.raises(BadInputError, match="give `fedpersonal host`"):
        fedpersonal.fit(usual.files["south"], out=folder, update=True)


def test_the_organizer_has_no_users_model_and_only_the_figures_that_were_allowed(usual):
    server = usual.folder / "server"
    assert not any(open_tensors(f, "")[1].get("user") for f in server.rglob("*.safetensors"))
    assert not list(read_table(server / "users.csv"))
    with pytest.raises(BadInputError, match="the models are in the sites' folders"):
        fedpersonal.predict(server, usual.files["north"])
    sums, parts = (
        read_diagnostics(server),
        [read_diagnostics(usual.folder / site) for site in ("north", "south")],
    )
    assert (sums.users, sums.rows) == (4, 48)
    right = sum(own.scores["kept"].by_row["accuracy"].total for own in parts)
    text = " ".join(answer(results := read_results(server)))
    assert f"right for {right / 48:.1%} of 48 test rows" in text
    assert "leave out east" in text
    table = next(part for part in fit_parts(results) if part.name == "sites")
    lines = {line[0]: dict(zip(table.columns, line, strict=True)) for line in table.rows}
    kept = [
        score for s in ("north", "south") for score in scores(usual.folder / s)["selected"].values()
    ]
    assert float(lines["All"]["Kept models"]) == pytest.approx(fmean(kept), rel=1e-3)
    assert (lines["east"]["Users"], lines["east"]["Kept models"]) == ("2", "")
    assert "at the sites" in write_report(results).read_text()


def test_sites_that_are_one_user_each_predict_a_quantity_in_time(tmp_path):
    def table(seed, count):
        days = pd.date_range("2024-01-01", periods=count)
        hours = np.random.default_rng(seed).uniform(0, 12, count)
        return pd.DataFrame({"day": days, "hours": hours, "pay": 10 * hours + 20 * seed})

    files = {name: tmp_path / f"{name}.csv" for name in ("north", "south", "tiny")}
    for seed, (count, file) in enumerate(zip([80, 80, 1], files.values(), strict=True)):
        table(seed, count).to_csv(file, index=False)
    together = Together(tmp_path, files, ["methods=[mixed]"], {"label": "pay", "time": "day"}).run()
    new = pd.DataFrame({"day": [pd.Timestamp("2024-04-01")], "hours": [6.0]})
    said = {site: fedpersonal.predict(tmp_path / site, new).iloc[0] for site in together.files}
    assert said["north"].prediction == pytest.approx(60, abs=4)
    assert said["south"].prediction == pytest.approx(80, abs=4)
    assert said["tiny"].lower < said["tiny"].prediction < said["tiny"].upper
    assert "That is one user's score" in answer(read_results(tmp_path / "north"))[-1]
    assert "No site has shared" in answer(read_results(tmp_path / "server"))[0]
    parts = {part.name: part for part in fit_parts(read_results(tmp_path / "north"))}
    assert not parts.keys() & {"scores-users", "helped"} and "range" not in parts["floors"].caption


def test_tokens(tmp_path):
    files = {"north": tmp_path / "north.log", "south": tmp_path / "south.log"}
    files["north"].write_text("ls\nmake\nvi\n" * 30)
    files["south"].write_text("ls\nvi\ngit\n" * 30)
    Together(tmp_path, files, ["methods.shared.steps=10"], {}, north=SHARING).run()
    for site, after in {"north": "make", "south": "vi"}.items():
        assert fedpersonal.predict(tmp_path / site, files[site])["prediction"][-3] == after
    assert json.loads((tmp_path / "north" / "codebook.json").read_text())["input_shape"] == [64]
    assert "the next token right for 100.0%" in answer(read_results(tmp_path / "server"))[1]


def test_images_of_which_a_site_lacks_a_class(tmp_path):
    random = np.random.default_rng(0)
    classes = {"north": {"dark": 0, "light": 200}, "south": {"dark": 0, "grey": 100}}
    for site, levels in classes.items():
        for name, level in levels.items():
            (folder := tmp_path / "in" / site / name).mkdir(parents=True)
            for number in range(12):
                pixels = random.integers(level, level + 50, (8, 8), np.uint8)
                Image.fromarray(pixels).save(folder / f"{number}.png")
    files = {site: tmp_path / "in" / site for site in classes}
    quick = ["rounds=2", "dataset.image_size=8", "methods.local.epochs=10", "methods=[local]"]
    Together(tmp_path, files, quick, {}).run()
    said = fedpersonal.predict(tmp_path / "north", files["north"])
    assert said["prediction"] == ["dark"] * 12 + ["light"] * 12
    assert (
        fedpersonal.load_model(tmp_path / "north", "north")(torch.zeros(1, 1, 8, 8)).shape[1] == 3
    )


@pytest.mark.exhaustive
def test_networks_are_trained_where_the_sites_have_many_classes_only_together(tmp_path):
    files = {
        site: write(
            tmp_path / f"{site}.csv", [[n % 60, f"{site} {n % 60}"] for n in range(600)], "xy"
        )
        for site in ("north", "south")
    }
    Together(tmp_path, files, ["rounds=1", *FLOORS], {"label": "y"}).run()
    assert fedpersonal.load_model(tmp_path / "north")(torch.zeros(1, 1)).shape[1] > 100


def test_a_networks_round_is_chosen_by_the_mean_over_all_users(tmp_path):
    files = tables(tmp_path)
    write(files["south"], rows(1, "abcd"), HEADER)
    Together(tmp_path, files, [*NETWORK, *FLOORS]).run()
    own = [
        float(row["value"])
        for site in files
        for row in read_table(tmp_path / site / "validation" / "000-shared.csv")
    ]
    assert len(set(own)) == 6
    assert read_results(tmp_path / "server").rows[0].trials[0].validation == pytest.approx(
        fmean(own)
    )
    told = read_table(tmp_path / "server" / "validation" / "000-shared.csv")
    assert len({row["value"] for row in told}) == 2


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("dataset.path=/etc", "dataset.path: the organizer cannot set it"),
        ("seeds=[0, 1]", "has one seed"),
        ("save_personal_models=seen", "models stay at the sites"),
        ("methods=[nothing]", "unknown name `nothing`"),
    ],
)
def test_settings_that_sites_cannot_follow_are_refused(setting, words, tmp_path):
    with pytest.raises(BadInputError, match=re.escape(words)):
        Together(tmp_path, tables(tmp_path), [setting])
