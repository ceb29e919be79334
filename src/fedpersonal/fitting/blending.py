"""A fit's candidates as one model for each user: the blend's rounds, and the models' files."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from flwr.serverapp import Grid
from torch import nn

from fedpersonal import protocol, records
from fedpersonal.config.experiment import Experiment, Trial
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.experiments.runner import open_trial
from fedpersonal.experiments.saved_models import restored
from fedpersonal.fitting.checksums import REMEDY
from fedpersonal.fitting.recipes import SHARED
from fedpersonal.frozen import Frozen
from fedpersonal.methods.base import Method
from fedpersonal.methods.blend.method import Blend
from fedpersonal.methods.blend.private import PrivateBlend
from fedpersonal.methods.exchange import Call
from fedpersonal.methods.mixed.method import Mixed
from fedpersonal.models.factory import BLEND
from fedpersonal.records import Manifest
from fedpersonal.storage import load_tensors, model_file, save_tensors
from fedpersonal.strategies.directory import in_batches
from fedpersonal.strategies.federation import GridFederation

USERS_AT_ONCE = 100
USUAL_METRICS = "log-loss", "mse"


class KeptModel(NamedTuple):
    """`shares` are by label, the largest first. `tensors` are those that are not everyone's."""

    user: str | None
    shares: dict[str, float]
    arguments: dict[str, Any]
    tensors: Tensors


def blend_file(folder: Path, seed: int) -> Path:
    return folder / records.CHECKPOINTS / f"blend-{seed}.safetensors"


class Blending:
    """Of one seed's trials, without those that failed."""

    def __init__(
        self, experiment: Experiment, seed: int, folder: Path, manifest: Manifest, grid: Grid
    ) -> None:
        self._folder, self._file = folder, blend_file(folder, seed)
        self.trials = [
            t for t in experiment.trials if t.seed == seed and not manifest.trials[t.number].error
        ]
        self._candidates = [
            open_trial(experiment, trial, folder, manifest.id, grid, candidate=True)
            for trial in self.trials
        ]
        first = self._candidates[0].rounds
        self._blend = _blend_of(self.trials, first.federation.metrics[0].name)
        schedule = first.strategy.schedule.model_copy(update={"run_id": f"{manifest.id}/{BLEND}"})
        self._federation = GridFederation(
            grid, first.federation.nodes.config, self._blend, schedule
        )
        self._federation.timeout = experiment.runtime.timeout
        self._schema = self._federation.schema.as_json()
        self.failed: dict[str, str] = {}

    def make_candidates(self, users: Sequence[str], only: Sequence[bool] | None = None) -> None:
        """Has the nodes make those that they lack, as after a restart or for new users."""
        for at, candidate in enumerate(self._candidates):
            if only is None or only[at]:
                candidate.make_candidates(users)
                self.failed |= candidate.findings.unsaved

    @cached_property
    def shared(self) -> Tensors:
        """What the blend has learned from all users, whose nodes must hold the candidates."""
        if not self._file.exists():
            save_tensors(self._file, self._blend.prepare(self._federation, {}), {})
        return load_tensors(self._file, REMEDY)[0]

    def models(
        self, users: Sequence[str], shares: Mapping[str, dict[str, float]] | None = None
    ) -> Iterator[KeptModel]:
        """Some may be given their `shares`. Users who get no model are in `failed`."""
        given = {
            user: {"shares": torch.tensor([own.get(t.method.label, 0.0) for t in self.trials])}
            for user, own in (shares or {}).items()
        }
        for batch in in_batches(users, USERS_AT_ONCE):
            calls = [Call(user, given.get(user)) for user in batch]
            results = self._federation.call(protocol.BLEND, calls, self.shared)
            for user, result in zip(batch, results, strict=True):
                if not result.error and result.tensors["shares"].any():
                    self.failed.pop(user, None)
                    yield self._kept(user, result.tensors, self._blend.spread, "width")
                elif result.error or user not in self.failed:
                    self.failed[user] = result.error or "no method could make its model"

    def module(self, model: KeptModel) -> nn.Module:
        tensors = self._common.tensors | model.tensors
        return restored(self._federation.schema, model.arguments, tensors)

    def saving(self, models: Iterable[KeptModel]) -> Iterator[KeptModel]:
        """The same models. Each file waits for the disk, so that is done beside the other work."""
        with ThreadPoolExecutor(1) as writer:
            waiting: deque[Future[None]] = deque()
            for model in models:
                waiting.append(writer.submit(self._save, model))
                yield model
                if len(waiting) > USERS_AT_ONCE:
                    waiting.popleft().result()
            for each in waiting:
                each.result()

    def _save(self, model: KeptModel) -> None:
        folder = self._folder / records.MODELS / records.SELECTED
        notes = {
            "network": model.arguments,
            "schema": self._schema,
            "method": {"label": next(iter(model.shares))},
            "shares": model.shares,
            "user": model.user,
        }
        self._common.save_with(folder / model_file(model.user), model.tensors, notes, folder)

    def save_shared(self) -> None:
        """The model for users who are not known. A network stays a plain one."""
        if (at := self._blend.shared) is None:
            return
        if self.trials[at].method.uses_network:
            folder, candidate = (
                self._folder / records.MODELS / records.SELECTED,
                self._candidates[at],
            )
            candidate.save_model(folder, None, candidate.shared, frozen_folder=folder)
            return
        own = {"shares": torch.eye(len(self.trials))[at], "overall": torch.ones(())}
        spread = at if isinstance(self.trials[at].method, Mixed) else None
        self._save(self._kept(None, own, spread, "shared width"))

    @cached_property
    def _common(self) -> Frozen:
        """All that is the same for every user, which is saved once."""
        tensors: Tensors = {}
        for trial, candidate in zip(self.trials, self._candidates, strict=True):
            tensors |= with_prefix(f"parts.{trial.number}.", candidate.common_tensors())
        return Frozen(tensors)

    def _kept(self, user: str | None, own: Tensors, spread: int | None, width: str) -> KeptModel:
        shares = own["shares"].tolist()
        used = [at for at, share in enumerate(shares) if share or at == spread]
        arguments = {
            "name": BLEND,
            "parts": {str(self.trials[at].number): self._candidates[at].arguments for at in used},
            "spread": None if spread is None else str(self.trials[spread].number),
        }
        calibration = {"sharpness": self.shared["sharpness"][used], "width": self.shared[width]}
        ranked = sorted((at for at in used if shares[at]), key=lambda at: -shares[at])
        by_label = {self.trials[at].method.label: shares[at] for at in ranked}
        return KeptModel(
            user, by_label, arguments, own | calibration | {"shares": own["shares"][used]}
        )


def _blend_of(trials: Sequence[Trial], metric: str) -> Blend:
    methods = [trial.method for trial in trials]

    def is_cautious(method: Method) -> bool:
        return method.shrinks or method.label == SHARED

    effects = {at: method.effects for at, method in enumerate(methods) if isinstance(method, Mixed)}
    kind: Callable[..., Blend] = Blend
    if trials[0].settings.privacy.epsilon:  # those that add to the shared model are usually best
        built = [
            at for at, method in enumerate(methods) if method.starts_from or is_cautious(method)
        ]
        kind = partial(PrivateBlend, usual=max(built, default=0))
    return kind(
        candidates=[trial.number for trial in trials],
        cautious=[at for at, method in enumerate(methods) if is_cautious(method)],
        shared=next((at for at, method in enumerate(methods) if method.label == SHARED), None),
        spread=max(effects, key=effects.__getitem__, default=None),
        metric=None if metric in USUAL_METRICS else metric,
    )
