"""`fedpersonal join`: a site takes part in a fit, and leaves with its users' models."""

import math
import secrets
import shlex
from collections.abc import Sequence
from pathlib import Path
from shutil import rmtree

from pydantic import ValidationError

from fedpersonal import records
from fedpersonal.deployment.files import CONNECTION, Stored, occupied
from fedpersonal.deployment.invitations import VERSION, Invitation, check_names
from fedpersonal.deployment.services import write_unit
from fedpersonal.deployment.site import MESSAGES, serve
from fedpersonal.errors import BadInputError, one_line
from fedpersonal.experiments.swap import finish_swap
from fedpersonal.experiments.terminal import show_results
from fedpersonal.privacy.ledger import LEDGER, Ledger, Spending
from fedpersonal.report.privacy import total_notes
from fedpersonal.report.results import read_results
from fedpersonal.sites.budget import check_caps
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.folders import ANSWERS, WORK, check_folder
from fedpersonal.sites.site import PLAN, Site, SiteData, SiteStopped, kind_of
from fedpersonal.sites.terms import Terms
from fedpersonal.storage import digest

JOINED = f"{CONNECTION}/joined.json"
# How long a site that has its models waits for an organizer who may have finished and gone.
PARTING_SECONDS = 30
_ANEW = "for all to train anew, add --update here and to the organizer's and other sites' commands"


class Joined(Stored):
    """Digests of the site's data and of its invitation, and the random `version` that it tells."""

    data: str
    invitation: str
    version: str
    ended: bool = False


def read_site(invitation: Invitation, choices: Choices) -> SiteData:
    check_names([invitation.site])
    if invitation.version != VERSION:
        raise BadInputError(
            f"the invitation is from fedpersonal {one_line(invitation.version)}, and this machine "
            f"has {VERSION}; install the same version on both, and use a current invitation"
        )
    try:
        terms = Terms.model_validate(invitation.settings)
    except ValidationError:
        raise BadInputError("the invitation's settings are damaged; ask for a new one") from None
    return SiteData(invitation.site, terms, choices)


def announce(invitation: Invitation, data: SiteData) -> None:
    print(f"The site {data.name} sends this to the organizer at {invitation.address}.")
    print(data.notice(), flush=True)


def check_site(invitation: Invitation, choices: Choices, out: Path | None) -> None:
    """As if a new run began. It writes nothing and connects to nobody."""
    announce(invitation, data := read_site(invitation, choices))
    _admit(_folder(data, out), data)


def _folder(data: SiteData, out: Path | None) -> Path:
    return out or Path("runs", data.name).absolute()


def _admit(folder: Path, data: SiteData) -> Ledger:
    """The earlier runs, if the caps allow a new one. One that left no ledger had no privacy."""
    ledger, privacy = Ledger.read(folder), data.privacy
    if (folder / JOINED).exists() and not (folder / LEDGER).exists():
        ledger.runs["earlier"] = Spending(unit=None)
    after = Ledger(runs=ledger.runs | {"": Spending.whole(privacy)})
    check_caps(after, data.choices.caps)
    if privacy.unit and ledger.runs:
        print(*total_notes(after, privacy.unit, "With this one, the"))
    return ledger


def join(
    invitation: Invitation,
    choices: Choices,
    out: Path | None = None,
    update: bool = False,
    command: Sequence[str] = (),
) -> Path:
    """With `update`, it takes part again after a run has finished."""
    data = read_site(invitation, choices)
    check_folder(folder := _folder(data, out), JOINED)
    with occupied(folder):
        (folder / records.LOCK).touch()  # so that no reader takes the folder's files for data
        finish_swap(folder)
        joined = _begin(folder, data, invitation, update)
    if joined.ended:
        print("The run has finished. To take part in a new one, add --update.")
    else:
        announce(invitation, data)
        data.download_encoder()
        print(f"Folder: {folder}, where {MESSAGES} lists each message", flush=True)
        write_unit(folder, "site", command)
        if _take_part(invitation, Site(data, folder, joined.version, update), folder, update):
            joined.model_copy(update={"ended": True}).write(folder / JOINED)
            _tidy(folder)
    show_results(read_results(folder))
    print(f"Next:   fedpersonal predict {shlex.quote(str(folder))} NEW_ROWS")
    return folder


def _begin(folder: Path, data: SiteData, invitation: Invitation, update: bool) -> Joined:
    asked = digest(invitation.model_dump_json(include={"site", "settings", "authority"}))
    if (path := folder / JOINED).exists():
        old = Joined.read(path, "join from a new folder, with a new invitation")
        bound = not update and (old.ended or (folder / PLAN).exists())
        if bound and old.invitation != asked:
            raise BadInputError(
                f"{folder} holds a run of another organizer or with other settings; "
                f"choose another --out or, {_ANEW}"
            )
        if bound and old.data != data.digest:
            raise BadInputError(
                f"{data.choices.data}, or how it is read, has changed since the run in {folder} "
                f"began; restore it or, {_ANEW}"
            )
        if (old.data, old.invitation) == (data.digest, asked) and not (old.ended and update):
            if old.ended:
                _tidy(folder)
            else:
                check_caps(Ledger.read(folder), data.choices.caps)
            return old
    ledger = _admit(folder, data)
    (folder / PLAN).unlink(missing_ok=True)
    joined = Joined(data=data.digest, invitation=asked, version=secrets.token_hex(16))
    if not data.privacy.epsilon:
        ledger.runs[joined.version] = Spending(unit=None)
    if data.privacy.epsilon or (folder / LEDGER).exists():
        ledger.write(folder)
    joined.write(path)
    return joined


def _tidy(folder: Path) -> None:
    for name in (WORK, ANSWERS):
        rmtree(folder / name, ignore_errors=True)


def _take_part(invitation: Invitation, site: Site, folder: Path, update: bool) -> bool:
    """Whether the organizer has said that the run is over."""
    awaits_new_run = update and site.has_models

    def patience() -> float:
        return PARTING_SECONDS if site.has_models and not awaits_new_run else math.inf

    try:
        if serve(invitation, folder, site.app, kind_of=kind_of, patience=patience):
            return True
    except SiteStopped as stop:
        raise stop.__cause__ or stop from None
    print("The organizer has gone. If it should still wait for this site, give this command again.")
    return False
