"""Who gave how many raw samples to whom."""

from collections.abc import Mapping
from pathlib import Path

from fedpersonal.storage import read_table, write_table

COLUMNS = ["attempt", "giver", "receiver", "samples"]


class Ledger:
    """It only grows: a resumed trial goes on as its next `attempt`, and may repeat one batch."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: list[list[str]] = []
        if path.exists():
            self._rows = [list(row.values()) for row in read_table(path)]
        self._attempt = str(len({row[0] for row in self._rows}) + 1)
        self.add({})

    def add(self, moved: Mapping[tuple[str, str], int]) -> None:
        self._rows += [[self._attempt, *pair, str(count)] for pair, count in moved.items()]
        write_table(self._path, COLUMNS, self._rows)
