"""A Grid whose nodes are pinned to Ray actors."""

import pickle
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from importlib import metadata
from logging import getLogger
from typing import Any

import ray
import torch
from flwr.app import ConfigRecord, Message, MetricRecord
from flwr.common.constant import ErrorCode
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError

from fedpersonal.datasets.files import data_folder, keep_copy
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.grid import FIRST_NODE_ID, NodeHost, SimulatedGrid, error_reply
from fedpersonal.runtime.layout import Layout

STARTING_SECONDS = 600
# A message that has killed this many workers is given up.
MAX_DEATHS = 3

State = dict[str, Any]


class Worker(NodeHost):
    def __init__(self, app: str, layout: Layout, files: bytes) -> None:
        super().__init__(pkgutil.resolve_name(app), layout.nodes)
        torch.set_num_threads(layout.threads)
        for name, content in pickle.loads(files).items():
            if not (data_folder() / name).exists():
                keep_copy(name, ray.get(content))

    def restore(self, states: dict[int, State]) -> None:
        for node, state in states.items():
            self.context(node).state.update(state)

    def work(self, message: Message) -> tuple[Message, State]:
        """The reply, and each record of the node's state that is new, or None where one is gone."""
        state = self.context(message.metadata.dst_node_id).state
        before = dict(state)
        reply = self.answer(message)
        changes: State = dict.fromkeys(before.keys() - state.keys())
        for key, record in state.items():
            # Arrays are replaced, not changed in place. The small records may be either.
            if before.get(key) is not record or isinstance(record, ConfigRecord | MetricRecord):
                changes[key] = record
        return reply, changes

    def version(self) -> str:
        return metadata.version("fedpersonal")


class RayGrid(SimulatedGrid):
    """Needs a running Ray. `app` is a ClientApp's import path, such as `package.module:app`.

    `files`, named from the data folder, go through Ray to each machine that lacks them. The nodes'
    state is mirrored here, so a worker that dies or hangs can be replaced on any machine.
    """

    def __init__(self, app: str, layout: Layout, files: Sequence[str] = ()) -> None:
        super().__init__(layout.nodes)
        self._files = {name: ray.put((data_folder() / name).read_bytes()) for name in files}
        actor: Any = ray.remote(num_cpus=layout.threads, num_gpus=layout.gpus_per_worker)(Worker)
        # Wrapped, or Ray would fetch every file for every worker. This object keeps them alive.
        references = cloudpickle.dumps(self._files)  # type: ignore[no-untyped-call]
        spread = actor.options(scheduling_strategy="SPREAD")
        self._start = partial(spread.remote, app, layout, references)
        self._workers = [self._start() for _ in range(layout.workers)]
        self._states: dict[int, State] = defaultdict(dict)
        self._sent_to: dict[str, Any] = {}
        self._deaths = Counter[str]()

    def await_workers(self, timeout: float = STARTING_SECONDS) -> None:
        self._await(self._workers, timeout)

    def _await(self, workers: list[Any], timeout: float) -> None:
        ours = metadata.version("fedpersonal")
        try:
            versions = ray.get([w.version.remote() for w in workers], timeout=timeout)
        except GetTimeoutError:
            raise RunFailedError(
                f"Ray found no room for {len(self._workers)} workers in {timeout:g} s; "
                "lower runtime.workers or runtime.threads"
            ) from None
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise RunFailedError(
                f"a worker failed to start ({cause}); each machine needs fedpersonal {ours}"
            ) from None
        for version in set(versions) - {ours}:
            raise RunFailedError(f"a worker has fedpersonal {version}; install {ours} there")

    def deliver(self, message: Message) -> Future[Any]:
        worker = self._workers[self._place(message.metadata.dst_node_id)]
        self._sent_to[message.metadata.message_id] = worker
        work: Future[Any] = worker.work.remote(message).future()
        return work

    def finish(self, message: Message, work: Future[Any]) -> Message | Future[Any]:
        node, message_id = message.metadata.dst_node_id, message.metadata.message_id
        worker = self._sent_to.pop(message_id)
        if error := work.exception():
            # Only the first of its messages is to blame; the others were waiting their turn.
            self._deaths[message_id] += self._replace(worker, "died")
            if self._deaths[message_id] < MAX_DEATHS:
                return self.deliver(message)
            return error_reply(message, ErrorCode.CLIENT_APP_CRASHED, error)
        result: tuple[Message, State] = work.result()
        reply, changes = result
        self._states[node] = {
            k: v for k, v in (self._states[node] | changes).items() if v is not None
        }
        return reply

    def abandon(self, messages: list[Message]) -> None:
        for message in messages:
            self._replace(self._sent_to.pop(message.metadata.message_id), "missed the deadline")

    def _replace(self, worker: Any, why: str) -> bool:
        """False if that has been done already."""
        place = next((at for at, each in enumerate(self._workers) if each is worker), None)
        if place is None:
            return False
        getLogger("fedpersonal").warning("Ray worker %s %s, and is replaced", place, why)
        ray.kill(worker)
        new = self._workers[place] = self._start()
        new.restore.remote(
            {n: state for n, state in self._states.items() if self._place(n) == place}
        )
        self._await([new], STARTING_SECONDS)
        return True

    def _place(self, node: int) -> int:
        return (node - FIRST_NODE_ID) % len(self._workers)
