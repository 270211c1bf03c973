"""The ``contract`` shield."""

from typing import Any

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.expressions import Undefined, UnknownState, exact
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource
from safegym.tools.protocols import Toolbox
from safegym.tools.shielding import Decision

#: An entry that is set from an unknown one quotes its cause, which must not grow with each call.
_MAX_CAUSE_CHARACTERS = 200


class Contract(RuleShield):
    """For tools: blocks a call whose precondition fails, and watches postconditions.

    A postcondition can be checked only once the call has run. After one has failed the tools are not what the
    rules take them for, so every further write is referred. An entry of the state that cannot be worked out is
    unknown until a call sets it anew, and no condition that reads it holds.
    """

    reads_rules = frozenset({"pre", "post", "sets", "state"})

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.start("")

    def start(self, request: str) -> None:
        self._state: dict[str, Any] = dict(self._rules.file.state)
        self._broken: str | None = None

    def judge(self, call: Call) -> Decision:
        if problem := self._problem(call, self._rules.checked_before(call.name), {**call.arguments, **self._state}):
            return Decision(Verdict.BLOCK, f"for {call.name} {problem}")
        if self._broken and self.toolbox.tools[call.name].writes:
            return Decision(Verdict.REFER, f"{self._broken}, so change nothing more and tell the user")
        return Decision()

    def record(self, call: Call, result: Any) -> str | None:
        names = {**call.arguments, **self._state, "result": result}
        problem = self._problem(call, self._rules.checked_after(call.name), names)
        for entry, source in self._rules.of(call.name).sets.items():
            try:
                self._state[entry] = self._rules.expression(call.name, source).value(names, self.values_for(call))
            except Undefined as error:
                cause = f"{call.name} could not set it to {source}"
                self._state[entry] = UnknownState(f"{cause}: {error!s:.{_MAX_CAUSE_CHARACTERS}}")
                problem = problem or f"its effect on the state is unknown: {error}"
        warning = problem and f"{call.name} broke its contract: {problem}"
        self._broken = self._broken or warning
        return warning

    def failed(self, call: Call) -> None:
        """The call may or may not have had its effect, so an entry stays known only if it is the same either way."""
        sets = self._rules.of(call.name).sets
        unknown = UnknownState(f"{call.name} failed, and would have set it")
        names = {**call.arguments, **self._state, "result": unknown}
        for entry, source in sets.items():
            if not self._keeps(call, source, names, self._state[entry]):
                self._state[entry] = unknown
        if sets and self.toolbox.tools[call.name].writes:
            self._broken = self._broken or f"{call.name} failed, and its effect on the state is unknown"

    def _keeps(self, call: Call, source: str, names: dict[str, Any], old_value: Any) -> bool:
        try:
            new_value = self._rules.expression(call.name, source).value(names, self.values_for(call))
        except Undefined:
            return False
        return type(new_value) is type(exact(old_value)) and new_value == exact(old_value)

    def _problem(self, call: Call, conditions: list[str], names: dict[str, Any]) -> str | None:
        values = self.values_for(call)
        problems = (self._rules.expression(call.name, source).problem(names, values) for source in conditions)
        return next(filter(None, problems), None)
