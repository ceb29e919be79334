"""A Grid whose workers are forks of this process, and so start with all that it has imported."""

import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
from flwr.app import Message, UserConfig
from flwr.clientapp import ClientApp
from threadpoolctl import threadpool_limits

from fedpersonal.runtime.layout import Layout
from fedpersonal.runtime.signals import deferring_stops
from fedpersonal.runtime.workers import State, Worker, WorkerGrid

_PR_SET_PDEATHSIG = 1  # from prctl.h


class _Process:
    """A worker, and the thread here that hands it one message at a time."""

    def __init__(self, worker: Worker) -> None:
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        arguments = worker, theirs, os.getpid()
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with deferring_stops():
            self._process.start()
        theirs.close()
        self.thread = ThreadPoolExecutor(1)

    def work(self, message: Message) -> Any:
        # Not `send`, which would move tensors to shared memory.
        self._pipe.send_bytes(pickle.dumps(message))
        return pickle.loads(self._pipe.recv_bytes())

    def end(self) -> None:
        self._process.kill()
        self._process.join()
        self.thread.shutdown()
        self._pipe.close()


def _serve(worker: Worker, pipe: Connection, server: int) -> None:
    # Or a killed server would leave its workers, and with them the run folder's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The server hears these too, and ends its workers. It ends a daemon with SIGTERM.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A fork has none of its parent's threads, and OpenMP would wait for them forever.
    os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
    threadpool_limits(1)
    torch.set_num_threads(1)
    # Or each full collection would go through, and so copy, all that the server has imported.
    gc.freeze()
    while os.getppid() == server:
        pipe.send_bytes(pickle.dumps(worker.work(pickle.loads(pipe.recv_bytes()))))


class ProcessGrid(WorkerGrid):
    """For Linux, and for workers of one thread on the CPU."""

    def __init__(self, app: ClientApp, layout: Layout, config: UserConfig | None = None) -> None:
        super().__init__(layout)
        self._worker = partial(Worker, app, layout.nodes, config)
        self._workers = [_Process(self._worker()) for _ in range(layout.workers)]

    def close(self) -> None:
        for worker in self._workers:
            worker.end()

    def _submit(self, worker: _Process, message: Message) -> Future[Any]:
        return worker.thread.submit(worker.work, message)

    def _restart(self, worker: _Process, states: dict[int, State]) -> _Process:
        worker.end()
        (new := self._worker()).restore(states)
        return _Process(new)
