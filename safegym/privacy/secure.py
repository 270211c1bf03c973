"""A sum of vectors that shows nothing of any one (Bonawitz et al., 2017). RESEARCH CODE, which nobody has reviewed.

It holds against a server and fewer than ``threshold`` parties that follow the protocol and pool what they see. Keys are
not signed, so a server that forges them learns everything.

Each party adds to its vector a mask of its own, and a mask for each other party that cancels in the sum. Beforehand it
deals out shares of the secrets behind both, so that the server can remove the masks that are left in the sum.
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
MOST = 2.0**20  #: Real numbers are clipped to this size, so that their sum fits into 64 bits.
_FIXED_POINT_UNIT = 2.0**32
_PRIME = 2**521 - 1  # Shares are numbers modulo this.
_SHARE_BYTES = 66
_SECRET_BYTES = 32
_NONCE_BYTES = 12


def to_ring(values: Array) -> Array:
    """Encode real numbers in fixed point, as integers modulo 2**64."""
    clipped = np.asarray(values, np.float64).clip(-MOST, MOST)
    return np.round(clipped * _FIXED_POINT_UNIT).astype(np.int64).view(np.uint64)


def from_ring(values: Array) -> Array:
    """Decode what ``to_ring`` gave, or a sum of such."""
    return values.view(np.int64) / _FIXED_POINT_UNIT


def split(secret: bytes, count: int, threshold: int) -> list[int]:
    """Return Shamir's shares of a secret for ``count`` parties. Fewer than ``threshold`` are uniformly random.

    Party i gets f(i + 1), where f is a random polynomial of degree ``threshold - 1`` and f(0) is the secret.
    """
    coefficients = [secrets.randbelow(_PRIME) for _ in range(threshold - 1)]
    shares = []
    for x in range(1, count + 1):
        value = 0
        for coefficient in coefficients:
            value = (value + coefficient) * x % _PRIME
        shares.append((value + int.from_bytes(secret)) % _PRIME)
    return shares


def join(shares: Mapping[int, int]) -> int:
    """Recover the secret f(0) from enough parties' shares, by Lagrange interpolation."""
    secret = 0
    for party, share in shares.items():
        numerator = 1
        denominator = 1
        for other in shares.keys() - {party}:
            numerator *= other + 1
            denominator *= other - party
        secret += share * numerator * pow(denominator, -1, _PRIME)
    return secret % _PRIME


def _mask(seed: bytes, size: int) -> Array:
    """Expand a seed into ``size`` random 64-bit numbers."""
    stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
    return np.frombuffer(stream.update(bytes(8 * size)), np.uint64)


def _shared_secret(private_key: X25519PrivateKey, public_key: bytes) -> bytes:
    """Derive the secret that the owners of two keys agree on by Diffie-Hellman."""
    agreed = private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    return HKDF(hashes.SHA256(), _SECRET_BYTES, None, b"safegym sum").derive(agreed)


def _pairwise_masks(party: int, key: X25519PrivateKey, public_keys: Mapping[int, bytes], size: int) -> Array:
    """Sum a party's masks with each other party. Of two parties, the first adds theirs and the second subtracts it."""
    total = np.zeros(size, np.uint64)
    for other in public_keys.keys() - {party}:
        mask = _mask(_shared_secret(key, public_keys[other]), size)
        total = total + mask if party < other else total - mask
    return total


