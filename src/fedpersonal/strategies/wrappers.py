"""Finding the Flower privacy wrapper that a strategy runs in, and correcting its arithmetic.

This is the only file that knows the wrappers' private methods.
"""

import inspect
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from flwr.app import ArrayRecord, Message
from flwr.serverapp.strategy.dp_adaptive_clipping import DifferentialPrivacyAdaptiveBase
from flwr.serverapp.strategy.dp_fixed_clipping import DifferentialPrivacyFixedClippingBase

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors, check_like, descend, norm
from fedpersonal.errors import BadMessageError
from fedpersonal.privacy.noise import Noise

_WRAPPERS = DifferentialPrivacyFixedClippingBase, DifferentialPrivacyAdaptiveBase


class Clipping:
    """One round of a wrapper, whose noise hides one of `users` equal updates of at most `norm`.

    Until the round ends it replaces some methods of the wrapper object. A subclass's own
    `aggregate_train` still runs. The replies that the wrapper cannot clip are `passed_over`.
    """

    def __init__(self, wrapper: Any, arrays: Tensors) -> None:
        self.users, self.norm = wrapper.num_sampled_clients, wrapper.clipping_norm
        self.passed_over: list[Message] = []
        self._wrapper, self._arrays = wrapper, arrays
        self.noise_only(arrays, {})
        self._replaced = {
            "aggregate_train": self._aggregate,
            "_add_noise_to_aggregated_arrays": self._noised,
            "_noisy_fraction": self._noisy_fraction,
            "_geometric_update": self._adapt,
        }
        vars(wrapper).update(self._replaced)

    @classmethod
    def of_caller(cls, arrays: Tensors) -> "Clipping | None":
        """A wrapper passes its strategy nothing of its own, so it is looked for among callers."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "configure_train" and isinstance(
                wrapper := frame.f_locals.get("self"), _WRAPPERS
            ):
                return cls(wrapper, arrays)
        return None

    def noise_only(self, names: Collection[str], aliases: Mapping[str, str]) -> None:
        """No user may move the other arrays. A tied tensor gets one noise under all its names."""
        self._names, self._aliases = names, aliases

    def _aggregate(self, server_round: int, replies: Iterable[Message]) -> Any:
        clippable: list[Message] = []
        for reply in replies:
            (clippable if self._prepare(reply) else self.passed_over).append(reply)
        try:
            return type(self._wrapper).aggregate_train(self._wrapper, server_round, clippable)
        finally:
            for name in self._replaced:
                del vars(self._wrapper)[name]

    def _prepare(self, reply: Message) -> bool:
        """Flower voids a round for one error, pairs arrays by place and divides by their norm."""
        with suppress(BadMessageError), protocol.reading():
            ((key, record),) = reply.content.array_records.items()
            sent = protocol.unpack(record)
            cast = {
                n: t.to(self._arrays[n]) if t.is_floating_point() else t for n, t in sent.items()
            }
            check_like(cast, self._arrays)
            reply.content[key] = ArrayRecord({name: cast[name] for name in self._arrays})
            return 0 < float(norm(descend(cast, self._arrays, 1))) < math.inf
        return False

    def _noised(self, mean: ArrayRecord) -> ArrayRecord:
        """By the norm that clipped. An adaptive wrapper has already moved on to the next."""
        deviation = self._wrapper.noise_multiplier * self.norm / self.users
        arrays = dict(mean.to_torch_state_dict())
        arrays |= Noise().added({name: arrays[name] for name in self._names}, deviation)
        return ArrayRecord({name: arrays[self._aliases.get(name, name)] for name in arrays})

    def _noisy_fraction(self, clipped: int, replies: int) -> float:
        """Each reply counts +1/2 or -1/2, as the noise of Andrew et al. (2021) assumes."""
        votes = {"votes": torch.tensor(clipped - replies / 2)}
        noisy = Noise().added(votes, self._wrapper.clipped_count_stddev)["votes"]
        return 0.5 + float(noisy) / int(self.users)

    def _adapt(self, clipped: float) -> None:
        """The norm grows if too many updates were clipped. Flower's own rule shrinks it."""
        wrapper = self._wrapper
        excess = clipped - wrapper.target_clipped_quantile
        wrapper.clipping_norm *= math.exp(wrapper.clip_norm_lr * excess)
