"""Metrics: how one user's outputs are scored against its targets."""

import math
import re
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor

from fedpersonal.core.learner import PADDING, at_targets
from fedpersonal.errors import BadInputError
from fedpersonal.registry import METRICS
from fedpersonal.schema import MetricInfo, Schema, Task
from fedpersonal.settings import Several

# Any number of smaller scores can be summed.
MAX_SCORE = 1e100
NOT_FINITE = "its score is not finite; try a lower rate"


@dataclass(frozen=True)
class Metric:
    """`function(targets, outputs)` scores one user, or gives None where that is undefined.

    For classes and tokens, `targets` has n integers and `outputs` n rows of logits. A target below
    0 is a label that training never saw. For regression, both have n rows of quantities in the
    data's own units. A `percent` metric runs from 0 to 1, and is shown from 0 to 100.
    """

    function: Callable[[Tensor, Tensor], float | Tensor | None]
    higher_is_better: bool
    title: str = ""
    percent: bool = False


def _predicted(outputs: Tensor) -> Tensor:
    """The argmax of NaNs is class 0, so a diverged model answers with a class that none has."""
    return outputs.argmax(1).where(outputs.isfinite().all(1), outputs.shape[1])


def _accuracy(targets: Tensor, outputs: Tensor) -> float:
    return int((_predicted(outputs) == targets).sum()) / len(targets)


def _balanced_accuracy(targets: Tensor, outputs: Tensor) -> float:
    _, classes, counts = targets.unique(return_inverse=True, return_counts=True)
    return float((classes.bincount((_predicted(outputs) == targets).double()) / counts).mean())


def _macro_f1(targets: Tensor, outputs: Tensor) -> float:
    """Over the classes that occur or are predicted."""
    predicted = _predicted(outputs)
    _, classes, counts = torch.cat([targets, predicted]).unique(True, True, True)
    return float((classes.bincount((predicted == targets).double().repeat(2)) / counts).mean())


def _log_loss(targets: Tensor, outputs: Tensor) -> Tensor | None:
    """No model gives any chance to a label that it does not know, so such rows are left out."""
    known = targets >= 0
    if not known.any():
        return None
    return torch.nn.functional.cross_entropy(outputs[known].double(), targets[known])


def _perplexity(targets: Tensor, outputs: Tensor) -> Tensor | None:
    loss = _log_loss(targets, outputs)
    return None if loss is None else loss.exp()


def area_under_curve(positives: Tensor, negatives: Tensor) -> float:
    """The chance that one of `positives` scores higher than one of `negatives`. A tie is half."""
    ordered, own = negatives.sort().values, positives.contiguous()
    below = torch.searchsorted(ordered, own) + torch.searchsorted(ordered, own, right=True)
    return float(below.double().mean()) / (2 * len(negatives))


def _auc(targets: Tensor, outputs: Tensor) -> float | None:
    """Each class that occurs against the rest, as a mean."""
    if not outputs.isfinite().all():
        return math.nan
    chances, classes = outputs.double().log_softmax(1), targets.unique().tolist()
    areas = [
        area_under_curve(chances[targets == each, each], chances[targets != each, each])
        for each in classes
        if each >= 0 and len(classes) > 1
    ]
    return sum(areas) / len(areas) if areas else None


def _top(count: int, targets: Tensor, outputs: Tensor) -> Tensor:
    """Ties go to the first class, as they do for accuracy."""
    best = outputs.argsort(dim=1, descending=True, stable=True)[:, :count]
    return ((best == targets[:, None]).any(1) & outputs.isfinite().all(1)).double().mean()


def top_k(count: int) -> Metric:
    return Metric(partial(_top, count), True, f"Top-{count} accuracy", percent=True)


ACCURACY = Metric(_accuracy, True, "Accuracy", percent=True)
BALANCED_ACCURACY = Metric(_balanced_accuracy, True, "Balanced accuracy", percent=True)
MACRO_F1 = Metric(_macro_f1, True, "Macro F1", percent=True)
LOG_LOSS = Metric(_log_loss, False, "Log loss")
AUC = Metric(_auc, True, "AUC")
TOP_5 = top_k(5)
PERPLEXITY = Metric(_perplexity, False, "Perplexity")
MSE = Metric(lambda y, outputs: (outputs - y).square().mean(), False, "Mean squared error")
MAE = Metric(lambda y, outputs: (outputs - y).abs().mean(), False, "Mean absolute error")


