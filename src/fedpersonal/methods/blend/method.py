"""Each user's shares of a fit's candidates: its own validation rows', shrunk towards all users'."""

import math
from collections.abc import Callable
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.blend.validation import Validation
from fedpersonal.methods.exchange import Cohort, CohortMethod, Federation, cohort_task
from fedpersonal.schema import Task

# Shares are chosen on a grid of at most so many options. Another metric takes far longer on each.
MAX_OPTIONS, MAX_OPTIONS_OF_A_METRIC, MAX_STEPS = 800, 20, 10
# In log likelihood: what a candidate that does not shrink must gain to get the whole of a blend,
# and what users' own shares must gain over those of all users.
DOUBT, MIN_GAIN = 2.0, 2.0
MIN_SHARE = 0.04
# Where another candidate gains this on a user's rows, all users' losses say nothing of that user.
OUTLIER_GAIN = 15.0
# How many rows' worth the losses of all users count beside a user's own. The first is all.
STRENGTHS = torch.tensor([1e9, 200, 50, 15])
# Logarithms of the factors that are tried on logits, and their prior's standard deviation.
FACTORS, FACTOR_SPREAD = torch.linspace(-1.2, 1.2, 9), 0.25
COVERAGE = 0.9
# Errors are counted in bins that end here, in deviations.
ERRORS = torch.logspace(-4, 3, 1400)
# With less than this share of the median user's rows, a user gets less of what does not shrink.
ENOUGH_ROWS = 0.5


class Blend(CohortMethod):
    """`candidates` are the numbers of a fit's trials. The other fields give places among them.

    Those that are `cautious` do no harm to a user with few rows. `shared` is the model for users
    who are not known, and `spread` the one whose deviation scales the intervals. Without a
    `metric`, the loss is log loss or squared error.
    """

    candidates: list[int]
    cautious: list[int]
    shared: int | None
    spread: int | None
    metric: str | None

    @property
    def uses_network(self) -> bool:
        return False

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        count, quantity = len(self.candidates), federation.schema.task is Task.REGRESSION
        options = _options(count, MAX_OPTIONS_OF_A_METRIC if self.metric else MAX_OPTIONS)
        users = map(federation.info, federation.training_users)
        rows = torch.tensor([float(user.train_rows + user.validation_rows) for user in users])
        found = {
            "options": options,
            "sharpness": torch.ones(count),
            "enough": ENOUGH_ROWS * rows.median(),
        }
        if not quantity:
            sums = federation.aggregate("sharpness", found)
            found["sharpness"] = torch.stack([_factor(own, sums) for own in sums["losses"]])
        found |= self._of_all_users(options, federation.aggregate("options", found), quantity)
        sums = federation.aggregate("strengths", found)
        gains = (sums["losses"][0] - sums["losses"]) * _rows_for_each_weight(sums)
        found["strength"] = STRENGTHS[gains.argmax() if gains.max() > MIN_GAIN else 0]
        sums = federation.aggregate("calibration", found)
        if quantity:
            widths = torch.stack([_conformal(counts) for counts in sums["errors"]])
            return found | {
                "overall": torch.ones(()),
                "width": widths[0],
                "shared width": widths[1],
            }
        unused = {"width": torch.ones(()), "shared width": torch.ones(())}
        return found | unused | {"overall": _factor(sums["losses"], sums)}

    def _of_all_users(self, options: Tensor, sums: Tensors, quantity: bool) -> Tensors:
        """Each option's mean loss, in log likelihood for each row, and what is derived from it."""
        usual = sums["losses"] / sums["weight"].clamp(min=1e-9)
        scale = 1 / (2 * usual.min().clamp(min=1e-12)) if quantity else torch.ones(())
        losses = usual * scale
        if self.metric:  # it has no scale of its own. The usual loss breaks its ties.
            own = sums["metric"] / sums["metric weight"].clamp(min=1e-9)
            scale = (losses.max() - losses.min()) / (own.max() - own.min()).clamp(min=1e-9)
            losses = own * scale + 1e-3 * losses
        rows, bold = (
            sums["weight"] * _rows_for_each_weight(sums),
            1 - options[:, self.cautious].sum(1),
        )
        odds = -rows * losses - DOUBT * bold
        cautious = odds.masked_fill(bold > 1e-6, -torch.inf) if self.cautious else odds
        return {
            "losses": losses,
            "scale": scale,
            "rows": rows,
            "doubt": DOUBT * bold,
            "cautious": cautious.softmax(0) @ options,
        }

    @cohort_task("sharpness")
    def sharpness(self, cohort: Cohort) -> Tensors:
        rows = self._validation(cohort)
        return _weights(rows) | {"losses": rows.sharpened_losses(rows.outputs, FACTORS.exp())}

    @cohort_task("options")
    def options(self, cohort: Cohort) -> Tensors:
        rows, losses = self._losses(cohort)
        sums = _weights(rows) | {"losses": rows.weights @ losses(None, None)[0]}
        if self.metric:
            own, counts = losses(self.metric, None)
            sums |= {"metric": rows.weights @ own, "metric weight": rows.weights[counts > 0].sum()}
        return sums

    @cohort_task("strengths")
    def strengths(self, cohort: Cohort) -> Tensors:
        """For each strength, shares are chosen on half a user's rows and scored on the rest."""
        rows, losses = self._losses(cohort)
        halves = [losses(self.metric, own) for own in (rows.first_half, ~rows.first_half)]
        sums = torch.zeros(len(STRENGTHS))
        for (own, counts), (others, tested) in (halves, halves[::-1]):
            chosen = [_odds(cohort.shared, own, counts, each).argmax(1) for each in STRENGTHS]
            weights = rows.weights * tested / rows.counts.clamp(min=1)
            sums += weights @ others.gather(1, torch.stack(chosen, 1)) * cohort.shared["scale"]
        return _weights(rows) | {"losses": sums}

    @cohort_task("calibration")
    def calibration(self, cohort: Cohort) -> Tensors:
        rows, shares, _ = self._shares(cohort)
        blended = rows.blended(shares[rows.owners].T, cohort.shared["sharpness"])
        if not rows.quantity:
            return _weights(rows) | {"losses": rows.sharpened_losses(blended, FACTORS.exp())}
        targets = rows.targets.view_as(blended)
        errors = (
            (blended - targets) / rows.deviations(self.spread),
            (rows.outputs[self.shared or 0] - targets) / rows.deviations(self.shared),
        )
        bins = (torch.bucketize(own.abs().flatten(), ERRORS[:-1]) for own in errors)
        return {"errors": torch.stack([own.bincount(minlength=len(ERRORS)) for own in bins])}

    def personalize_all(self, cohort: Cohort) -> list[Tensors]:
        """A user who has none of the candidates gets no shares."""
        _, shares, trust = self._shares(cohort)
        overall = cohort.shared["overall"] ** trust
        return [
            {"shares": own.clone(), "overall": factor.clone()}
            for own, factor in zip(shares, overall, strict=True)
        ]

    def _validation(self, cohort: Cohort) -> Validation:
        return Validation(cohort, self.candidates)

    def _losses(
        self, cohort: Cohort
    ) -> tuple[Validation, Callable[[str | None, Tensor | None], tuple[Tensor, Tensor]]]:
        rows, shared = self._validation(cohort), cohort.shared
        return rows, lambda metric, part: rows.losses(
            shared["options"], shared["sharpness"], metric, part
        )

    def _shares(self, cohort: Cohort) -> tuple[Validation, Tensor, Tensor]:
        """Also, from 0 to 1, how far each user has enough rows for any candidate."""
        (rows, losses), shared = self._losses(cohort), cohort.shared
        means, counts = losses(self.metric, None)
        odds = _odds(shared, means, counts, shared["strength"])
        sizes = torch.tensor(
            [len(a) + len(b) for a, b in zip(cohort.train, cohort.validation, strict=True)]
        )
        trust = (sizes / shared["enough"].clamp(min=1)).clamp(max=1)
        shares = shared["cautious"].lerp(odds.softmax(1) @ shared["options"], trust[:, None])
        if not self.metric:  # which is no likelihood
            evidence = -counts[:, None] * ((means + 1e-9).log() / 2 if rows.quantity else means)
            shares = _unless_outlier(shares, shared["options"], evidence)
        shares = (shares + 1e-6) * rows.held
        shares *= shares >= MIN_SHARE * shares.sum(1, True)
        return rows, shares / shares.sum(1, True).clamp(min=1e-12), trust


