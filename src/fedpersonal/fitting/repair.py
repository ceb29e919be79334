"""Making a finished fit unfinished again where a file of it is damaged, so that it is rebuilt."""

from pathlib import Path

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.own_data import check_own_data
from fedpersonal.fitting.checksums import CHECKSUMS, REMEDY, damaged_files
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.selection import is_fitted
from fedpersonal.storage import load_tensors
from fedpersonal.terminal_text import some


def reopen_if_damaged(path: Path, experiment: Experiment) -> None:
    """All is trained again, to the same models. Those that `adapt` made stay."""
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
    if damaged := damaged_files(path):
        return damaged
    fitted = Fitted(path)
    models = map(fitted.model_of, [None] * fitted.has_shared_model + [*fitted.users])
    files = [*models] + [path / records.LABEL_HISTORY] * bool(fitted.book.lags)
    return [file for file in files if not _loads(file)]


def _loads(file: Path) -> bool:
    try:
        load_tensors(file, REMEDY)
    except BadInputError:
        return False
    return True
