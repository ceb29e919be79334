"""How each method looks, which is the same in all figures of a report."""

from typing import Any, NamedTuple

from fedpersonal.report.results import Row

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#555555", "#CC79A7", "#56B4E9"]
# A line's dashes, a point's marker and an area's hatching, for each pass through the colours.
PATTERNS = [("-", "o", ""), ("-.", "^", "///"), (":", "s", "..."), ("--", "X", "xxx")]


class Look(NamedTuple):
    colour: str
    dashes: str
    marker: str
    hatching: str

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes}

    @property
    def points(self) -> dict[str, Any]:
        return {**self.line, "marker": self.marker}

    @property
    def area(self) -> dict[str, Any]:
        return {"facecolor": self.colour, "hatch": self.hatching}


class Palette:
    def __init__(self, rows: list[Row]) -> None:
        self._methods = list(dict.fromkeys(row.method for row in rows))

    def of_method(self, method: str) -> Look:
        return _look(self._methods.index(method))

    def of_rows(self, rows: list[Row]) -> list[Look]:
        """Where a method has several of the rows, telling those apart matters more."""
        if len({row.method for row in rows}) < len(rows):
            return list(map(_look, range(len(rows))))
        return [self.of_method(row.method) for row in rows]


def _look(position: int) -> Look:
    passes, colour = divmod(position, len(COLOURS))
    return Look(COLOURS[colour], *PATTERNS[passes % len(PATTERNS)])