def _options(count: int, most: int) -> Tensor:
    """All ways to deal out equal steps to the candidates."""
    fitting = (n for n in range(MAX_STEPS, 1, -1) if math.comb(n + count - 1, n) <= most)
    dealt = torch.tensor(list(combinations_with_replacement(range(count), next(fitting, 1))))
    return torch.nn.functional.one_hot(dealt, count).float().mean(1)


def _odds(shared: Tensors, losses: Tensor, counts: Tensor, strength: Tensor) -> Tensor:
    """For each user, the log odds of each option."""
    own = (counts / (counts + strength))[:, None]
    return -shared["rows"] * shared["losses"].lerp(losses * shared["scale"], own) - shared["doubt"]


def _unless_outlier(shares: Tensor, options: Tensor, evidence: Tensor) -> Tensor:
    """A user whose rows refute its main candidate goes by their log likelihood of each option."""
    alone = evidence[:, options.argmax(0)]
    against = alone.amax(1, True) - alone.gather(1, shares.argmax(1, True))
    return shares.lerp(evidence.softmax(1) @ options, (against - OUTLIER_GAIN).sigmoid())


def _weights(rows: Validation) -> Tensors:
    squares = rows.weights.square() / rows.counts.clamp(min=1)
    return {"weight": rows.weights.sum(), "squared weights": squares.sum()}


def _rows_for_each_weight(sums: Tensors) -> Tensor:
    """Times the total weight, this is Kish's effective number of rows."""
    return sums["weight"] / sums["squared weights"].clamp(min=1e-9)


def _factor(losses: Tensor, sums: Tensors) -> Tensor:
    """The best on the logits, between those that were tried."""
    whole = losses * _rows_for_each_weight(sums) + FACTORS**2 / (2 * FACTOR_SPREAD**2)
    best = int(whole[1:-1].argmin()) + 1
    before, at, after = whole[best - 1 : best + 2]
    offset = (before - after) / (2 * (before - 2 * at + after).clamp(min=1e-9))
    return torch.exp(FACTORS[best] + offset.clamp(-1, 1) * (FACTORS[1] - FACTORS[0]))


def _conformal(counts: Tensor) -> Tensor:
    """The error that a new row exceeds in one case of ten (split conformal prediction)."""
    rank = min(math.ceil(COVERAGE * (int(counts.sum()) + 1)), int(counts.sum()))
    return ERRORS[torch.searchsorted(counts.cumsum(0), rank)].clone()
