"""The ways in which a command ends badly."""

import sys
from collections.abc import Mapping
from pathlib import Path
from traceback import walk_tb

# Why a user is missing although nothing went wrong in its work.
LATE = "its node did not answer in time"
AWAY = "its node is not connected"
LOST = "its node or process was lost"
ABANDONED = "its secure sum was abandoned, since too few nodes were left"
ABSENCES = LATE, AWAY, LOST, ABANDONED
NO_ROWS = "no rows to score"
UNDEFINED = "is undefined on its rows"
NOT_HELD = "its node does not hold its model"
DROPPED = "it dropped out at random, by `failure_rate`"

MAX_REASON_LENGTH = 500


class BadInputError(ValueError):
    """Something that the user gave is wrong. The message names it and the remedy."""


class BadMessageError(ValueError):
    """A peer sent something that cannot be used."""


class RunFailedError(RuntimeError):
    """A run began and could not go on."""


class MethodFailedError(RunFailedError):
    """One method could not go on, though the nodes are there and other methods may."""


class DivergedError(MethodFailedError):
    """Every user's result was not finite. Running it again would change nothing."""


def one_line(text: str) -> str:
    """Fit for a terminal. Of a traceback, the end says most."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[-10_000:]).split())
    return line if len(line) <= MAX_REASON_LENGTH else f"...{line[3 - MAX_REASON_LENGTH :]}"


def describe(error: BaseException) -> str:
    return one_line(f"{type(error).__name__}: {error}")


def located(error: BaseException) -> str:
    """With the place in someone's own code, if any, since a node sends no traceback."""
    place, libraries = "", {"fedpersonal", "torch", *sys.stdlib_module_names}
    for frame, line in walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in libraries:
            place = f" (in {frame.f_code.co_name}, {Path(frame.f_code.co_filename).name}:{line})"
    return one_line(describe(error) + place)


def diverged(reasons: Mapping[str, str]) -> bool:
    return all(reason.startswith(FloatingPointError.__name__) for reason in reasons.values())


def all_failed(where: str, reasons: Mapping[str, str]) -> RunFailedError:
    user = min(reasons)
    message = f"{where}: every user failed. {user}: {reasons[user]}"
    if any(reason in ABSENCES for reason in reasons.values()):
        return RunFailedError(message)
    return DivergedError(message) if diverged(reasons) else MethodFailedError(message)
