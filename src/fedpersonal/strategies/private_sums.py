"""The server's side of a method's private sums: paying for each, its noise, and keeping it."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fedpersonal.core.tensors import Tensors
from fedpersonal.errors import BadMessageError, RunFailedError
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.budget import Budget
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.sums import SIZE, SUM
from fedpersonal.storage import file_name, load_tensors, save_tensors

REMEDY = "new noise on it would pass the budget, so restore it, or run in a new folder"


class NoisySums:
    """All `steps` are charged when it is made. `ask` gives the nodes' total.

    Each noisy sum is kept in the `folder`, so a run that was cut off gets the same one again.
    """

    def __init__(
        self,
        budget: Budget,
        task: str,
        share: float,
        steps: int,
        seed: int,
        nodes: int,
        ask: Callable[[Tensors, Gaussian], Tensors],
        folder: Path | None,
    ) -> None:
        privacy, self._step = budget.settings, 0
        self._budget, self._task, self._seed = budget, task, seed
        self._ask, self._folder, self._at_nodes = ask, folder, not privacy.trusts_server
        where = "nodes" if self._at_nodes else "server"
        self._release = budget.plan(task, share, steps=steps, noised_by=where)  # type: ignore[arg-type]
        copies = nodes if self._at_nodes else 1.0
        if privacy.secure_sums:  # it needs every node, so all honest ones share the noise
            copies /= max(nodes - (privacy.colluders or 0), 1)
        self.deviation = self._release.noise_multiplier * math.sqrt(copies)

    def next(self, shared: Tensors, size: int) -> Tensor:
        self._step += 1
        path = self._folder and self._folder / f"{file_name(self._step, self._task)}.safetensors"
        if path and path.exists():
            self._budget.spend(self._release, self._step)
            return load_tensors(path, REMEDY)[0][SUM]
        if self._at_nodes and not self._budget.simulated:
            # It can be seen once it is asked for. Asked again, a real node repeats its answer.
            in_flight = self._step == self._release.begun and not self._budget.settings.secure_sums
            self._spend(or_else=in_flight)
            total = self._total(shared, size)
        else:
            total = self._total(shared, size)
            if self._step <= self._release.begun:
                self._spend()
        if path:
            save_tensors(path, {SUM: total}, {})
        self._budget.spend(self._release, self._step)
        return total

    def _spend(self, or_else: bool = False) -> None:
        if not (self._budget.spend(self._release, self._step) or or_else):
            raise RunFailedError(f"sum {self._step} of `{self._release.what}` is lost; {REMEDY}")

    def _total(self, shared: Tensors, size: int) -> Tensor:
        seed = self._budget.seed(self._seed, self._task, self._step)
        keys = {"noise_multiplier": self._release.noise_multiplier, "clip_norm": 1.0, "seed": seed}
        gaussian = Gaussian.parse(keys | {"node_variance": float(self._at_nodes)})
        total = self._ask(shared | {SIZE: torch.tensor(size)}, gaussian)
        if SUM not in total or total[SUM].shape != (size,):
            raise BadMessageError("a node's sum is not the one that was asked for")
        if not self._at_nodes:
            total = Noise(seed).added(total, gaussian.deviation)
        return total[SUM].float().double().cpu()
