"""A table of plain text, how figures are written in it, and the files that it becomes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from fedpersonal.report.measures import margin
from fedpersonal.schema import MetricInfo
from fedpersonal.storage import table_text

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " ", "\r": " "}
)


@dataclass(frozen=True)
class Table:
    """`name` is that of its files. A `long` one scrolls in the page.

    In the page, a cell is filled to the share of its width that `bars` has for it.
    """

    name: str
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str
    long: bool = False
    bars: list[list[float]] | None = None

    def with_caption(self, caption: str) -> "Table":
        return replace(self, caption=caption)

    def without_empty_columns(self) -> "Table":
        kept = [at for at in range(len(self.columns)) if any(row[at] for row in self.rows)]
        columns, *rows = ([line[at] for at in kept] for line in (self.columns, *self.rows))
        return replace(self, columns=columns, rows=rows)

    def csv(self) -> str:
        return table_text(self.columns, self.rows)

    def markdown(self) -> str:
        def plain(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.splitlines()))

        header, *body = (" | ".join(map(plain, row)) for row in (self.columns, *self.rows))
        rule = " | ".join(["---", *["---:"] * (len(self.columns) - 1)])
        lines = "".join(f"| {line} |\n" for line in (header, rule, *body))
        return f"**{plain(self.title)}**\n\n{lines}\n{plain(self.caption)}\n"

    def latex(self) -> str:
        """It needs the booktabs package."""
        header, *body = (
            " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
            for row in (self.columns, *self.rows)
        )
        caption = f"{self.title}. {self.caption}".translate(_LATEX)
        opening = rf"\begin{{tabular}}{{l{'r' * (len(self.columns) - 1)}}}"
        tabular = [
            opening,
            r"\toprule",
            header,
            r"\midrule",
            *body,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{caption}}}",
            *tabular,
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def metric_name(metric: MetricInfo) -> str:
    return f"{metric.title} (%)" if metric.percent else metric.title


def metric_scale(metric: MetricInfo) -> int:
    return 100 if metric.percent else 1


def as_score(value: float, metric: MetricInfo, sign: str = "") -> str:
    return f"{value * metric_scale(metric):{sign}{'.1f' if metric.percent else '.4g'}}"


def over_seeds(values: Sequence[float], metric: MetricInfo, sign: str = "") -> str:
    spread = margin(values)
    interval = "" if spread is None else f" ± {as_score(spread, metric)}"
    return as_score(fmean(values), metric, sign) + interval if values else ""


def with_unit(amount: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while amount >= 999.5 and prefixes[1:]:
        amount, prefixes = amount / 1000, prefixes[1:]
    return f"{amount:.3g} {prefixes[0]}{unit}" if amount else ""
