"""`host`, `join` and their rehearsal as real processes."""

import json
import subprocess
import sys

import pytest
from deployment.sites import until
from fitting.making import write
from sites.together import HEADER, models, rows, tables

from fedpersonal import cli
from fedpersonal.deployment.rehearsal import free_port
from fedpersonal.deployment.status import describe_status
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.fitted import Fitted

pytestmark = pytest.mark.slow

TERMS = ["--label", "answer", "--user", "person", "--set", "methods=[mixed]"]


class Commands:
    def __init__(self, folder, processes):
        self.folder, self._environment = folder, processes.environment
        self.files = tables(folder / "data")
        self.server, port = folder / "server", str(free_port())
        where = ["--address", "127.0.0.1", "--port", port, "--out", self.server]
        self.words = {"server": ["host", *TERMS, "--sites", "north,south", *where]}
        for site, file in self.files.items():
            invitation = self.server / "invitations" / f"{site}.json"
            self.words[site] = ["join", invitation, file, "--out", folder / site]

    def start(self, name, *more):
        command = [sys.executable, "-m", "fedpersonal", *self.words[name], *more]
        return subprocess.Popen(command, env=self._environment)

    def here(self, name, *more):
        """Its exit status, for a command that ends without connecting."""
        return cli.app([*map(str, self.words[name]), *more], standalone_mode=False) or 0

    def has_answered(self, site, kind):
        log = self.folder / site / "messages.jsonl"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return any(own["kind"] == kind for own in map(json.loads, lines))


@pytest.fixture(scope="module")
def killed(tmp_path_factory, processes):
    commands = Commands(tmp_path_factory.mktemp("killed"), processes)
    running = {"server": commands.start("server")}
    until((commands.server / "connection" / "status.json").exists)
    running |= {site: commands.start(site) for site in commands.files}
    until(lambda: commands.has_answered("north", "shared: sum of step"))
    running["north"].kill()
    until(lambda: "shared" in "".join(describe_status(commands.server)[1:2]))
    running["north"].wait()
    running["north"] = commands.start("north")
    until(lambda: commands.has_answered("south", "mixed: sum of step"))
    running["server"].kill()
    running["server"].wait()
    assert not (commands.server / "sites.json").exists()
    for name, words in {"server": "is an organizer's", "north": "fedpersonal status"}.items():
        with pytest.raises(BadInputError, match=words):
            Fitted(commands.folder / name)
    running["server"] = commands.start("server")
    assert [process.wait() for process in running.values()] == [0, 0, 0]
    return commands


def test_after_kills_the_models_are_those_of_a_rehearsal_in_fresh_folders(killed, tmp_path):
    words = ["rehearse", "--sites", str(killed.folder / "data"), *TERMS, "--out", str(tmp_path)]
    assert not cli.app(words, standalone_mode=False)
    for site in killed.files:
        assert models(killed.folder / site) == models(tmp_path / "sites" / site)
        assert not (killed.folder / site / ".work").exists()
    assert "Every site has shared" in (tmp_path / "server" / "report.html").read_text()
    assert "No site has shared" in (killed.server / "report.html").read_text()


def test_the_same_commands_say_that_the_run_has_finished(killed, capsys):
    for name in killed.words:
        assert killed.here(name) == 0
        assert "The run has finished" in capsys.readouterr().out
        assert describe_status(killed.folder / name)[0].endswith("finished")
        unit = (killed.folder / name / "connection" / "fedpersonal.service").read_text()
        assert f'"{killed.words[name][0]}"' in unit
    assert not cli.app(["report", str(killed.server)], standalone_mode=False)
    assert "2 site(s) with 4 user(s) took part" in capsys.readouterr().out


def test_a_check_connects_to_nobody_and_writes_nothing(killed, tmp_path, capsys):
    assert killed.here("north", "--check", "--out", str(tmp_path / "new")) == 0
    assert "The column `hours`" in capsys.readouterr().out
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "more", "words"),
    [
        ("server", ["--set", "rounds=7"], "add --update"),
        ("server", ["--out", "north"], "is in other use"),
        ("north", ["--out", "server"], "is in other use"),
        ("north", ["--drop", "colour"], "has changed since the run"),
        ("north", ["--set", "methods=[advpl]"], "the organizer sets that"),
    ],
)
def test_other_commands_leave_the_run_alone(killed, name, more, words, capsys, monkeypatch):
    monkeypatch.chdir(killed.folder)
    assert killed.here(name, *more) == cli.BAD_INPUT
    assert words in capsys.readouterr().err


@pytest.mark.exhaustive
def test_all_train_again_once_a_file_has_grown(killed, capsys):
    write(killed.files["north"], rows(0, ["patient-ann", "1", "new"]), HEADER)
    assert killed.here("north") == cli.BAD_INPUT
    assert "add --update" in capsys.readouterr().err
    before = {site: models(killed.folder / site) for site in killed.files}
    running = [killed.start(name, "--update") for name in killed.words]
    assert [process.wait() for process in running] == [0, 0, 0]
    assert all(models(killed.folder / site) != before[site] for site in killed.files)
    assert "new," in (killed.folder / "north" / "selection.csv").read_text()
    assert list(killed.server.glob("earlier/*/report.html"))
