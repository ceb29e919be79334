"""A linear head in closed form: probabilistic linear discriminant analysis (Ioffe 2006).

    a row        x  ~ N(m, W)             m is its user's own mean of its class
    that mean    m  ~ N(M_j, r * B)       M_j is a shared class's mean, and r one of DEVIATIONS

W and B are the covariances within and between users' classes, so no naming of the classes changes
them. A user's class is the shared class of the same label or, if the user has relabelled, any
other. The head's rows are the posterior means of m, over all of these cases.
"""

import math
from collections.abc import Iterator
from logging import getLogger
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadInputError
from fedpersonal.methods.base import Client, ClientUpdate, Method, Server
from fedpersonal.methods.exchange import ExchangeMethod
from fedpersonal.models.linear_head import dense_inputs
from fedpersonal.schema import NetworkInfo, Schema
from fedpersonal.settings import Positive, Share

logger = getLogger("fedpersonal")

MAX_INPUTS = 4096
DEVIATIONS = 0.01, 0.1, 0.3, 1.0
# Inputs are not quite normal, so a class's mean is weaker evidence than the likelihood says.
EVIDENCE = 0.3
MAX_STRETCH = 2
# With this many rows for each input, the covariance within classes is drawn halfway to a sphere.
ROWS_FOR_AN_INPUT = 8
# What the server derives from the statistics. Users are sent it, and never send it back.
DERIVED = "center", "axes", "spread", "means", "variances", "shares", "weights", "intercept"
# A statistic counts only if it is this many of the noise's standard deviations.
CLEAR = 3
ALONE = "Each user gets its own class means, and there is no shared head."
COSINE_SCALE = 20
TINY = 1e-12


