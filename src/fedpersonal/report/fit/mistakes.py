"""A fit's tables of what its models confuse, and of the columns that they rely on."""

import math

from fedpersonal.report.diagnostics import Diagnostics, Importance
from fedpersonal.report.fit.results import FitResults, shortened
from fedpersonal.report.table import Table

# With more classes than this, only the commonest mistakes are listed.
MAX_CLASSES, MAX_MISTAKES, MAX_COLUMNS = 12, 15, 20
CONSTANT = "same within each user"


def confusion_table(fit: FitResults, sums: Diagnostics) -> Table:
    totals, pairs, noun = sums.class_rows, sums.pairs, fit.rows_noun
    if len(fit.book.labels) <= MAX_CLASSES and fit.book.kind != "tokens":
        answers, truths = range(len(fit.book.labels)), sorted(totals, key=lambda n: (n < 0, n))
        counts = {true: [pairs[true].get(answer, 0) for answer in answers] for true in truths}
        return Table(
            name="confusions",
            title="What is mistaken for what",
            columns=["True answer", *(f"Said {fit.class_name(n)}" for n in answers), "Right (%)"],
            rows=[
                [
                    fit.class_name(true),
                    *(f"{count:,}" for count in own),
                    f"{100 * pairs[true].get(true, 0) / totals[true]:.1f}",
                ]
                for true, own in counts.items()
            ],
            caption=f"Each line counts the test {noun} with one true answer, by what the kept "
            "models said. The bars are shares of the line.",
            bars=[[0, *(count / totals[true] for count in own), 0] for true, own in counts.items()],
        )
    wrong = [(n, true, said) for true in pairs for said, n in pairs[true].items() if said != true]
    commonest = sorted(wrong, key=lambda each: -each[0])[:MAX_MISTAKES]
    return Table(
        name="confusions",
        title="The commonest mistakes",
        columns=["True answer", "The models said", "Times", "Share (%)"],
        rows=[
            [*map(fit.class_name, pair), f"{count:,}", f"{100 * count / totals[pair[0]]:.0f}"]
            for count, *pair in commonest
        ],
        caption=f"These are {sum(each[0] for each in commonest):,} of all "
        f"{sum(each[0] for each in wrong):,} mistakes. The share is of the test {noun} with that "
        "true answer.",
    )


def importance_table(fit: FitResults, sums: Diagnostics) -> Table:
    rises = {name: own.rise / own.loss for name, own in sums.importance.items() if own.loss > 0}
    shown = sorted(rises, key=lambda name: -rises[name])[:MAX_COLUMNS]

    def line(name: str, own: Importance) -> list[str]:
        # Twice the standard error of the sum.
        luck = 2 * math.sqrt(max(own.rise_squared - own.rise**2 / own.rows, 0))
        notes = ["no clear effect"] * (own.rise <= luck)
        notes += [CONSTANT] * (own.users > 0 and not own.users_varying)
        percent = (f"{round(100 * each / own.loss):,}" for each in (own.rise, luck))
        return [shortened(name), *percent, "; ".join(notes)]

    rows = [line(name, sums.importance[name]) for name in shown]
    sampled = max((own.rows for own in sums.importance.values()), default=0)
    loss, largest = "squared error" if fit.book.target else "log loss", max([*rises.values(), 1e-9])
    caption = (
        f"How much the kept models' {loss} rises when a column gets the value of another row, from "
        f"any user, on a sample of {sampled:,} test rows. It shows what the models rely on, and "
        "not what causes what. Columns that say the same thing hide each other."
    )
    if any(CONSTANT in row[-1] for row in rows):
        caption += (
            " A column that is the same within each user may matter more than it seems to, because "
            "a user's own model can learn its effect without it."
        )
    caption += f" Of {len(rises):,} columns, these matter most." * (len(rises) > len(shown))
    return Table(
        name="columns",
        title="Which columns matter",
        columns=["Column", f"Rise in {loss} (%)", "Give or take", "Note"],
        rows=rows,
        caption=caption,
        bars=[[0, max(rises[name], 0) / largest, 0, 0] for name in shown],
    )