def is_built_in(name: str) -> bool:
    return name in METRICS.built_in or bool(re.fullmatch(r"top-[1-9]\d{0,5}", name))


def metric_name(given: str) -> str:
    """A built-in one may be spelt as `Macro F1` or `macro_f1` too."""
    name = re.sub(r"[ _]", "-", given.lower())
    name = name if is_built_in(name) else given
    load_metric(name)
    return name


MetricNames = Several[Annotated[str, AfterValidator(metric_name)]]


def load_metric(name: str) -> Metric:
    if is_built_in(name):
        return _built_in(name)
    metric = METRICS.load(name, "metrics")
    if not isinstance(metric, Metric):
        raise BadInputError(
            f"metrics: `{name}` is not a Metric; "
            "define it as fedpersonal.Metric(function, higher_is_better=...)"
        )
    return metric


@lru_cache(maxsize=64)
def _built_in(name: str) -> Metric:
    return top_k(int(name[4:])) if name.startswith("top-") else METRICS.load(name, "metrics")


def metrics_for(task: Task, names: Sequence[str] | None) -> list[MetricInfo]:
    """Without `names`, the task's usual one."""
    regression, found = task is Task.REGRESSION, []
    for name in names or ["mse" if regression else "accuracy"]:
        metric = load_metric(name)
        if is_built_in(name) and (metric in (MSE, MAE)) != regression:
            remedy = "use mse or mae" if regression else "use accuracy or log-loss, for example"
            raise BadInputError(f"metrics: `{name}` cannot score {task}; {remedy}")
        title = metric.title or name
        found.append(MetricInfo(name, title, metric.higher_is_better, metric.percent))
    return found


def score(
    names: Sequence[str], schema: Schema, targets: Tensor, outputs: Tensor
) -> dict[str, float]:
    """One user's scores by metric, without those that are undefined for it."""
    if schema.task is Task.REGRESSION:
        targets, outputs = (
            each.reshape(len(targets), -1).double() * math.sqrt(schema.unit) + schema.center
            for each in (targets, outputs)
        )
    else:
        targets, outputs = targets.flatten(), at_targets(outputs, targets).flatten(0, -2)
    if schema.task is Task.NEXT_TOKEN and not (real := targets != PADDING).all():
        if not real.any():
            return {}
        targets, outputs = targets[real], outputs[real]
    scores = {}
    for name in names:
        if (value := load_metric(name).function(targets.cpu(), outputs.cpu())) is None:
            continue
        if isinstance(value, Sized) and torch.as_tensor(value).numel() != 1:
            raise TypeError(f"the metric `{name}` must return one number")
        scores[name] = float(value)
        if not abs(scores[name]) < MAX_SCORE:
            if is_built_in(name) or not outputs.isfinite().all():
                raise FloatingPointError(NOT_FINITE)
            raise ValueError(f"the metric `{name}` gave {value}; return None where it is undefined")
    return scores


def can_score_in_parts(names: Sequence[str]) -> bool:
    """Whether each is a mean over the targets, or follows from one."""
    means = "accuracy", "log-loss", "perplexity", "top-"
    return all(is_built_in(name) and name.startswith(means) for name in names)


def score_in_parts(
    names: Sequence[str], schema: Schema, parts: Iterable[tuple[Tensor, Tensor]]
) -> dict[str, float]:
    """As `score` on next tokens, from some targets and outputs at a time."""
    means = {name: "log-loss" if name == "perplexity" else name for name in names}
    sums, count = dict.fromkeys(means.values(), 0.0), 0
    for targets, outputs in parts:
        count += (real := int((targets != PADDING).sum()))
        for name, value in score(list(sums), schema, targets, outputs).items():
            sums[name] += value * real
    scores = {name: sums[mean] / count for name, mean in means.items() if count}
    if "perplexity" in scores:
        if scores["perplexity"] >= math.log(MAX_SCORE):
            raise FloatingPointError(NOT_FINITE)
        scores["perplexity"] = math.exp(scores["perplexity"])
    return scores
