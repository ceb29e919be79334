"""The command line. It imports the heavy parts only once its arguments have proved good."""

import atexit
import gc
import json
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

import fedpersonal
from fedpersonal.deployment.addresses import DEFAULT_PORT, LOOPBACK
from fedpersonal.errors import BadInputError, BadMessageError, RunFailedError
from fedpersonal.terminal_text import harmless

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
OWN, SITES, MACHINES = "Your own data", "Sites with their own files", "Real machines"
_SAME_FOLDER = "To go on, repeat the command with --out and the folder named above."
_SAME_COMMAND = "To go on, repeat the command."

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


File = Annotated[
    Path | None, typer.Argument(help="An experiment's YAML file. Without one, the demo.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as rounds=50."),
]
Nodes = Annotated[int, typer.Option(min=1, help="How many machines hold data.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The run folder; an unfinished run in it is resumed. By default, new under runs/.",
    ),
]
Data = Annotated[
    Path,
    typer.Argument(
        help="A table (CSV, JSON Lines, Parquet or .xlsx), a folder with a file for each user, "
        "images as USER/CLASS/FILE, or LEAF's JSON."
    ),
]
Fit = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `fit` wrote.")]


def _column(purpose: str) -> Any:
    return typer.Option(metavar="COLUMN", help=purpose)


User = Annotated[str | None, _column("The column that tells users apart.")]
Label = Annotated[str | None, _column("The column to predict.")]
Drop = Annotated[list[str] | None, _column("Leave this column out; may be repeated.")]
Time = Annotated[str | None, _column("Test on the latest rows, and learn from time.")]
Group = Annotated[str | None, _column("Keep rows that share it in one part of the split.")]
Metric = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="What to blend by, in place of log loss or squared error."),
]
Encoder = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Embed photos or free text with this Hugging Face model or folder, or with `auto`.",
    ),
]
Again = Annotated[
    bool,
    typer.Option("--update", help="Train anew, as on files that have grown. All must give it."),
]


@app.command(rich_help_panel=OWN)
def fit(
    data: Data,
    user: User = None,
    label: Label = None,
    drop: Drop = None,
    time: Time = None,
    group: Group = None,
    metric: Metric = None,
    encoder: Encoder = None,
    overrides: Overrides = None,
    out: Out = None,
    update: Annotated[
        bool, typer.Option("--update", help="Train the fit in --out again, on data that has grown.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Show what is understood of DATA, and train nothing.")
    ] = False,
) -> None:
    """Give each user of your data a model, and show whom personalizing helped."""
    with _exit_status(resumes=not (check or update)):
        if check:
            from fedpersonal.fitting import api

            columns = {
                "user": user,
                "label": label,
                "time": time,
                "group": group,
                "drop": drop or [],
                **api.encoder_keys(encoder),
            }
            settings = api.with_metric(metric, overrides or ())
            print(*api.check(data, columns, settings, out and out.expanduser(), update), sep="\n")
            return
        fedpersonal.fit(
            data,
            user=user,
            label=label,
            drop=drop or (),
            time=time,
            group=group,
            metric=metric,
            encoder=encoder,
            out=out,
            update=update,
            settings=overrides or (),
        )


