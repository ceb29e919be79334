"""`gp`: a Gaussian process for each user, whose kernel is learned from all users' sums."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from fedpersonal.core.aggregation import adam_step
from fedpersonal.core.tensors import Tensors, as_leaves, gradient, summed
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import Cohort, ExchangeMethod, Federation, cohort_task, some_users
from fedpersonal.methods.mixed.effects import Batch, batches
from fedpersonal.models.gaussian_process import kernel
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.schema import Schema, Task
from fedpersonal.settings import Count, Positive

# The kernel learns from a sample with about so many rows, and from at most so many of one user.
SAMPLED_ROWS, ROWS_OF_A_USER = 5_000, 250
MIN_NOISE = 1e-3
# Learned as logarithms.
_LEARNED = "scales", "noise", "sharpness"


class GaussianProcess(ExchangeMethod):
    """Each user interpolates its own rows. All users together learn how much each input matters.

    They do so by the gradient of their leave-one-out loss, which has a closed form.
    """

    reads_tokens: ClassVar[bool | None] = False
    rounds_per_user: ClassVar[float] = 0.1
    users_at_once: ClassVar[int] = 200
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    steps: Count = 12
    """The rounds of sums, each a step of Adam on the kernel's logarithms."""
    rate: Positive = 0.3
    """Their learning rate."""
    rows: Count = 1500
    """A user's model keeps at most this many of its rows: the last ones."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "gp"}

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return "the gradients that teach its kernel are not clipped; `ridge` sends nothing"

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        users, width = some_users(federation, SAMPLED_ROWS), federation.schema.dense_width
        sums = federation.aggregate("targets", users=users)
        fixed, state = {"mean": sums["targets"] / sums["rows"].clamp(min=1)}, Tensors()
        logs = {
            "scales": torch.full((width,), -0.6 - math.log(max(width, 1)) / 2),
            "noise": torch.tensor([-2.0 if federation.schema.task is Task.REGRESSION else -4.0]),
            "sharpness": torch.tensor([2.0]),
        }
        for _ in range(self.steps):
            sums = federation.aggregate("step", logs | fixed, users=users)
            logs = adam_step(logs, sums, self.rate, state)
        return fixed | {name: own.exp() for name, own in logs.items()}

    @cohort_task("targets")
    def targets(self, cohort: Cohort) -> Tensors:
        targets = _coded(cohort.schema, torch.cat([rows.targets for rows in cohort.train]))
        return {"targets": targets.sum(0), "rows": torch.tensor(float(len(targets)))}

    @cohort_task("step")
    def step(self, cohort: Cohort) -> Tensors:
        logs = as_leaves(cohort.shared, _LEARNED)
        each = batches([rows[-ROWS_OF_A_USER:] for rows in cohort.train])
        return summed(
            gradient(_left_out_loss(cohort.schema, own, logs), logs, _LEARNED) for own in each
        )

    def personalize(self, client: Client) -> Iterator[Tensors]:
        shared, rows = client.weights, client.rows.all[-self.rows :]
        keys = rows.inputs.flatten(1)[:, : client.schema.dense_width].float().contiguous()
        matrix = kernel(keys, keys, shared["scales"])
        matrix.diagonal().add_(shared["noise"] + MIN_NOISE)
        residuals = _coded(client.schema, rows.targets) - shared["mean"]
        yield {"keys": keys, "weights": torch.linalg.solve(matrix, residuals).contiguous()}


def _coded(schema: Schema, targets: Tensor) -> Tensor:
    if schema.task is Task.REGRESSION:
        return targets.reshape(-1, schema.outputs).float()
    return one_hot(targets.flatten(), schema.outputs).float()


def _left_out_loss(schema: Schema, batch: Batch, logs: Tensors) -> Tensor:
    """Of each row, as the user's other rows predict it."""
    inputs, present = batch.by_user(batch.inputs[:, : schema.dense_width]), batch.present
    matrix = kernel(inputs, inputs, logs["scales"].exp()) * present * present.mT
    noise = (logs["noise"].exp() + MIN_NOISE) * torch.eye(matrix.shape[1])
    inverse, targets = (
        torch.linalg.inv(matrix + noise),
        batch.by_user(_coded(schema, batch.targets)),
    )
    errors = inverse @ ((targets - logs["mean"]) * present) / inverse.diagonal(0, 1, 2)[..., None]
    if schema.task is Task.REGRESSION:
        return torch.sum(errors.square() * present)
    logits = (targets - errors) * logs["sharpness"].exp()
    return torch.sum(cross_entropy(logits.mT, batch.targets, reduction="none") * present[..., 0])
