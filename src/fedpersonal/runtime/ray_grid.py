"""A Grid whose nodes are pinned to Ray actors."""

import pickle
import pkgutil
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import metadata
from typing import Any

import ray
import torch
from flwr.app import Message
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError

from fedpersonal.datasets.files import data_folder, keep_copy
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.grid import FIRST_NODE_ID, NodeHost, SimulatedGrid
from fedpersonal.runtime.layout import Layout


class Worker(NodeHost):
    def __init__(self, app: str, layout: Layout, files: bytes) -> None:
        super().__init__(pkgutil.resolve_name(app), layout.nodes)
        torch.set_num_threads(layout.threads)
        for name, content in pickle.loads(files).items():
            if not (data_folder() / name).exists():
                keep_copy(name, ray.get(content))

    def version(self) -> str:
        return metadata.version("fedpersonal")


class RayGrid(SimulatedGrid):
    """Needs a running Ray. `app` is a ClientApp's import path, such as `package.module:app`.

    `files`, named from the data folder, go through Ray to each machine that lacks them.
    """

    def __init__(self, app: str, layout: Layout, files: Sequence[str] = ()) -> None:
        super().__init__(layout.nodes)
        self._files = {name: ray.put((data_folder() / name).read_bytes()) for name in files}
        actor: Any = ray.remote(num_cpus=layout.threads, num_gpus=layout.gpus_per_worker)(Worker)
        # A worker that dies is replaced, and its message is handled again.
        actor = actor.options(max_restarts=-1, max_task_retries=1, scheduling_strategy="SPREAD")
        # Wrapped, or Ray warns that a restart may not find them. This object keeps them alive.
        references = cloudpickle.dumps(self._files)  # type: ignore[no-untyped-call]
        self._workers = [actor.remote(app, layout, references) for _ in range(layout.workers)]

    def await_workers(self, timeout: float) -> None:
        ours = metadata.version("fedpersonal")
        try:
            versions = ray.get([w.version.remote() for w in self._workers], timeout=timeout)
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

    def deliver(self, message: Message) -> Future[Message]:
        worker = self._workers[(message.metadata.dst_node_id - FIRST_NODE_ID) % len(self._workers)]
        reply: Future[Message] = worker.answer.remote(message).future()
        return reply
