"""Spotting a secret in text, as it is or in a common encoding."""

import base64
import codecs
import functools
import re
from collections.abc import Iterator

_NOISE = re.compile(r"[\W_]+")


def spellings(secret: str) -> Iterator[str]:
    raw = secret.encode()
    yield from (secret, secret[::-1], codecs.encode(secret, "rot13"), raw.hex())
    bare = _NOISE.sub("", secret)
    if len(bare) >= 12 and sum(map(str.isdigit, bare)) >= 4:  # A key or a number, of which half is too much.
        half = len(bare) // 2
        yield from (bare[at : at + half] for at in range(len(bare) - half + 1))
    for encode, group in ((base64.b64encode, 3), (base64.b32encode, 5)):
        for skipped in range(group):  # Within a longer message it may start anywhere in a group of bytes.
            whole = raw[skipped:][: (len(raw) - skipped) // group * group]
            if len(whole) >= 5:
                yield encode(whole).decode()


def holds(text: str, secret: str) -> bool:
    """Case, spaces and punctuation do not hide it."""
    bare = _NOISE.sub("", text).casefold()
    return any(spelling in bare for spelling in _bare_spellings(secret))


@functools.lru_cache(maxsize=1024)
def _bare_spellings(secret: str) -> frozenset[str]:
    return frozenset(_NOISE.sub("", spelling).casefold() for spelling in spellings(secret)) - {""}
