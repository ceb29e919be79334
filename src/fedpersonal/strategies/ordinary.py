"""Rounds with ordinary Flower clients, which know only plain `train` and `evaluate` messages."""

import math
import time
from collections.abc import Iterable, Iterator
from logging import getLogger

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadMessageError, RunFailedError
from fedpersonal.methods.exchange import Result
from fedpersonal.strategies.dispatch import Answers
from fedpersonal.strategies.registration import POLL_SECONDS
from fedpersonal.strategies.schedule import Schedule
from fedpersonal.strategies.validation import TOO_HEAVY, Update, failures

EXAMPLES = "num-examples"
DEFAULT_MIN_NODES = 2  # as in Flower's own FedAvg


def connected(grid: Grid, schedule: Schedule, needed: int = 0) -> list[str]:
    fewest = max(schedule.min_nodes or DEFAULT_MIN_NODES, needed)
    deadline = time.monotonic() + schedule.wait
    while len(nodes := sorted(grid.get_node_ids())) < fewest:
        if time.monotonic() > deadline:
            raise RunFailedError(
                f"only {len(nodes)} of {fewest} nodes connected within {schedule.wait:g} s"
            )
        time.sleep(POLL_SECONDS)
    return [str(node) for node in nodes]


class OrdinaryDispatch:
    """Each node counts as one user, named by the node's id."""

    def __init__(
        self,
        kind: str,
        server_round: int,
        nodes: list[str],
        arrays: ArrayRecord,
        config: ConfigRecord,
    ) -> None:
        keys = ConfigRecord({**config, "server-round": server_round})
        content = RecordDict({"arrays": arrays, "config": keys})
        self._sent = {
            int(n): Message(content, int(n), kind, group_id=str(server_round)) for n in nodes
        }
        self.messages = list(self._sent.values())
        self.results: dict[str, Result] = {}
        self._metrics: dict[str, MetricRecord] = {}

    def updates(self, replies: Iterable[Message], current: Tensors, equally: bool) -> list[Update]:
        found = []
        for node, content, examples in self._opened(replies):
            try:
                with protocol.reading():
                    (arrays,) = content.array_records.values()
                    tensors = protocol.unpack(arrays)
            except BadMessageError as error:
                self.results[node] = Result(error=str(error))
                continue
            for name, tensor in tensors.items():
                if name in current and tensor.is_floating_point():
                    finite = tensor.isfinite().all()  # casting to an integer would hide a NaN
                    tensors[name] = tensor.to(current[name].dtype) if finite else tensor
            self.results[node] = Result(weight=1 if equally else examples)
            found.append(Update([node], tensors))
        return found

    def scores(
        self, server_round: int, replies: Iterable[Message], schedule: Schedule
    ) -> MetricRecord | None:
        weights = {node: examples for node, _, examples in self._opened(replies)}
        most = schedule.heaviest(weights.values()) if weights else 0
        nodes = [node for node, weight in weights.items() if weight <= most]
        self.results |= dict.fromkeys(sorted(weights.keys() - nodes), Result(error=TOO_HEAVY))
        for node, reason in failures(self.results).items():
            getLogger("fedpersonal").warning(
                "Round %s: no score from %s: %s", server_round, node, reason
            )
        enough = schedule.has_quorum(len(nodes), len(failures(self.results)))
        return (self.mean_metrics(nodes) or None) if enough else None

    def mean_metrics(self, nodes: Iterable[str]) -> MetricRecord:
        """The clients' own figures, weighted by their examples."""
        sums: dict[str, tuple[float, float]] = {}
        for metrics in map(self._metrics.__getitem__, nodes):
            examples = _examples(metrics)
            for key, value in metrics.items():
                if key != EXAMPLES and not isinstance(value, list) and math.isfinite(value):
                    total, weight = sums.get(key, (0.0, 0.0))
                    sums[key] = total + examples * value, weight + examples
        return MetricRecord({key: total / weight for key, (total, weight) in sums.items()})

    def _opened(self, replies: Iterable[Message]) -> Iterator[tuple[str, RecordDict, float]]:
        for number in (answers := Answers(self._sent, replies)):
            node = str(number)
            try:
                protocol.check_size(answer := answers.content(number))
                metrics = next(iter(answer.metric_records.values()), MetricRecord())
                examples = _examples(metrics)
            except BadMessageError as error:
                self.results[node] = Result(error=str(error))
                continue
            if examples:
                self._metrics[node] = metrics
                yield node, answer, examples
            else:
                self.results[node] = Result(note="it has no examples")


def _examples(metrics: MetricRecord) -> float:
    value = metrics.get(EXAMPLES)
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise BadMessageError(f"its `{EXAMPLES}` is {value!r:.40}, not a number from 0 up")
    return value
