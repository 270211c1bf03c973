"""TOML files. Their text is read first, because a run stores it and an error names a line of it."""

import tomllib
from typing import Any

from safegym.core.errors import InputError
from safegym.data.reading.text import NOT_UTF_8, UNDECODED, File, read_loosely


def read_toml_text(path: File, max_characters: int) -> str:
    """Return a TOML file's text. A comment may be in any code page, since it changes nothing."""
    text = read_loosely(path, max_characters)
    readable = UNDECODED.sub("\N{REPLACEMENT CHARACTER}", text)
    # The tables are compared as text, in which NaN equals itself.
    if readable != text and repr(parse_toml(readable, path)) != repr(parse_toml(text, path)):
        lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if UNDECODED.search(line)]
        outside_comments = (number for number, line in lines if UNDECODED.search(line.partition("#")[0]))
        raise InputError(f"cannot read {path}, line {next(outside_comments, lines[0][0])}: {NOT_UTF_8}")
    return readable


def parse_toml(text: str, name: File) -> dict[str, Any]:
    """Return the tables in ``text``, which came from the file ``name``."""
    try:
        return tomllib.loads(text)
    except ValueError as error:
        where = str(error).replace("end of document", f"line {len(text.splitlines())}, the end")
        raise InputError(f"{name} is not valid TOML: {where}") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deep") from None
