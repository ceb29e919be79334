"""The answer in plain words: how good are the kept models, and did personalizing help?"""

from collections.abc import Iterator
from statistics import fmean, median

from fedpersonal import records
from fedpersonal.report import diagnostics as names
from fedpersonal.report import measures
from fedpersonal.report.diagnostics import KEPT, OWN_USUAL, Diagnostics
from fedpersonal.report.fit.results import (
    FLOORS,
    FitResults,
    Floor,
    as_number,
    capitalized,
    shortened,
)
from fedpersonal.report.fit.sites import mean_score, worse_off
from fedpersonal.report.results import Results
from fedpersonal.schema import MetricInfo
from fedpersonal.terminal_text import some

MAX_NAMED = 3
# With fewer test rows than this, a user's own score is mostly luck.
FEW_ROWS = 30
# With more train rows than this, n-grams learn about as much from a text as an encoder knows.
FEW_TEXTS = 5000


def answer(results: Results) -> list[str]:
    """A paragraph for each thought."""
    fit = FitResults(results)
    if fit.sites:
        return list(filter(None, _of_sites(fit)))
    found = list(filter(None, [*_repeats(fit), *_how_good(fit), *_floors(fit), *_unseen(fit)]))
    found = found or ["No rows were kept for testing, so nothing says how good the models are."]
    return [*found, *_encoder_hint(fit)]


def _encoder_hint(fit: FitResults) -> Iterator[str]:
    book, rows = fit.book, sum(int(user["train"]) for user in fit.users)
    texts = [column.name for column in book.columns if column.ngrams]
    are_photos = book.kind == "images" and book.input_shape[0] == 3
    if not (book.encoder or book.base) and (are_photos or (texts and rows < FEW_TEXTS)):
        what = "colour photos" if are_photos else f"the text in {some(texts)}, with so few rows"
        yield (
            f"A pretrained encoder would probably help with {what}. To try one, fit again with "
            "--encoder auto, which downloads about 90 MB."
        )


def _of_sites(fit: FitResults) -> Iterator[str]:
    sites, metric = fit.sites.values(), fit.metric
    silent = [name for name, site in fit.sites.items() if not site.totals]
    figures = "Every site has shared its test scores."
    if silent:
        figures = f"The figures here leave out {some(silent)}, which shared no test scores."
    if len(silent) == len(sites):
        figures = (
            "No site has shared its test scores, which it does by joining with --share-scores."
        )
    yield (
        f"{len(sites):,} site(s) with {sum(site.users for site in sites):,} user(s) took part. "
        f"Each has its users' models and a report of its own. {figures}"
    )
    if fit.diagnostics:
        yield from _how_good(fit)
    if (kept := mean_score(sites, records.SELECTED, metric)).size:
        floors = (
            f" With {name} it is {_score(theirs.value, metric)}, and {worse.total:,.0f} of "
            f"{worse.size:,} users are worse off than with that."
            for label, name in FLOORS.items()
            if (theirs := mean_score(sites, label, metric)).size
            for worse in [worse_off(sites, label)]
        )
        yield (
            f"As a mean over users, the kept models' {_named(metric)} is "
            f"{_score(kept.value, metric)}.{''.join(floors)}"
        )


def _how_good(fit: FitResults) -> Iterator[str]:
    if (sums := fit.diagnostics) is None:
        if scores := measures.by_user(fit.kept, "seen").values():
            yield (
                f"As a mean over {len(scores):,} users, the kept models' {_named(fit.metric)} is "
                f"{_score(fmean(scores), fit.metric)}, on test rows that they never learned from. "
                "This fit has stored no more than that; a new fit gets the whole report."
            )
        return
    yield " ".join([*_headline(fit, sums), *_no_better(fit, sums)])
    yield from _other_histories(fit, sums)
    yield " ".join(_of_quantities(fit, sums) if fit.book.target else _of_classes(fit, sums))


def _result(fit: FitResults, name: str) -> str:
    assert fit.diagnostics
    scores = fit.diagnostics.scores[name].by_row
    return (
        fit.in_unit(scores["mae"].value) if fit.book.target else f"{scores['accuracy'].value:.1%}"
    )


