"""Whether a folder may become an organizer's or a site's."""

from pathlib import Path

from fedpersonal import records
from fedpersonal.deployment.invitations import INVITATIONS
from fedpersonal.deployment.site import MESSAGES
from fedpersonal.errors import BadInputError

# A site's state until the run has ended.
WORK = ".work"
# Its noisy answers, which outlast a change of plan.
ANSWERS = ".answers"


def check_folder(folder: Path, own: str) -> None:
    """It has the file `own` of its side, or nothing that a run would write over."""
    if folder.exists() and not folder.is_dir():
        raise BadInputError(f"{folder} is a file; give a folder as --out")
    names = *records.FILES, *records.FOLDERS, WORK, INVITATIONS, MESSAGES
    taken = [name for name in names if (folder / name).exists()]
    if taken and not (folder / own).exists():
        raise BadInputError(f"{folder} is in other use, as it has {taken[0]}; choose another --out")
