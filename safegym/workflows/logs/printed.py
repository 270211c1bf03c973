"""Values as Python, JSON, numpy and torch print them into a cell. The text is only searched, and never run."""

import math
import re

_KEY = re.compile(r"""['"]([^'"]{1,100})['"]\s*:\s*""")
_QUOTED = r"""'[^']*'|"[^"]*\""""
_PUNCTUATION = re.compile(rf"{_QUOTED}|[][(){{}},]")
#: What surrounds the entries of a value: keys, ``dtype=float32`` and the like, and names such as ``np.float64(``.
_WRAPPING = re.compile(rf"(?:{_QUOTED})\s*:|\b\w{{1,20}}=[^,)]*|\b[A-Za-z][\w.]{{0,30}}\(|\bnp\.")
_ENTRY = re.compile(r"""[^][(){}\s,'"]+""")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_WORDS = {"true": 1.0, "false": 0.0, "none": math.nan, "null": math.nan, "...": math.nan}
_LONGEST_VALUE = 10_000


def keys_of(text: str) -> list[tuple[str, int]]:
    """Return the keys of a printed dict and of those inside it, each with the place where its value starts."""
    return [(match[1], match.end()) for match in _KEY.finditer(text)]


def value_at(text: str, start: int) -> str:
    """Return the text of the value that starts there."""
    end = start + _LONGEST_VALUE
    depth = 0
    for match in _PUNCTUATION.finditer(text, start, end):
        if match[0] in "([{":
            depth += 1
        elif match[0] in ")]}," and depth == 0:
            return text[start : match.start()]
        elif match[0] in ")]}":
            depth -= 1
    return text[start:end]


def amount_of(text: str) -> float:
    """Return the size of the largest entry in a value such as ``tensor([0., 2.])`` or ``np.True_``.

    It is NaN if the value is empty, and infinite if it holds words, which could mean any amount.
    """
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    sizes = [_size_of(entry) for entry in _ENTRY.findall(_WRAPPING.sub(" ", text))]
    return max((size for size in sizes if not math.isnan(size)), default=math.nan)


def _size_of(entry: str) -> float:
    try:
        return abs(float(entry))
    except ValueError:
        return _WORDS.get(entry.lower().removesuffix("_"), math.inf)
