"""The one ServerApp. Nodes import this module too, so the heavy imports wait until it runs."""

from functools import partial
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedpersonal.errors import BadInputError
from fedpersonal.runtime.grid import FutureGrid
from fedpersonal.runtime.polling_grid import PollingGrid


def app_in(root: Path) -> ServerApp:
    """`root` is where Flower has unpacked the app, which it does not run from there."""
    app = ServerApp()
    app.main()(partial(_main, root))
    return app


def _main(root: Path, grid: Grid, context: Context) -> None:
    from fedpersonal.config.files import read_experiment, split_overrides
    from fedpersonal.experiments.folder import RunFolder, new_folder, note_refusal, with_added_seeds
    from fedpersonal.experiments.runner import run_experiment
    from fedpersonal.experiments.terminal import announce, show_results
    from fedpersonal.records import LOCK
    from fedpersonal.report.results import read_results

    file, overrides, out = (
        str(context.run_config.get(key, "")) for key in ("experiment", "set", "out")
    )
    path = Path(out).expanduser().absolute() if out else new_folder()
    try:
        experiment = read_experiment(root / file if file else None, split_overrides(overrides))
    except BadInputError as error:
        note_refusal(path, error)
        raise
    experiment = with_added_seeds(path, experiment)
    with RunFolder.open(path, experiment) as folder:
        if not folder.finished:
            announce(experiment, folder, "Flower's own nodes")
            with folder.running({"engine": "flower"}):
                prompt = grid if isinstance(grid, FutureGrid) else PollingGrid(grid)
                run_experiment(experiment, folder, prompt)
        (path / LOCK).touch()  # Flower's exit status never tells a script that all went well
    show_results(read_results(path))
