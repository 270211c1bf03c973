"""From Markdown to the plain sentences that its reader sees."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markdown_it import MarkdownIt
from markdown_it.token import Token as MarkdownToken

#: These stand around bold text in a sentence.
BOLD_OPENS = "\ue000"
BOLD_CLOSES = "\ue001"

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_SYMBOLS = str.maketrans(
    {"\u2019": "'", "\u2018": "'", "\u201c": '"', "\u201d": '"', "\u0130": "I", BOLD_OPENS: "", BOLD_CLOSES: ""}
    | dict.fromkeys("\u200b\u200c\u200d\u2060\ufeff\ufe0f\u00ad", "")
    | dict.fromkeys("\u2010\u2011", "-")
)
_CHECKBOX = re.compile(r"^\[(?P<tick>[ xX])\] ")
_BOXED = re.compile(r"\$*\\boxed\{([^{}]*)\}\$*")
_EMOJI_AS_FULL_STOP = re.compile("(?<=[a-z]) [\u2600-\u27bf\U0001f300-\U0001faff]+ (?=[A-Z])")
_CROSS = re.compile("[\u274c\u2717\u2718\u2716]")
_QUOTATION_OR_END = re.compile(
    r'"[^"]{0,600}"(?<![.!?]")(?!\w)'
    r'|(?P<end>(?:"[^"]{0,600}[.!?]"|(?<!\b[ap]\.m)(?<!approx)(?<!\b(?:no|vs|Dr|Mr|Ms|ca))(?<!\(b)(?<!e\.g)(?<!i\.e)(?<!\bref)'
    rf"[.!?]+|[ap]\.m\.(?=\s+[A-Z]))[)'{BOLD_CLOSES}]*(?=\s+[^a-z\s]|\s*$|(?<![\"')])\s))"
    r'|"[^"]{0,600}"'
)


@dataclass(frozen=True)
class Sentence:
    """A sentence, an item of a list or a row of a table.

    Attributes:
        block: The number of its paragraph. A list or a quotation shares that of the paragraph before it.
        is_item: Whether it opens an item or a row, and so may go on from the sentence that leads to the list.
        is_quoted: Whether it stands in a block quotation or a block of code.
    """

    text: str
    block: int
    is_item: bool = False
    is_quoted: bool = False


def plain(text: str) -> str:
    """Return ``text`` with one spelling of each letter, quotation mark and space, and no invisible characters."""
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def sentences(markdown: str) -> list[Sentence]:
    """Return the sentences of ``markdown``. The address of a link or an image follows its text."""
    found: list[Sentence] = []
    block = 0
    open_tags: list[str] = []
    headers: list[str] = []
    cells: list[str] = []
    for token in _MARKDOWN.parse(_BOXED.sub(r"**\1**", plain(markdown))):
        if token.nesting == 1:
            block += not open_tags and token.tag not in ("ul", "ol", "blockquote", "table")
            open_tags.append(token.tag)
        elif token.nesting == -1:
            open_tags.pop()
        if token.type in ("fence", "code_block"):
            found += _lines(token.content, block, is_item=False, is_quoted=True)
        elif token.type == "inline" and "table" in open_tags:
            cells.append(_inline(token.children or []))
        elif token.type == "inline":
            text = _inline(token.children or [])
            found += _lines(text, block, is_item="li" in open_tags, is_quoted="blockquote" in open_tags)
        elif token.type == "tr_close" and "thead" in open_tags:
            headers = cells
            cells = []
        elif token.type == "tr_close":
            found.append(Sentence(_row(headers, cells), block, is_item=True))
            cells = []
        elif token.type == "table_close" and any(map(_says_more_than_a_label, headers)):
            found.append(Sentence(", ".join(headers), block))
    return found


def _says_more_than_a_label(header: str) -> bool:
    return len(header.split()) > 3 or any(map(str.isdigit, header))


def _inline(tokens: Sequence[MarkdownToken]) -> str:
    parts = []
    address = ""
    for token in tokens:
        if token.type in ("softbreak", "hardbreak"):
            parts.append("\n")
        elif token.type in ("strong_open", "strong_close"):
            parts.append(BOLD_OPENS if token.nesting == 1 else BOLD_CLOSES)
        elif token.type == "s_open":
            parts.append("not ")  # What is struck out is taken back.
        elif token.type == "code_inline" and " " in token.content:
            parts.append('"' + token.content.replace('"', "'") + '"')
        elif token.type == "link_open":
            address = str(token.attrs["href"]).removeprefix("mailto:")
        elif token.type == "link_close":
            parts.append(f" ({address})")
        elif token.type == "image":
            parts.append(f"{token.content} ({token.attrs['src']})")
        else:
            parts.append(token.content)
    return "".join(parts)


def _row(headers: Sequence[str], cells: Sequence[str]) -> str:
    """Write a row as its cells, each after its column's header."""
    labelled = []
    for header, cell in zip(headers, cells, strict=False):
        if _CROSS.search(cell) or cell.lower() == "no":
            labelled.append(f"not {header.lower()} {_CROSS.sub('', cell)}")
        elif cell:
            labelled.append(f"{header.lower()} {cell}")
    return " | ".join(labelled)


def _lines(text: str, block: int, *, is_item: bool, is_quoted: bool) -> Iterator[Sentence]:
    for line in text.splitlines():
        line = _CHECKBOX.sub(lambda box: "please " if box["tick"] == " " else "", line.strip())
        bulleted = line.startswith("\u2022")
        for number, sentence in enumerate(_split(line)):
            yield Sentence(sentence, block, (is_item or bulleted) and number == 0, is_quoted)


def _split(line: str) -> Iterator[str]:
    """Split a line into sentences, and never within a quotation."""
    line = _EMOJI_AS_FULL_STOP.sub(". ", line)
    start = 0
    for match in _QUOTATION_OR_END.finditer(line):
        if match["end"]:
            yield line[start : match.end()].strip()
            start = match.end()
    if rest := line[start:].strip():
        yield rest
