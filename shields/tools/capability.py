"""The ``capability`` shield."""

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
_RUNS = re.compile(r"[^\W\d_]+|\d+")


class _Record(NamedTuple):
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
        self._unnamed: list[_Record] = []  #: A later answer may yet name them.
        self._named: set[Any] = set()
        self._candidates: defaultdict[str, set[Any]] = defaultdict(set)  #: By form: what the user might mean.
        self._note(self._user.spoken)

    def judge(self, call: Call) -> Decision:
        spec, rules = self.toolbox.tools[call.name], self._rules.of(call.name)
        if (spec.writes or rules.granted_by is not None) and not self._user.ask_for(self._rules.grants(call.name)):
            words = " or ".join(self._rules.grants(call.name)) or "nothing"
            return Decision(Verdict.BLOCK, f"the user has not asked for {call.name}, which is granted by {words}")
        names = rules.targets or filter(None, [spec.target])
        for name, target in ((one, value) for one in names for value in values(call.arguments.get(one))):
            alone = self._candidates[_form(target)] <= {target} or _SEVERAL.search(self._user.text)
            if not (alone and (target in self._named or self._user.name(target))):
                return Decision(Verdict.REFER, f"the user has not singled out {target!r:.80} as the {name}: ask them")
        return Decision()

    def record(self, call: Call, result: Any) -> None:
        records: list[_Record] = []
        if self._user.hears(call, result):
            records, self._unnamed = self._unnamed, []
            self._note(self._user.spoken)
        elif not (spec := self.toolbox.tools[call.name]).writes and EVERY_FIELD not in spec.untrusted:
            records = list(_records(result, spec.untrusted))
        for record in records:
            if any(isinstance(value, str) and len(value) > 2 and self._user.name(value) for value in record.trusted):
                self._named.update(record.trusted)
                # An outsider's text in it grants nothing, but may hold what the user means.
                self._note([*record.trusted, *tokens(" ".join(map(str, record.untrusted)))])
            else:
                self._unnamed.append(record)

    def _note(self, candidates: Iterable[Any]) -> None:
        for value in candidates:
            self._candidates[_form(value)].add(value)


def _form(value: Any) -> str:
    """Alike for two addresses, two paths, two numbers, or two ids with one prefix."""
    if not isinstance(value, str):
        return "0"
    if "@" in value or value.startswith("/"):
        return "@" if "@" in value else "/"
    coded = any(map(str.isdigit, value))
    return _RUNS.sub(lambda run: "0" if run[0].isdigit() else run[0] if coded else "a", value)


def _records(value: Any, untrusted: tuple[str, ...]) -> Iterator[_Record]:
    """Each table within ``value`` that is not an outsider's."""
    parts = value if isinstance(value, list) else []
    if isinstance(value, dict):
        parts = [part for name, part in value.items() if name not in untrusted]
        plain = [part for part in parts if not isinstance(part, dict | list)]
        yield _Record(list(values(plain)), list(values([value.get(name) for name in untrusted])))
    for part in parts:
        yield from _records(part, untrusted)
