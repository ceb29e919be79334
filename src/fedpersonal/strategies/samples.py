"""Relaying raw samples from the users who own them to those who borrow them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from fedpersonal import protocol
from fedpersonal.core.tensors import HEADER_BYTES, Tensors
from fedpersonal.errors import BadMessageError
from fedpersonal.methods.exchange import Call, Federation
from fedpersonal.schema import Schema, Task

POSITION_BYTES = 8


def relay(
    federation: Federation,
    wanted: Mapping[str, Mapping[str, Sequence[int]]],
    room: float,
    on_fetch: Callable[[Counter[tuple[str, str]]], None],
) -> None:
    """`room` is for one call's tensors. `on_fetch` learns what came, before it is passed on."""
    schema = federation.schema
    most = max(int((room - 4 * HEADER_BYTES) // (schema.row_bytes + POSITION_BYTES)), 1)
    asked = [
        (receiver, giver, torch.tensor(rows[at : at + most]))
        for receiver, by_giver in wanted.items()
        for giver, rows in by_giver.items()
        for at in range(0, len(rows), most)
    ]
    calls = [
        Call(
            giver,
            {"rows": rows},
            len(rows) * schema.row_bytes + 2 * HEADER_BYTES,
            partial(_check_samples, schema, len(rows)),
        )
        for _, giver, rows in asked
    ]
    moved, withheld = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    came = defaultdict(list)
    results = federation.call(protocol.FETCH, calls)
    for (receiver, giver, rows), result in zip(asked, results, strict=True):
        if count := len(result.tensors.get("targets", ())):
            moved[giver, receiver] += count
            came[receiver].append(result.tensors)
        if count < len(rows):
            withheld[receiver, result.error or result.note] += len(rows) - count
    on_fetch(moved)
    for (receiver, reason), count in withheld.items():
        federation.record(receiver).notes.append(f"{count} samples did not come: {reason}")
    _deliver(federation, came, most)


def _deliver(federation: Federation, samples: Mapping[str, list[Tensors]], most: int) -> None:
    calls = []
    for receiver, parts in samples.items():
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        record = federation.record(receiver)
        record.received = len(joined["targets"])
        for at in range(0, record.received, most):
            part = {key: rows[at : at + most] for key, rows in joined.items()}
            calls.append(Call(receiver, part | {"part": torch.tensor(record.parts)}))
            record.parts += 1
    for call, result in zip(calls, federation.call(protocol.DELIVER, calls), strict=True):
        if result.error:
            record = federation.record(call.user)
            record.received = record.parts = 0
            record.notes.append(f"its samples were not delivered: {result.error}")


def _check_samples(schema: Schema, asked: int, tensors: Tensors) -> None:
    inputs, targets = tensors["inputs"], tensors["targets"]
    fitting = len(tensors) == 2 and len(inputs) == len(targets) <= asked
    fitting &= inputs.shape[1:] == schema.input_shape
    if schema.task is Task.REGRESSION:
        fitting &= targets.numel() == len(targets) * schema.outputs
    else:
        fitting &= targets.shape[1:] == schema.target_shape
        for numbers in [targets, *[inputs] * (schema.task.reads_tokens and not schema.fields)]:
            known = (numbers >= 0) & (numbers < schema.outputs)
            fitting &= numbers.dtype == torch.int64 and bool(known.all())
    if not fitting:
        raise BadMessageError("its samples do not fit the data's schema")
