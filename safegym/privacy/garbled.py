"""Yao's garbled circuit for one comparison. RESEARCH CODE, which nobody has reviewed.

It holds against a party that follows the protocol. XOR gates are free, and an AND gate is a table of four rows.
"""

import hashlib
import secrets
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

BITS = 48
_CURVE = ec.SECP256R1()


def _hash(*parts: int | bytes) -> int:
    return int.from_bytes(
        hashlib.sha256(b"".join(one if isinstance(one, bytes) else one.to_bytes(16) for one in parts)).digest()[:16]
    )


def _bits(number: int) -> list[int]:
    return [number >> at & 1 for at in range(BITS)]


def _point(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def _pad(own: ec.EllipticCurvePrivateKey, other: bytes, wire: int) -> int:
    return _hash(own.exchange(ec.ECDH(), ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, other)), wire)


def _keyless_point() -> bytes:
    """As random as a public key, but nobody knows a private one for it."""
    while True:
        try:
            ec.EllipticCurvePublicKey.from_encoded_point(
                _CURVE, point := bytes([2 + secrets.randbits(1)]) + secrets.token_bytes(32)
            )
            return point
        except ValueError:
            pass


class Circuit(NamedTuple):
    """All that the garbler sends."""

    carry: int  #: The label of a carry of 0.
    own: list[int]  #: The labels of the garbler's bits.
    key: bytes
    offered: list[tuple[int, int]]  #: Both labels of each of the evaluator's bits, each under one of its two keys.
    tables: list[list[int]]
    colour: int  #: The last bit of the output's label for 0.


class Evaluator:
    """Learns one label for each of its bits by oblivious transfer: of two keys that it sends, it can use only one."""

    def __init__(self, number: int) -> None:
        self._bits, self._keys = _bits(number), [ec.generate_private_key(_CURVE) for _ in range(BITS)]
        pairs = ((_point(key), _keyless_point()) for key in self._keys)
        self.request = [pair[::-1] if bit else pair for pair, bit in zip(pairs, self._bits, strict=True)]

    def exceeds(self, circuit: Circuit) -> bool:
        """Whether its number is greater than the garbler's."""
        carry = circuit.carry
        for wire, (bit, key) in enumerate(zip(self._bits, self._keys, strict=True)):
            label = circuit.offered[wire][bit] ^ _pad(key, circuit.key, wire)
            a, b = label ^ carry, circuit.own[wire] ^ carry
            carry = label ^ circuit.tables[wire][2 * (a & 1) + (b & 1)] ^ _hash(a, b, wire)
        return bool(carry & 1 ^ circuit.colour)


def garble(number: int, request: list[tuple[bytes, bytes]]) -> Circuit:
    """From the lowest bit up, ``carry = x ^ ((x ^ carry) & (y ^ carry))`` is whether ``x > y`` so far."""
    offset, key = secrets.randbits(128) | 1, ec.generate_private_key(_CURVE)
    first = carry = secrets.randbits(128)
    own, offered, tables = [], [], []
    for wire, (bit, points) in enumerate(zip(_bits(number), request, strict=True)):
        x, y, out, table = secrets.randbits(128), secrets.randbits(128), secrets.randbits(128), [0] * 4
        own.append(y ^ bit * offset)
        offered.append((x ^ _pad(key, points[0], wire), x ^ offset ^ _pad(key, points[1], wire)))
        for left, right in ((0, 0), (0, 1), (1, 0), (1, 1)):
            a, b = x ^ carry ^ left * offset, y ^ carry ^ right * offset
            table[2 * (a & 1) + (b & 1)] = _hash(a, b, wire) ^ out ^ (left & right) * offset
        tables.append(table)
        carry = x ^ out
    return Circuit(first, own, _point(key), offered, tables, carry & 1)
