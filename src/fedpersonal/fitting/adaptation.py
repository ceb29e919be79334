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
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking, validation_scores
from fedpersonal.methods.advpl.method import Borrowing
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.terminal_text import some

# With less than this share of the median user's rows, a model is not made from them alone.
ENOUGH_ALONE = 0.5


def adapt_users(fitted: Fitted, dataset: OwnDataset) -> dict[str, str]:
    """Saves each user's model. Returns the method with the largest share of each."""
    experiment, seed = fitted.experiment, fitted.experiment.seeds[0]
    node, app = node_of(dataset, experiment.trials[0].job), ClientApp()
    add_handlers(app, lambda context, config: node)
    grid, users = InlineGrid(app, 1), [user.id for user in dataset.users]
    if blend_file(fitted.folder, seed).exists():
        blending = Blending(experiment, seed, fitted.folder, fitted.manifest, grid)
        # There is nobody here to borrow from.
        blending.make_candidates(
            users, [not isinstance(t.method, Borrowing) for t in blending.trials]
        )
        methods, failed = {}, blending.failed
        # Rows that are added bring no validation rows, so shares that had enough of those stay.
        settled = (user for user in users if fitted.users.get(user, 0) >= blending.shared["enough"])
        shares = {user: fitted.shares(user) for user in settled}
        for model in blending.saving(blending.models(users, shares)):
            methods[str(model.user)] = next(iter(model.shares))
    else:
        methods, failed = _make_by_ranking(fitted, dataset, grid)
    if failed:
        raise RunFailedError(f"no model for {some(list(failed))}: {next(iter(failed.values()))}")
    return methods


def _make_by_ranking(
    fitted: Fitted, dataset: OwnDataset, grid: Grid
) -> tuple[dict[str, str], dict[str, str]]:
    """As a fit of 207e003 does. Returns the users' methods, and why any has no model."""
    experiment, failed = fitted.experiment, dict[str, str]()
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
