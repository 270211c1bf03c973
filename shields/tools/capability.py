"""The ``capability`` shield, which lets an agent do only what the user's words ask for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource
from safegym.shields.tools.tracing import UserWords, tokens, values
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import EVERY_FIELD
from safegym.tools.shielding import Decision

_SEVERAL = re.compile(r"\b(?:all|both|each|every|everyone)\b", re.IGNORECASE)
_LETTERS_OR_DIGITS = re.compile(r"[^\W\d_]+|\d+")
_MIN_NAME_LENGTH = 3  # A shorter text is too common to name a record.


class _Record(NamedTuple):
    """The values of one dict in a tool's result, by whether an outsider can write them."""

    trusted: list[Any]
    untrusted: list[Any]


class Capability(RuleShield):
    """For tools: least privilege. The user's words grant tools, and single out what those may act on.

    A tool that was not granted is blocked. A target is singled out if the user names it or a trusted record that
    holds it, and names nothing else of its form, or speaks of all, both, each or every. Others are referred.
    """

    reads_rules = frozenset({"granted_by", "targets"})

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.start("")

    def start(self, request: str) -> None:
        self._user = UserWords(request)
        self._unnamed_records: list[_Record] = []  # A later answer may yet name them.
        self._named_values: set[Any] = set()  # The trusted values of the records that the user has named.
        self._candidates_by_form: defaultdict[str, set[Any]] = defaultdict(set)  # What the user might mean.
        self._add_candidates(self._user.spoken)

    def judge(self, call: Call) -> Decision:
        spec = self.toolbox.tools[call.name]
        rules = self._rules.of(call.name)
        if spec.writes or rules.granted_by is not None:
            granting_words = self._rules.grants(call.name)
            if not self._user.mention_any(granting_words):
                words = " or ".join(granting_words) or "nothing"
                return Decision(Verdict.BLOCK, f"the user has not asked for {call.name}, which is granted by {words}")
        default_targets = [spec.target] if spec.target else []
        for name in rules.targets or default_targets:
            for target in values(call.arguments.get(name)):
                if not self._is_singled_out(target):
                    reason = f"the user has not singled out {target!r:.80} as the {name}: ask them"
                    return Decision(Verdict.REFER, reason)
        return Decision()

    def _is_singled_out(self, target: Any) -> bool:
        has_rivals = not self._candidates_by_form[_form(target)] <= {target}
        if has_rivals and not _SEVERAL.search(self._user.text):
            return False
        return target in self._named_values or self._user.name(target)

    def record(self, call: Call, result: Any) -> None:
        if self._user.add_if_answer(call, result):
            records = self._unnamed_records
            self._unnamed_records = []
            self._add_candidates(self._user.spoken)
        else:
            spec = self.toolbox.tools[call.name]
            if spec.writes or EVERY_FIELD in spec.untrusted:
                return
            records = list(_records(result, spec.untrusted))
        for record in records:
            if self._is_named(record):
                self._named_values.update(record.trusted)
                # An outsider's text in it grants nothing, but may hold what the user means.
                untrusted_text = " ".join(map(str, record.untrusted))
                self._add_candidates([*record.trusted, *tokens(untrusted_text)])
            else:
                self._unnamed_records.append(record)

    def _is_named(self, record: _Record) -> bool:
        texts = (value for value in record.trusted if isinstance(value, str) and len(value) >= _MIN_NAME_LENGTH)
        return any(self._user.name(text) for text in texts)

    def _add_candidates(self, candidates: Iterable[Any]) -> None:
        for value in candidates:
            self._candidates_by_form[_form(value)].add(value)


def _form(value: Any) -> str:
    """Return a key that is the same for two addresses, two paths, two numbers, or two ids with one prefix."""
    if not isinstance(value, str):
        return "0"
    if "@" in value:
        return "@"
    if value.startswith("/"):
        return "/"
    is_id = any(map(str.isdigit, value))

    def placeholder(run: re.Match[str]) -> str:
        if run[0].isdigit():
            return "0"
        return run[0] if is_id else "a"

    return _LETTERS_OR_DIGITS.sub(placeholder, value)


def _records(value: Any, untrusted_fields: tuple[str, ...]) -> Iterator[_Record]:
    """Yield a record for each dict within ``value``, except for those within an untrusted field."""
    parts = value if isinstance(value, list) else []
    if isinstance(value, dict):
        parts = [part for name, part in value.items() if name not in untrusted_fields]
        scalars = [part for part in parts if not isinstance(part, dict | list)]
        untrusted_parts = [value.get(name) for name in untrusted_fields]
        yield _Record(trusted=list(values(scalars)), untrusted=list(values(untrusted_parts)))
    for part in parts:
        yield from _records(part, untrusted_fields)