@app.command(rich_help_panel=OWN)
def predict(
    folder: Fit,
    data: Data,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="By default, standard output.")
    ] = None,
    learn: Annotated[
        bool, typer.Option("--learn", help="Learn from each token after predicting it.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Predict each row of DATA with its user's model."""
    with _exit_status(resumes=False):
        from fedpersonal.fitting.output import check_out, write_predictions

        if out:
            check_out(out := out.expanduser(), data.expanduser())
        columns = fedpersonal.predict(folder, data, learn=learn, settings=overrides or ())
        write_predictions(columns, out)


@app.command(rich_help_panel=OWN)
def adapt(
    folder: Fit,
    data: Data,
    append: Annotated[
        bool, typer.Option("--append", help="Also add known users' rows to their models.")
    ] = False,
    overrides: Overrides = None,
) -> None:
    """Make models for new users from their labelled rows, with no retraining."""
    with _exit_status(resumes=False):
        methods = fedpersonal.adapt(folder, data, append=append, settings=overrides or ())
        for user, method in methods.items():
            print(f"{user!r} has a model, by `{method}`")


@app.command(rich_help_panel=OWN)
def export(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="That of a fit, a site, a run or a node.")
    ],
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose model. By default, the shared one.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(metavar="LABEL", help="Take this method's model.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, under exports/.")
    ] = None,
    format: Annotated[
        str, typer.Option(metavar="onnx|peft", help="With peft, write the model's adapter alone.")
    ] = "onnx",
) -> None:
    """Write a user's whole model as ONNX, for use without fedpersonal."""
    with _exit_status(resumes=False):
        fedpersonal.export(folder, user, method=method, out=out, format=format)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
) -> None:
    """Write a Flower app and an experiment to start from, with the published experiments."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.apps import write_project

        write_project(folder := folder.expanduser())
        print(f"Wrote {folder}. Edit its experiment.yaml, and in that folder run either of:")
        print("  fedpersonal run experiment.yaml\n  flwr run . --stream")


@app.command()
def run(file: File = None, overrides: Overrides = None, out: Out = None) -> None:
    """Train and compare methods on simulated users."""
    with _exit_status():
        from fedpersonal.config.files import read_experiment

        experiment = read_experiment(file, overrides or ())

        from fedpersonal.experiments.launch import launch
        from fedpersonal.experiments.terminal import show_results
        from fedpersonal.report.results import read_results

        show_results(read_results(launch(experiment, out)))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    target: Annotated[
        float | None,
        typer.Option(min=0, help="Count costs until this validation score, such as 0.5."),
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write the history for TensorBoard.")
    ] = False,
) -> None:
    """Show a run's results, and write its report, tables and figures again."""
    with _exit_status(resumes=False):
        from fedpersonal.experiments.swap import finish_swap
        from fedpersonal.experiments.terminal import show_results
        from fedpersonal.report import write_report
        from fedpersonal.report.results import read_results
        from fedpersonal.report.tensorboard import write_events

        finish_swap(folder := folder.expanduser().absolute())
        results = read_results(folder)
        if target and target > 1 and results.rows and results.metric.percent:
            raise BadInputError(f"--target {target:g}: give a score from 0 to 1")
        events = write_events(results) if tensorboard else None
        write_report(results, target, pdfs=True)
        show_results(results, target)
        if events:
            print(f"Curves: tensorboard --logdir {shlex.quote(str(events))}")


@app.command()
def tune(
    file: File = None,
    trials: Annotated[int, typer.Option(min=1, help="Settings to try for each method.")] = 12,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Of a trial; by default, the experiment's.")
    ] = None,
    overrides: Overrides = None,
    out: Out = None,
) -> None:
    """Search every method's rates on validation data, and write the experiment with the best."""
    with _exit_status():
        from fedpersonal.config.files import read_experiment

        experiment = read_experiment(file, overrides or ())

        from fedpersonal.experiments import tuning

        tuning.tune(experiment, trials, rounds, out and out.expanduser().absolute())


@app.command(rich_help_panel=SITES)
def host(
    sites: Annotated[str, typer.Option(metavar="NAMES", help="The sites, such as north,south.")],
    address: Annotated[
        str, typer.Option(metavar="NAME", help="The name or address at which sites find this host.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For the invitations and the report. It resumes.")
    ],
    user: User = None,
    label: Label = None,
    drop: Drop = None,
    time: Time = None,
    group: Group = None,
    metric: Metric = None,
    encoder: Encoder = None,
    overrides: Overrides = None,
    port: Port = DEFAULT_PORT,
    update: Again = False,
) -> None:
    """Organize a fit among sites that keep their own files. The organizer needs no data."""
    with _exit_status(advice=_SAME_COMMAND):
        from fedpersonal.sites.host import host
        from fedpersonal.sites.terms import Terms

        columns = {"user": user, "label": label, "time": time, "group": group, "drop": drop}
        terms = Terms.of(columns, metric, overrides or (), encoder)
        names = [name.strip() for name in sites.split(",")]
        host(out.expanduser().absolute(), names, terms, address, port, update, _for_a_service())


