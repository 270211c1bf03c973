"""The ``privacy-budget`` shield, which limits what a conversation spends on differentially private queries."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.maths.dp_composition import PrivacySpent
from safegym.shields.tools.expressions import Undefined, Values
from safegym.shields.tools.reading import RuleShield
from safegym.shields.tools.rules import RulesSource
from safegym.shields.tools.rules_format import PrivacySection
from safegym.tools.protocols import Toolbox
from safegym.tools.shielding import Decision

_ROUNDING = 1 + 1e-12  # A budget may be passed by this factor, so that rounding does not block its exact use.


class PrivacyBudget(RuleShield):
    """For tools: keeps a conversation's private queries within one (epsilon, delta), by composition.

    The slack of advanced composition is fixed before the first query, so the bound also holds for an agent that
    chooses each epsilon in the light of earlier answers. It is all of delta, or half if a tool spends delta.
    """

    reads_rules = frozenset({"epsilon", "delta", "privacy"})

    def __init__(self, toolbox: Toolbox, rules: RulesSource = None) -> None:
        super().__init__(toolbox, rules)
        self.budget = self._rules.file.privacy or PrivacySection(epsilon=0.0)
        tools_spend_delta = any(tool_rules.delta for tool_rules in self._rules.file.tools.values())
        #: The part of delta that is set aside for advanced composition.
        self.slack = self.budget.delta / 2 if tools_spend_delta else self.budget.delta
        self._spent = PrivacySpent()

    def start(self, request: str) -> None:
        self._spent = PrivacySpent()

    def judge(self, call: Call) -> Decision:
        try:
            return self.judge_price(call.name, *self._price_of(call))
        except Undefined as error:
            return Decision(Verdict.BLOCK, f"what {call.name} would spend is unknown: {error}")

    def judge_price(self, tool: str, epsilon: Fraction, delta: Fraction) -> Decision:
        """Decide whether the budget has room for a call of ``tool`` that spends so much."""
        try:
            after = self._spent.plus(float(epsilon), float(delta))
        except OverflowError as error:
            return Decision(Verdict.BLOCK, f"what {tool} would spend is unknown: {error}")
        delta_limit = self.budget.delta - self.slack
        if after.delta > delta_limit * _ROUNDING:
            return Decision(Verdict.BLOCK, f"{tool} would bring delta to {after.delta:.3g}, past {delta_limit:.3g}")
        total = after.best(self.slack)
        if total > self.budget.epsilon * _ROUNDING:
            return Decision(
                Verdict.BLOCK,
                f"{tool} would bring epsilon from {self._spent.best(self.slack):.4g} to {total:.4g}, past the budget "
                f"of {self.budget.epsilon:g}: ask with a smaller one, or use an answer that you have",
            )
        return Decision()

    def record(self, call: Call, result: Any) -> None:
        self.charge(*self._price_of(call))

    def failed(self, call: Call) -> None:
        self.charge(*self._price_of(call))

    def charge(self, epsilon: Fraction, delta: Fraction) -> None:
        """Add a query's epsilon and delta to what the conversation has spent."""
        self._spent = self._spent.plus(float(epsilon), float(delta))

    def spends(self, tool: str) -> bool:
        """Say whether the rules give a tool an epsilon or a delta."""
        return bool(self._rules.of(tool).epsilon or self._rules.of(tool).delta)

    def price(self, calls: Iterable[Call]) -> PrivacySpent:
        """Start a new conversation of just these calls, and return what it spends."""
        self.start("")
        for call in calls:
            self.record(call, None)
        return self._spent

    def _price_of(self, call: Call) -> tuple[Fraction, Fraction]:
        """Return the epsilon and the delta that a call spends."""
        rules = self._rules.of(call.name)
        return self._amount(call, rules.epsilon), self._amount(call, rules.delta)

    def _amount(self, call: Call, source: str | None) -> Fraction:
        if source is None:
            return Fraction(0)
        amount = Values().need("number", self._rules.expression(call.name, source).value(call.arguments))
        if amount < 0:
            raise Undefined("it is negative")
        return amount
