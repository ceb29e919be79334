"""What a run shows while it goes and when it ends."""

import shutil
import textwrap
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import rich.table
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.time_left import TimeLeft
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.fit.results import is_fit
from fedpersonal.report.privacy import privacy_notes
from fedpersonal.report.problems import problems
from fedpersonal.report.results import Results
from fedpersonal.report.table import Table
from fedpersonal.report.tables import all_tables
from fedpersonal.schema import Role
from fedpersonal.terminal_text import harmless, with_quotes

SECONDS_BETWEEN_LINES, MAX_LINE = 10, 100
MANY_USERS = 100_000


class Advance(Protocol):
    def __call__(self, work: float, doing: str, kind: Hashable = None, timed: bool = True) -> None:
        """Work is not `timed` if it was done before a resume, or will never be."""


_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_progress(watcher: Callable[[str], None]) -> Iterator[None]:
    """In the block, `watcher` is told of every step as a line."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def announce_step(doing: str) -> None:
    print(doing, flush=True)
    if watcher := _watcher.get():
        watcher(doing)


def _console() -> Console:
    # Labels and paths are text, never markup.
    return Console(markup=False, highlight=False, emoji=False)


def announce(experiment: Experiment, folder: RunFolder, layout: str) -> None:
    dataset = experiment.dataset
    users = ", ".join(f"{count} {role}" for role, count in dataset.user_counts.items())
    print(
        f"Data:    {getattr(dataset, 'path', dataset.name)}" + f", with {users} users" * bool(users)
    )
    print(f"Layout:  {layout}")
    print(f"Folder:  {folder.path}{'' if folder.is_new else ' (resuming)'}", flush=True)
    if dataset.user_counts.get(Role.TRAINING, 0) > MANY_USERS:
        if not getattr(dataset, "lazy", True):
            print("Note:    with `dataset.lazy`, so many users start sooner and take less memory")
        if "seen" in experiment.evaluation.populations:
            print("Note:    all these users will be scored, as `evaluation.populations` has `seen`")


@contextmanager
def progress(planned: Mapping[Hashable, float], done: float = 0) -> Iterator[Advance]:
    """A bar in a terminal, and a line now and then in a log. The work to come is by its kind."""
    total, time_left = done + sum(planned.values()), TimeLeft(planned)
    console = _console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.fields[left]}"),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    )
    task = bar.add_task("starting", total=total, left="")
    printed = time.monotonic()

    def advance(work: float, doing: str, kind: Hashable = None, timed: bool = True) -> None:
        nonlocal done, printed
        time_left.advance(kind, work, timed)
        now, done, left = time.monotonic(), done + work, str(time_left)
        bar.update(task, completed=done, description=doing, left=left)
        line = f"{done / (total or 1):4.0%}  {doing}  {left}"
        if watcher := _watcher.get():
            watcher(line)
        if not console.is_terminal and now - printed >= SECONDS_BETWEEN_LINES:
            print(line, flush=True)
            printed = now

    with bar:
        yield advance


def show_results(results: Results, target: float | None = None) -> None:
    if is_fit(results):
        width = min(shutil.get_terminal_size((MAX_LINE, 0)).columns, MAX_LINE)
        for paragraph in answer(results):
            print("\n" + textwrap.fill(harmless(paragraph), width, break_on_hyphens=False))
    else:
        for table in all_tables(results, results.populations[:1], target):
            show_table(table)
    print()
    for note in [*privacy_notes(results), *problems(results)]:
        print(harmless(with_quotes(note)))
    print(f"Report: {results.folder / records.REPORT}")
    print(f"Files:  {results.folder}", flush=True)


def show_table(table: Table) -> None:
    console = _console()
    shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1))
    shown.add_column(table.columns[0], overflow="fold")
    for column in table.columns[1:]:
        shown.add_column(column, justify="right", no_wrap=True)
    for row in table.rows:
        shown.add_row(*row)
    console.print()
    console.print(table.title, style="bold")
    # A log has no width to respect.
    (console if console.is_terminal else Console(markup=False, emoji=False, width=250)).print(shown)
    console.print(table.caption, style="dim")
