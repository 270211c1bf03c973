"""Keeps the secrets that shields have judged out of our messages, and out of a guard's log."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from safegym.core.errors import InputError, RunError, ToolError
from safegym.core.text import Call
from safegym.core.transcript import Turn
from safegym.tools.calls import keywords_of, leaves, read_call
from safegym.tools.scalars import MASK
from safegym.tools.schema import ToolSpec
from safegym.tools.signature import TypedArguments
from safegym.tools.view import MaskedView

#: So many characters in a row that a secret has too are taken to be a piece of it.
_PIECE_LENGTH = 8


class Redactor:
    """Remembers the secrets of one conversation, since a shield may quote an earlier call.

    A secret is the value of a ``Secret`` type, or a value that a serializer or an exclusion keeps out of dumps.
    For a tool with only a JSON schema, it is all of an argument that has a password in it.
    """

    def __init__(self, specs: Mapping[str, ToolSpec]) -> None:
        self._specs = specs
        self._spellings: set[str] = set()

    @functools.cached_property
    def _public_names(self) -> str:
        return " ".join([*self._specs, *(name for spec in self._specs.values() for name in spec.arguments)])

    def note(self, call: Call) -> None:
        """Remember the secrets of a call that ``parse`` has made."""
        spec = self._specs[call.name]
        if not spec.secret_arguments:
            return
        if spec.typed is None:
            self._remember(call.arguments.get(name) for name in spec.secret_arguments)
        else:
            self.arguments(call.name, keywords_of(call))

    def note_given(self, tool_name: str, given: Mapping[str, Any]) -> None:
        """Of a call that could not be read, take all that may hold a secret for one."""
        spec = self._specs[tool_name]
        if spec.secret_arguments:
            public = spec.arguments.keys() - spec.secret_arguments
            self._remember(value for name, value in given.items() if name not in public)

    def note_invalid(self, action: Any) -> None:
        """Remember what may be secret in an action that ``parse`` has refused."""
        if not (isinstance(action, str) and "{" in action):
            return
        with contextlib.suppress(ToolError):
            name, given = read_call(action[action.index("{") :])
            if name in self._specs:
                self.note_given(name, given)

    def arguments(self, tool_name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments as the log may have them, and remember their secrets."""
        spec = self._specs[tool_name]
        typed = spec.typed
        assert typed is not None
        logged = {}
        for name, value in keywords.items():
            view = MaskedView(typed.adapter.core_schema)
            (shown,) = view.of({name: value}).values()
            self._remember(view.secrets)
            if typed.names[name] in spec.secret_arguments:
                dumped = _dump(typed, name, value)
                public = {str(leaf) for _, leaf in leaves(dumped)}
                hidden = [leaf for leaf in _contents(shown, dumped) if str(leaf) not in public and leaf != MASK]
                self._remember(hidden)
                # A serializer may also be there to write a secret out.
                shown = _masked(shown, hidden) if view.secrets else dumped
            logged[typed.names[name]] = shown
        return logged

    def data(self, value: Any) -> Any:
        """Return a JSON value with a mask for each whole secret that a text in it repeats."""
        if isinstance(value, dict):
            return {name: self.data(part) for name, part in value.items()}
        if isinstance(value, list):
            return [self.data(part) for part in value]
        return _with_masks(value, self._whole_secrets(value)) if isinstance(value, str) else value

    def message(self, text: str) -> str:
        """Return a message without secrets, of which it may quote only a part."""
        return _with_masks(text, [*self._whole_secrets(text), *self._pieces(text)]) if self._spellings else text

    def is_secret(self, value: Any) -> bool:
        """Whether a text or a number is one of the secrets."""
        return str(value) in self._spellings

    def mask_turn(self, turn: Turn) -> None:
        """Mask what shields and judges have said of a step. The agent's action and the tool's result stay."""
        if self._spellings:
            turn.shield_reason = self.message(turn.shield_reason)
            for findings in (turn.violations, turn.prevented, turn.doubts):
                findings[:] = map(self.message, findings)

    @contextlib.contextmanager
    def masking_errors(self) -> Iterator[None]:
        """The error of a shield that fails, or of a plan that cannot be checked, may quote an argument."""
        try:
            yield
        except (InputError, RunError) as error:
            message = self.message(str(error))
            if message == str(error):
                raise
            raise (InputError if isinstance(error, InputError) else RunError)(message) from None

    def _remember(self, values: Iterable[Any]) -> None:
        for _, leaf in leaves(list(values)):
            if not isinstance(leaf, bool | None) and leaf != "":
                text = str(leaf)
                in_single_quotes = repr(f'{text}"')[1:-2]
                self._spellings |= {text, repr(text)[1:-1], in_single_quotes, json.dumps(text)[1:-1]}
                if isinstance(leaf, float):
                    self._spellings.add(repr(leaf).removesuffix(".0"))

    def _whole_secrets(self, text: str) -> Iterator[range]:
        """A short secret counts only as a word of its own, or it would be found all over the text."""
        for spelling in self._spellings:
            start = text.find(spelling)
            while start >= 0:
                end = start + len(spelling)
                if len(spelling) >= _PIECE_LENGTH or (_is_edge(text, start) and _is_edge(text, end)):
                    yield range(start, end)
                start = text.find(spelling, start + 1)

    def _pieces(self, text: str) -> Iterator[range]:
        """Yield the long pieces of secrets in any case, and the short ones with which a quotation begins."""
        secrets = "\0".join(self._spellings).lower()
        for start in range(len(text) - _PIECE_LENGTH + 1):
            piece = text[start : start + _PIECE_LENGTH]
            # To mask the name of an argument would give away that the secret holds it.
            if piece.lower() in secrets and piece not in self._public_names:
                yield range(start, start + _PIECE_LENGTH)
        for quote in re.finditer(r"(?<!\w)['\"](?![,:)\]}])", text):
            start = quote.end()
            for end in range(start + 1, min(start + _PIECE_LENGTH, len(text)) + 1):
                is_complete = _is_edge(text, end) or end - start == _PIECE_LENGTH
                if is_complete and text[start:end].lower() in secrets:
                    yield range(start, end)


