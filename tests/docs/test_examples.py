"""Each page's examples, followed from top to bottom. docs/development.md has the conventions."""

import importlib
import random
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer.main
import yaml
from deployment.sites import until
from docs.pages import PAGES, ROOT, blocks_of
from flwr.app import Context, RecordDict
from flwr.common.config import parse_config_args
from flwr.serverapp import ServerApp

from fedpersonal import cli
from fedpersonal.config.files import read_experiment, split_overrides
from fedpersonal.deployment.rehearsal import free_port
from fedpersonal.runtime.inline import InlineGrid

LANGUAGES = {"python", "yaml", "sh", "toml", "text", "json", "csv"}
DOWNLOADED = {"cifar100", "shakespeare", "schonlau"}
USERS = {"training_users": 8, "validation_users": 3, "unseen_users": 3}
STEPS = {"warm_steps": 2, "joint_steps": 2, "closing_steps": 2, "selector_steps": 3, "epochs": 2}
# The commands that run in the background.
running = []


def write_table(name, people, rows):
    draw, lines = random.Random(name), ["person,age,hours,colour,answer"]
    for person in people * rows:
        age, hours = draw.randint(18, 80), round(draw.uniform(0, 12), 2)
        answer = "yes" if hours > 2 * len(person) else "no"
        lines.append(f"{person},{age},{hours},{draw.choice(['red', 'blue'])},{answer}")
    Path(name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where a reader works: like a clone, with the tables that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, ""])
    # Drawing takes longer than these runs do, and the report has tests of its own.
    monkeypatch.setattr("fedpersonal.report.writer.plots", lambda results: [])
    for name in ("experiments", "strategies"):
        Path(name).symlink_to(ROOT / name)
    write_table("people.csv", ["ann", "bo", "007", "dinah"], 25)
    write_table("new-rows.csv", ["ann", "007"], 2)
    write_table("newcomers.csv", ["flo"], 10)
    for name in ("histories", "today"):
        Path(name).mkdir()
        Path(name, "ann").write_text("ls\nmake\nvi\n" * 10)
    yield tmp_path
    while running:
        running.pop().kill()
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def shrinking(experiment):
    """Overrides that make it take a moment."""
    keys = {"rounds": 2, "users_per_round": 3, "seeds": experiment.seeds[:1]}
    keys["runtime"] = "{engine: inline}"
    if experiment.dataset.user_counts:
        keys |= {f"dataset.{key}": count for key, count in USERS.items()}
    for method in experiment.methods:
        own = STEPS.keys() & {key for key, value in method if value}
        keys |= {f"methods.{method.label}.{key}": STEPS[key] for key in sorted(own)}
    return [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]


def start(name, arguments, given):
    """As in a terminal of its own. The next command that is no `join` waits for all to end."""
    more = ["--port", str(free_port()), "--set", "methods=[mixed]"] * (name == "host")
    running.append(subprocess.Popen([sys.executable, "-m", "fedpersonal", name, *arguments, *more]))
    if name == "host":
        status = Path(given["out"], "connection", "status.json")
        until(lambda: status.exists() or running[-1].poll() is not None)


def run_fedpersonal(name, *arguments):
    """What needs downloads or other processes is only parsed."""
    command = typer.main.get_command(cli.app).commands[name]
    given = command.make_context(name, list(arguments)).params
    more = []
    if name == "host" or (name == "join" and not given["check"]):
        start(name, arguments, given)
        return
    while name != "join" and running:
        assert running.pop().wait() == 0
    if "file" in given:
        experiment = read_experiment(
            given["file"] and Path(given["file"]), given["overrides"] or ()
        )
        if (
            name == "rehearse"
            or experiment.dataset.name in DOWNLOADED
            or experiment.runtime.address
        ):
            return
        more = shrinking(experiment) + ["--trials", "2", "--rounds", "2"] * (name == "tune")
    elif name == "fit":
        more = ["--set", "rounds=2"]
    assert not cli.app([name, *arguments, *more], standalone_mode=False), "its exit status is not 0"


def check_flwr_run(app, *arguments):
    config = tomllib.loads((ROOT / app / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    given = {}
    if "--run-config" in arguments:
        given = parse_config_args([arguments[arguments.index("--run-config") + 1]])
    assert given.keys() <= config["config"].keys()
    if app == ".":
        file = given.get("experiment")
        read_experiment(file and ROOT / file, split_overrides(given.get("set", "")))


def run_shell(code):
    for line in code.replace("\\\n", " ").splitlines():
        match shlex.split(line, comments=True):
            case ["fedpersonal", *arguments]:
                run_fedpersonal(*arguments)
            case ["flwr", "run", *arguments]:
                check_flwr_run(*arguments)
            case ["cp", source, target]:
                shutil.copy(source, target)


def run_python(page, block, names):
    """A new `server` is run at once, against the page's `client`."""
    before = names.get("server")
    exec(compile("\n" * (block.line - 1) + block.code, str(ROOT / page), "exec"), names)
    if isinstance(server := names.get("server"), ServerApp) and server is not before:
        context = Context(run_id=0, node_id=0, node_config={}, state=RecordDict(), run_config={})
        server(InlineGrid(names["client"], 3), context)


def check_yaml(code):
    """A block that shows some keys alone gets the required ones."""
    required, given = {"dataset": "digits", "methods": "fedavg-ft"}, yaml.safe_load(code)
    missing = "".join(f"{key}: {value}\n" for key, value in required.items() if key not in given)
    Path("block.yaml").write_text(code + missing, encoding="utf-8")
    read_experiment(Path("block.yaml"))


def follow(page, block, names):
    assert block.language in LANGUAGES, "name the block's language, or it would go untested"
    if block.file:
        Path(block.file).write_text(block.code, encoding="utf-8")
    importlib.invalidate_caches()
    match block.language:
        case "python":
            run_python(page, block, names)
        case "yaml":
            check_yaml(block.code)
        case "sh":
            run_shell(block.code)
        case "toml":
            tomllib.loads(block.code)


def case(page):
    # These commands run the presets, which have tests of their own.
    published = page.startswith("experiments/results/")
    hosts = any(block.code.startswith("fedpersonal host") for block in blocks_of(page))
    return pytest.param(
        page, marks=[pytest.mark.exhaustive] * published + [pytest.mark.slow] * hosts
    )


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks_of(page)])
def test_the_examples_work(page, folder):
    names = {"__name__": __name__}
    for block in blocks_of(page):
        try:
            follow(page, block, names)
        except Exception as error:
            error.add_note(f"in the block at {page}:{block.line}")
            raise
