"""A Grid whose nodes are pinned to Ray actors."""

import pkgutil
from concurrent.futures import Future
from typing import Any

import ray
import torch
from flwr.app import Message

from fedpersonal.runtime.grid import FIRST_NODE_ID, NodeHost, SimulatedGrid
from fedpersonal.runtime.layout import Layout


class Worker(NodeHost):
    def __init__(self, app: str, layout: Layout) -> None:
        torch.set_num_threads(layout.threads)
        super().__init__(pkgutil.resolve_name(app), layout.nodes)


class RayGrid(SimulatedGrid):
    """Needs a running Ray. `app` is a ClientApp's import path, such as `package.module:app`."""

    def __init__(self, app: str, layout: Layout) -> None:
        super().__init__(layout.nodes)
        actor: Any = ray.remote(num_cpus=layout.threads, num_gpus=layout.gpus_per_worker)(Worker)
        # A worker that dies is replaced, and its message is handled again.
        actor = actor.options(max_restarts=-1, max_task_retries=1)
        self._workers = [actor.remote(app, layout) for _ in range(layout.workers)]

    def deliver(self, message: Message) -> Future[Message]:
        worker = self._workers[(message.metadata.dst_node_id - FIRST_NODE_ID) % len(self._workers)]
        reply: Future[Message] = worker.answer.remote(message).future()
        return reply