class LDA(Method):
    """One round sums all users' statistics. Each user's head then follows from its own rows."""

    sends_weights: ClassVar[bool] = False
    one_round: ClassVar[bool] = True
    reads_tokens: ClassVar[bool | None] = False
    keeps_state: ClassVar[bool] = False
    shrinks: ClassVar[bool] = True
    tuned: ClassVar[tuple[str, ...]] = ("novelty", "new_classes")

    own_rows: bool = True
    """Whether users adapt the head to their own rows. Without that it is one model for all."""
    after: str | None = None
    """The label of an earlier `lda`, whose round serves for this one too, at no cost in privacy.
    That one's `shrinkage`, `novelty` and shared head then hold."""
    shrinkage: Share | None = None
    """How far the covariance within classes is drawn towards a sphere. By default that is less, the
    more rows there are for each input."""
    novelty: Positive = 0.2
    """How far a user's classes may differ in directions in which no others' do, as a multiple of
    the mean over all directions."""
    new_classes: Positive = 0.1
    """How many of a user's rows the shared classes' frequencies count for. More favours the classes
    of which the user has no row."""
    sharpness: Positive = 0.2
    """The factor on the log likelihood in the logits, which alone would be overconfident."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "linear-head"}

    @property
    def federated(self) -> bool:
        return self.after is None

    @property
    def starts_from(self) -> str | None:
        return self.after

    def can_start_from(self, earlier: Method) -> bool:
        return isinstance(earlier, LDA)

    @property
    def first_clip_norm(self) -> float:
        return 1.0  # no update is shorter, so each user fills the norm that the noise is sized for

    def validation_epochs(self, asked: list[int]) -> list[int]:
        return [int(self.own_rows)]

    def init(self, weights: Tensors, server: Server) -> Tensors:
        assert server.schema
        width, classes = server.schema.dense_width, server.schema.outputs
        if width > MAX_INPUTS:
            raise BadInputError(
                f"`{self.label}` takes at most {MAX_INPUTS:,} inputs, and a row has {width:,}; "
                "use a pretrained encoder"
            )
        blank = statistics(torch.zeros(1, width), torch.zeros(1, dtype=torch.int64), classes)
        zeros = {name: torch.zeros_like(own) for name, own in blank.items()}
        return zeros | {name: torch.zeros(0) for name in DERIVED}

    def personal(self, network: NetworkInfo) -> tuple[str, ...]:
        return DERIVED

    def client_update(self, client: Client) -> ClientUpdate:
        rows, schema = client.rows.all, client.schema
        found = statistics(dense_inputs(schema, rows.inputs), rows.targets, schema.outputs)
        return ClientUpdate(found, found["within"].trace(), len(rows))

    def server_update(self, weights: Tensors, mean: Tensors, server: Server) -> Tensors:
        exact, within = {name: own.double() for name, own in mean.items()}, mean["within"]
        # The matrix is symmetric but for any privacy noise, whose size that reveals.
        noise = (within - within.T).square().mean().div(2).sqrt()
        noise = noise * (noise > 1e-6 * within.abs().max())  # or it is only rounding
        signals = mean["one"], mean["freedom"], within.trace() / math.sqrt(len(within))
        if min(map(float, signals)) <= CLEAR * noise:
            cause = "privacy noise drowns them" if noise else "no user's class has unlike rows"
            logger.warning("%s cannot use the statistics, since %s. %s", self.label, cause, ALONE)
            return mean
        assert server.schema
        prior = self._prior(exact, noise.double(), server.users)
        head = self._head(prior, prior["means"], prior["shares"], server.schema)
        return mean | {name: own.float().contiguous() for name, own in (prior | head).items()}

    def _prior(self, mean: Tensors, noise: Tensor, users: int) -> Tensors:
        """`axes` turn W into the identity and B into diag(`spread`). The means are along them."""
        width = len(mean["within"])
        # Clipping scales a user's statistics alike, and so only changes that user's weight.
        mean, noise = {name: own / mean["one"] for name, own in mean.items()}, noise / mean["one"]
        rows, edge = users / mean["per row"].clamp(min=noise + TINY), noise * math.sqrt(2 * width)
        freedom, shares = mean["freedom"].clamp(max=1), mean["counts"].clamp(min=0)

        # A class that the noise may have made up counts as one that nobody has shown.
        shown = shares > CLEAR * noise
        center = (mean["sums"] * shown[:, None]).sum(0) / (shares * shown).sum().clamp(min=TINY)
        within = _denoised(mean["within"], edge) / freedom
        between = mean["between"] - center.outer(center) - (1 - freedom) * within
        # Too small a B would overrule a user's own rows, so it gets the benefit of the doubt.
        sphere = torch.eye(width).to(within)
        doubt = CLEAR * noise / math.sqrt(width) + noise**2 * len(shares)
        between = _denoised(between, edge) + doubt * sphere
        usual = float(1 / (1 + freedom * rows / (ROWS_FOR_AN_INPUT * width)))
        pull = usual if self.shrinkage is None else max(self.shrinkage, 1e-6)
        within = within.lerp(within.trace() / width * sphere, pull)

        whitening = torch.linalg.inv(torch.linalg.cholesky(within)).T
        spread, rotation = torch.linalg.eigh(whitening.T @ between @ whitening)
        spread = (spread + self.novelty * spread.mean()).clamp(min=1e-6)
        axes, known = whitening @ rotation, shares.clamp(min=TINY)[:, None]
        error = 1 / (known * rows) + (noise / known) ** 2 * axes.square().sum(0)
        trust = spread / (spread + error) * shown[:, None]
        return {
            "center": center,
            "axes": axes,
            "spread": spread,
            "means": trust * ((mean["sums"] / known - center) @ axes),
            "variances": (1 - trust) * spread,
            "shares": normalize(shares + 0.1 / rows, p=1, dim=0),
        }

    def personalize(self, client: Client) -> Iterator[Tensors]:
        prior, rows = client.weights, client.rows.all
        if not (self.own_rows and len(prior["axes"])):
            yield class_means(client) if self.own_rows else {}
            return
        inputs = (dense_inputs(client.schema, rows.inputs).float() - prior["center"]) @ prior[
            "axes"
        ]
        labels = one_hot(rows.targets.flatten(), client.schema.outputs).to(inputs)
        counts = labels.sum(0)
        shown = counts.nonzero()[:, 0]
        own = (labels.T @ inputs)[shown] / counts[shown, None]
        means = prior["means"].clone()
        means[shown], agreement = _posterior(prior, shown, own, counts[shown])
        # Under other names than the shared ones, a label that the user has not shown means nothing.
        shares = counts + self.new_classes * agreement.clamp(min=1e-6) * prior["shares"]
        yield self._head(prior, means, shares / shares.sum(), client.schema)

    def _head(self, prior: Tensors, means: Tensor, shares: Tensor, schema: Schema) -> Tensors:
        if schema.encoder:
            means = _equally_long(prior, means, shares)
        weights = self.sharpness * means @ prior["axes"].T
        lengths = self.sharpness * means.square().sum(1) / 2
        intercept = shares.clamp(min=TINY).log() - lengths - weights @ prior["center"]
        return {"weights": weights, "intercept": intercept}


def statistics(inputs: Tensor, targets: Tensor, classes: int) -> Tensors:
    """One user's, each divided by its number of rows."""
    inputs, targets = inputs.double(), targets.flatten()
    labels = one_hot(targets, classes).to(inputs)
    counts, sums = labels.sum(0), labels.T @ inputs
    means = sums / counts.clamp(min=1)[:, None]
    residuals, rows = inputs - means[targets], counts.sum()
    totals = {
        "within": residuals.T @ residuals,
        "between": means.T @ sums,
        "sums": sums,
        "counts": counts,
        "freedom": rows - counts.count_nonzero(),
        "per row": torch.ones_like(rows),
        "one": rows,
    }
    return {name: (total / rows).float() for name, total in totals.items()}