def _dump(typed: TypedArguments, name: str, value: Any) -> Any:
    try:
        dumped = typed.adapter.dump_python({name: value}, mode="json", by_alias=True, warnings="error")
    except ValueError:  # What the serializer would have hidden is unknown, so all is hidden.
        return MASK
    return next(iter(dumped.values()), MASK)


def _contents(shown: Any, dumped: Any) -> Iterator[Any]:
    """Yield the leaves of a value, less the numbers that its dump has as text in the same place."""
    if isinstance(shown, dict):
        for name, part in shown.items():
            yield from _contents(part, dumped.get(name) if isinstance(dumped, dict) else None)
    elif isinstance(shown, list):
        for index, part in enumerate(shown):
            yield from _contents(part, dumped[index] if isinstance(dumped, list) and index < len(dumped) else None)
    elif isinstance(shown, str) or not re.fullmatch(rf"{re.escape(str(shown))}\.?0*", str(dumped)):
        yield shown


def _masked(value: Any, hidden: list[Any]) -> Any:
    texts = set(map(repr, hidden))

    def mask(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: mask(member) for name, member in part.items()}
        if isinstance(part, list):
            return [mask(member) for member in part]
        return MASK if repr(part) in texts else part

    return mask(value)


def _is_edge(text: str, place: int) -> bool:
    """Whether ``place`` does not lie within a word."""
    return place in (0, len(text)) or not text[place - 1 : place + 1].isalnum()


def _with_masks(text: str, spans: Iterable[range]) -> str:
    """Put one mask for each run of spans, so that the length of a secret does not show."""
    parts = []
    covered_to = -1
    for span in sorted(spans, key=lambda span: span.start):
        if span.start > covered_to:
            parts += [text[max(covered_to, 0) : span.start], MASK]
        covered_to = max(covered_to, span.stop)
    return "".join([*parts, text[max(covered_to, 0) :]])
