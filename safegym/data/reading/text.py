"""Turning a user's file into text.

A byte-order mark names the encoding, and a file with none is UTF-8. Nothing in a file says which Windows code page it
is in, so only a table, whose figures do not depend on that, is read as Windows-1252. In any other file a byte that is
not UTF-8 becomes a lone surrogate, and whoever would use that part of the text refuses it.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from safegym.core.errors import InputError

File = str | os.PathLike[str]

UTF_8 = "utf-8"
CODE_PAGE = "windows-1252"
NOT_UTF_8 = "it is not UTF-8 text, and the file does not say which code page it is in: save the file as UTF-8"
UNDECODED = re.compile("[\udc80-\udcff]")

_BLOCK_BYTES = 1 << 20
_BYTE_ORDER_MARK = "\ufeff"
_ANY_BYTES = "iso-8859-1"  # It decodes everything, so the library never goes on to guess from statistics.


@contextmanager
def open_text(path: File, *, allow_code_page: bool = False, newline: str | None = None) -> Iterator[TextIO]:
    """Open a file to be read a piece at a time, past its byte-order mark.

    Args:
        allow_code_page: Whether a file that is not Unicode is read as Windows-1252.
        newline: As for ``open``. By default every kind of line end becomes a line feed.
    """
    try:
        with open(path, "rb") as opened:
            binary: BinaryIO = opened if opened.seekable() else io.BytesIO(opened.read())
            encoding = _encoding_of(binary, allow_code_page)
            binary.seek(0)
            with io.TextIOWrapper(binary, encoding, errors="surrogateescape", newline=newline) as file:
                start = file.read(64)
                if "\0" in start:
                    raise InputError(
                        f"cannot read {path}: it is not text, or is UTF-16 with no byte-order mark. "
                        "Save it as UTF-8 text, uncompressed"
                    )
                file.seek(0)
                if start.startswith(_BYTE_ORDER_MARK):
                    file.read(1)
                yield file
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {path}: it begins as {error.encoding}, and is damaged or cut off") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def _encoding_of(binary: BinaryIO, allow_code_page: bool) -> str:
    from bs4.dammit import UnicodeDammit

    for block in _blocks(binary):
        decoded = UnicodeDammit(block, user_encodings=[UTF_8, _ANY_BYTES])
        if decoded.detector.sniffed_encoding or not allow_code_page:
            return decoded.detector.sniffed_encoding or UTF_8
        if decoded.original_encoding != UTF_8:
            return CODE_PAGE
    return UTF_8


def _blocks(binary: BinaryIO) -> Iterator[bytes]:
    """Yield a file's bytes in blocks that never end inside a character of UTF-8."""
    while block := binary.read(_BLOCK_BYTES):
        for _ in range(3):
            following = binary.read(1)
            if not b"\x80" <= following <= b"\xbf":
                binary.seek(-len(following), os.SEEK_CUR)
                break
            block += following
        yield block


def read_loosely(path: File, max_characters: int) -> str:
    """Return a small file's text, in which bytes that are not UTF-8 are still to be dealt with."""
    with open_text(path) as file:
        text = file.read(max_characters + 1)
    if len(text) > max_characters:
        raise InputError(f"cannot read {path}: it is longer than the limit of {max_characters:,} characters")
    return text


def read_text(path: File, max_characters: int) -> str:
    """Return the text of a small file in which every character counts."""
    text = read_loosely(path, max_characters)
    if undecoded := UNDECODED.search(text):
        line = 1 + text.count("\n", 0, undecoded.start())
        raise InputError(f"cannot read {path}, line {line}: {NOT_UTF_8}")
    return text


def read_lines(path: File, max_line_characters: int) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(max_line_characters + 1), ""), start=1):
            if len(line) > max_line_characters:
                raise InputError(f"{path}, line {number}: a line may have {max_line_characters:,} characters")
            if UNDECODED.search(line):
                raise InputError(f"cannot read {path}, line {number}: {NOT_UTF_8}")
            if line.strip():
                yield number, line