def _headline(fit: FitResults, sums: Diagnostics) -> Iterator[str]:
    what = "the next token" if fit.book.kind == "tokens" else "the answer"
    what = f"“{fit.label}”" if fit.label else what
    test = f"{sums.rows:,} test {fit.rows_noun} that they never learned from"
    models = "The models that were kept, one for each user,"
    if fit.book.target:
        yield f"{models} miss {what} by {_result(fit, KEPT)} on average, on {test}."
    else:
        yield f"{models} get {what} right for {_result(fit, KEPT)} of {test}."
    does, rules = ("misses by" if fit.book.target else "is right for"), fit.predictors()
    usual = f"Always giving {rules[OWN_USUAL]} {does} {_result(fit, OWN_USUAL)}"
    if names.LAST in rules:
        last = "value" if fit.book.target else "one"
        usual += f", and repeating the last {last} {does} {_result(fit, names.LAST)}"
    yield f"{usual}."


def _no_better(fit: FitResults, sums: Diagnostics) -> Iterator[str]:
    def loss(name: str) -> float:
        scores = sums.scores[name].by_row
        return scores["mse"].value if fit.book.target else -scores["accuracy"].value

    rules = [name for name in (OWN_USUAL, names.USUAL, names.LAST) if name in sums.scores]
    if loss(best := min(rules, key=loss)) <= loss(KEPT):
        rule = fit.predictors()[best].partition(",")[0]
        by = "squared error" if fit.book.target else "accuracy"
        yield f"Beware that by {by} the models do no better than {rule}, which needs no model."


def _other_histories(fit: FitResults, sums: Diagnostics) -> Iterator[str]:
    if names.FROZEN in sums.scores:
        do = "miss by" if fit.book.target else "are right for"
        yield (
            "That is one step ahead: each prediction knows the user's true answers up to then. "
            "With the history frozen, so that no test row's answer is known, the models "
            f"{do} {_result(fit, names.FROZEN)}, against {_result(fit, names.LAST_FROZEN)} for "
            "repeating the last known answer."
        )
    if names.LEARNING in sums.scores:
        yield (
            "That is with the models frozen. If each also learns from every token after "
            f"predicting it, as with predict --learn, they are right for "
            f"{_result(fit, names.LEARNING)}."
        )


def _of_quantities(fit: FitResults, sums: Diagnostics) -> Iterator[str]:
    assert fit.book.target
    scores, share = sums.scores[KEPT].by_row, sums.r_squared(KEPT, fit.book.target.scale)
    yield f"The models' mean squared error is {as_number(scores['mse'].value)}."
    if share is not None:
        yield f"Their R squared is {share:z.2f}, where 1 is perfect and one constant gets 0."
    if "coverage" in scores:
        yield (
            f"Their 90% intervals hold the true value for {scores['coverage'].value:.1%} of the "
            f"test rows, and are {fit.in_unit(scores['width'].value)} wide on average."
        )


def _of_classes(fit: FitResults, sums: Diagnostics) -> Iterator[str]:
    kept, usual = sums.scores[KEPT].by_row, sums.scores[OWN_USUAL].by_row
    if "top-5" in kept:
        yield (
            f"The truth is among a model's five likeliest for {kept['top-5'].value:.1%}, and "
            f"among the user's five commonest for {usual['top-5'].value:.1%}."
        )
    if "mae" in kept:
        yield (
            f"Taken as numbers, the models miss by {as_number(kept['mae'].value)} on average, and "
            f"the user's own mean by {as_number(usual['mae'].value)}."
        )
    if fit.is_uneven:
        yield (
            "Some answers are much rarer than others. If each counts the same (balanced accuracy), "
            f"the models are right for {sums.balanced_accuracy(KEPT):.1%}, and the user's "
            f"commonest answer for {sums.balanced_accuracy(OWN_USUAL):.1%}."
        )
    if len(fit.book.labels) == 2 and (auc := sums.auc(KEPT)) is not None:
        own = sums.scores[KEPT].by_user.get("auc")
        yield (
            "The AUC says how well the models tell the two answers apart, from 0.5 for guessing "
            f"to 1. It is {auc:.3f} over all {fit.rows_noun}"
            + (f", and {own.value:.3f} within each user on average." if own else ".")
        )
    if "log-loss" in kept:
        loss = min(sums.scores[name].by_row["log-loss"].value for name in (OWN_USUAL, names.USUAL))
        yield (
            "The log loss, which scores probabilities and is 0 at best, is "
            f"{as_number(kept['log-loss'].value)}, against {as_number(loss)} for going by how "
            "common each answer is."
        )


