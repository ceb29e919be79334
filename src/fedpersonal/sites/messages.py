"""What an organizer and a site say to each other before and after the methods' own requests."""

from typing import Annotated, Any

from pydantic import Field

from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.private.counts import Counts, Histogram
from fedpersonal.datasets.own.source import Header
from fedpersonal.methods.exchange import Reason
from fedpersonal.privacy.budget import SCHEMA_ROUNDS, PrivacyRecord
from fedpersonal.protocol import Body
from fedpersonal.records import TrialRecord
from fedpersonal.report.diagnostics import Diagnostics
from fedpersonal.report.sites import Totals
from fedpersonal.schema import UserInfo

# Flower's message types, in the order in which they are sent.
SUMMARY, COUNTING, AGREEMENT, PLAN, OUTCOME = (
    f"query.{action}" for action in ("summary", "counting", "agreement", "plan", "outcome")
)

Identifier = Annotated[str, Field(pattern=r"^[0-9a-f]{16,64}$")]


class Summary(Body):
    """`version` is random, and new whenever the site's data is. A hash would confirm a guess."""

    summary: str
    version: Identifier


class PrivateSummary(Body):
    """Under privacy, all that a Summary holds."""

    header: Header
    users: Annotated[int, Field(ge=1)]


class Counting(Body):
    """Under privacy: histograms that take so many of the `rounds` of the schema's `share`."""

    data_hash: Identifier
    share: Annotated[float, Field(gt=0, lt=1)]
    rounds: Annotated[int, Field(ge=1, le=SCHEMA_ROUNDS)]
    histograms: Annotated[list[Histogram], Field(min_length=1)]


class Counted(Body):
    counts: Counts


class Agreement(Body):
    """`version` is that of the summary which the codebook was made from."""

    codebook: Codebook
    networks: bool
    version: Identifier


class Users(Body):
    """The answer to an Agreement, under pseudonyms."""

    users: list[UserInfo]


class Plan(Body):
    """`experiment` has no `dataset`. `data_hash` stands for the data of all sites together."""

    agreement: Agreement
    run: Identifier
    data_hash: Identifier
    experiment: dict[str, Any]


class Outcome(Body):
    """It comes with what each trial has learned, by its number, and the blend after the last."""

    run: Identifier
    trials: list[TrialRecord]
    privacy: PrivacyRecord | None = None


class Done(Body):
    """The answer to a Plan, and to an Outcome, which has the figures that the site allows."""

    totals: Totals | None = None
    diagnostics: Diagnostics | None = None


class Stopped(Body):
    """Instead of any answer: the site stops, with an error of this kind, until it is mended."""

    kind: Reason


class OutOfStep(Body):
    """Instead of any answer: the site's data is not that which the run was planned for."""
