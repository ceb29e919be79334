"""What strategies and clients say to each other.

A message holds one JSON body and at most one array: all its tensors as a safetensors blob,
because a deployed node pays for every array, and because nothing is unpickled. Only where Flower's
privacy wrappers and mods must read them do the tensors travel under their names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Annotated, TypeVar

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from fedpersonal.config.experiment import AnyMethod
from fedpersonal.core.learner import Tensors, all_finite
from fedpersonal.errors import BadMessageError
from fedpersonal.schema import Schema, UserInfo
from fedpersonal.storage import storable

GREET = "query.greet"
TRAIN = "train.users"
EVALUATE = "evaluate.users"
EXPORT = "query.export"
# Users' state, from and to the checkpoints of a simulation.
BACKUP, RESTORE = "query.state", "train.state"

# The one ConfigRecord, which Flower's mods insist on: the caller's config, with our keys added.
CONFIG = "config"
JOB, _BODY = "job", "fedpersonal."
_BLOB = "safetensors"

MAX_BYTES = 2**30
MAX_REASON_LENGTH = 500

# Why a user is missing although nothing went wrong in its work.
LATE = "its node did not answer in time"
AWAY = "its node is not connected"
LOST = "its node or process was lost"
NO_ROWS = "no rows to score"
DROPPED = "it dropped out at random, by `failure_rate`"


def one_line(text: str) -> str:
    """Fit for a terminal. Of a traceback, the end says most."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[-10_000:]).split())
    return line if len(line) <= MAX_REASON_LENGTH else f"...{line[3 - MAX_REASON_LENGTH :]}"


Reason = Annotated[str, AfterValidator(one_line)]
# A loss or a score, of which any number can be summed.
Figure = Annotated[float, Field(ge=0, lt=1e100)]


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Greeting(Body):
    """A node's answer to GREET: who it is and whom it hosts. It need not have a partition."""

    partition: int | None
    partitions: int | None
    users: list[UserInfo]
    data_schema: Schema
    data_hash: str
    trainable: list[str]
    latent_width: int | None
    serves_anyone: bool = False
    shares_samples: bool = False
    keeps_models: bool = False
    has_privacy_mods: bool = False
    stacking: Reason = ""


class Refusal(Body):
    """Instead of any answer: the node's data or settings are wrong, and the user must mend them."""

    reason: Reason


class Order(Body):
    """`run` is our own id, which unlike Flower's stays the same when a run is resumed.

    With `refit`, a user's last model learns from its validation rows too.
    """

    run: str = ""
    method: AnyMethod
    seed: int
    round: int = 0
    refit: bool = False


class Request(Order):
    """Work for some of a node's users. `epochs` are those to score, or the one to export.

    A node with a disk keeps each user's model after `keep` epochs. Users' state must stay
    readable as it was after each of the `needed_rounds`.
    """

    users: list[str]
    epochs: list[int] = []
    keep: int | None = None
    needed_rounds: list[int] = []
    validating: bool = False
    private: bool = False


class Training(Body):
    loss: Figure | None = None
    weight: Annotated[float, Field(gt=0)]
    flops: Annotated[int, Field(ge=0, lt=2**56)] = 0
    stacked: bool = False


class Score(Body):
    examples: int
    by_epochs: dict[int, Figure]


class Report(Body):
    """What became of each user in a request. The last two give a reason for each."""

    trained: dict[str, Training] = {}
    scored: dict[str, Score] = {}
    skipped: dict[str, Reason] = {}
    failed: dict[str, Reason] = {}

    def mean_scores(self) -> dict[int, float]:
        """By epochs, with every user counting the same."""
        scores = [score.by_epochs for score in self.scored.values()]
        counts = scores[0] if scores else ()
        return {epochs: fmean(score[epochs] for score in scores) for epochs in counts}

    def add(self, other: "Report") -> None:
        for outcome, outcomes in other:
            getattr(self, outcome).update(outcomes)


class RefusedError(BadMessageError):
    """The node answered with a Refusal."""


B = TypeVar("B", bound=Body)


def pack(tensors: Tensors) -> ArrayRecord:
    blob = safetensors.torch.save(storable(tensors))
    array = Array(dtype="uint8", shape=(len(blob),), stype=_BLOB, data=blob)
    return ArrayRecord({"tensors": array})


def write(
    body: Body, arrays: ArrayRecord | None = None, config: ConfigRecord | None = None
) -> RecordDict:
    keys = {**(config or {}), _BODY + type(body).__name__: body.model_dump_json()}
    content = RecordDict({CONFIG: ConfigRecord(keys)})
    if arrays is not None:
        content["arrays"] = arrays
    check_size(content)
    return content


def read_body(content: RecordDict, kind: type[B]) -> B:
    check_size(content)
    with reading():
        keys = content.config_records[CONFIG]
        if refusal := keys.get(_BODY + Refusal.__name__):
            raise RefusedError(Refusal.model_validate_json(str(refusal)).reason)
        return kind.model_validate_json(str(keys[_BODY + kind.__name__]))


def read_tensors(content: RecordDict) -> Tensors:
    with reading():
        return unpack(content.array_records["arrays"])


def unpack(arrays: ArrayRecord) -> Tensors:
    if [array.stype for array in arrays.values()] != [_BLOB]:
        return dict(arrays.to_torch_state_dict())
    tensors = safetensors.torch.load(arrays["tensors"].data)
    # The format keeps no order, and the last bit of a norm depends on it.
    return dict(sorted(tensors.items()))


def by_number(tensors: Tensors) -> dict[int | None, Tensors]:
    """Sorts out tensors that are named `number/name`."""
    parts: dict[int | None, Tensors] = {}
    with reading():
        for key, tensor in tensors.items():
            number, _, name = key.partition("/")
            parts.setdefault(int(number), {})[name] = tensor
    return parts


def check_size(content: RecordDict) -> None:
    if (size := message_bytes(content)) > MAX_BYTES:
        raise BadMessageError(f"a message of {size:,} bytes is over the limit of {MAX_BYTES:,}")


@contextmanager
def reading() -> Iterator[None]:
    """Whatever a peer's bytes make a parser raise, the fault is the peer's."""
    try:
        yield
    except BadMessageError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        raise BadMessageError(one_line(f"its message is malformed ({cause})")) from None


def check_like(tensors: Tensors, expected: Tensors) -> None:
    """The same names, shapes and types."""
    for name in sorted(tensors.keys() ^ expected.keys()):
        which = "lacks" if name in expected else "has an unknown"
        raise BadMessageError(one_line(f"its reply {which} tensor `{name}`"))
    for name, tensor in tensors.items():
        found, wanted = ((list(t.shape), t.dtype) for t in (tensor, expected[name]))
        if found != wanted:
            raise BadMessageError(f"its `{name}` has the shape and type {found}, not {wanted}")


def checked_model(tensors: Tensors, like: Tensors | None) -> Tensors:
    """`like` is None for a model whose shapes follow its data."""
    if like is not None:
        check_like(tensors, like)
    if not all_finite(tensors):
        raise BadMessageError("FloatingPointError: its model is not finite")
    return tensors


def tensor_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def message_bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())
