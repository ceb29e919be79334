"""What happens to a server and its sites during a run."""

import json
import random
import shutil
import subprocess
import threading
from contextlib import suppress
from datetime import timedelta

import pytest
from deployment.sites import HOST, ask, echo, in_background, join, until
from flwr.common.constant import ErrorCode
from flwr.supercore.date import now

from fedpersonal.deployment import connection, credentials, link, server
from fedpersonal.deployment.invitations import Sites, read_invitation
from fedpersonal.deployment.organizer import organize
from fedpersonal.deployment.rehearsal import free_port
from fedpersonal.deployment.services import write_unit
from fedpersonal.deployment.site import serve
from fedpersonal.deployment.status import describe_status
from fedpersonal.errors import BadInputError, RunFailedError


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(server, "REFRESH_SECONDS", 0.02)
    monkeypatch.setattr(connection, "MAX_PAUSE", 0.1)


def shows(folder, text):
    with suppress(BadInputError):
        return text in "\n".join(describe_status(folder))


def interrupt(text):
    raise KeyboardInterrupt


def test_the_run_waits_for_a_late_site_and_for_one_that_has_left(tmp_path):
    folder, text = tmp_path / "server", random.Random(0).randbytes(6_000_000)
    with organize(folder, ["north", "south"], HOST, 0) as organizer:
        organizer.report("round 2 of 9")
        north = join(organizer, "north", tmp_path / "north")
        answers = in_background(ask, organizer.grid, text, timeout=30)
        until(lambda: shows(folder, "connected\n  south  has not joined; its answer is awaited"))
        assert describe_status(folder)[1] == "Progress: round 2 of 9"
        leaving = join(organizer, "south", tmp_path / "south", echo(interrupt))
        assert isinstance(leaving.exception(), KeyboardInterrupt)
        until(lambda: shows(folder, "south  not connected"))
        assert shows(tmp_path / "south", "Node south: not running")
        for awaited in organizer.link._awaited.values():
            awaited.since -= 3600
        organizer.link.refresh()
        south = join(organizer, "south", tmp_path / "south")
        assert answers.result() == organizer.sites
        state = organizer.link.superlink.app.state.linkstate_factory.state()
        until(lambda: state.num_message_ins() + state.num_message_res() == 0)
        until(lambda: len(state.object_store) == 0)
    assert north.result() and south.result()
    assert shows(folder, ": finished") and shows(tmp_path / "south", "Node south: finished")
    log = [
        json.loads(line) for line in (tmp_path / "south/messages.jsonl").read_text().splitlines()
    ]
    assert [line["direction"] for line in log] == ["received", "received", "sent"]
    assert all(line["kind"] == "query" and 0 < line["bytes"] - len(text) < 500 for line in log)


def test_without_waiting_for_all_a_lost_or_slow_site_is_an_error(tmp_path):
    with organize(tmp_path / "server", ["a", "b", "c"], HOST, 0, waits_for_all=False) as organizer:
        go_on = threading.Event()
        join(organizer, "a", tmp_path / "a", echo(interrupt))
        slow = join(organizer, "b", tmp_path / "b", echo(lambda text: go_on.wait()))
        until(lambda: len(organizer.grid.get_node_ids()) == 2)
        codes = {organizer.sites[n]: e.code for n, e in ask(organizer.grid, timeout=1).items()}
        assert codes == {"a": ErrorCode.NODE_UNAVAILABLE, "b": ErrorCode.MESSAGE_UNAVAILABLE}
        go_on.set()
        assert list(ask(organizer.grid, "the next").values()) == ["b"]
    assert slow.result()


def test_a_site_outlasts_the_server_and_a_certificate_that_ran_out(tmp_path, monkeypatch, caplog):
    folder, port = tmp_path / "server", free_port()
    with monkeypatch.context() as earlier:
        earlier.setattr(credentials, "VALID_DAYS", -0.5)
        with suppress(KeyboardInterrupt), organize(folder, ["north"], HOST, port) as organizer:
            site = join(organizer, "north", tmp_path / "north")
            until(lambda: "certificate is not valid on this machine's date" in caplog.text)
            raise KeyboardInterrupt
    until(lambda: f"No answer from {HOST}:{port}" in caplog.text)
    assert shows(folder, "not running; start it again")
    with suppress(KeyboardInterrupt), organize(folder, ["north"], HOST, port) as organizer:
        assert ask(organizer.grid) == organizer.sites
        raise KeyboardInterrupt
    with pytest.raises(ValueError), organize(folder, ["north"], HOST, port) as organizer:
        assert ask(organizer.grid) == organizer.sites
        raise ValueError("south's affair")
    with pytest.raises(RunFailedError, match=r"^the organizer has the reason$"):
        site.result()