def _equally_long(prior: Tensors, means: Tensor, shares: Tensor) -> Tensor:
    """An encoder puts unclear rows near the middle, where the shortest mean would take them all."""
    even = normalize(prior["shares"].clamp(max=1 / len(means)), p=1, dim=0)
    middle = even @ prior["means"]
    lengths = (means - middle).norm(dim=1).clamp(min=TINY)
    factors = (shares @ lengths / lengths).clamp(1 / MAX_STRETCH, MAX_STRETCH)
    found: Tensor = middle + factors[:, None] * (means - middle)
    return found


def _denoised(matrix: Tensor, edge: Tensor) -> Tensor:
    """Noise alone gives eigenvalues up to `edge`, so those below it are replaced by their mean."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    low = values <= edge
    values = values.where(~low, (values * low).sum().clamp(min=0) / low.sum().clamp(min=1))
    found: Tensor = vectors * values @ vectors.T
    return found


def _posterior(prior: Tensors, shown: Tensor, own: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The means of the classes that a user has shown, and the chance that its labels are shared."""
    deviations = own.new_tensor(DEVIATIONS)[:, None, None] * prior["spread"]
    variances, classes = prior["variances"] + deviations, len(prior["means"])
    # For each class of the user: what it is if it has the shared label, and if it has any.
    evidence, found = own.new_empty(2, len(own)), own.new_empty(2, *own.shape)
    for at, label in enumerate(shown.tolist()):
        total, gaps = variances + 1 / counts[at], own[at] - prior["means"]
        logs = -EVIDENCE / 2 * (gaps.square() / total + total.log()).sum(2)
        means = prior["means"] + variances / total * gaps
        evidence[0, at] = logs[:, label].logsumexp(0)
        evidence[1, at] = logs.logsumexp((0, 1)) - math.log(classes)
        found[0, at] = logs[:, label].softmax(0) @ means[:, label]
        found[1, at] = logs.flatten().softmax(0) @ means.flatten(0, 1)
    agreement = evidence.sum(1).softmax(0)[0]
    return found[1].lerp(found[0], agreement), agreement


class ClassMeans(ExchangeMethod):
    """Each user answers with its own class whose mean is nearest by cosine. It is a floor."""

    reads_tokens: ClassVar[bool | None] = False
    is_floor: ClassVar[bool] = True
    rounds_per_user: ClassVar[float] = 0.05
    users_at_once: ClassVar[int] = 200

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "linear-head"}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        yield class_means(client)


def class_means(client: Client) -> Tensors:
    rows = client.rows.all
    inputs = dense_inputs(client.schema, rows.inputs).float()
    labels = one_hot(rows.targets.flatten(), client.schema.outputs).to(inputs)
    length = inputs.norm(dim=1).mean().clamp(min=TINY)
    return {
        "weights": COSINE_SCALE / length * normalize(labels.T @ inputs),
        "intercept": -COSINE_SCALE * (1 - labels.amax(0)),
    }
