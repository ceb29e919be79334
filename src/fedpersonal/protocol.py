"""What strategies and clients say to each other.

A message holds one JSON body and at most one array: all its tensors as a safetensors blob,
because a deployed node pays for every array, and because nothing is unpickled.
"""

from statistics import fmean
from typing import Annotated, TypeVar

import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from fedpersonal.config.experiment import AnyMethod
from fedpersonal.errors import BadInputError
from fedpersonal.learning.learner import Tensors
from fedpersonal.schema import Schema, UserInfo

GREET = "query.greet"
TRAIN = "train.users"
EVALUATE = "evaluate.users"
EXPORT = "query.export"

# The record that carries the caller's `train_config` or `evaluate_config`, and our key in it.
CONFIG = "config"
JOB = "job"


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Greeting(Body):
    """A node's answer to GREET: who it is and whom it hosts."""

    partition: int
    partitions: int
    users: list[UserInfo]
    data_schema: Schema
    data_hash: str
    trainable: list[str]
    latent_width: int | None
    serves_anyone: bool = False
    shares_samples: bool = False
    stacking: str = ""


class Refusal(Body):
    """Instead of any answer: the node's data or settings are wrong, and the user must mend them."""

    reason: str


class Request(Body):
    """Work for some of a node's users. `epochs` are those to score, or the one to export."""

    method: AnyMethod
    seed: int
    round: int
    users: list[str]
    epochs: list[int] = []
    validating: bool = False


class Training(Body):
    loss: float
    weight: Annotated[float, Field(gt=0)]
    flops: int
    stacked: bool = False


class Score(Body):
    examples: int
    by_epochs: dict[int, float]


class Report(Body):
    """What became of each user in a request. The last two give a reason for each."""

    trained: dict[str, Training] = {}
    scored: dict[str, Score] = {}
    skipped: dict[str, str] = {}
    failed: dict[str, str] = {}

    def mean_scores(self) -> dict[int, float]:
        """By epochs, with every user counting the same."""
        scores = [score.by_epochs for score in self.scored.values()]
        counts = scores[0] if scores else ()
        return {epochs: fmean(score[epochs] for score in scores) for epochs in counts}


B = TypeVar("B", bound=Body)


def pack(tensors: Tensors) -> ArrayRecord:
    blob = safetensors.torch.save(storable(tensors))
    array = Array(dtype="uint8", shape=(len(blob),), stype="safetensors", data=blob)
    return ArrayRecord({"tensors": array})


def storable(tensors: Tensors) -> Tensors:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def write(body: Body, arrays: ArrayRecord | None = None) -> RecordDict:
    content = RecordDict({"body": ConfigRecord({type(body).__name__: body.model_dump_json()})})
    if arrays is not None:
        content["arrays"] = arrays
    return content


def read_body(content: RecordDict, kind: type[B]) -> B:
    body = content.config_records["body"]
    if Refusal.__name__ in body:
        raise BadInputError(Refusal.model_validate_json(str(body[Refusal.__name__])).reason)
    return kind.model_validate_json(str(body[kind.__name__]))


def read_tensors(content: RecordDict) -> Tensors:
    return unpack(content.array_records["arrays"])


def unpack(arrays: ArrayRecord) -> Tensors:
    tensors = safetensors.torch.load(arrays["tensors"].data)
    # The format keeps no order, and the last bit of a norm depends on it.
    return dict(sorted(tensors.items()))


def by_number(tensors: Tensors) -> dict[int | None, Tensors]:
    """Sorts out tensors that are named `number/name`."""
    parts: dict[int | None, Tensors] = {}
    for key, tensor in tensors.items():
        number, _, name = key.partition("/")
        parts.setdefault(int(number), {})[name] = tensor
    return parts


def why_no_answer(reply: Message | None) -> str:
    return str(reply.error.reason) if reply else "its node did not answer in time"


def tensor_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def message_bytes(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())
