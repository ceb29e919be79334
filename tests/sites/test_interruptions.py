"""Restarts, changed files and conflicts: the run goes on, or says what to do."""

import pytest
from fitting.making import write
from sites.test_privacy import ADVPL
from sites.together import FLOORS, HEADER, NETWORK, Together, models, rows, tables

from fedpersonal import cli
from fedpersonal.errors import BadInputError
from fedpersonal.sites.site import kind_of
from fedpersonal.storage import read_table

SUMS = ["methods.shared.steps=3", "methods.mixed.steps=3", "methods=[shared, local, mixed]"]
STATES = [*NETWORK, f"methods=[shared, local, fedper, {ADVPL}]"]


@pytest.mark.parametrize(
    "settings", [SUMS, *(pytest.param(own, marks=pytest.mark.exhaustive) for own in ([], STATES))]
)
def test_restarts_of_either_side_change_no_model(settings, tmp_path):
    """North loses its first reply of each kind, and the organizer stops after some of south's."""
    files, consent = tables(tmp_path), {"north": {"samples": 99}, "south": {"samples": 99}}
    whole = Together(tmp_path / "whole", files, settings, **consent).run()
    broken, seen = Together(tmp_path / "broken", files, settings, **consent), set()
    stops = {"mixed: sum of step", "advpl: personalize", "blend: sum of options", "outcome"}
    stops |= {"fedper: evaluate", "boosting: sum of step", "gp: sum of step"}

    def kill(name, message):
        if (name, kind := kind_of(message)) in seen:
            return False
        seen.add((name, kind))
        if name == "south" and kind in stops:
            raise KeyboardInterrupt
        if name == "north":
            broken.start(name)
        return name == "north"

    broken.after, stops_due = kill, len(stops & set(whole.kinds))
    assert stops_due >= 3
    for _ in range(stops_due):
        with pytest.raises(KeyboardInterrupt):
            broken.run()
    broken.run()
    for site in files:
        assert models(broken.folder / site) == models(whole.folder / site)
        scores = [(each.folder / site / "users.csv").read_text() for each in (broken, whole)]
        assert scores[0] == scores[1]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_file_that_changes_counts_only_once_its_site_has_started_again(restarts, tmp_path):
    together = Together(tmp_path, files := tables(tmp_path))

    def grow(name, message):
        if kind_of(message) == "local: personalize" and name == "north":
            together.before = lambda name, message: None
            write(files[name], rows(0, ["patient-ann", "1", "new"]), HEADER)
            if restarts:
                (tmp_path / name / ".work" / "plan.json").unlink()  # as `join --update` does
                together.start(name)

    together.before = grow
    together.run()
    users = {row["user"] for row in read_table(tmp_path / "north" / "selection.csv")}
    assert users == {"patient-ann", "1"} | ({"new"} if restarts else set())
    assert together.kinds.count("summary") == (4 if restarts else 2)


def test_a_conflict_names_site_and_column_before_any_training(tmp_path):
    files = tables(tmp_path)
    write(files["south"], [[user, "many", *rest] for user, _, *rest in rows(1)], HEADER)
    together = Together(tmp_path, files)
    with pytest.raises(BadInputError, match=r"`hours`.*numbers at the site `north`.*`south`"):
        together.run()
    assert set(together.kinds) == {"summary"}
    Together(tmp_path, tables(tmp_path)).run()
    assert models(tmp_path / "south")


def test_a_site_whose_disk_is_full_stops_and_is_not_left_out(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    def fill(name, message):
        if (name, kind_of(message)) == ("north", "local: personalize") and not stops:
            monkeypatch.setattr("fedpersonal.storage._replace_file", full)

    def mend(name, error):
        stops.append(str(error))
        monkeypatch.undo()
        together.start(name)

    together, stops = Together(tmp_path, tables(tmp_path), FLOORS), []
    together.before, together.on_stop = fill, mend
    together.after = lambda name, message: monkeypatch.undo()
    together.run()
    assert "No space left" in stops[0]
    rows = read_table(tmp_path / "north" / "users.csv")
    assert len({row["user"] for row in rows if row["method"] == "local"}) == 2


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("rehearse --label answer", "--label is for --sites"),
        ("rehearse --sites north.csv --label answer --out out", "give a folder"),
        ("rehearse --sites . --label answer --set rounds=many --out out", "rounds"),
        ("host --sites north,NORTH --address localhost --out out", "the same name"),
        ("host --sites ../north --address localhost --out out", "cannot name a site"),
        ("host --sites north --address localhost:1 --out out", "--address"),
        ("join north.csv north.csv --out out", "ask the organizer for your site's invitation"),
    ],
)
def test_a_bad_command_is_refused_before_anything_is_written(
    words, said, tmp_path, monkeypatch, capsys
):
    tables(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert cli.app(words.split(), standalone_mode=False) == cli.BAD_INPUT
    assert said in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
