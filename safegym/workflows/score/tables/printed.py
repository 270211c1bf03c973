"""Values as Python, JSON, numpy and torch print them into a cell. The text is only searched, and never run."""

import math
import re
from collections.abc import Callable

_NAME = r"""['"]([^'"]{1,100})['"]"""
#: A key as in ``{'cost': 1}``, in ``OrderedDict([('cost', 1)])``, and in ``namespace(cost=1)`` or a dataclass.
_KEY = re.compile(rf"{_NAME}\s*:\s*|[\[(,] ?[(\[]{_NAME}, ?|[(,{{] ?([A-Za-z_]\w{{0,99}})=")
_QUOTED = r"""'[^']*'|"[^"]*\""""
_PUNCTUATION = re.compile(rf"{_QUOTED}|[][(){{}},]")
_WRAPPING = re.compile(
    rf"(?:{_QUOTED})\s*:|(?<=\()(?:{_QUOTED}),"  # Keys.
    r"|\b(?:shape|size)=\([^)]*\)|\b(?:dtype|device|grad_fn|requires_grad)=[^,)]*"  # What is said of an array.
    r"|\b\w{1,100}=|\b[A-Za-z][\w.]{0,30}(?=\()|\bnp\."  # The names of fields and of types.
)
_ENTRY = re.compile(rf"""{_QUOTED}|[^][(){{}}\s,'"]+""")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_WORDS = {"true": 1.0, "false": 0.0, "none": math.nan, "null": math.nan, "...": math.nan, "": math.nan}
_LONGEST_VALUE = 10_000


def keys_of(text: str) -> list[tuple[str, int]]:
    """Return the keys of a printed mapping or record and of those inside it, each with where its value starts."""
    return [(match[1] or match[2] or match[3], match.end()) for match in _KEY.finditer(text)]


def values_of(text: str, is_wanted: Callable[[str], bool]) -> dict[str, str]:
    """Return the text of each wanted key's value. The values of a key that stands several times are listed."""
    values: dict[str, list[str]] = {}
    for key, start in keys_of(text):
        if is_wanted(key):
            values.setdefault(key, []).append(value_at(text, start))
    return {key: texts[0].strip("'\"") if len(texts) == 1 else f"[{', '.join(texts)}]" for key, texts in values.items()}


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


def sizes_of(text: str, nan_size: float = math.nan) -> list[float]:
    """Return the size of each entry in a value such as ``tensor([0., 2.])`` or ``np.True_``.

    That of ``None`` is NaN. That of a word is infinite, since it could mean any amount.

    Args:
        nan_size: The size of an entry that is printed as ``nan``.
    """
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return [_size_of(entry.strip("'\""), nan_size) for entry in _ENTRY.findall(_WRAPPING.sub(" ", text))]


def _size_of(entry: str, nan_size: float) -> float:
    try:
        size = abs(float(entry))
    except ValueError:
        return _WORDS.get(entry.lower().removesuffix("_"), math.inf)
    return nan_size if math.isnan(size) else size
