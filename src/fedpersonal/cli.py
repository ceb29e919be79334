"""The command line. It imports the heavy parts only once its arguments have proved good."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from fedpersonal.errors import BadInputError, RunFailedError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(metadata.version("fedpersonal"))
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Personalized federated learning on Flower, PyTorch and Ray."""


@app.command()
def run(
    file: Annotated[
        Path | None, typer.Argument(help="An experiment's YAML file. Without one, the demo.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a setting, such as dataset.zeta=0.8."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The run folder; an unfinished run in it is resumed. By default, new under runs/.",
        ),
    ] = None,
) -> None:
    """Train and compare methods on simulated users."""
    with _exit_status():
        from fedpersonal.config.reading import read_experiment

        experiment = read_experiment(file, overrides or ())

        from fedpersonal.experiments.launch import launch
        from fedpersonal.experiments.results import read_results
        from fedpersonal.experiments.terminal import show_results

        show_results(read_results(launch(experiment, out)))


@app.command()
def report(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")]) -> None:
    """Show a run's results, and write its report.html again."""
    with _exit_status():
        from fedpersonal.experiments.report import write_report
        from fedpersonal.experiments.results import read_results
        from fedpersonal.experiments.terminal import show_results

        results = read_results(folder.expanduser().absolute())
        write_report(results)
        show_results(results)


@contextmanager
def _exit_status() -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except (RunFailedError, OSError) as error:
        print(f"The run failed: {error}", file=sys.stderr)
        raise typer.Exit(FAILED) from None
    except KeyboardInterrupt:
        print(
            "Stopped. To go on, repeat the command with --out and the folder named above.",
            file=sys.stderr,
        )
        raise typer.Exit(INTERRUPTED) from None


def main() -> None:
    # Flower reads these when it is imported.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    # Being told to end, or losing the terminal, cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    app(prog_name="fedpersonal")
