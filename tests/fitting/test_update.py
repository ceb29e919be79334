"""`fit --update`: the folder has the old fit or the new one, whole, at every moment."""

import os
import shutil
from unittest.mock import patch

import pytest
from fitting.making import floors_fit, table_rows, write
from helpers import snapshot

import fedpersonal
from fedpersonal import BadInputError, records
from fedpersonal.experiments import swap
from fedpersonal.fitting import api, update
from fedpersonal.fitting.checksums import damaged_files
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.stored_rows import StoredRows

COLUMNS = {"user": "person", "label": "answer", "drop": ["income"]}
ROWS = table_rows(["ann", "gone"], 20)
GROWN = [*ROWS[:20], *table_rows(["ann", "cy"], 20, 1)]


@pytest.fixture(scope="module")
def fits(tmp_path_factory):
    """The old one, and a fresh one of the grown data."""
    folder = tmp_path_factory.mktemp("update")
    return [
        floors_fit(write(folder / f"{name}.csv", rows), folder / name, **COLUMNS)
        for name, rows in (("old", ROWS), ("new", GROWN))
    ]


@pytest.fixture
def folder(fits, tmp_path):
    return shutil.copytree(fits[0], tmp_path / "fit")


@pytest.fixture
def grown(fits):
    return fits[1].with_suffix(".csv")


def updated(data, folder, *settings, **columns):
    return api.train(data, columns, folder, settings, report=False, update=True)


