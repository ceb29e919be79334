"""What a node's tensors must be like before the server uses them or passes them on."""

import torch

from fedpersonal import errands
from fedpersonal.core.learner import Tensors, all_finite
from fedpersonal.errors import BadMessageError
from fedpersonal.schema import Schema, Task


def check_selector(tensors: Tensors) -> None:
    own = tensors[errands.OWN_SCORES]
    check_scores(len(own), {"scores": own})
    _require(all_finite(tensors), "its selector is not finite")


def check_scores(rows: int, tensors: Tensors) -> None:
    scores = tensors["scores"]
    fitting = scores.shape == (rows, 2) and scores.dtype == torch.float32
    _require(fitting and all_finite(tensors), "its scores do not fit its rows")


def check_samples(schema: Schema, asked: int, tensors: Tensors) -> None:
    inputs, targets = tensors["inputs"], tensors["targets"]
    fitting = len(tensors) == 2 and len(inputs) == len(targets) <= asked
    fitting &= inputs.shape[1:] == schema.input_shape and all_finite(tensors)
    if schema.task is Task.REGRESSION:
        fitting &= targets.numel() == len(targets) * schema.outputs
    else:
        each = schema.input_shape if schema.task is Task.NEXT_TOKEN else ()
        fitting &= targets.shape[1:] == each
        for numbers in [targets, *([inputs] if schema.task.reads_tokens else [])]:
            known = (numbers >= 0) & (numbers < schema.outputs)
            fitting &= numbers.dtype == torch.int64 and bool(known.all())
    _require(fitting, "its samples do not fit the data's schema")


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise BadMessageError(reason)
