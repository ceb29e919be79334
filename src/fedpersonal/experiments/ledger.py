"""Who gave how many raw samples to whom."""

import csv
from collections.abc import Mapping
from pathlib import Path

from fedpersonal.experiments.storage import write_table

COLUMNS = ["attempt", "giver", "receiver", "samples"]


class Ledger:
    """It only grows: a resumed cell sends its samples again, as its next `attempt`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: list[list[str]] = []
        if path.exists():
            with path.open(encoding="utf-8-sig", newline="") as file:
                self._rows = [row for row in csv.reader(file) if row][1:]
        self._attempt = str(len({row[0] for row in self._rows}) + 1)
        self.add({})

    def add(self, moved: Mapping[tuple[str, str], int]) -> None:
        self._rows += [[self._attempt, *pair, str(count)] for pair, count in moved.items()]
        write_table(self._path, COLUMNS, self._rows)
