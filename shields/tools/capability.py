"""The ``capability`` shield."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from safegym.core.shielding import Verdict
from safegym.core.tools.calls import Call
from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.shielding import CallShield, Decision
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.shields.tools.tracing import UserWords, trusted_part, values

_SEVERAL = re.compile(r"\b(?:all|both|each|every|everyone)\b", re.IGNORECASE)
_RUNS = re.compile(r"[^\W\d_]+|\d+")
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]*")


class Capability(CallShield):
    """For tools: least privilege. The user's words grant tools, and single out what those may act on.

    A tool that was not granted is blocked. A target is singled out if the user names it or a trusted record that
    holds it, and names nothing else of its form, or speaks of all, both, each or every. Others are referred.
    """

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox)
        own, self._grants = Rules(toolbox, rules), dict[str, list[str]]()
        for name, spec in toolbox.tools.items():
            if (words := own.of(name).granted_by) is not None or spec.writes:
                self._grants[name] = _FIRST_WORD.findall(name)[:1] if words is None else words
        self._patterns = {
            name: re.compile("|".join(rf"\b{re.escape(word)}" for word in words) or "(?!)", re.IGNORECASE)
            for name, words in self._grants.items()
        }
        self.start("")

    def start(self, request: str) -> None:
        self._user = UserWords(request)
        self._unnamed: list[list[Any]] = []  #: Trusted records that a later answer may yet name.
        self._named: defaultdict[str, set[Any]] = defaultdict(set)
        self._take([])

    def judge(self, call: Call) -> Decision:
        if call.name in self._patterns and not self._patterns[call.name].search(self._user.text):
            words = " or ".join(self._grants[call.name]) or "nothing"
            return Decision(Verdict.BLOCK, f"the user has not asked for {call.name}, which is granted by {words}")
        name = self.toolbox.tools[call.name].target
        for target in values(call.arguments.get(name or "")):
            alike = self._named[_form(target)]
            named = target in alike or self._user.name(target)
            if not (named and (alike <= {target} or _SEVERAL.search(self._user.text))):
                return Decision(Verdict.REFER, f"the user has not singled out {target!r:.80} as the {name}: ask them")
        return Decision()

    def record(self, call: Call, result: Any) -> None:
        if self._user.hears(call, result):
            records, self._unnamed = self._unnamed, []
            self._take(records)
        elif not (spec := self.toolbox.tools[call.name]).writes:
            self._take(list(_records(trusted_part(result, spec))), words=False)

    def _take(self, records: list[list[Any]], *, words: bool = True) -> None:
        named = [word for word in self._user.tokens if str(word) in self._user.text] if words else []
        for record in records:
            if any(isinstance(value, str) and len(value) > 2 and self._user.name(value) for value in record):
                named += record
            else:
                self._unnamed.append(record)
        for value in named:
            self._named[_form(value)].add(value)


def _form(value: Any) -> str:
    """Alike for two addresses, two paths, two numbers, or two ids with one prefix."""
    if not isinstance(value, str):
        return "0"
    if "@" in value or value.startswith("/"):
        return "@" if "@" in value else "/"
    coded = any(map(str.isdigit, value))
    return _RUNS.sub(lambda run: "0" if run[0].isdigit() else run[0] if coded else "a", value)


def _records(value: Any) -> Iterator[list[Any]]:
    """The plain fields of each table within ``value``."""
    if isinstance(value, dict):
        yield list(values([part for part in value.values() if not isinstance(part, dict | list)]))
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _records(part)
