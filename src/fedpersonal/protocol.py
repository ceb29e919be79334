"""What the server and the nodes say to each other: a registration, then requests and replies.

A message holds one JSON body and at most one array: all its tensors as a safetensors blob,
because a deployed node pays for every array, and because nothing is unpickled. Only where Flower's
privacy wrappers and mods must read them do the tensors travel under their names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpersonal.aggregator import Aggregator, AnyAggregator
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError, BadMessageError, describe, one_line
from fedpersonal.methods.base import AnyMethod
from fedpersonal.methods.exchange import Reason, Result
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.schema import NetworkInfo, NumberedUsers, Schema, UserInfo
from fedpersonal.storage import deserialized, serialized

# The tasks that every node knows. A method may add its own.
TRAIN, EVALUATE, EXPORT = "train", "evaluate", "export"
PERSONALIZE, FORGET = "personalize", "forget"  # make and drop an ExchangeMethod's model
FETCH, DELIVER = "fetch", "deliver"  # samples, from their owner and to their receiver
BACKUP, RESTORE = "backup", "restore"  # users' state, for the checkpoints of a simulation
STATE = "state"  # its name in a backup, and on its node
HELD, BLEND = "held", "blend"  # whether a node has a fit's candidate; a user's blend of them

# Flower's message types.
REGISTER = "query.register"
MESSAGE_TYPES = {TRAIN: "train.users", EVALUATE: "evaluate.users", None: "query.users"}

# The one ConfigRecord, which Flower's mods insist on: the caller's config, with our keys added.
CONFIG = "config"
JOB, _BODY = "job", "fedpersonal."
# Tells a node, before it opens its data, that the server runs in one of Flower's privacy wrappers.
WRAPPED = _BODY + "wrapped"
# In the config of REGISTER, where the run has an epsilon.
HAS_EPSILON = "fedpersonal.has-epsilon"
# Of a request's tensors that are not for all of its users, with the payload's number after it.
PAYLOAD = "payload "
_BLOB = "safetensors"

MAX_BYTES = 2**30


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Registration(Body):
    """A node's answer to REGISTER: who it is and whom it hosts. It need not have a partition."""

    partition: int | None
    partitions: int | None
    users: list[UserInfo]
    # The lazy users of a simulation's whole federation. Each node hosts an equal share of them.
    numbered: NumberedUsers | None = Field(None, exclude_if=lambda users: users is None)
    data_schema: Schema
    data_hash: str
    network: NetworkInfo
    frozen_hashes: dict[str, str]
    serves_anyone: bool = False
    shares_samples: bool = False
    keeps_models: bool = False
    has_privacy_mods: bool = False
    simulated: bool = False
    stacking: Reason = ""
    # Those that may stack, where not all may.
    stacking_methods: list[str] = Field([], exclude_if=lambda names: not names)


class Request(Body):
    """A task for some of a node's users, who may repeat. `payloads` has each one's number, if any.

    `run` is our own id, which unlike Flower's stays the same when a run is resumed.
    """

    run: str = ""
    method: AnyMethod
    seed: int
    round: int = 0
    # Counts the sums that the method has asked for.
    step: int = 0
    task: str
    users: list[str] = []
    payloads: list[int | None] = []
    # By user, how many deliveries of samples wait for this task.
    parts: dict[str, int] = {}
    aggregator: AnyAggregator = Aggregator()
    privacy: PrivacySettings = PrivacySettings()
    # The rounds after which users' state must stay readable, since the run may go back to them.
    needed_rounds: list[int] = []
    # The personalization epochs to score or export, and that after which a node keeps the model.
    epochs: list[int] = []
    keep: int | None = None
    metrics: list[str] = []
    # Whether to score validation rows, and otherwise whether models may learn from those too.
    validating: bool = False
    refit: bool = False
    # In a fit, the trial's number, under which a node keeps models and validation outputs.
    candidate: int | None = None
    # Whether Flower's privacy wrappers or mods handle the message.
    private: bool = False


class Reply(Body):
    """A result for each user of the request, in order, and the first error of any stack."""

    results: list[Result]
    stack_error: Reason = ""


class Refusal(Body):
    """Instead of any answer: the node's data or settings are wrong, and the user must mend them."""

    reason: Reason


class RefusedError(BadMessageError):
    """The node answered with a Refusal."""


B = TypeVar("B", bound=Body)


def message_type(task: str) -> str:
    return MESSAGE_TYPES.get(task, MESSAGE_TYPES[None])


def pack(tensors: Tensors) -> ArrayRecord:
    blob = serialized(tensors)
    array = Array(dtype="uint8", shape=(len(blob),), stype=_BLOB, data=blob)
    return ArrayRecord({"tensors": array})


def unpack(arrays: ArrayRecord) -> Tensors:
    if [array.stype for array in arrays.values()] != [_BLOB]:
        return dict(arrays.to_torch_state_dict())
    return deserialized(blob_of(arrays))


def blob_of(packed: ArrayRecord) -> bytes:
    return packed["tensors"].data


def write(
    body: Body, arrays: ArrayRecord | None = None, config: ConfigRecord | None = None
) -> RecordDict:
    text = body.model_dump_json(exclude_defaults=isinstance(body, Reply))
    keys = {**(config or {}), _BODY + type(body).__name__: text}
    content = RecordDict({CONFIG: ConfigRecord(keys)})
    if arrays is not None:
        content["arrays"] = arrays
    check_size(content)
    return content


def read_body(content: RecordDict, kind: type[B]) -> B:
    check_size(content)
    with reading():
        if holds(content, Refusal):
            raise RefusedError(Refusal.model_validate_json(body_text(content, Refusal)).reason)
        return kind.model_validate_json(body_text(content, kind))


def holds(content: RecordDict, kind: type[Body]) -> bool:
    return _BODY + kind.__name__ in content.config_records.get(CONFIG, ())


def body_text(content: RecordDict, kind: type[Body]) -> str:
    return str(content.config_records[CONFIG][_BODY + kind.__name__])


def read_tensors(content: RecordDict) -> Tensors:
    with reading():
        return unpack(content.array_records["arrays"])


def by_number(tensors: Tensors) -> dict[int | None, Tensors]:
    """Sorts out tensors that are named `number/name`."""
    parts: dict[int | None, Tensors] = {}
    with reading():
        for key, tensor in tensors.items():
            number, _, name = key.partition("/")
            parts.setdefault(int(number), {})[name] = tensor
    return parts


def message_bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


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
        cause = describe(error)
        if isinstance(error, ValidationError):
            problem = error.errors()[0]
            if isinstance(refused := problem.get("ctx", {}).get("error"), BadInputError):
                raise refused from None  # such as a method that this node may not import
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        raise BadMessageError(one_line(f"its message is malformed ({cause})")) from None
