"""Work that several trials of a run share, such as a user's selector, is done once on a node."""

import hashlib
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedpersonal.core.network import Network
from fedpersonal.core.tensors import Tensors, cloned, packed_bytes
from fedpersonal.storage import as_bytes

# Trials go through the users in one order, so evicting the oldest would leave nothing to find.
CACHE_BYTES = 2**26


@dataclass
class _Cache:
    entries: dict[Hashable, tuple[Tensors, Tensor | None]] = field(default_factory=dict)
    size: int = 0


# It goes when the node's network does, which also stands for the schema and any frozen tensors.
_CACHES: WeakKeyDictionary[Network, _Cache] = WeakKeyDictionary()


def cached(
    network: Network,
    settings: Hashable,
    inputs: Iterable[Tensor],
    work: Callable[[], Tensors],
    draws: bool = True,
) -> Tensors:
    """`work()`, which must depend on nothing but the other arguments. No `settings`, no cache.

    If it `draws` from torch's global generator, that is left as the work would leave it.
    """
    if settings is None or not network.example.is_cpu:  # a GPU has a generator of its own
        return work()
    digest = hashlib.sha256()
    for tensor in (*inputs, *[torch.get_rng_state()] * draws):
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(as_bytes(tensor))
    cache, key = _CACHES.setdefault(network, _Cache()), (settings, digest.digest())
    if key in cache.entries:
        result, state = cache.entries[key]
        if state is not None:
            torch.set_rng_state(state)
        return cloned(result)
    result, state = work(), torch.get_rng_state() if draws else None
    size = packed_bytes(result) + (0 if state is None else state.nbytes)
    if cache.size + size <= CACHE_BYTES:
        cache.entries[key], cache.size = (cloned(result), state), cache.size + size
    return result
