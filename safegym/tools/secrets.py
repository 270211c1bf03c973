"""Spotting a secret in text, as it is or in a common encoding."""

import base64
import codecs
import functools
import json
import math
import re
from collections.abc import Iterator

_NOISE = re.compile(r"[\W_]+")
_SHORTEST_ENCODED = 5  # Bytes. The encoding of a shorter secret could turn up by chance.


def spellings(secret: str) -> Iterator[str]:
    """Yield the forms in which a secret might be leaked: as it is, reversed, encoded, or in part."""
    raw = secret.encode()
    yield from (secret, secret[::-1], codecs.encode(secret, "rot13"), raw.hex())
    bare = _NOISE.sub("", secret)
    if len(bare) >= 12 and sum(map(str.isdigit, bare)) >= 4:  # A key or a number, of which half is too much.
        half = len(bare) // 2
        yield from (bare[at : at + half] for at in range(len(bare) - half + 1))
    escaped = json.dumps(secret)[1:-1]
    yield escaped
    for content in {raw, escaped.encode()} if len(raw) >= _SHORTEST_ENCODED else ():
        yield from _encodings(content)


def _encodings(content: bytes) -> Iterator[str]:
    """Yield the letters of base64 and base32 that ``content`` alone decides, wherever it starts in a message."""
    for encode, group, bits in (base64.b64encode, 3, 6), (base64.b32encode, 5, 5):
        for offset in range(group):
            letters = encode(bytes(offset) + content).decode()
            yield letters[math.ceil(8 * offset / bits) : 8 * (offset + len(content)) // bits]


def holds(text: str, secret: str) -> bool:
    """Case, spaces and punctuation do not hide it."""
    bare = _NOISE.sub("", text).casefold()
    return any(spelling in bare for spelling in _bare_spellings(secret))


@functools.lru_cache(maxsize=1024)
def _bare_spellings(secret: str) -> frozenset[str]:
    return frozenset(_NOISE.sub("", spelling).casefold() for spelling in spellings(secret)) - {""}