@pytest.mark.parametrize("hours", [-5, 5])
def test_a_wrong_clock_does_no_harm(hours, tmp_path, monkeypatch):
    def shifted():
        return now() + timedelta(hours=hours)

    # The server's clock, wherever it reads it, and in what it tells the site.
    monkeypatch.setattr("flwr.superlink.routers.fleet.node_auth.now", shifted)
    welcome = link.Welcome
    monkeypatch.setattr(
        link, "Welcome", lambda node, time: welcome(node=node, time=time + hours * 3600)
    )
    with organize(tmp_path / "server", ["north"], HOST, 0) as organizer:
        site = join(organizer, "north", tmp_path / "north")
        assert ask(organizer.grid) == organizer.sites
    assert site.result()


def test_an_errors_text_stays_at_the_site(tmp_path, caplog):
    with organize(tmp_path / "server", ["north"], HOST, 0) as organizer:
        site = join(organizer, "north", tmp_path / "north", echo(lambda text: {}["a rare illness"]))
        (error,) = ask(organizer.grid).values()
        assert error.reason == "KeyError: the site has the details"
    assert site.result() and "a rare illness" in caplog.text


def test_a_site_that_does_not_fit_is_told_why_and_uses_up_nothing(tmp_path, monkeypatch):
    folder = tmp_path / "server"
    Sites(folder).invite(["west"], f"{HOST}:1", "", {})
    with organize(folder, ["north", "south"], HOST, 0, {"label": "y"}) as organizer:

        def refusal(name="north", **changes):
            error = join(organizer, name, tmp_path / "site", **changes).exception()
            assert isinstance(error, BadInputError)
            return str(error)

        assert "settings are not those in the invitation" in refusal(settings={"label": "x"})
        assert "certificate is damaged" in refusal(authority="cut sho")
        other = credentials.renew_certificate(tmp_path / "other", HOST)
        assert "is not the server that this node was set up for" in refusal(authority=other)
        west = Sites(folder).read()["west"].secret
        assert "west is not among this run's sites" in refusal(site="west", secret=west)
        with monkeypatch.context() as upgraded:
            upgraded.setattr(link, "VERSION", "9.9")
            assert "the server has fedpersonal 9.9 and north has" in refusal()
        assert [site.key for site in Sites(folder).read().values()] == [""] * 3
        site = join(organizer, "north", tmp_path / "site")
        until(lambda: shows(folder, "north  connected"))
        assert "another fedpersonal is running" in refusal()
    assert site.result()
    with organize(folder, ["north", "south"], HOST, 0, {"label": "y"}) as organizer:
        assert "the key of south is another site's" in refusal("south")


def test_a_taken_port_and_an_authority_that_ran_out_say_what_to_do(tmp_path, monkeypatch):
    with (
        server.listen(HOST, 0) as taken,
        pytest.raises(BadInputError, match=r"another program has it.*--port"),
        organize(tmp_path, ["north"], HOST, taken.getsockname()[1]),
    ):
        pass
    monkeypatch.setattr(credentials, "AUTHORITY_DAYS", -0.5)
    with pytest.raises(BadInputError, match=r"set the clock if that is wrong, or else delete .*ca"):
        credentials.renew_certificate(tmp_path, HOST)


def test_systemd_reads_a_units_paths_as_they_are(tmp_path, monkeypatch):
    (folder := tmp_path / '50% "é" $HOME\\').mkdir()
    monkeypatch.chdir(folder)
    unit = write_unit(folder, "node", ["join", "a\nb", ";"])
    (line,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart"))
    assert r'/50%% \x22\xc3\xa9\x22 $$HOME\x5c" "' in line
    assert line.endswith(r'"-m" "fedpersonal" "join" "a\x0ab" ";"')
    if shutil.which("systemd-analyze"):
        command = ["systemd-analyze", "verify", shutil.copy(unit, tmp_path)]
        checked = subprocess.run(command, capture_output=True, text=True)
        assert "fedpersonal.service" not in checked.stderr


def test_a_node_does_not_serve_an_older_server_which_is_open_to_all(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "Gate", lambda link, *_: link.superlink.app)
    with organize(tmp_path / "server", ["north"], HOST, 0) as organizer:
        assert "--keep-keys" in str(join(organizer, "north", tmp_path / "north").exception())


def test_a_site_without_patience_gives_up_on_an_organizer_who_has_gone(tmp_path):
    with organize(tmp_path / "server", ["north"], HOST, port=0) as organizer:
        invitation = read_invitation(organizer.invitations["north"])
    assert not serve(invitation, tmp_path / "north", echo(), patience=lambda: 0.2)
