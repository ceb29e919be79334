"""The bodies in which a secure sum travels.

Step 1 rides on the task itself: the request has an Invitation, and the reply an Offer in place of
its tensors. Each later step is a message of its own.
"""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from pydantic import Field

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors
from fedpersonal.protocol import Body
from fedpersonal.secure_sums.messages import MAX_NODES, MIN_THRESHOLD, Answer, PublicKeys, Step
from fedpersonal.secure_sums.ring import Reals, Vector, from_bytes, to_bytes

MESSAGE_TYPE = "query.secure_sum"

Type = Literal[
    "float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"
]
# By name, each tensor's type and shape.
Layout = dict[str, tuple[Type, tuple[Annotated[int, Field(ge=0)], ...]]]


class Invitation(Body):
    """`id` is new for each sum. It is over `nodes` at most, and over `fewest` or abandoned."""

    id: str
    fewest: Annotated[int, Field(ge=MIN_THRESHOLD)]
    nodes: Annotated[int, Field(ge=MIN_THRESHOLD, le=MAX_NODES)]


class Offer(Body):
    """A node that has nothing to add makes none."""

    keys: PublicKeys
    layout: Layout


class SumRequest(Body):
    run: str
    id: str
    step: Step


class SumReply(Body):
    answer: Answer


def layout_of(tensors: Tensors) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {
        name: (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in sorted(tensors.items())
    }


def sizes(layout: Layout) -> list[int]:
    return [math.prod(shape) for _, shape in layout.values()]


def flattened(tensors: Tensors) -> Reals:
    parts = (tensors[name].detach().cpu().double().flatten().numpy() for name in sorted(tensors))
    return np.concatenate([np.zeros(0), *parts])


def unflattened(values: Reals, layout: Layout) -> Tensors:
    """In double precision, whatever the layout's types."""
    parts = zip(layout.items(), torch.from_numpy(values).split(sizes(layout)), strict=True)
    return {name: part.view(shape) for (name, (_, shape)), part in parts}


def pack(vector: Vector) -> ArrayRecord:
    array = Array(dtype="<u8", shape=vector.shape, stype="bytes", data=to_bytes(vector))
    return ArrayRecord({"masked": array})


def read_vector(content: RecordDict) -> Vector | None:
    if "arrays" not in content.array_records:
        return None
    with protocol.reading():
        array = content.array_records["arrays"]["masked"]
        return from_bytes(array.data, array.shape[0])
