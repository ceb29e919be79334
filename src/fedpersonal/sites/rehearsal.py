"""`rehearse --sites`: the organizer's and the sites' own commands, as processes of one machine."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from fedpersonal.datasets.own.files import TABLES, is_clutter, suffix_of, user_of
from fedpersonal.deployment.invitations import check_names, invitation_path, read_invitation
from fedpersonal.deployment.rehearsal import EVERY_SAMPLE, HOST, LOG, free_port
from fedpersonal.deployment.shards import SERVER
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.sites.terms import Terms

SITES = "sites"
POLL_SECONDS = 0.1
# The exit status of bad input, and what the last line of its log begins with.
_BAD_INPUT, _ERROR = 2, "Error: "


def rehearse(data: Path, terms: Terms, out: Path, update: bool = False) -> None:
    """Whoever rehearses has all the data, and so consents for every site."""
    experiment = terms.check()[0]
    sites, port = _sites_in(data, terms, out), free_port()
    again = ["--update"] * update
    options = [f"--sites={','.join(sites)}", f"--address={HOST}", f"--port={port}", *again]
    for key, given in terms.columns.items():
        options += [f"--{key}={each}" for each in (given if key == "drop" else [given])]
    options += [f"--set={setting}" for setting in terms.settings]
    consent = [*(f"--imports={name}" for name in experiment.imports), *again]
    consent += ["--share-scores"] * (not experiment.privacy.epsilon)
    if any(method.shares_samples for method in experiment.methods):
        consent.append(f"--share-samples={EVERY_SAMPLE}")
    print(f"Starting an organizer and {len(sites)} site(s) in {out}", flush=True)
    with ExitStack() as running:
        server = _Command(running, "the organizer", out / SERVER, ["host", *options])
        commands = [server]
        while server.process.poll() is None and not _invites(server.folder, list(sites)[-1], port):
            time.sleep(POLL_SECONDS)
        for name, path in sites.items() if not server.process.poll() else ():
            join = ["join", str(invitation_path(server.folder, name)), str(path), *consent]
            commands.append(_Command(running, f"the site `{name}`", out / SITES / name, join))
        _await(commands)
    print(f"Models: each site's are in {out / SITES}/NAME, which `fedpersonal predict` takes")


def _sites_in(data: Path, terms: Terms, out: Path) -> dict[str, Path]:
    if not data.is_dir():
        raise BadInputError(f"--sites {data}: give a folder with a file or folder for each site")
    paths = [
        path
        for path in sorted(data.iterdir())
        if not is_clutter(path.name) and not out.resolve().is_relative_to(path.resolve())
    ]
    if terms.columns.get("label"):
        paths = [path for path in paths if path.is_dir() or suffix_of(path) in TABLES] or paths
    if not paths:
        raise BadInputError(f"--sites {data}: it holds no files")
    check_names(names := [user_of(path, data) for path in paths])
    return dict(zip(names, paths, strict=True))


def _invites(folder: Path, site: str, port: int) -> bool:
    with suppress(BadInputError):
        return read_invitation(invitation_path(folder, site)).address == f"{HOST}:{port}"
    return False


class _Command:
    def __init__(self, running: ExitStack, name: str, folder: Path, words: Sequence[str]) -> None:
        self.name, self.folder = name, folder
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / LOG).open("ab") as log:
            self._log = running.enter_context((folder / LOG).open(errors="replace"))
            self._log.seek(log.tell())
            command = [sys.executable, "-m", "fedpersonal", *words, f"--out={folder}"]
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = running.enter_context(subprocess.Popen(command, **streams))  # type: ignore[call-overload]
        running.callback(self.process.kill)
        self.output = ""

    def read(self) -> str:
        """What it has written since the last call."""
        self.output += (new := self._log.read())
        return new

    def check(self) -> None:
        if not (status := self.process.poll()):
            return
        self.read()
        last = self.output.strip().rpartition("\n")[2].removeprefix(_ERROR)
        kind = BadInputError if status == _BAD_INPUT else RunFailedError
        raise kind(f"{self.name} has stopped: {last} (see {self.folder / LOG})")


def _await(commands: Sequence[_Command]) -> None:
    """The first is the organizer. When it fails the sites do too, and it has the reason."""
    server = commands[0]
    while True:
        ended = all(command.process.poll() is not None for command in commands)
        if any(command.process.poll() == 1 for command in commands):
            with suppress(subprocess.TimeoutExpired):
                server.process.wait(5)
        for line in server.read().splitlines(keepends=True):
            if not line.startswith(_ERROR):  # which `check` raises
                print(line, end="", flush=True)
        for command in commands:
            command.check()
        if ended:
            return
        time.sleep(POLL_SECONDS)
