"""Every random draw is seeded from what it is for, never from what was drawn before."""

import hashlib
import json


def derive_seed(seed: int, purpose: str, *keys: int | str) -> int:
    """A 63-bit seed that is the same in every process, for instance per round and user."""
    digest = hashlib.sha256(json.dumps([seed, purpose, *keys]).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def chance(seed: int, purpose: str, *keys: int | str) -> float:
    """Uniform from 0 up to 1."""
    return derive_seed(seed, purpose, *keys) / 2**63
