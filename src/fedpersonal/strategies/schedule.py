"""The arguments that every strategy takes beside its method's settings."""

import math
import uuid
from collections.abc import Iterable
from statistics import median_low
from typing import Annotated

from pydantic import Field

from fedpersonal.aggregator import Aggregator, AnyAggregator
from fedpersonal.metrics import MetricNames
from fedpersonal.settings import Count, Natural, Positive, Settings, Several, Share

# Among smaller weights than this, no ratio is suspect.
MIN_MEDIAN_WEIGHT = 100


class Schedule(Settings):
    users_per_round: Count = 10
    seed: Natural = 0
    evaluate_every: Natural = 1
    evaluate_epochs: Several[Natural] = [1, 5]
    quorum: Share = 0.5
    max_weight_ratio: Annotated[float, Field(ge=1)] | None = 1000.0
    min_nodes: Count | None = None
    wait: Positive = 600.0
    refit: bool = False
    metrics: MetricNames | None = None
    aggregator: AnyAggregator = Aggregator()
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def heaviest(self, weights: Iterable[float]) -> float:
        """The most that one of these users may weigh."""
        return (self.max_weight_ratio or math.inf) * max(median_low(weights), MIN_MEDIAN_WEIGHT)

    def has_quorum(self, succeeded: int, failed: int) -> bool:
        return succeeded >= max(self.quorum * (succeeded + failed), 1)