class Party:
    """One party to one sum, which calls ``deal``, ``masked`` and ``reveal`` in that order.

    Attributes:
        masking_key: The public key from which its pairwise masks are derived.
        sealing_key: The public key that encrypts the shares which pass to and from it through the server.
    """

    def __init__(self, index: int, threshold: int) -> None:
        self._index = index
        self._threshold = threshold
        self._mask_seed = secrets.token_bytes(_SECRET_BYTES)
        self._private_masking_key = X25519PrivateKey.generate()
        self._private_sealing_key = X25519PrivateKey.generate()
        self.masking_key = self._private_masking_key.public_key().public_bytes_raw()
        self.sealing_key = self._private_sealing_key.public_key().public_bytes_raw()
        self._has_revealed = False

    def deal(self, sealing_keys: Sequence[bytes]) -> list[bytes]:
        """Return for each party, encrypted, a share of the private masking key and a share of the mask's seed."""
        self._ciphers = [ChaCha20Poly1305(_shared_secret(self._private_sealing_key, key)) for key in sealing_keys]
        key_shares = split(self._private_masking_key.private_bytes_raw(), len(sealing_keys), self._threshold)
        seed_shares = split(self._mask_seed, len(sealing_keys), self._threshold)
        nonce = self._index.to_bytes(_NONCE_BYTES)  # Two parties share a cipher, so each sends under its own index.
        return [
            cipher.encrypt(nonce, key_share.to_bytes(_SHARE_BYTES) + seed_share.to_bytes(_SHARE_BYTES), None)
            for cipher, key_share, seed_share in zip(self._ciphers, key_shares, seed_shares, strict=True)
        ]

    def masked(self, vector: Array, masking_keys: Mapping[int, bytes]) -> Array:
        """Return the vector with this party's own mask and its pairwise masks added."""
        self_mask = _mask(self._mask_seed, len(vector))
        pairwise = _pairwise_masks(self._index, self._private_masking_key, masking_keys, len(vector))
        return vector + self_mask + pairwise

    def reveal(self, sealed: Sequence[bytes], present: Collection[int]) -> list[int]:
        """Return a share of one secret of each party: its seed if it is present, and otherwise its masking key.

        With both secrets, a server could unmask a vector that only came late.

        Args:
            sealed: What each party dealt to this one.
            present: The parties whose vectors arrived.
        """
        if self._has_revealed or len(set(present)) < self._threshold:
            raise InputError("a party reveals its shares once, and only if the threshold of parties is present")
        self._has_revealed = True
        shares = []
        for sender, (cipher, message) in enumerate(zip(self._ciphers, sealed, strict=True)):
            opened = cipher.decrypt(sender.to_bytes(_NONCE_BYTES), message, None)
            key_share = opened[:_SHARE_BYTES]
            seed_share = opened[_SHARE_BYTES:]
            shares.append(int.from_bytes(seed_share if sender in present else key_share))
        return shares


def threshold_for(count: int, threshold: int | None) -> int:
    """Check how many of ``count`` parties must stay. It is at least a majority, and by default the least one."""
    if not 3 <= count <= MAX_PARTIES:
        raise InputError(f"a secure sum takes from 3 to {MAX_PARTIES} parties, not {count}")
    majority = count // 2 + 1
    if threshold is None:
        return majority
    return whole_number("the recovery threshold", threshold, majority, count)


def exchange(vectors: Sequence[Array | None], threshold: int) -> tuple[Array, list[Any]]:
    """Play the whole protocol.

    Args:
        vectors: Each party's uint64 vector, or ``None`` if it drops out after dealing its shares.
        threshold: How many parties must stay.

    Returns:
        The sum of the vectors that arrive, and every message that the parties sent to the server.
    """
    parties = [Party(index, threshold) for index in range(len(vectors))]
    masking_keys = {index: party.masking_key for index, party in enumerate(parties)}
    sealing_keys = [party.sealing_key for party in parties]
    dealt = [party.deal(sealing_keys) for party in parties]

    masked = {}
    for index, vector in enumerate(vectors):
        if vector is not None:
            masked[index] = parties[index].masked(vector, masking_keys)
    if len(masked) < threshold:
        raise InputError(f"recovery takes {threshold} parties, and there are {len(masked)} left")

    revealed = {}
    for holder in list(masked)[:threshold]:
        received = [messages[holder] for messages in dealt]
        revealed[holder] = parties[holder].reveal(received, masked)
    total = _unmasked_sum(masked, revealed, masking_keys)

    transcript: list[Any] = [*masked.values(), *masking_keys.values(), *sealing_keys]
    for messages in dealt:
        transcript.extend(messages)
    for shares in revealed.values():
        transcript.extend(share.to_bytes(_SHARE_BYTES) for share in shares)
    return total, transcript


def _unmasked_sum(
    masked: Mapping[int, Array], revealed: Mapping[int, list[int]], masking_keys: Mapping[int, bytes]
) -> Array:
    """Do the server's part: add up the masked vectors, and remove the masks that did not cancel."""
    total: Array = np.array(list(masked.values())).sum(axis=0, dtype=np.uint64)
    present_keys = {party: masking_keys[party] for party in masked}
    for party in masking_keys:
        secret = join({holder: shares[party] for holder, shares in revealed.items()}).to_bytes(_SECRET_BYTES)
        if party in masked:
            total -= _mask(secret, len(total))
        else:  # Add the masks that it would have sent, which cancel those of the others.
            total += _pairwise_masks(party, X25519PrivateKey.from_private_bytes(secret), present_keys, len(total))
    return total
