"""The arguments that every strategy takes beside its method's settings."""

import math
import uuid
from collections.abc import Iterable
from statistics import median_low
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedpersonal.aggregator import Aggregator, AnyAggregator
from fedpersonal.metrics import MetricNames
from fedpersonal.privacy.aggregators import check_aggregator
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.settings import Count, Natural, Positive, Settings, Several, Share

# Among smaller weights than this, no ratio is suspect.
MIN_MEDIAN_WEIGHT = 100


class Schedule(Settings):
    """The keyword arguments that every strategy takes in a Flower app of your own."""

    users_per_round: Count = 10
    """How many training users are sampled in each round."""
    seed: Natural = 0
    """It gives the cohorts and all noise."""
    evaluate_every: Natural = 1
    """The rounds between two scorings of the validation rows, or 0 for never."""
    evaluate_epochs: Several[Natural] = [1, 5]
    """The personalization epochs at which users are scored. The largest gives the kept models."""
    quorum: Share = 0.5
    """The share of a round's users who must succeed, or else the shared model stays as it was."""
    max_weight_ratio: Annotated[float, Field(ge=1)] | None = 1000.0
    """A user who weighs over this many times the round's median is left out. `None` is no limit."""
    min_nodes: Count | None = None
    """How many nodes to begin with. By default it is their `num-partitions`, or else 1."""
    wait: Positive = 600.0
    """The seconds to wait for those nodes."""
    refit: bool = False
    """Whether the kept models learn from validation rows too."""
    metrics: MetricNames | None = None
    """The metrics to compute; by default `accuracy` or `mse`. `personalize` returns the first."""
    aggregator: AnyAggregator = Aggregator()
    """How a round's updates become one: their weighted `mean`, or an aggregator of your own."""
    privacy: PrivacySettings = PrivacySettings()
    """The keys of an experiment's `privacy`, such as `{"epsilon": 4}`."""
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    """What the nodes tag their models with. By default it is random."""

    @model_validator(mode="after")
    def _check_aggregator(self) -> Self:
        check_aggregator(self.aggregator, self.privacy)
        return self

    def heaviest(self, weights: Iterable[float]) -> float:
        """The most that one of these users may weigh."""
        return (self.max_weight_ratio or math.inf) * max(median_low(weights), MIN_MEDIAN_WEIGHT)

    def has_quorum(self, succeeded: int, failed: int) -> bool:
        return succeeded >= max(self.quorum * (succeeded + failed), 1)
