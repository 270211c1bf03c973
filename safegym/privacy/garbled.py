"""Yao's garbled circuit for one comparison. RESEARCH CODE, which nobody has reviewed.

It holds against a party that follows the protocol. XOR gates are free, and an AND gate is a table of four rows.

Each wire has a random 128-bit label for 0, and its label for 1 is that XOR a secret offset. The offset is odd, so the
two differ in their last bit, which picks a table's row without showing what the label means.
"""

import hashlib
import secrets
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

BITS = 48  #: The width of the numbers that are compared.
_LABEL_BITS = 128
_LABEL_BYTES = _LABEL_BITS // 8
_CURVE = ec.SECP256R1()


def _hash(*parts: int | bytes) -> int:
    """Hash labels, wire numbers and shared secrets to the size of a label."""
    message = b"".join(part if isinstance(part, bytes) else part.to_bytes(_LABEL_BYTES) for part in parts)
    return int.from_bytes(hashlib.sha256(message).digest()[:_LABEL_BYTES])


def _bits(number: int) -> list[int]:
    """Return a number's bits, the lowest first."""
    return [(number >> position) & 1 for position in range(BITS)]


def _table_row(left_label: int, right_label: int) -> int:
    return 2 * (left_label & 1) + (right_label & 1)


def _public_point(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def _pad(private_key: ec.EllipticCurvePrivateKey, public_point: bytes, wire: int) -> int:
    """Return a one-time pad for a wire's label, which the owners of the two keys agree on by Diffie-Hellman."""
    public_key = ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, public_point)
    return _hash(private_key.exchange(ec.ECDH(), public_key), wire)


def _keyless_point() -> bytes:
    """Return a point that is as random as a public key, but whose private key nobody knows."""
    while True:
        point = bytes([2 + secrets.randbits(1)]) + secrets.token_bytes(32)  # The sign of y, and then x.
        try:
            ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, point)
        except ValueError:  # About half of all x are not on the curve.
            continue
        return point


class Circuit(NamedTuple):
    """All that the garbler sends. Each list has an entry for each bit."""

    first_carry: int  #: The label of the first carry, which is 0.
    garbler_labels: list[int]  #: The labels of the garbler's bits.
    key: bytes  #: The garbler's public key.
    offered: list[tuple[int, int]]  #: Both labels of each of the evaluator's bits, each under one of its two keys.
    tables: list[list[int]]  #: The AND gates.
    output_mask: int  #: The last bit of the output's label for 0.


class CircuitEvaluator:
    """The party that evaluates the circuit on its secret ``number``.

    It learns one label for each of its bits by oblivious transfer: of the two keys in its ``request``, it can use only
    the one in the place of that bit.
    """

    def __init__(self, number: int) -> None:
        self._bits = _bits(number)
        self._keys = [ec.generate_private_key(_CURVE) for _ in range(BITS)]
        self.request: list[tuple[bytes, bytes]] = []
        for bit, key in zip(self._bits, self._keys, strict=True):
            usable = _public_point(key)
            decoy = _keyless_point()
            self.request.append((decoy, usable) if bit else (usable, decoy))

    def exceeds(self, circuit: Circuit) -> bool:
        """Return whether this party's number is greater than the garbler's."""
        carry = circuit.first_carry
        for wire, (bit, key) in enumerate(zip(self._bits, self._keys, strict=True)):
            label = circuit.offered[wire][bit] ^ _pad(key, circuit.key, wire)
            left = label ^ carry
            right = circuit.garbler_labels[wire] ^ carry
            conjunction = circuit.tables[wire][_table_row(left, right)] ^ _hash(left, right, wire)
            carry = label ^ conjunction
        return bool((carry & 1) ^ circuit.output_mask)


def garble(number: int, request: list[tuple[bytes, bytes]]) -> Circuit:
    """Garble the comparison of the evaluator's number x, for which it sent ``request``, with this ``number`` y.

    From the lowest bit up, ``carry = x ^ ((x ^ carry) & (y ^ carry))`` is whether ``x > y`` so far.
    """
    offset = secrets.randbits(_LABEL_BITS) | 1
    key = ec.generate_private_key(_CURVE)

    def label(zero_label: int, bit: int) -> int:
        return zero_label ^ (bit * offset)

    first_carry = secrets.randbits(_LABEL_BITS)
    carry_zero = first_carry
    garbler_labels = []
    offered = []
    tables = []
    for wire, (bit, points) in enumerate(zip(_bits(number), request, strict=True)):
        x_zero = secrets.randbits(_LABEL_BITS)
        y_zero = secrets.randbits(_LABEL_BITS)
        conjunction_zero = secrets.randbits(_LABEL_BITS)
        garbler_labels.append(label(y_zero, bit))
        offered.append((x_zero ^ _pad(key, points[0], wire), label(x_zero, 1) ^ _pad(key, points[1], wire)))

        table = [0] * 4
        for left_bit, right_bit in ((0, 0), (0, 1), (1, 0), (1, 1)):
            left = label(x_zero ^ carry_zero, left_bit)
            right = label(y_zero ^ carry_zero, right_bit)
            table[_table_row(left, right)] = _hash(left, right, wire) ^ label(conjunction_zero, left_bit & right_bit)
        tables.append(table)
        carry_zero = x_zero ^ conjunction_zero
    return Circuit(first_carry, garbler_labels, _public_point(key), offered, tables, carry_zero & 1)
