"""What to export in place of a model that cannot be."""

import shlex
from pathlib import Path
from statistics import fmean

from fedpersonal import records
from fedpersonal.config.experiment import Trial
from fedpersonal.config.files import read_experiment
from fedpersonal.experiments.saved_models import ModelFolder
from fedpersonal.exporting.forms import is_exportable
from fedpersonal.exporting.saved import Saved, fitted_trials, is_fit
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking, validation_scores
from fedpersonal.methods.advpl.borrowing import Borrowing
from fedpersonal.report.results import Results, read_results


def advice(folder: Path, saved: Saved, method: str | None, networks: bool) -> str:
    """The best on validation rows, with both test scores. Without `networks`, one that has none."""
    if not (folder / records.MANIFEST).exists():
        return "Choose another method by the run's report"
    trials = [
        trial
        for trial in _at_hand(folder, saved.user)
        if is_exportable(trial.method.architecture)
        and (networks or not trial.method.uses_network)
        and [trial.method.label] != list(saved.shares)
    ]
    if not trials:
        remedy = "; to add networks, fit with --set model=auto" * (networks and is_fit(folder))
        return f"No method of {folder} has one that can{remedy}"
    results = read_results(folder)
    best = ranking(validation_scores(trials, results.manifest, folder), results.metric)[0]
    own = method or (records.SELECTED if is_fit(folder) else next(iter(saved.shares)))
    if saved.user is None and is_fit(folder):
        return f"The best that can is a user's: give --user NAME --method {shlex.quote(best)}"
    return (
        f"Of those that can, `{best}` did best on validation rows"
        f"{_compared(results, saved.user, best, own)}. "
        f"To take it, give --method {shlex.quote(best)}"
    )


def _at_hand(folder: Path, user: str | None) -> list[Trial]:
    if is_fit(folder):
        return [t for t in fitted_trials(Fitted(folder)) if not isinstance(t.method, Borrowing)]
    done = {trial.number for trial in records.read_manifest(folder).cells if not trial.error}
    trials = (t for t in read_experiment(folder / records.CONFIG).trials if t.number in done)
    return [trial for trial in trials if ModelFolder(folder, trial.method.label).find(user)]


def _compared(results: Results, user: str | None, best: str, own: str) -> str:
    """The user's test scores or, where it has none, the means over users."""
    trials = {row.method: row.trials[0] for row in results.rows}
    both = [
        {u: s for p in results.populations for u, s in trials[label].final_scores(p).items()}
        for label in (best, own)
        if label in trials
    ]
    if len(both) < 2 or not all(both):
        return ""
    has_own = user is not None and all(user in scores for scores in both)
    metric, whose = results.metric, "this user's" if has_own else "all users'"
    theirs, ours = (
        format(
            scores[str(user)] if has_own else fmean(scores.values()),
            ".1%" if metric.percent else ".4g",
        )
        for scores in both
    )
    return f". On {whose} test rows its {metric.name} is {theirs}, and this model's {ours}"
