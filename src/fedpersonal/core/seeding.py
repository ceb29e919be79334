"""Every random draw is seeded from what it is for, never from what was drawn before."""

import hashlib
import json
from collections.abc import Iterable, Sequence

import numpy as np


def derive_seed(seed: int, purpose: str, *keys: int | str) -> int:
    """A 63-bit seed that is the same in every process, for instance per round and user."""
    return _hashed(json.dumps([seed, purpose, *keys]))


def derive_seeds(seed: int, purpose: str, keys: Sequence[int], users: Iterable[str]) -> list[int]:
    """`derive_seed` with each user as a last key. What they have in common is encoded once."""
    start = json.dumps([seed, purpose, *keys])[:-1]
    return [_hashed(f"{start}, {json.dumps(user)}]") for user in users]


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def chance(seed: int, purpose: str, *keys: int | str) -> float:
    """Uniform from 0 up to 1."""
    return derive_seed(seed, purpose, *keys) / 2**63


def sample_cohort(users: Sequence[str], size: int, seed: int, server_round: int) -> list[str]:
    random = np.random.default_rng(derive_seed(seed, "cohort", server_round))
    chosen = random.choice(len(users), min(size, len(users)), replace=False)
    return [users[position] for position in sorted(chosen.tolist())]