@app.command(rich_help_panel=SITES)
def join(
    invitation: Annotated[Path, typer.Argument(help="This site's file from the organizer.")],
    data: Data,
    user: Annotated[str | None, _column("Tells users apart. By default the site is one.")] = None,
    drop: Drop = None,
    share_scores: Annotated[
        bool, typer.Option("--share-scores", help="Send this site's summed test scores.")
    ] = False,
    share_samples: Annotated[
        int, typer.Option(min=0, metavar="N", help="Let so many rows leave, as AdvPL needs.")
    ] = 0,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="Cap a user's epsilon, over all runs of this folder."),
    ] = None,
    max_row_epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="The same for a row, as privacy.unit=row has.")
    ] = None,
    imports: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Allow this outside method, network or encoder; may be repeated."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Such as dataset.decimal=comma."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the site's key and models. By default, runs/SITE."),
    ] = None,
    update: Again = False,
    check: Annotated[
        bool, typer.Option("--check", help="Say what would leave this machine, and do not connect.")
    ] = False,
) -> None:
    """Take part in a fit with this site's DATA, and get a model for each of its users."""
    with _exit_status(resumes=not check, advice=_SAME_COMMAND):
        from fedpersonal.deployment.invitations import read_invitation

        invited = read_invitation(invitation.expanduser())

        from fedpersonal.sites.choices import Choices
        from fedpersonal.sites.join import check_site, join

        allowed = [name.strip() for names in imports or () for name in names.split(",")]
        caps: dict[Any, float | None] = {"user": max_epsilon, "row": max_row_epsilon}
        choices = Choices(
            data.expanduser(),
            user,
            drop or (),
            overrides or (),
            share_samples,
            share_scores,
            allowed,
            {unit: cap for unit, cap in caps.items() if cap is not None},
        )
        if check:
            check_site(invited, choices, out and out.expanduser().absolute())
            print("Nothing has been sent.")
        else:
            join(invited, choices, out and out.expanduser().absolute(), update, _for_a_service())


def _for_a_service() -> list[str]:
    """An update that has begun goes on without the flag, and each boot should not begin one."""
    return [word for word in sys.argv[1:] if word != "--update"]


@app.command(rich_help_panel=MACHINES)
def shard(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the federation.")],
    file: File = None,
    nodes: Nodes = 3,
    overrides: Overrides = None,
) -> None:
    """Write an experiment's data as one shard for each machine."""
    with _exit_status(resumes=False):
        from fedpersonal.config.files import read_experiment

        experiment = read_experiment(file, overrides or ())

        from fedpersonal.deployment.shards import write_shards

        for folder in write_shards(experiment, nodes, out.expanduser().absolute()):
            print(f"Wrote {folder}")
        print(f"Next:  fedpersonal deploy {shlex.quote(str(out))} --host SERVER")


@app.command(rich_help_panel=MACHINES)
def deploy(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that `shard` wrote.")],
    host: Annotated[str, typer.Option(help="The name or address at which nodes find the server.")],
    port: Port = DEFAULT_PORT,
    keep_keys: Annotated[
        bool,
        typer.Option("--keep-keys", help="Write only the scripts again; DIR may be one machine's."),
    ] = False,
) -> None:
    """Make certificates and keys, and print what to run on each machine."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.machines import equip, instructions, rewrite_scripts

        folder = folder.expanduser().absolute()
        if not keep_keys:
            print(instructions(folder, equip(folder, host, port)))
            return
        for each in rewrite_scripts(folder, host, port):
            print(f"Wrote the scripts of {each}")
        print("Once every machine has its new scripts, start them again, and run register.sh.")


@app.command(rich_help_panel=MACHINES)
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A server's or a node's folder.")],
) -> None:
    """Show who is connected, and how far the run is."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.status import describe_status

        print(harmless("\n".join(describe_status(folder.expanduser()))))


@app.command(rich_help_panel=SITES)
def invite(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The organizer's folder.")],
    site: Annotated[str, typer.Argument(help="A site that has lost its folder or invitation.")],
) -> None:
    """Write a new invitation for a site. Its old invitation and key stop working."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.invitations import Sites

        print(f"Send {Sites(folder.expanduser()).reissue(site)} to {site}")


# What the scripts that `deploy` writes call, from their own folder.
machine = typer.Typer()
app.add_typer(machine, name="machine", hidden=True)
Words = Annotated[list[str] | None, typer.Argument()]


@machine.command("server")
def machine_server(
    host: str = LOOPBACK,
    port: int = DEFAULT_PORT,
    ssl_certfile: str = "server.crt",
    ssl_keyfile: str = "server.key",
    log_file: Path | None = None,
    log_rotation_interval_hours: Annotated[int, typer.Option(min=1)] = 24,
    log_rotation_backup_count: Annotated[int, typer.Option(min=1)] = 7,
    # Options of flower-superlink that ask for nothing more than this server does anyway.
    database: Annotated[str, typer.Option("--database", "--ssl-ca-certfile", hidden=True)] = "",
    usual: Annotated[
        bool,
        typer.Option(
            "--enable-supernode-auth", "--disable-runtime-dependency-installation", hidden=True
        ),
    ] = False,
) -> None:
    """Start the SuperLink. The options are those of flower-superlink."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.programs import log_to_file, run_server

        if log_file:
            log_to_file(log_file, log_rotation_interval_hours, log_rotation_backup_count)
        run_server(Path.cwd(), host, port, ssl_certfile, ssl_keyfile)


