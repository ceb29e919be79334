"""`fedpersonal host`: the organizer of a fit among sites, who has no data."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fedpersonal import records
from fedpersonal.deployment.addresses import listening_address
from fedpersonal.deployment.files import occupied
from fedpersonal.deployment.invitations import INVITATIONS, check_names
from fedpersonal.deployment.organizer import organize
from fedpersonal.deployment.services import write_unit
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.terminal import show_results, watching_progress
from fedpersonal.fitting.update import keep_earlier
from fedpersonal.report import write_report
from fedpersonal.report.results import read_results
from fedpersonal.report.sites import SiteRecords
from fedpersonal.sites.folders import check_folder
from fedpersonal.sites.grid import SitesGrid
from fedpersonal.sites.terms import Terms
from fedpersonal.sites.training import discard_run, train


def host(
    folder: Path,
    sites: Sequence[str],
    terms: Terms,
    address: str,
    port: int,
    update: bool = False,
    command: Sequence[str] = (),
) -> None:
    """With `update`, a finished run is made again. The service unit runs `command`."""
    check_names(sites)
    listening_address(address, "--address")
    terms.check()
    check_folder(folder, INVITATIONS)
    with occupied(folder):
        finished = _is_finished(folder, sites, terms, update)
    if finished:
        print("The run has finished. To train again, add --update here and at every site.")
    else:
        _serve(folder, sites, terms, address, port, command)
    if not (folder / records.REPORT).exists() or not finished:
        write_report(read_results(folder))
    show_results(read_results(folder))


def _is_finished(folder: Path, sites: Sequence[str], terms: Terms, update: bool) -> bool:
    """A run that this one replaces is put away."""
    if not (folder / records.MANIFEST).exists():
        return False
    finished = records.read_manifest(folder).status == "finished"
    same = Terms.read(folder) == terms
    same &= not finished or SiteRecords.read(folder).sites.keys() == set(sites)
    if not (same or update):
        raise BadInputError(
            f"{folder} holds a run with other settings or sites, as its {records.ARGUMENTS} shows; "
            "to train anew, add --update here and at every site, or choose another folder"
        )
    if update and finished:
        print(f"The last run's report is kept in {keep_earlier(folder)}")
    if update and (finished or not same):
        discard_run(folder)
    return finished and not update


def _serve(
    folder: Path,
    sites: Sequence[str],
    terms: Terms,
    address: str,
    port: int,
    command: Sequence[str],
) -> None:
    with organize(folder, sites, address, port, terms.model_dump(mode="json")) as organizer:
        write_unit(folder, "organizer", command)
        print("Send each site its invitation, which is a secret until it is used:")
        print(*(f"  {path}" for path in organizer.invitations.values()), sep="\n")
        print("At each site:  fedpersonal join INVITATION DATA")
        print(f"Who is there:  fedpersonal status {shlex.quote(str(folder))}", flush=True)
        try:
            with watching_progress(organizer.report):
                train(folder, terms, SitesGrid(organizer.grid, organizer.sites))
        except BadInputError as error:  # of the summaries or the settings, so it quotes no cell
            organizer.end(f"{error}. Once that is mended, give the same commands again")
            raise
        organizer.report("")
