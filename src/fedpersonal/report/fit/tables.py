"""A fit's tables of scores: beside simple rules, by method, and by user."""

from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

from fedpersonal.report import diagnostics as names
from fedpersonal.report import measures
from fedpersonal.report.diagnostics import KEPT, Diagnostics, Mean
from fedpersonal.report.fit.results import FLOORS, FitResults, Floor, as_number, capitalized
from fedpersonal.report.results import Results, Row
from fedpersonal.report.table import Table, as_score, metric_name, over_seeds

METHODS = FLOORS | {
    "fine-tuned": "the shared network, trained further by each user",
    "mixed": "a shared model plus each user's own effects, which are small where it has few rows",
    "boosting": "decision trees that all users grow together, plus an offset for each user",
    "gp": "each user's own most similar rows, by a similarity that all users learn together",
    "forest": "decision trees on each user's own rows",
    "ngram": "counts of what followed what in each user's history",
    "context-mixing": "a user's counts and all users', for contexts of many lengths, "
    "weighed by a small network",
    "ngram-mix": "a user's counts together with the shared model",
}
# By metric: its column, and what it means.
MEASURES = {
    "accuracy": ("Accuracy (%)", "Accuracy is the share of answers that are right."),
    "balanced": (
        "Balanced accuracy (%)",
        "Balanced accuracy is its mean over the answers, so that rare ones count as much.",
    ),
    "top-5": ("Top 5 (%)", "Top 5 is how often the truth is among the five likeliest."),
    "auc": (
        "AUC",
        "AUC is the chance that a row of one answer gets a higher probability of it than a row of "
        "the other: 0.5 is guessing, and 1 is perfect.",
    ),
    "log-loss": (
        "Log loss",
        "Log loss scores probabilities: 0 is perfect, and a confident mistake costs much.",
    ),
    "mae": ("Typical error", "The typical error is the mean distance from the truth."),
    "mse": (
        "Squared error",
        "The squared error is the mean of its square, so large misses weigh more.",
    ),
    "r-squared": (
        "R squared",
        "R squared is the share of the variation that is explained: 1 is perfect, and 0 is as good "
        "as the best constant.",
    ),
}


def score_tables(fit: FitResults, sums: Diagnostics) -> list[Table]:
    def by_row(name: str) -> dict[str, float | None]:
        found = _values(sums.scores[name].by_row)
        if fit.book.target:
            return found | {"r-squared": sums.r_squared(name, fit.book.target.scale)}
        found["balanced"] = sums.balanced_accuracy(name) if fit.is_uneven else None
        return found | {"auc": sums.auc(name) if len(fit.book.labels) == 2 else None}

    def table(name: str, title: str, scores: Callable[[str], dict[str, float | None]]) -> Table:
        rows = [
            [capitalized(words), *(_entry(key, own.get(key)) for key in MEASURES)]
            for predictor, words in fit.predictors().items()
            for own in [scores(predictor)]
        ]
        columns = ["Answers from", *(column for column, _ in MEASURES.values())]
        return Table(name, title, columns, rows, "").without_empty_columns()

    title = f"On all {sums.rows:,} test {fit.rows_noun} together"
    together = table("scores-rows", title, by_row)
    title = f"As a mean over {sums.users:,} users"
    by_user = table("scores-users", title, lambda name: _values(sums.scores[name].by_user))
    meanings = [meaning for column, meaning in MEASURES.values() if column in together.columns]
    meanings.append("The rules that need no model never learned from a test row either.")
    if not fit.book.target:
        meanings.append("Their probabilities are the answers' shares among the other rows.")
    if names.LAST_FROZEN in sums.scores:
        meanings.append(
            "One step ahead, the true answers of the user's earlier test rows are known. With the "
            "history frozen, none is."
        )
    if "mae" in sums.scores[KEPT].by_row and not fit.book.target:
        meanings.append("The errors are those of the mean answer under the probabilities.")
    caption = "Here each user counts the same, however many rows it has."
    caption += " A user's AUC needs both answers among its test rows." * ("AUC" in by_user.columns)
    caption += " Both tables are of the first seed." * (fit.results.seeds > 1)
    both = [together.with_caption(" ".join(meanings)), by_user.with_caption(caption)]
    return both[: 1 if sums.users == 1 else 2]


def _values(means: dict[str, Mean]) -> dict[str, float | None]:
    return {metric: mean.value for metric, mean in means.items()}