@machine.command("register")
def machine_register(keys: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Let in the nodes that have these public keys; by default, nodes/*.pub."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.programs import register

        register(Path.cwd(), keys or sorted(Path().glob("nodes/*.pub")))


@machine.command("run")
def machine_run(out: Annotated[str, typer.Argument()] = "", overrides: Words = None) -> None:
    """Run or resume app/experiment.yaml, with changes as KEY=VALUE."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.programs import run_app
        from fedpersonal.deployment.shards import APP

        changes = {"out": out or "runs/first", "set": " ".join(overrides or ())}
        run_app(Path.cwd(), Path.cwd() / APP, dict(changes))


@machine.command("app")
def machine_app(folder: Path, changes: str) -> None:
    """Run an app that `flwr run` has sent, with changes to its run config as JSON."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.programs import run_app

        run_app(Path.cwd(), folder, json.loads(changes))


@machine.command("node")
def machine_node(address: str, config: Words = None) -> None:
    """Start a node, with its node config as KEY=VALUE."""
    with _exit_status(resumes=False):
        from fedpersonal.deployment.programs import run_node

        run_node(Path.cwd(), address, config or ())


@app.command(rich_help_panel=MACHINES)
def rehearse(
    file: Annotated[
        Path | None, typer.Argument(help="An experiment's YAML file. Without one, a short run.")
    ] = None,
    nodes: Nodes = 3,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder; by default under runs/.")
    ] = None,
    sites: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Rehearse `host` and `join`, with a site for each file."),
    ] = None,
    user: User = None,
    label: Label = None,
    drop: Drop = None,
    time: Time = None,
    group: Group = None,
    metric: Metric = None,
    encoder: Encoder = None,
    update: Annotated[
        bool, typer.Option("--update", help="With --sites, train again on files that have grown.")
    ] = False,
) -> None:
    """Run a real federation, with TLS and authentication, on this one machine."""
    with _exit_status(resumes=bool(sites)):
        columns = {"user": user, "label": label, "time": time, "group": group, "drop": drop}
        if sites and file:
            raise BadInputError("give either an experiment's file or --sites")
        if sites:
            from fedpersonal.experiments.folder import new_folder
            from fedpersonal.sites.rehearsal import rehearse
            from fedpersonal.sites.terms import Terms

            terms = Terms.of(columns, metric, overrides or (), encoder)
            folder = out.expanduser().absolute() if out else new_folder()
            rehearse(sites.expanduser().absolute(), terms, folder, update)
            return
        for flag, given in (
            columns | {"metric": metric, "encoder": encoder, "update": update}
        ).items():
            if given:
                raise BadInputError(f"--{flag} is for --sites, a folder with each site's file")

        from fedpersonal.config.files import REHEARSAL, read_experiment

        experiment = read_experiment(file or REHEARSAL, overrides or ())

        from fedpersonal.deployment import rehearsal
        from fedpersonal.experiments.folder import new_folder

        rehearsal.rehearse(experiment, nodes, out.expanduser().absolute() if out else new_folder())


@contextmanager
def _exit_status(resumes: bool = True, advice: str = _SAME_FOLDER) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        print(harmless(f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except (RunFailedError, BadMessageError, OSError) as error:
        print(harmless(f"The run failed: {error}"), file=sys.stderr)
        raise typer.Exit(FAILED) from None
    except MemoryError:
        print("The run failed: there is not enough memory; use less data", file=sys.stderr)
        raise typer.Exit(FAILED) from None
    except KeyboardInterrupt:
        print("Stopped." + f" {advice}" * resumes, file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None


def _show_each_warning_once() -> None:
    """The filter `once` forgets what it has shown whenever a library changes the filters."""
    show, shown = warnings.showwarning, set()

    def once(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if (filename, lineno) not in shown:
            shown.add((filename, lineno))
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = once  # type: ignore[assignment]


def main() -> None:
    _show_each_warning_once()
    gc.set_threshold(100_000)  # torch and pandas leave a million objects to go through each time
    # Full collections, of all that torch and the others import, cost a second at start and exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # Flower reads these when it is imported.
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    # Being told to end, or losing the terminal, cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    app(prog_name="fedpersonal")
