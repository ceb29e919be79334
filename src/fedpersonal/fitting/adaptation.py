"""Models for new users, and for those with more rows. Nothing that is shared is trained again."""

from statistics import median

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node_factory import node_of
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.errors import RunFailedError
from fedpersonal.experiments.runner import open_trial
from fedpersonal.fitting.blending import Blending, blend_file
from fedpersonal.fitting.checksums import REMEDY
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking, validation_scores
from fedpersonal.methods.advpl.borrowing import Borrowing
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.storage import load_tensors
from fedpersonal.terminal_text import some

# With less than this share of the median user's rows, a model is not made from them alone.
ENOUGH_ALONE = 0.5
VALIDATION_SHARE, MIN_VALIDATION_ROWS = 0.25, 5


def adapt_users(fitted: Fitted, dataset: OwnDataset) -> dict[str, str]:
    """Saves each user's model. Returns the method with the largest share of each."""
    blends = blend_file(fitted.folder, fitted.experiment.seeds[0]).exists()
    methods, failed = (_make_blends if blends else _make_by_ranking)(fitted, dataset)
    if failed:
        raise RunFailedError(f"no model for {some(list(failed))}: {next(iter(failed.values()))}")
    return methods


def grid_of(fitted: Fitted, dataset: OwnDataset) -> Grid:
    node, app = node_of(dataset, fitted.experiment.trials[0].job), ClientApp()
    add_handlers(app, lambda context, config: node)
    return InlineGrid(app, 1)


def _make_blends(fitted: Fitted, dataset: OwnDataset) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the users' methods, and why any has no model."""
    experiment, seed, splits = fitted.experiment, fitted.experiment.seeds[0], dict(dataset.splits)
    # Shares that the fit chose on enough rows stay.
    enough = load_tensors(blend_file(fitted.folder, seed), REMEDY)[0]["enough"]
    shares = {user: fitted.shares(user) for user in splits if fitted.users.get(user, 0) >= enough}
    # Others validate on their last rows, where the final models then learn from those too.
    for user in splits.keys() - shares.keys() if experiment.evaluation.refit else ():
        rows = splits[user].train
        if (count := int(len(rows) * VALIDATION_SHARE)) >= MIN_VALIDATION_ROWS:
            splits[user] = splits[user]._replace(train=rows[:-count], validation=rows[-count:])
    grid = grid_of(fitted, OwnDataset(dataset.source, splits, dataset.settings, dataset.book))
    blending = Blending(experiment, seed, fitted.folder, fitted.manifest, grid)
    # There is nobody here to borrow from.
    alone = [not isinstance(trial.method, Borrowing) for trial in blending.trials]
    blending.make_candidates(list(splits), alone)
    models = blending.saving(blending.models(list(splits), shares))
    return {str(model.user): next(iter(model.shares)) for model in models}, blending.failed


def _make_by_ranking(fitted: Fitted, dataset: OwnDataset) -> tuple[dict[str, str], dict[str, str]]:
    """As a fit of 207e003 does."""
    experiment, failed, grid = fitted.experiment, dict[str, str](), grid_of(fitted, dataset)
    trials = {
        trial.method.label: trial
        for trial in experiment.trials
        if trial.seed == experiment.seeds[0] and not isinstance(trial.method, Borrowing)
    }
    scores = validation_scores(list(trials.values()), fitted.manifest, fitted.folder)
    ranked = ranking(scores, fitted.manifest.cells[0].metrics[0])
    helped = [m for m in ranked if trials[m].rounds or trials[m].method.starts_from] or ranked
    enough = ENOUGH_ALONE * median(fitted.users.values())
    methods = {u.id: (ranked if u.train_rows >= enough else helped)[0] for u in dataset.users}
    for label in dict.fromkeys(methods.values()):
        evaluation = open_trial(experiment, trials[label], fitted.folder, fitted.manifest.id, grid)
        for user, weights in evaluation.make_models([u for u in methods if methods[u] == label]):
            evaluation.save_model(fitted.models, user, weights)
        failed |= evaluation.findings.unsaved
    return methods, failed
