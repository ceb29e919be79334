"""A Grid whose nodes are pinned to Ray actors."""

import pickle
import pkgutil
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from importlib import metadata
from typing import Any

import ray
import torch
from flwr.app import Message, UserConfig
from ray import cloudpickle
from ray.exceptions import GetTimeoutError, RayError

from fedpersonal.datasets.files import data_folder, keep_copy
from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.layout import Layout
from fedpersonal.runtime.workers import State, Worker, WorkerGrid

STARTING_SECONDS = 600


class RayWorker(Worker):
    def __init__(self, app: str, layout: Layout, files: bytes, config: UserConfig | None) -> None:
        super().__init__(pkgutil.resolve_name(app), layout.nodes, config)
        torch.set_num_threads(layout.threads)
        for name, content in pickle.loads(files).items():
            if not (data_folder() / name).exists():
                keep_copy(name, ray.get(content))

    def version(self) -> str:
        return metadata.version("fedpersonal")


class RayGrid(WorkerGrid):
    """Needs a running Ray. `app` is a ClientApp's import path, such as `package.module:app`.

    `files`, named from the data folder, go through Ray to each machine that lacks them.
    """

    def __init__(
        self, app: str, layout: Layout, files: Sequence[str] = (), config: UserConfig | None = None
    ) -> None:
        super().__init__(layout)
        self._files = {name: ray.put((data_folder() / name).read_bytes()) for name in files}
        needs = {"num_cpus": layout.threads, "num_gpus": layout.gpus_per_worker}
        actor: Any = ray.remote(RayWorker)
        # Wrapped, or Ray would fetch every file for every worker. This object keeps them alive.
        references = cloudpickle.dumps(self._files)  # type: ignore[no-untyped-call]
        spread = actor.options(scheduling_strategy="SPREAD", **needs)
        self._start = partial(spread.remote, app, layout, references, config)
        self._workers = [self._start() for _ in range(layout.workers)]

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

    def _submit(self, worker: Any, message: Message) -> Future[Any]:
        work: Future[Any] = worker.work.remote(message).future()
        return work

    def _restart(self, worker: Any, states: dict[int, State]) -> Any:
        ray.kill(worker)
        new = self._start()
        new.restore.remote(states)
        self._await([new], STARTING_SECONDS)
        return new