def names(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_an_update_is_a_fresh_fit_and_leaves_the_owners_files(fits, folder, grown):
    own = {"notes.txt", "models/selected/mine.safetensors", "tables/mine.csv", "data/rows.csv"}
    for name in own:
        write(folder / name, [[name]])
    with pytest.raises(BadInputError, match="--update"):
        floors_fit(grown, folder, **COLUMNS)
    assert updated(grown, folder) == folder
    assert fedpersonal.predict(folder, grown) == fedpersonal.predict(fits[1], grown)
    assert names(folder) == names(fits[1]) | own
    identity = records.read_manifest(folder).id
    updated(grown, folder)
    floors_fit(grown, folder, **COLUMNS)
    assert records.read_manifest(folder).id == identity


def test_the_old_fit_serves_until_the_new_is_whole_and_keeps_what_adapt_made(fits, folder, grown):
    newcomers = write(folder.parent / "n.csv", [*table_rows(["gone"], 9, 2), *GROWN[-9:]])
    fedpersonal.adapt(folder, newcomers, append=True)
    before = fedpersonal.predict(folder, newcomers)
    with (
        patch.object(update, "_reason_to_keep", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        updated(grown, folder)
    assert fedpersonal.predict(folder, newcomers) == before
    reason = update._reason_to_keep(folder, folder / swap.STAGING / "fit")
    assert "for gone." in reason
    with patch.object(api, "run_and_select", side_effect=AssertionError("it is trained again")):
        updated(grown, folder)
    assert fedpersonal.predict(folder, newcomers) == fedpersonal.predict(fits[1], newcomers)
    (earlier,) = (folder / update.EARLIER).iterdir()
    assert fedpersonal.predict(earlier, newcomers) == before


@pytest.mark.parametrize("time", [None, "when"])
def test_users_of_adapt_get_the_models_that_the_new_fit_would_give_them(time, tmp_path):
    def file(name, rows, **dialect):
        return write(
            tmp_path / name,
            [[*row[:2], row[2] and f"{row[2]}%", *row[3:]] for row in rows],
            **dialect,
        )

    columns = {"user": "person", "label": "height", "time": time}
    folder = floors_fit(file("old.csv", ROWS), tmp_path / "fit", **columns)
    fresh = floors_fit(grown := file("new.csv", GROWN), tmp_path / "fresh", **columns)
    german = [
        [user, *(n.replace(".", ",") for n in numbers), city, f"{day[-2:]}.03.2024", answer]
        for user, *numbers, city, day, answer in table_rows(["007", "dee"], 12, 2)
    ]
    newcomers = file("n.csv", german, delimiter=";")
    for fit in (folder, fresh):
        fedpersonal.adapt(fit, newcomers)
    updated(grown, folder)
    assert fedpersonal.predict(folder, newcomers) == fedpersonal.predict(fresh, newcomers)
    assert not (folder / update.EARLIER).exists()
    fedpersonal.adapt(folder, newcomers, append=True)
    assert StoredRows(folder).counts(of_fit=False) == {"007": 12, "dee": 12}


def test_where_the_new_fit_needs_a_column_that_adapt_did_not_read_the_old_is_kept(folder, grown):
    fedpersonal.adapt(folder, write(folder.parent / "n.csv", table_rows(["dee"], 9, 2)))
    updated(grown, folder, drop=["city"])
    (earlier,) = (folder / update.EARLIER).iterdir()
    assert Fitted(earlier).knows("dee") and not Fitted(folder).knows("dee")


def test_an_update_with_only_the_new_rows_keeps_the_old_fit(fits, folder, grown, capsys):
    updated(write(folder.parent / "week.csv", GROWN[-12:]), folder)
    assert "has 12 rows, and the old one had 40" in capsys.readouterr().out
    (earlier,) = (folder / update.EARLIER).iterdir()
    assert fedpersonal.predict(earlier, grown) == fedpersonal.predict(fits[0], grown)


def test_a_check_of_an_update_has_the_folders_columns_and_changes_nothing(folder, grown):
    before = snapshot(folder)
    assert api.check(grown, {}, [], folder, update=True) == api.check(grown, COLUMNS, [])
    assert snapshot(folder) == before
    with pytest.raises(BadInputError, match="`mae` cannot score"):
        api.check(grown, COLUMNS, api.with_metric("mae", []))


def test_a_kill_during_the_swap_leaves_one_fit_whole(fits, grown, tmp_path):
    old, new = (fedpersonal.predict(fit, grown) for fit in fits)
    folder, found = shutil.copytree(fits[0], tmp_path / "fit"), []
    staged = shutil.copytree(fits[1], folder / swap.STAGING / "fit")

    def copying_first(change):
        def changed(*arguments, **keywords):
            found.append(shutil.copytree(folder, tmp_path / str(len(found))))
            return change(*arguments, **keywords)

        return changed

    changes = {name: copying_first(getattr(os, name)) for name in ("rename", "replace", "unlink")}
    with patch.multiple(os, **changes):
        swap.swap(folder, staged)
    assert len(found) > 50 and fedpersonal.predict(found[0], grown) == old
    for killed in [*found[1 :: len(found) // 4], found[-1]]:
        assert fedpersonal.predict(killed, grown) == new
        updated(grown, killed)
        assert names(killed) == names(fits[1]) and not damaged_files(killed)


def test_what_is_given_anew_overrules_what_was_given():
    old = update.Arguments(columns=COLUMNS, settings=["dataset.label=city", "rounds=2", "seeds=3"])
    new = update.Arguments(
        columns={"user": None, "label": "when", "drop": []}, settings=["seeds=4"]
    )
    merged = old.changed_by(new)
    assert merged.columns == COLUMNS | {"label": "when"}
    assert merged.settings == ["rounds=2", "seeds=4"]


def test_an_update_needs_a_folder_and_never_takes_a_runs(folder, grown):
    with pytest.raises(BadInputError, match="--out"):
        fedpersonal.fit(grown, update=True)
    manifest = records.read_manifest(folder)
    manifest.cells.pop()
    (folder / records.MANIFEST).write_text(manifest.model_dump_json())
    (folder / records.ARGUMENTS).unlink()
    with pytest.raises(BadInputError, match=r"choose another folder$"):
        updated(grown, folder, **COLUMNS)
