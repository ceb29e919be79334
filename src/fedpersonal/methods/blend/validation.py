"""A cohort's validation rows as all candidates answered them, and the losses of their blends."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedpersonal.methods.exchange import Cohort
from fedpersonal.metrics import load_metric, score
from fedpersonal.models.blend import mixture
from fedpersonal.schema import Task

# A user counts by its rows, but for no more than about this many: scores are means over users.
USER_ROWS = 30
ROWS_AT_ONCE = 2**12


class Validation:
    """`outputs` has the axes candidate, row and output. `held` says who has which candidate.

    Where a user lacks one, the mean of its others stands in.
    """

    def __init__(self, cohort: Cohort, candidates: Sequence[int]) -> None:
        self._schema, self.quantity = cohort.schema, cohort.schema.task is Task.REGRESSION
        by_user = list(zip(*map(cohort.candidate, candidates), strict=True))
        self.held = torch.tensor([[own is not None for own in user] for user in by_user])
        outputs = [torch.zeros(len(candidates), 0, cohort.schema.outputs)]
        targets, self._by_user = [], by_user
        for user, rows in zip(by_user, cohort.validation, strict=True):
            found = [own.get("outputs") if own else None for own in user]
            if known := [own for own in found if own is not None]:
                mean = torch.stack(known).mean(0) if len(known) < len(found) else known[0]
                outputs.append(torch.stack([mean if own is None else own for own in found]))
            targets.append(rows.targets[len(rows) - len(known[0]) if known else len(rows) :])
        self.outputs, self.targets = torch.cat(outputs, 1), torch.cat(targets)
        self.counts = torch.tensor(list(map(len, targets)))
        self.owners = torch.repeat_interleave(self.counts)
        self.weights = self.counts / (1 + self.counts / USER_ROWS)
        places = torch.arange(len(self.owners)) - (self.counts.cumsum(0) - self.counts)[self.owners]
        self.first_half = 2 * places < self.counts[self.owners]

    def deviations(self, candidate: int | None) -> Tensor:
        """For each row. They are 1 where that candidate gives none."""
        given = ({} if candidate is None else user[candidate] or {} for user in self._by_user)
        sized = zip(given, self.counts.tolist(), strict=True)
        return torch.cat([own.get("deviations", torch.ones(size, 1)) for own, size in sized])

    def blended(
        self, shares: Tensor, sharpness: Tensor, rows: Tensor | slice = slice(None)
    ) -> Tensor:
        """`shares` has the axes candidate and row."""
        outputs = self.outputs[:, rows]
        if self.quantity:
            return (outputs * shares[..., None]).sum(0)
        return mixture(outputs, shares[..., None], sharpness[:, None, None])

    def sharpened_losses(self, logits: Tensor, factors: Tensor) -> Tensor:
        """The weighted sum of the log loss, for each factor on these logits."""
        weights = (self.weights / self.counts.clamp(min=1))[self.owners]
        return torch.stack(
            [-self._at_targets((logits * f).log_softmax(-1)) @ weights for f in factors], -1
        )

    def losses(
        self, options: Tensor, sharpness: Tensor, metric: str | None, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each user's mean loss on these rows under each option, and its number of rows.

        A user for whom the `metric` is undefined has none.
        """
        rows = torch.arange(len(self.owners)) if rows is None else rows.nonzero()[:, 0]
        sums = torch.zeros(len(self.counts), len(options))
        counts = self.owners[rows].bincount(minlength=len(sums)).float()
        if metric:
            sign = -1 if load_metric(metric).higher_is_better else 1
            for user, own in enumerate(rows.split(counts.long().tolist())):
                blends = (
                    self.blended(shares[:, None], sharpness, own) for shares in options if len(own)
                )
                scores = [score([metric], self._schema, self.targets[own], each) for each in blends]
                if scores and all(scores):
                    sums[user] = sign * torch.tensor([each[metric] for each in scores])
                else:
                    counts[user] = 0
            return sums, counts
        if self.quantity:
            picked = self.outputs[..., 0] - self.targets.flatten()
        else:
            picked = self._at_targets((self.outputs * sharpness[:, None, None]).softmax(-1))
        for part in rows.split(ROWS_AT_ONCE):
            mixed = (options @ picked[:, part]).T
            sums.index_add_(
                0, self.owners[part], mixed**2 if self.quantity else -(mixed + 1e-12).log()
            )
        return sums / counts.clamp(min=1)[:, None], counts

    def _at_targets(self, values: Tensor) -> Tensor:
        return values[..., torch.arange(len(self.targets)), self.targets]
