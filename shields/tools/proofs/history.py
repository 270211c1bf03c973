"""What the rules over several calls demand of each: order, budgets and the privacy budget."""

import operator
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from safegym.core.shield import Verdict
from safegym.core.text import Call
from safegym.shields.tools.expressions import exact
from safegym.shields.tools.privacy_budget import PrivacyBudget
from safegym.shields.tools.proofs.terms import SymbolicValue, Terms
from safegym.shields.tools.proofs.values import holds_unknown
from safegym.shields.tools.rules import Rules

_ZERO = Fraction(0)
Arguments = Mapping[str, Any]


class Demand(NamedTuple):
    """A condition that has to hold, and the words by which the user knows it."""

    holds: Any
    condition: str
    doubt: str | None = None  #: What keeps a proof from following the condition, if anything does.


def value_demands(outcome: SymbolicValue, formula: str) -> Iterator[Demand]:
    """Yield the demand that a formula has a value, unless it plainly has."""
    if outcome.has_value is not True:
        yield Demand(outcome.has_value, formula, outcome.doubt)


class SequenceHistory:
    """The calls so far, as far as they matter to one ``[[sequence]]``."""

    def __init__(self, rules: Rules, index: int, terms: Terms) -> None:
        self._rules = rules
        self._rule = rules.file.sequence[index]
        self._terms = terms
        self._name = f"the [[sequence]] on line {rules.line(('sequence', index))}"
        self._preparations: list[Arguments] = []
        self._bars: list[Arguments] = []
        self._debts: list[tuple[Arguments, Any]] = []  #: Each call with whether it is still owed its follower.
        self._charges: list[tuple[Arguments, Any]] = []  #: Each call with what it took from the budget.

    def advance(self, call: Call) -> Iterator[Demand]:
        """Yield what the rule demands of ``call``, and then add that call to the history."""
        rule = self._rule
        terms = self._terms
        if call.name == "reply":
            yield from self.settled()
        applies: Any = call.name in rule.tool
        if applies and rule.when is not None:
            when = self._outcome(call, rule.when, "truth value")
            for demand in value_demands(when, f"when = {rule.when!r}"):
                yield demand._replace(condition=f"{demand.condition} in {self._name}")
            applies = when.value
        if applies is not False:
            for demand in self._demands(call, applies):
                yield Demand(terms.implies(applies, demand.holds), f"{demand.condition} in {self._name}", demand.doubt)
        if call.name in rule.after:
            self._preparations.append(call.arguments)
        if call.name in rule.never_after:
            self._bars.append(call.arguments)
        if call.name in rule.followed_by:
            self._debts = [
                (earlier, terms.every([owed, terms.negate(self._match(call, earlier, rule.same))]))
                for earlier, owed in self._debts
            ]
        if rule.followed_by and applies is not False:
            self._debts.append((call.arguments, applies))

    def settled(self) -> Iterator[Demand]:
        """Yield what the rule demands before a reply."""
        if self._debts:
            nothing_owed = self._terms.negate(self._terms.some(owed for _, owed in self._debts))
            yield Demand(nothing_owed, f"followed_by = {self._rule.followed_by} in {self._name}")

    def _demands(self, call: Call, applies: Any) -> Iterator[Demand]:
        rule = self._rule
        terms = self._terms
        if rule.after:
            is_prepared = terms.some(self._match(call, earlier, rule.same) for earlier in self._preparations)
            yield Demand(is_prepared, f"after = {rule.after}")
        if rule.never_after:
            is_barred = terms.some(self._match(call, earlier, rule.same) for earlier in self._bars)
            yield Demand(terms.negate(is_barred), f"never_after = {rule.never_after}")
        if rule.at_most is not None:
            price = Fraction(1)
            if rule.sum is not None:
                amount = self._outcome(call, rule.sum, "number")
                yield from value_demands(amount, f"sum = {rule.sum!r}")
                price = self._price(amount.value)
            self._charges.append((call.arguments, self._only_if(applies, price)))
            charges = (self._only_if(self._match(call, earlier, rule.per), paid) for earlier, paid in self._charges)
            is_within = terms.numbers(operator.le, terms.total(charges), exact(rule.at_most))
            yield Demand(is_within, f"at_most = {rule.at_most:g}")

    def _price(self, amount: Any) -> Any:
        is_charged = self._terms.numbers(operator.ge, amount, _ZERO)  # A negative amount buys no budget back.
        if holds_unknown(is_charged) and self._terms.is_certain(is_charged):  # A plain sum is far easier for z3.
            return amount
        return self._only_if(is_charged, amount)

    def _only_if(self, condition: Any, number: Any) -> Any:
        return self._terms.choose(condition, lambda: number, lambda: _ZERO)

    def _match(self, call: Call, earlier: Arguments, names: list[str]) -> Any:
        return self._terms.every(self._terms.same(call.arguments.get(name), earlier.get(name)) for name in names)

    def _outcome(self, call: Call, source: str, kind: str) -> SymbolicValue:
        return self._terms.outcome(self._rules.expression(call.name, source), call.arguments, kind)


class PrivacyHistory:
    """What the calls so far have spent.

    While all prices are known, the shield itself is asked. After that the plain sums must keep the budget, which is
    enough for the shield, though it may allow more.
    """

    def __init__(self, rules: Rules, shield: PrivacyBudget, terms: Terms) -> None:
        self._rules = rules
        self._shield = shield
        self._terms = terms
        self._prices: dict[str, list[Any]] = {"epsilon": [], "delta": []}
        self._name = f"the budget of [privacy] on line {rules.line(('privacy',))}"

    def advance(self, call: Call) -> Iterator[Demand]:
        """Yield what the budget demands of ``call``, and then add that call to the history."""
        if not self._shield.spends(call.name):
            return
        terms = self._terms
        budget = self._shield.budget
        for field, prices in self._prices.items():
            source = getattr(self._rules.of(call.name), field)
            price = _ZERO
            if source is not None:
                amount = terms.outcome(self._rules.expression(call.name, source), call.arguments, "number")
                yield from value_demands(amount, f"{field} = {source!r}")
                price = amount.value
            prices.append(price)
            yield Demand(terms.numbers(operator.ge, price, _ZERO), f"{field} >= 0")
        if holds_unknown(self._prices):
            for field, most in ("epsilon", budget.epsilon), ("delta", budget.delta - self._shield.slack):
                yield Demand(terms.numbers(operator.le, terms.total(self._prices[field]), exact(most)), self._name)
            return
        prices_now = [prices[-1] for prices in self._prices.values()]
        if min(prices_now) < 0:
            return
        is_allowed = self._shield.judge_price(call.name, *prices_now).verdict is Verdict.ALLOW
        yield Demand(is_allowed, self._name)
        if is_allowed:
            self._shield.charge(*prices_now)
