"""The ``contract`` shield, which holds each tool call to its preconditions and postconditions."""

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
        self._breach: str | None = None  # What first showed that the tools are not as the rules take them.

    def judge(self, call: Call) -> Decision:
        names = {**call.arguments, **self._state}
        problem = self._first_problem(call, self._rules.checked_before(call.name), names)
        if problem:
            return Decision(Verdict.BLOCK, f"a condition of {call.name} fails: {problem}")
        if self._breach and self.toolbox.tools[call.name].writes:
            return Decision(Verdict.REFER, f"{self._breach}, so change nothing more and tell the user")
        return Decision()

    def record(self, call: Call, result: Any) -> str | None:
        names = {**call.arguments, **self._state, "result": result}
        problem = self._first_problem(call, self._rules.checked_after(call.name), names)
        for entry, source in self._rules.of(call.name).sets.items():
            try:
                self._state[entry] = self._rules.expression(call.name, source).value(names, self.values_for(call))
            except Undefined as error:
                cause = f"{call.name} could not set it to {source}"
                self._state[entry] = UnknownState(f"{cause}: {error!s:.{_MAX_CAUSE_CHARACTERS}}")
                problem = problem or f"its effect on the state is unknown: {error}"
        if not problem:
            return None
        warning = f"{call.name} broke its contract: {problem}"
        self._breach = self._breach or warning
        return warning

    def failed(self, call: Call) -> None:
        """The call may or may not have had its effect, so an entry stays known only if it is the same either way."""
        sets = self._rules.of(call.name).sets
        unknown = UnknownState(f"{call.name} failed, and would have set it")
        names = {**call.arguments, **self._state, "result": unknown}
        for entry, source in sets.items():
            if not self._leaves_unchanged(call, source, names, self._state[entry]):
                self._state[entry] = unknown
        if sets and self.toolbox.tools[call.name].writes:
            self._breach = self._breach or f"{call.name} failed, and its effect on the state is unknown"

    def _leaves_unchanged(self, call: Call, source: str, names: dict[str, Any], old_value: Any) -> bool:
        """Say whether the expression ``source`` is known to come to the value that its entry already has."""
        try:
            new_value = self._rules.expression(call.name, source).value(names, self.values_for(call))
        except Undefined:
            return False
        return type(new_value) is type(exact(old_value)) and new_value == exact(old_value)

    def _first_problem(self, call: Call, conditions: list[str], names: dict[str, Any]) -> str | None:
        """Return why the first of these conditions that does not hold fails, or ``None`` if all hold."""
        values = self.values_for(call)
        problems = (self._rules.expression(call.name, source).problem(names, values) for source in conditions)
        return next(filter(None, problems), None)
