"""A run's history as TensorBoard's event files."""

import shutil
from pathlib import Path

from fedpersonal.extras import import_extra
from fedpersonal.report.results import Results, row_name
from fedpersonal.storage import file_name

SCALARS = "train_loss", "validation", "users", "bytes_down", "bytes_up", "flops", "seconds"


def write_events(results: Results) -> Path:
    writers = import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")
    folder = results.folder / "tensorboard"
    shutil.rmtree(folder, ignore_errors=True)  # or every point would show twice
    for number, trial in enumerate(trial for row in results.rows for trial in row.trials):
        record = trial.record
        name = file_name(number, row_name(record.method, record.sweep | {"seed": record.seed}))
        with writers.SummaryWriter(str(folder / name)) as writer:
            for line in trial.history:
                for scalar in SCALARS:
                    if (value := getattr(line, scalar)) is not None:
                        writer.add_scalar(scalar, value, line.round)
    return folder