def _entry(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    if MEASURES[metric][0].endswith("(%)"):
        return f"{100 * value:.1f}"
    return f"{value:z.3f}" if metric in ("auc", "r-squared") else as_number(value)


def floor_table(fit: FitResults) -> Table:
    metric = fit.metric

    def line(floor: Floor) -> list[str]:
        mean, margin = fmean(floor.gaps), measures.margin(floor.gaps)
        ends = () if margin is None else (mean - margin, mean + margin)
        return [
            capitalized(floor.name),
            as_score(mean, metric, "+"),
            " to ".join(as_score(end, metric, "+") for end in ends),
            f"{measures.worse_off(floor.gaps, metric):,} of {len(floor.gaps):,}",
        ]

    ranges = (
        f" The likely range is its {measures.CONFIDENCE:.0%} confidence interval, and where that "
        "includes 0 the change may be luck."
    )
    rows = list(map(line, fit.floors()))
    return Table(
        name="floors",
        title="Did personalizing help?",
        columns=["Against", "Change", "Likely range", "Users worse off"],
        rows=rows,
        caption=f"{metric_name(metric)} of the kept model minus that of the simpler choice, as a "
        f"mean over users; {'above' if metric.higher_is_better else 'below'} 0 is a gain."
        f"{ranges * any(row[2] for row in rows)}{measures.seeds_note(fit.results)}",
    ).without_empty_columns()


def method_table(fit: FitResults) -> Table:
    results, metric = fit.results, fit.metric
    weights = _mean_weights(fit.users)

    def line(row: Row) -> list[str]:
        def by_seed(name: str) -> list[list[float]]:
            found = (list(trial.final_scores("seen", name).values()) for trial in row.trials)
            return list(filter(None, found))

        kept = row is fit.kept
        return [
            "The kept models" if kept else row.name,
            over_seeds([c.validation for c in row.trials if c.validation is not None], metric),
            *(over_seeds(list(map(fmean, by_seed(m.name))), m) for m in results.metrics),
            over_seeds([measures.worst(own, metric) for own in by_seed(metric.name)], metric),
            "" if kept else f"{100 * weights[row.method]:.0f}",
        ]

    return Table(
        name="scores-seen",
        title="The methods that were tried",
        columns=[
            "Method",
            "Validation",
            *map(metric_name, results.metrics),
            "Worst 10%",
            "Share (%)",
        ],
        rows=list(map(line, results.rows)),
        caption=tried(results)
        + " Scores are means over users, on test rows. Validation is the first score again, on "
        "other rows that were set aside to choose by, and Worst 10% is that score for the tenth of "
        "users who did worst. Each user's kept model is a blend of these methods, and Share is "
        "the method's mean part in it."
        + " ± gives a 95% confidence interval over the seeds."
        * (results.seeds > 1),
    ).without_empty_columns()


def tried(results: Results) -> str:
    labels = (row.method for row in results.rows if row.method in METHODS)
    return " ".join(f"“{label}” is {METHODS[label]}." for label in labels)


def _mean_weights(users: list[dict[str, str]]) -> dict[str, float]:
    """Without `weights`, as in a fit of 207e003, each user has one method."""
    found: dict[str, float] = defaultdict(float)
    for user in users:
        for part in (user.get("weights") or f"{user['method']} 1").split("; "):
            label, _, weight = part.rpartition(" ")
            found[label] += float(weight) / len(users)
    return found


def user_table(fit: FitResults) -> Table:
    """Of the first seed, whose models are the ones kept."""
    rows = [fit.kept, *(r for r in fit.results.rows if r.method in fit.results.manifest.baselines)]
    scores = [r.trials[0].final_scores("seen") | r.trials[0].final_scores("unseen") for r in rows]

    def line(user: dict[str, str]) -> list[str]:
        values = (own.get(user["user"]) for own in scores)
        shown = ("" if value is None else as_score(value, fit.metric) for value in values)
        made_of = user.get("weights") or user["method"]
        return [user["user"], user["test"], *shown, made_of, user["note"]]

    floors = [row.method for row in rows[1:]]
    return Table(
        name="users",
        title=f"{metric_name(fit.metric)} on each user's test rows",
        columns=["User", "Test rows", "Kept model", *floors, "Made of", "Note"],
        rows=list(map(line, fit.users)),
        caption="With few test rows, a user's score is mostly luck. The numbers beside methods are "
        "their parts in the user's blend.",
        long=True,
    ).without_empty_columns()
