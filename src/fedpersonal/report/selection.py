"""What the report of a fit adds: did personalizing help, and whom?"""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean

from fedpersonal import records
from fedpersonal.records import SELECTED
from fedpersonal.report import measures
from fedpersonal.report.results import Results, Row
from fedpersonal.report.table import Table, as_score, metric_name, over_seeds
from fedpersonal.storage import read_table


def is_fit(results: Results) -> bool:
    selected = any(row.method == SELECTED for row in results.rows)
    return selected and (results.folder / records.SELECTION).exists()


def method_table(results: Results) -> Table:
    metric, chosen = results.metric, Counter(user["method"] for user in _selection(results))

    def line(row: Row) -> list[str]:
        by_seed = [own for trial in row.trials if (own := trial.final_scores("seen").values())]
        return [
            row.name,
            over_seeds([c.validation for c in row.trials if c.validation is not None], metric),
            over_seeds(list(map(fmean, by_seed)), metric),
            over_seeds([measures.worst(own, metric) for own in by_seed], metric),
            "" if row.method == SELECTED else f"{chosen[row.method]:,}",
        ]

    return Table(
        name="scores-seen",
        title=f"{metric_name(metric)}, as a mean over users",
        columns=["Method", "Validation", "Test", "Worst 10%", "Chosen for"],
        rows=list(map(line, results.rows)),
        caption="`selected` is each user's kept model, chosen on validation rows. `shared` is one "
        "model for all, and `local` the same network trained on the user's rows alone.",
    )


def user_table(results: Results) -> Table:
    """Of the first seed, whose models are the ones kept."""
    labels = [SELECTED, *results.manifest.baselines]
    scores = {
        row.method: row.trials[0].final_scores("seen") | row.trials[0].final_scores("unseen")
        for row in results.rows
    }

    def line(user: dict[str, str]) -> list[str]:
        values = (scores.get(label, {}).get(user["user"]) for label in labels)
        shown = ("" if value is None else as_score(value, results.metric) for value in values)
        return [user["user"], user["test"], *shown, user["method"], user["reason"], user["note"]]

    return Table(
        name="users",
        title=f"{metric_name(results.metric)} on each user's test rows",
        columns=["User", "Test rows", *labels, "Method", "Because it is", "Note"],
        rows=list(map(line, _selection(results))),
        caption="With few test rows, a user's score is mostly noise.",
        long=True,
    ).without_empty_columns()


def verdict(results: Results) -> list[str]:
    if not is_fit(results):
        return []
    return [*_repeats(results), *_comparisons(results, "seen"), *_comparisons(results, "unseen")]


def _comparisons(results: Results, population: str) -> Iterator[str]:
    metric = results.metric
    models = "The kept models" if population == "seen" else "For unseen users, the kept models"
    for label in results.manifest.baselines:
        for row, floor in measures.comparisons(results, label):
            if row.method == SELECTED and (gaps := measures.differences(row, floor, population)):
                mean, margin = fmean(gaps), measures.margin(gaps)
                worse = measures.worse_off(gaps, metric)
                outcome = "worse than" if measures.worse_off([mean], metric) else "better than"
                if margin is None or abs(mean) <= margin:
                    outcome = "not clearly different from"
                unit = "points" if metric.percent else f"in {metric.name}"
                yield (
                    f"{models} are {outcome} `{label}`: {as_score(mean, metric, '+')} {unit}. "
                    f"{worse:,} of {len(gaps):,} users are worse off."
                )


def _repeats(results: Results) -> list[str]:
    if not (path := results.folder / records.REPEATS).exists():
        return []
    with records.reading(path):
        repeats = records.Repeats.model_validate_json(path.read_bytes())
    without = "Too few other rows are left to score."
    if repeats.score_without is not None:
        score = as_score(repeats.score_without, results.metric) + "%" * results.metric.percent
        how = "in a second fit" if repeats.fitted_again else "on the other test rows"
        without = f"Without them, {how}, the kept models score {score}."
    return [
        f"Warning: {repeats.repeated:,} of {repeats.test_rows:,} test rows repeat train rows, so "
        f"the scores may flatter. {without} If they are duplicates, leave them out with "
        "--set dataset.drop_duplicates=true."
    ]


def _selection(results: Results) -> list[dict[str, str]]:
    with records.reading(path := results.folder / records.SELECTION):
        return list(read_table(path))
