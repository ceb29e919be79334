"""Models for users who were not in a fit. Nothing that is shared is trained again."""

import re
from statistics import median

import numpy as np
from flwr.clientapp import ClientApp

from fedpersonal.clients.handlers import add_handlers
from fedpersonal.clients.node_factory import node_of
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.codebook import UNKNOWN_LABEL
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.users import random_for
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.folder import locked
from fedpersonal.experiments.runner import open_trial
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.ranking import ranking
from fedpersonal.fitting.selection import builds_on_others, validation_scores
from fedpersonal.methods.advpl.method import Borrowing
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.schema import Role
from fedpersonal.terminal_text import some

# With less than this share of the median user's rows, a model is not made from them alone.
ENOUGH_ALONE = 0.5


def adapt_users(fitted: Fitted, source: Source, settings: OwnSettings) -> dict[str, str]:
    """Returns each new user's method."""
    fitted.require(*fitted.damaged)
    experiment, old = fitted.experiment, fitted.users
    splits = _new_users(fitted, source, settings, old)
    dataset = OwnDataset(source, splits, settings, fitted.book)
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
    with locked(fitted.folder):
        for label in dict.fromkeys(methods.values()):
            evaluation = open_trial(
                experiment, trials[label], fitted.folder, fitted.manifest.id, InlineGrid(app, 1)
            )
            for user, weights in evaluation.make_models(
                [u for u in methods if methods[u] == label]
            ):
                evaluation.save_model(fitted.models, user, weights)
            failed |= evaluation.findings.unsaved
    if failed:
        raise RunFailedError(f"no model for {some(list(failed))}: {next(iter(failed.values()))}")
    return methods


def _new_users(
    fitted: Fitted, source: Source, settings: OwnSettings, old: dict[str, int]
) -> dict[str, Split]:
    if not source.labelled.any():
        column = f" in a column `{settings.label}`" * bool(settings.label)
        raise BadInputError(f"{settings.path}: no row has a label{column}, and `adapt` needs some")
    if not source.names_users:
        raise BadInputError(f"{settings.path} has no column `{settings.user}` to name its users")
    usable = source.labelled & np.array(list(map(bool, source.users)))[source.owner]
    if fitted.book.kind != "tokens" and not usable.all():
        print(f"Left out {(~usable).sum():,} row(s) without a user or a label")
    if fitted.book.kind != "tokens" and not fitted.book.target:
        unknown = usable & (source.targets(fitted.book) == UNKNOWN_LABEL)
        if names := [source.label_names[code] for code in np.unique(source.label[unknown])]:
            print(f"Left out {unknown.sum():,} row(s) with labels new to the fit: {some(names)}")
        usable &= ~unknown
    if known := [user for user in source.users if user in old]:
        print(f"Left as they are, because they were in the fit: {some(known)}")
    # A program that met a gap among whole numbers wrote them all as 302.0.
    twins = {user for user in source.users if re.sub(r"(?<=\d)[.,]0+$", "", user) in old} - {*old}
    if twins:
        print(f"Left out, because they look like users of the fit with .0: {some(sorted(twins))}")
    splits = {
        user: Split(Role.UNSEEN, random_for(0, "adapt", user).permutation(rows), rows[:0], rows[:0])
        for user, rows in zip(source.users, source.rows_by_user(np.nonzero(usable)[0]), strict=True)
        if user and user not in old and user not in twins and len(rows)
    }
    if not splits:
        raise BadInputError(f"{settings.path} has no new user with a row that can be learned from")
    return splits
