"""Proves with z3 that a planned chain of calls keeps the rules, or finds values for which it does not."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import pydantic
import z3

from safegym.core.errors import InputError
from safegym.core.standing import Standing
from safegym.core.tools.protocols import Toolbox
from safegym.shields.tools.proofs.alphabet import Alphabet, NewCharacters
from safegym.shields.tools.proofs.claims import Claim, Claims, PlannedCall
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.unknowns import Chosen, Unchosen, Variables
from safegym.shields.tools.reading import describe, rules_for_others
from safegym.shields.tools.rules import Rules, RulesSource

MAX_CALLS = 200
SECONDS = 30
#: The other shields judge by what the user and the tools say, which a plan does not hold.
PROVABLE_SHIELDS = ("contract", "sequence", "privacy-budget")
_PLAN = pydantic.TypeAdapter(Annotated[list[PlannedCall], pydantic.Field(min_length=1, max_length=MAX_CALLS)])


@dataclass(frozen=True)
class PlanResult:
    """True if the plan is proved.

    Attributes:
        step: The call, from 1, at which ``condition`` fails or could not be shown.
        counterexample: Values of the unknowns for which it fails.
        refuted: Whether the plan is shown to fail. One that is neither verified nor refuted is left open.
        unchecked: The rules for the plan's tools that the proof does not cover.
    """

    verified: bool
    message: str
    step: int | None = None
    condition: str | None = None
    counterexample: dict[str, Any] = field(default_factory=dict)
    refuted: bool = False
    unchecked: list[str] = field(default_factory=list)

    @property
    def standing(self) -> Standing:
        if self.verified:
            return Standing.HOLDS
        return Standing.FAILS if self.refuted else Standing.NOT_SHOWN

    def __bool__(self) -> bool:
        return self.verified


def verify(
    toolbox: Toolbox, plan: Sequence[Mapping[str, Any]], rules: RulesSource, shields: Sequence[str] | None = None
) -> PlanResult:
    """Prove all the rules for the plan's tools or, if ``shields`` are named, only theirs."""
    if shields is not None and not (shields and set(shields) <= set(PROVABLE_SHIELDS)):
        given = ",".join(shields) or "none"
        raise InputError(f"a plan can be proved for {', '.join(PROVABLE_SHIELDS)}, and not for {given}")
    calls = _read_plan(plan)
    rule_file = Rules(toolbox, rules)
    proved_shields = shields or PROVABLE_SHIELDS
    result = _prove(toolbox, calls, rule_file, proved_shields)

    tools = {call.name for call in calls}
    bearing = (rule for rule in rule_file.file.rules() if rule.tool is None or rule.tool in tools)
    unchecked = rules_for_others(bearing, proved_shields)
    result = replace(result, unchecked=[rule.name for rule in unchecked])
    if not (result.verified and unchecked):
        return result
    message = f"{result.message}. Not checked: {describe(rule_file, unchecked)}"
    if shields is not None:
        return replace(result, message=message)
    advice = f"No plan can show those: to prove only the others, give --shield {','.join(PROVABLE_SHIELDS)}"
    return replace(result, verified=False, message=f"{message}. {advice}")


def _read_plan(plan: Sequence[Mapping[str, Any]]) -> list[PlannedCall]:
    try:
        return _PLAN.validate_python(plan)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = "".join(f", call {part + 1}" if isinstance(part, int) else f", {part}" for part in first["loc"][:2])
        raise InputError(f"cannot read the plan{where}: {first['msg']}") from None


def _prove(toolbox: Toolbox, calls: Sequence[PlannedCall], rules: Rules, shields: Collection[str]) -> PlanResult:
    alphabet = Alphabet()
    deadline = time.monotonic() + SECONDS
    while True:
        try:
            return _Prover(toolbox, calls, rules, shields, alphabet).prove(deadline)
        except NewCharacters as new:
            alphabet = Alphabet(alphabet.wide_codes | new.codes)


class _Prover:
    def __init__(
        self, toolbox: Toolbox, calls: Sequence[PlannedCall], rules: Rules, shields: Collection[str], alphabet: Alphabet
    ) -> None:
        self._toolbox = toolbox
        self._calls = calls
        self._rules = rules
        self._shields = shields
        self._terms = Terms(alphabet, lambda condition: self._check(z3.Not(condition)) == z3.unsat)
        self._solver = z3.Solver()
        self._deadline = 0.0
        self._variables = Variables(self._terms, self._solver)

    def prove(self, deadline: float) -> PlanResult:
        self._deadline = deadline
        proved = 0
        for claim in Claims(self._toolbox, self._rules, self._shields, self._terms, self._variables).of(self._calls):
            holds = self._terms.lift(claim.holds)
            self._variables.anchor_roundings()
            if claim.is_assumed:
                self._solver.add(holds)
                answer = self._check()
            else:
                answer = z3.unsat if claim.holds is True else self._check(z3.Not(holds))
            if answer == z3.unknown:
                return self._left_open(claim, f"z3 could not settle the plan within {SECONDS} s")
            if claim.is_assumed and answer == z3.unsat:  # Anything would follow from that.
                raise InputError(
                    f"call {claim.step} of the plan cannot be checked: "
                    f"{claim.condition} and what was assumed before it contradict each other"
                )
            if claim.is_assumed:
                continue
            if answer == z3.sat:
                return self._refute(claim, z3.Not(holds))
            proved += 1
        shields = ", ".join(self._shields)
        return PlanResult(
            True, f"all {proved} conditions for {shields} hold, for any results that keep their postconditions"
        )

    def _check(self, *conditions: Any) -> z3.CheckSatResult:
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            return z3.unknown
        self._solver.set(timeout=1 + int(1000 * seconds_left))
        return self._solver.check(*conditions)

    def _refute(self, claim: Claim, failure: Any) -> PlanResult:
        """A counterexample counts only once the plan has failed on it with real floats and texts."""
        for values in self._candidates(failure):
            if (broken := self._first_broken(values)) is not None:
                shown = ", ".join(f"{name} = {value!r}" for name, value in values.items())
                message = f"{self._call_of(broken)} breaks {broken.condition}" + (f" when {shown}" if shown else "")
                return PlanResult(False, message, broken.step, broken.condition, values, refuted=True)
        why = "no counterexample was found, but it is too close to call by rounding or by composition"
        return self._left_open(claim, why)

    def _candidates(self, failure: Any) -> Iterator[dict[str, Any]]:
        """Yield the solver's model, and then ones whose numbers are sure to be floats."""
        yield self._variables.values_in(self._solver.model())
        for digits in (0, 2, 6):
            if self._check(failure, self._variables.short_decimals(digits)) == z3.sat:
                yield self._variables.values_in(self._solver.model())

    def _first_broken(self, values: Mapping[str, Any]) -> Claim | None:
        claims = Claims(self._toolbox, self._rules, self._shields, self._terms, Chosen(values))
        with suppress(Unchosen, InputError):  # A tool's own validator may refuse the values.
            for claim in claims.of(self._calls):
                if not claim.holds:
                    return None if claim.is_assumed else claim
        return None

    def _left_open(self, claim: Claim, why: str) -> PlanResult:
        message = f"{self._call_of(claim)} is not shown to keep {claim.condition}: {why}"
        return PlanResult(False, message, claim.step, claim.condition)

    def _call_of(self, claim: Claim) -> str:
        return f"call {claim.step}, {self._calls[claim.step - 1].name},"
