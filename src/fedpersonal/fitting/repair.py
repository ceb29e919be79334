"""Making a finished fit unfinished again where a file of it is damaged, so that it is rebuilt."""

from itertools import filterfalse
from pathlib import Path

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.own_data import check_own_data
from fedpersonal.fitting.checksums import CHECKSUMS, Checksums
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.selection import is_fitted
from fedpersonal.storage import open_tensors
from fedpersonal.terminal_text import some


def reopen_if_damaged(path: Path, experiment: Experiment) -> None:
    """All is trained again, to the same models. Those that `adapt` made stay, if they are whole."""
    if not is_fitted(RunFolder(path, experiment)) or not (damaged := _damaged(path)):
        return
    with RunFolder.open(path, experiment) as folder:
        check_own_data(experiment, folder)
        names = some([file.name for file in damaged])
        print(f"Training again, because these files are missing or damaged: {names}")
        folder.manifest.cells, folder.manifest.status = [], "interrupted"
        folder.save_manifest()
        for file in [*damaged, path / CHECKSUMS]:
            file.unlink(missing_ok=True)


def _damaged(path: Path) -> list[Path]:
    try:
        checksums = Checksums(path)
    except BadInputError:
        return [path / CHECKSUMS]
    if path / records.CODEBOOK in checksums:
        return checksums.damaged()
    fitted = Fitted(path)  # of 207e003
    models = map(fitted.model_of, [None] * fitted.has_shared_model + [*fitted.users])
    tables = (path / records.VALIDATION).glob("*.csv")
    return [*filterfalse(_opens, models), *filterfalse(checksums.is_whole, tables)]


def _opens(file: Path) -> bool:
    try:
        open_tensors(file, "")
    except BadInputError:
        return False
    return True
