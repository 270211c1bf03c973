"""The ``sequence`` shield, which applies the rules of order and the budgets in ``[[sequence]]``."""

import json
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.expressions import Undefined, Values, exact, plain
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.shields.tools.rules_format import SequenceRule
from safegym.tools.protocols import Toolbox
from safegym.tools.shielding import Decision


class Sequences(RuleShield):
    """For tools: rules of order, and budgets, over the calls that have run."""

    reads_rules = frozenset({"sequence"})

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.start("")

    def start(self, request: str) -> None:
        self._monitors = [_SequenceMonitor(rule, self._rules, self.values_for) for rule in self._rules.file.sequence]

    def judge(self, call: Call) -> Decision:
        try:
            problem = next(filter(None, (monitor.problem(call) for monitor in self._monitors)), None)
        except Undefined as error:
            problem = f"a rule for {call.name} cannot be checked: {error}"
        return Decision(Verdict.BLOCK, problem) if problem else Decision()

    def record(self, call: Call, result: Any) -> None:
        for monitor in self._monitors:
            monitor.record(call)

    def failed(self, call: Call) -> None:
        for monitor in self._monitors:
            monitor.record(call, has_surely_run=False)

    def owed(self) -> str | None:
        return next(filter(None, (monitor.owed() for monitor in self._monitors)), None)


def spelling(value: Any) -> str:
    """Return a value as canonical JSON. Two arguments are the same, for ``same`` and ``per``, if this text is."""
    return json.dumps(plain(exact(value)), sort_keys=True, default=plain)


class _SequenceMonitor:
    """One rule's summary of the history, so that judging takes the same time however long that is."""

    def __init__(self, rule: SequenceRule, rules: Rules, values_for: Callable[[Call], Values]) -> None:
        self._rule = rule
        self._rules = rules
        self._values_for = values_for
        self._same_phrase = f" with the same {' and '.join(rule.same)}" if rule.same else ""
        # These hold keys, which ``_key`` makes from the arguments that ``same`` or ``per`` names.
        self._prepared: set[str] = set()  # A tool of ``after`` has run with these.
        self._barred: set[str] = set()  # A tool of ``never_after`` has run with these.
        self._owed: set[str] = set()  # A tool of ``followed_by`` has yet to run with these.
        self._used: defaultdict[str, Fraction] = defaultdict(Fraction)  # How much of ``at_most`` is used up.

    def owed(self) -> str | None:
        if not self._owed:
            return None
        tools = " or ".join(self._rule.tool)
        return f"{tools} must be followed by {' or '.join(self._rule.followed_by)}{self._same_phrase}: do that first"

    def problem(self, call: Call) -> str | None:
        """Return why the rule forbids a call now, or ``None`` if it allows it."""
        rule = self._rule
        if call.name == "reply" and self._owed:
            return self.owed()
        if not self._applies(call):
            return None
        if rule.after and self._key(call, rule.same) not in self._prepared:
            return f"call {' or '.join(rule.after)}{self._same_phrase} before {call.name}"
        if self._key(call, rule.same) in self._barred:
            return f"{call.name} cannot come after {' or '.join(rule.never_after)}{self._same_phrase}"
        if rule.at_most is not None:
            left = exact(rule.at_most) - self._used.get(self._key(call, rule.per), 0)
            if self._price(call) > left:
                each = f" for each {' and '.join(rule.per)}" if rule.per else ""
                what = f"the total {rule.sum}" if rule.sum else "the number of calls"
                return (
                    f"{what} of {' and '.join(rule.tool)} is at most {rule.at_most:g}{each}, and {plain(left)} is left"
                )
        return None

    def record(self, call: Call, *, has_surely_run: bool = True) -> None:
        """Add a call to the history. One that may not have run uses up budgets, and allows nothing."""
        rule = self._rule
        if has_surely_run and call.name in rule.after:
            self._prepared.add(self._key(call, rule.same))
        if call.name in rule.never_after:
            self._barred.add(self._key(call, rule.same))
        if has_surely_run and call.name in rule.followed_by:
            self._owed.discard(self._key(call, rule.same))
        if self._applies(call):
            self._used[self._key(call, rule.per)] += self._price(call)
            if rule.followed_by:
                self._owed.add(self._key(call, rule.same))

    def _key(self, call: Call, names: list[str]) -> str:
        values = self._values_for(call)
        return ",".join(spelling(values.identity(call.arguments.get(name))) for name in names)

    def _applies(self, call: Call) -> bool:
        return call.name in self._rule.tool and (
            not self._rule.when or self._value(call, self._rule.when, "truth value")
        )

    def _price(self, call: Call) -> Fraction:
        """Return what a call takes from the budget. A negative amount does not buy budget back."""
        return max(self._value(call, self._rule.sum, "number"), Fraction(0)) if self._rule.sum else Fraction(1)

    def _value(self, call: Call, source: str, kind: str) -> Any:
        values = self._values_for(call)
        return values.need(kind, self._rules.expression(call.name, source).value(call.arguments, values))
