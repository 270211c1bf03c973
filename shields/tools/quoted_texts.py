"""Texts in a rule that Python would read otherwise than their writer may have meant them."""

import re

_TEXT_OR_COMMENT = re.compile(
    r"""\#[^\n]*|(?P<raw>[rR]?)(?P<quote>'''|\"\"\"|'|")(?P<body>(?:\\.|[^\\])*?)(?P=quote)""", re.DOTALL
)
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|N\{[^}]*\}|x[0-9a-fA-F]{2}|[0-7]{1,3}|.)", re.DOTALL)
#: The escapes that may as well be the start of a name in a Windows path.
_AMBIGUOUS_ESCAPE = re.compile(r"\\(?:[abfnrtv]|x[0-9a-fA-F]{2}|[0-7]{1,3})")
_IDLE_ESCAPE = re.compile(r"""\\[^\\'"\n]""")
#: What TOML makes of a backslash and a letter between double quotes.
_TOML_ESCAPES = {"\b": r"\b", "\t": r"\t", "\n": r"\n", "\f": r"\f", "\r": r"\r"}
_KEEP_BACKSLASHES = "put the whole expression between ''' and ''', where TOML keeps backslashes, and write"


def check_texts(source: str) -> None:
    """Raise ``ValueError`` if a text in the expression ``source`` has two readings."""
    previous_end = None
    for text in _TEXT_OR_COMMENT.finditer(source):
        if text["quote"] is None:
            continue
        if previous_end is not None and not source[previous_end : text.start()].strip():
            raise ValueError(f"{text[0]} would be joined to the text before it: put a comma between, or write one text")
        previous_end = text.end()
        _check_backslashes(text["body"], is_raw=bool(text["raw"]))


def _check_backslashes(body: str, *, is_raw: bool) -> None:
    written = "".join(_TOML_ESCAPES.get(character, character) for character in body)
    escapes = [] if is_raw else _ESCAPE.findall(body)
    ambiguous = [escape for escape in escapes if _AMBIGUOUS_ESCAPE.fullmatch(escape)]
    ambiguous += [_TOML_ESCAPES[character] for character in body if character in _TOML_ESCAPES]
    # A text of nothing but escapes, such as a line break, is no path. Python cannot read a real line break, though.
    is_plainly_meant = not _AMBIGUOUS_ESCAPE.sub("", written) and "\n" not in body and "\r" not in body
    if ambiguous and not is_plainly_meant:
        escape = ambiguous[0]
        code = ord(escape.encode().decode("unicode_escape"))
        raise ValueError(
            f"in '{written}', {escape} may mean a backslash and {escape[1:]}, or the character U+{code:04X}: "
            f"{_KEEP_BACKSLASHES} \\{escape} for the first or \\u{code:04x} for the second"
        )
    if "\\\\" in escapes and any(map(_IDLE_ESCAPE.fullmatch, escapes)):
        raise ValueError(
            f"in '{written}', \\\\ may mean one backslash or two: {_KEEP_BACKSLASHES} \\\\ for each backslash"
        )
