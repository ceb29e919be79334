"""The libraries' primitives, as the protocol uses them. Every secret is a seed of 128 bits."""

import secrets
from collections.abc import Mapping

from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedpersonal.secure_sums.ring import Vector, from_bytes, negated

SEED_BYTES, KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 16, 32, 12, 16
SEALED_BYTES = _NONCE_BYTES + 2 * SEED_BYTES + _TAG_BYTES


def new_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def public_key(seed: bytes) -> bytes:
    return _private_key(seed).public_key().public_bytes_raw()


def own_mask(seed: bytes, like: Vector) -> Vector:
    stream = Cipher(algorithms.AES(_derived(seed, "mask")), modes.CTR(bytes(16))).encryptor()
    return from_bytes(stream.update(bytes(like.nbytes)), len(like))


def pair_mask(seed: bytes, other_key: bytes, comes_first: bool, like: Vector) -> Vector:
    """It cancels against that of the other node of the pair."""
    mask = own_mask(_agreed(seed, other_key), like)
    return mask if comes_first else negated(mask)


def seal(seed: bytes, other_key: bytes, text: bytes) -> bytes:
    """For the owner of `other_key` alone, who can also tell that it is the addressee."""
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + _cipher(seed, other_key).encrypt(nonce, text, other_key)


def unseal(seed: bytes, other_key: bytes, sealed: bytes) -> bytes:
    nonce, text = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
    return _cipher(seed, other_key).decrypt(nonce, text, public_key(seed))


def split(seed: bytes, threshold: int, count: int) -> list[bytes]:
    return [share for _, share in Shamir.split(threshold, count, seed, ssss=False)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """`shares` are by their places in what `split` returned."""
    return Shamir.combine([(place + 1, share) for place, share in shares.items()], ssss=False)


def _derived(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, None, f"fedpersonal sums 1 {purpose}".encode()).derive(secret)


def _private_key(seed: bytes) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(_derived(seed, "private key"))


def _agreed(seed: bytes, other_key: bytes) -> bytes:
    return _private_key(seed).exchange(X25519PublicKey.from_public_bytes(other_key))


def _cipher(seed: bytes, other_key: bytes) -> AESGCM:
    return AESGCM(_derived(_agreed(seed, other_key), "shares"))
