"""What AdvPL's two halves say to each other: batches of small errands, each for one user.

An errand may enclose tensors, which several errands can share, and its receipt may too.
"""

from typing import Annotated

from pydantic import Field

from fedpersonal.protocol import Body, Figure, Order, Reason

DESCRIBE = "train.selector"  # learn a selector, and send it with the user's own scores
SCORE = "query.scores"  # score the user's train rows with someone's selector
FETCH = "query.samples"  # send these train rows
DELIVER = "train.samples"  # keep these borrowed rows
POOL = "train.pooled"  # train the shared model on the delivered rows
PERSONALIZE = "train.personal"  # train and keep the user's own model
TEST = "evaluate.personal"
EXPORT = "query.personal"
FORGET = "query.forget"  # drop the kept model, from a node that has only memory

PROFILE, OWN_SCORES = "profile/", "own scores"


class Errand(Body):
    """`parts` is which delivery this is, or how many there were."""

    user: str
    rows: list[Annotated[int, Field(ge=0)]] = []
    parts: int = 0
    enclosure: int | None = None


class Errands(Order):
    errands: list[Errand]


class Receipt(Body):
    """`note` says why the user did less than was asked, and `error` why it failed."""

    note: Reason = ""
    error: Reason = ""
    score: Figure | None = None
    examples: int = 0


class Receipts(Body):
    receipts: list[Receipt]
