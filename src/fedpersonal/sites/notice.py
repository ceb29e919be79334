"""What will leave a site, in plain words."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from inspect import getmembers, isfunction

from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.limits import MAX_COLUMNS
from fedpersonal.datasets.own.private.selection import undeclared
from fedpersonal.datasets.own.sites import SiteSummary, revealed
from fedpersonal.experiments.terminal import MAX_LINE
from fedpersonal.fitting.recipes import MAX_MIXED_CLASSES
from fedpersonal.methods.base import Method
from fedpersonal.methods.exchange import COHORT
from fedpersonal.privacy.ledger import LEDGER
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.messages import PrivateSummary
from fedpersonal.terminal_text import harmless, some

SUMS = "sums over this site's users, such as counts, histograms and gradients"
UPDATES = "in each round, the mean change that this site's sampled users make to a network"
STATISTICS = "once, the classes' shares, means and covariances, averaged over this site's users"
SCORES = "the mean validation score of this site's users"
KINDS = {"table": "a table", "images": "images", "tokens": "tokens"}
SAMPLES = "rows"
ANYTHING = "whatever its code sends, which is not fedpersonal's"


def sends(method: Method) -> set[str]:
    tasks = (getattr(own, "task", "") for _, own in getmembers(type(method), isfunction))
    found = {
        SUMS: any(task.startswith(COHORT) for task in tasks),
        UPDATES: method.round_method is not None and not method.one_round,
        STATISTICS: method.one_round and method.federated,
        SCORES: method.by_epochs or method.round_method is not None,
        SAMPLES: method.shares_samples,
        ANYTHING: not is_built_in(method),
    }
    return {what for what, applies in found.items() if applies}


def is_built_in(method: Method) -> bool:
    return type(method).__module__.startswith("fedpersonal.")


def notice(site: str, summary: SiteSummary, possible: list[Experiment], choices: Choices) -> str:
    parts = {
        "Before training": [
            *revealed(summary),
            f"For each user, a pseudonym such as {site}/1, and its numbers of train and validation "
            "rows.",
            "The other sites get the columns and values that are named here, merged with theirs.",
        ],
        "In training": list(_in_training(summary, possible, choices)),
        "After training": [
            "Test scores, mistakes, calibration and the columns' importance, summed over this "
            "site's users (--share-scores). With few test rows, these tell of single ones."
            if choices.scores
            else "Nothing. To give the organizer this site's test scores, add --share-scores."
        ],
    }
    one = " This site is one user, so its sums and means are that user's." * (summary.users == 1)
    caveat = (
        "Users' ids, their own models and the text of errors stay here. This is no guarantee of "
        f"privacy: sums, updates and samples can reveal rows.{one}"
    )
    return _laid_out(parts, caveat)


def private_notice(
    site: str,
    summary: PrivateSummary,
    settings: OwnSettings,
    possible: list[Experiment],
    choices: Choices,
) -> str:
    header, usual = summary.header, possible[0]
    privacy, columns = usual.privacy, [*header.inputs, header.label, *filter(None, [header.time])]
    names = f", and the names of its columns: {some(columns, MAX_COLUMNS)}" * (
        header.kind == "table"
    )
    plain = [
        f"That the data is {KINDS[header.kind]}{names}.",
        f"That it has {summary.users:,} user(s), each under a pseudonym such as {site}/1.",
        "When the site answers, and whether it stops.",
    ]
    noisy, lacking = [], undeclared(header, settings)
    if lacking:
        noisy.append(
            f"Histograms of {some(lacking, MAX_COLUMNS)}. A value is named only if far more "
            f"have it than one {privacy.unit}."
        )
    paid = [method for method in usual.methods if method.privacy_weight]
    for what, rounds in (
        ("a fixed number of sums", False),
        ("the sum of updates in each round", True),
    ):
        if senders := [method for method in paid if bool(method.round_method) == rounds]:
            noisy.append(
                f"For {_labels(senders)}: {what}, with each {privacy.unit}'s part bounded."
            )
    if any(each.methods[0].uses_network > usual.methods[0].uses_network for each in possible):
        noisy.append(f"Only with over {MAX_MIXED_CLASSES} classes, a network's updates instead.")
    if usual.imports:
        plain.append(
            f"Whatever the code of {', '.join(usual.imports)} sends by itself (--imports)."
        )
    whom = "the organizer and the other sites"
    if privacy.secure_sums:
        whom = (
            "an organizer who keeps to the protocol. The sums are masked, and their noise is added "
            "in shares. Each site knows its share, so this holds against at most "
            f"{privacy.colluders} other site(s), with the organizer or without (privacy.colluders)"
        )
    what = (
        "All of any one user's data"
        if privacy.unit == "user"
        else "Any one row, though not a user as a whole,"
    )
    caps = "".join(
        f" All runs together may reach epsilon {cap:g} for a {unit}."
        for unit, cap in choices.caps.items()
    )
    guarantee = (
        f"{what} is protected, with epsilon {privacy.epsilon:g} and delta {privacy.delta:g}, from "
        f"{whom}. This site counts each answer in {LEDGER}, and stops rather than pass that.{caps} "
        "Users' ids, numbers of rows, scores, own models and errors stay here."
    )
    parts = {"As it is": plain, "With noise from this machine's secure source": noisy}
    return _laid_out(parts, guarantee)


def _laid_out(parts: dict[str, list[str]], ending: str) -> str:
    width, lines = min(shutil.get_terminal_size((MAX_LINE, 0)).columns, MAX_LINE), []
    for heading, items in parts.items():
        lines += [f"{heading}:", *(_filled(item, width, "  - ") for item in items)]
    return "\n".join([*lines, _filled(ending, width)])


def _filled(text: str, width: int, bullet: str = "") -> str:
    indents = {"initial_indent": bullet, "subsequent_indent": " " * len(bullet)}
    return textwrap.fill(harmless(text), width, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _in_training(
    summary: SiteSummary, possible: list[Experiment], choices: Choices
) -> Iterator[str]:
    usual, methods = possible[0], possible[0].methods
    for what in (SUMS, UPDATES, STATISTICS, SCORES, ANYTHING):
        if senders := [method for method in methods if what in sends(method)]:
            yield f"For {_labels(senders)}: {what}."
    if any(SUMS in sends(method) for method in methods):
        if summary.tokens:
            yield "Those sums count runs of the named tokens, also runs that occur only once here."
        if summary.table and any(column.type == "text" for column in summary.table.columns):
            yield "Those sums show which hashed words and n-grams occur in the free text."
    if borrowing := _labels([method for method in methods if SAMPLES in sends(method)]):
        yield (
            f"For {borrowing}: up to {choices.samples:,} train rows in all, which the organizer "
            "sees and passes to other sites (--share-samples). Also each user's selector, scores "
            "for its single rows, and any model that such a method sends."
            if choices.samples
            else f"For {borrowing}: no rows, so this site's users borrow none either. To let up to "
            "N rows leave, add --share-samples N."
        )
    if silent := [method for method in methods if not sends(method)]:
        yield f"For {_labels(silent)}: nothing."
    yield "For the blend of the methods: sums of their validation losses over this site's users."
    if usual.privacy.secure_sums:
        yield (
            "These sums and means are masked, so that an organizer who keeps to the protocol "
            f"learns only their total over {usual.privacy.fewest_nodes} sites or more."
        )
    if any(each.methods[0].uses_network > methods[0].uses_network for each in possible):
        yield (
            f"Only if the sites have over {MAX_MIXED_CLASSES} classes together, networks are "
            f"trained instead: {UPDATES}, and {SCORES}."
        )
    if usual.imports:
        yield f"This site imports and runs {', '.join(usual.imports)} (--imports)."
    yield "If a user's work fails: its pseudonym and the kind of error, such as ValueError."


def _labels(methods: Sequence[Method]) -> str:
    return ", ".join(f"`{method.label}`" for method in methods)
