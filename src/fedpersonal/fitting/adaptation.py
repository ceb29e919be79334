"""Models for new users, and for those with more rows. Nothing that is shared is trained again."""

from statistics import median

from flwr.clientapp import ClientApp

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node_factory import node_of
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.errors import RunFailedError
from fedpersonal.experiments.runner import open_trial
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking
from fedpersonal.fitting.selection import builds_on_others, validation_scores
from fedpersonal.methods.advpl.method import Borrowing
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.terminal_text import some

# With less than this share of the median user's rows, a model is not made from them alone.
ENOUGH_ALONE = 0.5


def adapt_users(fitted: Fitted, dataset: OwnDataset) -> dict[str, str]:
    """Makes each user's model from its train rows, and returns its method."""
    experiment, old, splits = fitted.experiment, fitted.users, dataset.splits
    trials = {
        trial.method.label: trial
        for trial in experiment.trials
        if trial.seed == experiment.seeds[0] and not isinstance(trial.method, Borrowing)
    }
    scores = validation_scores(list(trials.values()), fitted.manifest, fitted.folder)
    ranked = ranking(scores, fitted.manifest.cells[0].metrics[0])
    helped = [label for label in ranked if builds_on_others(trials[label])] or ranked
    enough = ENOUGH_ALONE * median(old.values())
    methods = {u: (ranked if len(own.train) >= enough else helped)[0] for u, own in splits.items()}
    node, app = node_of(dataset, experiment.trials[0].job), ClientApp()
    failed: dict[str, str] = {}
    add_handlers(app, lambda context, config: node)
    for label in dict.fromkeys(methods.values()):
        evaluation = open_trial(
            experiment, trials[label], fitted.folder, fitted.manifest.id, InlineGrid(app, 1)
        )
        for user, weights in evaluation.make_models([u for u in methods if methods[u] == label]):
            evaluation.save_model(fitted.models, user, weights)
        failed |= evaluation.findings.unsaved
    if failed:
        raise RunFailedError(f"no model for {some(list(failed))}: {next(iter(failed.values()))}")
    return methods
