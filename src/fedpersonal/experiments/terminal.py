"""What a run shows while it goes and when it ends."""

import shutil
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Protocol

import rich.table
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.fit.results import is_fit
from fedpersonal.report.privacy import privacy_notes
from fedpersonal.report.problems import problems
from fedpersonal.report.results import Results
from fedpersonal.report.table import Table
from fedpersonal.report.tables import all_tables
from fedpersonal.terminal_text import harmless, with_quotes

SECONDS_BETWEEN_LINES, MAX_LINE = 10, 100


class Advance(Protocol):
    def __call__(self, work: float, doing: str, earlier: bool = False) -> None:
        """`earlier` work was done before a resume, and says nothing of the pace."""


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


@contextmanager
def progress(total: float, done: float) -> Iterator[Advance]:
    """A bar in a terminal, and a line now and then in a log."""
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
    started: float | None = None
    printed, timed = time.monotonic(), 0.0

    def advance(work: float, doing: str, earlier: bool = False) -> None:
        nonlocal done, started, printed, timed
        now, done = time.monotonic(), done + work
        if started is not None:
            timed += work
        elif work and not earlier:
            started = now  # the first round also pays for starting up
        # The pace of the whole run so far: methods differ too much for a recent one to serve.
        seconds = (now - started) / timed * max(total - done, 0) if started and timed else None
        left = "" if seconds is None else f"{timedelta(seconds=round(seconds))} left"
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