def _floors(fit: FitResults) -> Iterator[str]:
    if not (floors := fit.floors()):
        return
    metric, (floor, *others) = fit.metric, floors
    kept, theirs = (_score(mean, metric) for mean in floor.means)
    has_lags = bool(fit.diagnostics and names.FROZEN in fit.diagnostics.scores)
    if len(floor.scores) == 1:  # as at a site that is one user
        yield (
            f"The kept model's {_named(metric)} is {kept}."
            + "".join(f" With {f.name} it is {_score(f.means[1], metric)}." for f in floors)
            + " That is one user's score, so a small difference may be luck."
        )
        return
    rival = f"The stronger of the two simpler choices is {floor.name}. Its"
    yield (
        f"{_verdict(floors, metric)} {rival if others else f'With {floor.name}, the'} "
        f"{_named(metric)} is {theirs} as a mean over users, and the kept models' is {kept}."
        + "".join(f" {capitalized(f.name)} has {_score(f.means[1], metric)}." for f in others)
        + " Even the shared model knows each user's earlier answers." * has_lags
    )
    harm = dict(zip(floor.scores, map(metric.as_loss, floor.gaps), strict=True))
    worse = measures.worse_off(floor.gaps, metric)
    same = len(harm) - worse - measures.worse_off([-gap for gap in floor.gaps], metric)
    worst = sorted(harm, key=lambda user: -harm[user])[: min(worse, MAX_NAMED)]
    listed = ", ".join(f"“{shortened(user)}”" for user in worst)
    rows = median(int(user["test"]) for user in fit.users if user["user"] in harm)
    yield (
        f"{worse:,} of {len(harm):,} users are worse off than with {floor.name}"
        + (f", most of all {listed}." if worse > MAX_NAMED else f": {listed}." if worse else ".")
        + f" For {same:,} it makes no difference." * bool(same)
        + f" With about {rows:.0f} test row{'s' * (rows >= 1.5)} for each, much of that is luck."
        * (rows < FEW_ROWS and worse > 0)
    )


def _verdict(floors: list[Floor], metric: MetricInfo) -> str:
    outcomes = {floor.label: _outcome(floor.gaps, metric) for floor in floors}
    # Learning alone is personalizing too, so only the shared model says whether that helped.
    shared, alone = outcomes.get("shared", min(outcomes.values())), outcomes.get("local", 1)
    verdict = (
        "Personalizing " + {1: "helped", 0: "made no clear difference", -1: "did harm"}[shared]
    )
    if alone == 1:
        return f"{verdict}."
    learning = "did harm" if alone else "added nothing clear"
    return f"{verdict}, {'but' if shared == 1 else 'and'} learning from other users {learning}."


def _unseen(fit: FitResults) -> Iterator[str]:
    for floor in fit.floors("unseen")[:1]:
        kept, theirs = (_score(mean, fit.metric) for mean in floor.means)
        outcomes = {1: "better than", 0: "not clearly different from", -1: "worse than"}
        yield (
            f"For unseen users, who took no part in training, the kept models are "
            f"{outcomes[_outcome(floor.gaps, fit.metric)]} {floor.name}: their "
            f"{_named(fit.metric)} is {kept} against {theirs}. "
            f"{measures.worse_off(floor.gaps, fit.metric):,} of {len(floor.gaps):,} are worse off."
        )


def _outcome(gaps: list[float], metric: MetricInfo) -> int:
    mean, margin = fmean(gaps), measures.margin(gaps)
    if margin is None or abs(mean) <= margin:
        return 0
    return measures.worse_off([-mean], metric) - measures.worse_off([mean], metric)


def _repeats(fit: FitResults) -> list[str]:
    if not (path := fit.results.folder / records.REPEATS).exists():
        return []
    with records.reading(path):
        repeats = records.Repeats.model_validate_json(path.read_bytes())
    without = "Too few other rows are left to score."
    if repeats.score_without is not None:
        how = "in a second fit" if repeats.fitted_again else "on the other test rows"
        without = (
            f"Without them, {how}, the kept models' {_named(fit.metric)} is "
            f"{_score(repeats.score_without, fit.metric)}."
        )
    return [
        f"Warning: {repeats.repeated:,} of {repeats.test_rows:,} test rows repeat train rows, so "
        f"the scores may flatter. {without} If they are duplicates, leave them out with "
        "--set dataset.drop_duplicates=true."
    ]


def _named(metric: MetricInfo) -> str:
    title = (
        metric.title if metric.title[1:2].isupper() else metric.title[0].lower() + metric.title[1:]
    )
    return title + " (lower is better)" * (not metric.higher_is_better)


def _score(value: float, metric: MetricInfo) -> str:
    return f"{value:.1%}" if metric.percent else as_number(value)
