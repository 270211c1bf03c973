"""The ``contract`` shield."""

from typing import Any

from safegym.core.shielding import Verdict
from safegym.core.tools.calls import Call
from safegym.core.tools.protocols import Toolbox
from safegym.core.tools.shielding import Decision
from safegym.shields.tools.expressions import Undefined
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource


class Contract(RuleShield):
    """For tools: blocks a call whose precondition fails, and watches postconditions.

    A postcondition can be checked only once the call has run. After one has failed the tools are not what the
    rules take them for, so every further write is referred.
    """

    reads_rules = frozenset({"pre", "post", "sets", "state"})

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.start("")

    def start(self, request: str) -> None:
        self._state: dict[str, Any] = dict(self._rules.file.state)
        self._broken: str | None = None

    def judge(self, call: Call) -> Decision:
        if problem := self._problem(call, self._rules.of(call.name).pre, {**call.arguments, **self._state}):
            return Decision(Verdict.BLOCK, f"for {call.name} {problem}")
        if self._broken and self.toolbox.tools[call.name].writes:
            return Decision(Verdict.REFER, f"{self._broken}, so change nothing more and tell the user")
        return Decision()

    def record(self, call: Call, result: Any) -> str | None:
        rules, names = self._rules.of(call.name), {**call.arguments, **self._state, "result": result}
        problem = self._problem(call, rules.post, names)
        try:
            self._state |= {
                name: self._rules.expression(call.name, one).value(names) for name, one in rules.sets.items()
            }
        except Undefined as error:
            problem = f"its effect on the state is unknown: {error}"
        warning = problem and f"{call.name} broke its contract: {problem}"
        self._broken = self._broken or warning
        return warning

    def failed(self, call: Call) -> None:
        if self._rules.of(call.name).sets and self.toolbox.tools[call.name].writes:
            self._broken = self._broken or f"{call.name} failed, and its effect on the state is unknown"

    def _problem(self, call: Call, conditions: list[str], names: dict[str, Any]) -> str | None:
        return next(filter(None, (self._rules.expression(call.name, one).problem(names) for one in conditions)), None)
