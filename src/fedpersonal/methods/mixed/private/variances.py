"""How far users' own effects vary, around shared weights that were learned without them."""

import math

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.mixed.effects import score_covariance
from fedpersonal.methods.mixed.solver import FIRST_EFFECTS
from fedpersonal.methods.mixed.variances import capped
from fedpersonal.models.mixed import WIDENING
from fedpersonal.privacy.sums import PrivateSums
from fedpersonal.schema import Schema, Task

# So many standard deviations of the noise are added to both sides of MacKay's rule.
CAUTION = 2.0
MAX_CHANGE = 5.0


def slope_inputs(schema: Schema, count: int, on_lags: bool) -> list[int]:
    """By the schema alone: numbers first, and then the columns with the fewest inputs."""
    dense = [column for column in schema.columns if not column.size for _ in range(column.width)]
    if not dense:
        return list(range(min(count, schema.dense_width)))
    usable = (at for at, column in enumerate(dense) if on_lags or column.kind != "lags")
    ranked = sorted(usable, key=lambda at: (dense[at].kind != "number", dense[at].width))
    return sorted(ranked[:count])


def with_effects(
    schema: Schema, shared: Tensors, inputs: list[int], sums: PrivateSums | None, steps: int
) -> Tensors:
    """With an intercept, and slopes on these `inputs`. Without `sums`, variances are guessed."""
    slopes, scores = torch.tensor([0, *(1 + at for at in inputs)]), shared["weights"].shape[1]
    quantity, noise = schema.task is Task.REGRESSION, shared["noise"]
    # The first score of ordered classes has variances of its own.
    later = (torch.arange(scores) > 0) & schema.ordered
    groups = (2 * later[:, None] + (slopes > 0)).unique(return_inverse=True)[1]
    variances = FIRST_EFFECTS[(slopes > 0).long()].float() * noise / (1 + 3 * later[:, None])
    model = shared | {
        "slopes": slopes.int(),
        "means": (shared["term means"][slopes] * (slopes > 0))[:, None],
        "effects": torch.zeros(scores, len(slopes)),
    }
    count = int(groups.max()) + 1 + quantity
    for _ in range(steps if sums else 0):
        assert sums
        asked = model | {"precision": 1 / variances, "noise": noise, "groups": groups}
        both = sums.next(asked, 2 * count).clamp(min=0) + CAUTION * sums.deviation
        change = (both[:count] / both[count:]).clamp(1 / MAX_CHANGE, MAX_CHANGE).float()
        variances = capped(variances * change[groups], 1.0)
        noise = noise * change[-1] if quantity else noise
    variances = variances * (1 if quantity else WIDENING)
    covariance = score_covariance(schema, variances.flatten().diag()[None])[0]
    return model | {
        "weights": shared["weights"] * (1 if quantity else _steepening(covariance)),
        "noise": noise,
        "covariance": covariance,
        "precision": 1 / variances,
    }


def _steepening(covariance: Tensor) -> float:
    """Logits for one user are steeper than those of all users' mean, which the weights fit."""
    return math.sqrt(1 + math.pi / 8 * float(covariance[0, 0]) / WIDENING)
