"""A sum of vectors that shows nothing of any one (Bonawitz et al., 2017). RESEARCH CODE, which nobody has reviewed.

It holds against a server and fewer than ``threshold`` parties that follow the protocol and pool what they see. Keys are
not signed, so a server that forges them learns everything.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from safegym.core.errors import InputError
from safegym.core.options import whole_number
from safegym.core.types import Array

MAX_PARTIES = 200
_PRIME, _SHARE_BYTES = 2**521 - 1, 66
_UNIT, MOST = 2.0**32, 2.0**20  # Of numbers in the ring of 2**64.


def to_ring(values: Array) -> Array:
    return np.round(np.asarray(values, np.float64).clip(-MOST, MOST) * _UNIT).astype(np.int64).view(np.uint64)


def from_ring(values: Array) -> Array:
    return values.view(np.int64) / _UNIT


def split(secret: bytes, count: int, threshold: int) -> list[int]:
    """Shamir's shares, for the parties from 0. Fewer than ``threshold`` are uniformly random."""
    terms, shares = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)], []
    for x in range(1, count + 1):
        value = 0
        for term in terms:
            value = (value + term) * x % _PRIME
        shares.append((value + int.from_bytes(secret)) % _PRIME)
    return shares


def join(shares: Mapping[int, int]) -> int:
    total = 0
    for party, share in shares.items():
        above = below = 1
        for other in shares.keys() - {party}:
            above, below = above * (other + 1), below * (other - party)
        total += share * above * pow(below, -1, _PRIME)
    return total % _PRIME


def _mask(seed: bytes, size: int) -> Array:
    return np.frombuffer(
        Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor().update(bytes(8 * size)), np.uint64
    )


def _agreed(own: X25519PrivateKey, other: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, b"safegym sum").derive(
        own.exchange(X25519PublicKey.from_public_bytes(other))
    )


def _pairwise(party: int, key: X25519PrivateKey, others: Mapping[int, bytes], size: int) -> Array:
    """Of two parties, the first adds their mask and the second subtracts it."""
    total = np.zeros(size, np.uint64)
    for other in others.keys() - {party}:
        mask = _mask(_agreed(key, others[other]), size)
        total = total + mask if party < other else total - mask
    return total


class Party:
    """Its keys serve for one sum."""

    def __init__(self, index: int, threshold: int) -> None:
        self._index, self._threshold, self._seed = index, threshold, secrets.token_bytes(32)
        self._masking, self._sealing = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self.masking_key, self.sealing_key = (
            one.public_key().public_bytes_raw() for one in (self._masking, self._sealing)
        )
        self._answered = False

    def deal(self, sealing_keys: Sequence[bytes]) -> list[bytes]:
        """For each party, sealed, a share of its key and one of the seed of its own mask."""
        self._ciphers = [ChaCha20Poly1305(_agreed(self._sealing, key)) for key in sealing_keys]
        kinds = (
            split(one, len(sealing_keys), self._threshold) for one in (self._masking.private_bytes_raw(), self._seed)
        )
        return [
            cipher.encrypt(self._index.to_bytes(12), key.to_bytes(_SHARE_BYTES) + seed.to_bytes(_SHARE_BYTES), None)
            for cipher, key, seed in zip(self._ciphers, *kinds, strict=True)
        ]

    def masked(self, vector: Array, masking_keys: Mapping[int, bytes]) -> Array:
        return (
            vector + _mask(self._seed, len(vector)) + _pairwise(self._index, self._masking, masking_keys, len(vector))
        )

    def reveal(self, sealed: Sequence[bytes], present: Collection[int]) -> list[int]:
        """For each party its share of one secret: with both, a server could unmask a vector that only came late."""
        if self._answered or len({*present}) < self._threshold:
            raise InputError("a party reveals its shares once, and only if the threshold of parties is present")
        self._answered = True
        opened = (
            cipher.decrypt(at.to_bytes(12), one, None)
            for at, (cipher, one) in enumerate(zip(self._ciphers, sealed, strict=True))
        )
        return [
            int.from_bytes(one[_SHARE_BYTES:] if at in present else one[:_SHARE_BYTES]) for at, one in enumerate(opened)
        ]


def threshold_for(count: int, threshold: int | None) -> int:
    """By default the least majority."""
    if not 3 <= count <= MAX_PARTIES:
        raise InputError(f"a secure sum takes from 3 to {MAX_PARTIES} parties, not {count}")
    return (
        count // 2 + 1
        if threshold is None
        else whole_number("the recovery threshold", threshold, count // 2 + 1, count)
    )


def exchange(vectors: Sequence[Array | None], threshold: int) -> tuple[Array, list[Any]]:
    """The sum of those that arrive, and all that the parties sent to the server."""
    parties = [Party(at, threshold) for at in range(len(vectors))]
    masking, sealing = {at: one.masking_key for at, one in enumerate(parties)}, [one.sealing_key for one in parties]
    dealt = [one.deal(sealing) for one in parties]
    masked = {at: parties[at].masked(own, masking) for at, own in enumerate(vectors) if own is not None}
    if len(masked) < threshold:
        raise InputError(f"recovery takes {threshold} parties, and there are {len(masked)} left")
    shares = {at: parties[at].reveal([own[at] for own in dealt], masked) for at in [*masked][:threshold]}
    total: Array = np.array([*masked.values()]).sum(axis=0, dtype=np.uint64)
    for at in range(len(parties)):
        secret = join({holder: own[at] for holder, own in shares.items()}).to_bytes(32)
        if at in masked:
            total -= _mask(secret, len(total))
        else:
            total += _pairwise(
                at, X25519PrivateKey.from_private_bytes(secret), {one: masking[one] for one in masked}, len(total)
            )
    revealed = (share.to_bytes(_SHARE_BYTES) for own in shares.values() for share in own)
    return total, [*masked.values(), *masking.values(), *sealing, *(one for own in dealt for one in own), *revealed]
