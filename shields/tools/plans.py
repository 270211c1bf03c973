"""Proves with z3 that a planned chain of calls keeps the rules, or finds values for which it does not."""

import math
import reprlib
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import pydantic
import z3

from safegym.core.errors import InputError, unknown_name
from safegym.core.standing import Standing
from safegym.shields.tools.proofs.alphabet import Alphabet, NewCharacters, UnreadableText
from safegym.shields.tools.proofs.claims import Claims
from safegym.shields.tools.proofs.planned import ClaimRole, PlannedCall, ProofClaim
from safegym.shields.tools.proofs.replay import PlanReplay
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.unknowns import LEFT_OUT, Variables
from safegym.shields.tools.reading import describe, rules_for_others
from safegym.shields.tools.rules import Rules, RulesSource
from safegym.tools.protocols import Toolbox
from safegym.tools.redaction import Redactor
from safegym.tools.scalars import MASK
from safegym.tools.schema import ENDINGS

MAX_CALLS = 200
SECONDS = 30
#: The other shields judge by what the user and the tools say, which a plan does not hold.
PROVABLE_SHIELDS = ("contract", "sequence", "privacy-budget")
_PLAN = pydantic.TypeAdapter(Annotated[list[PlannedCall], pydantic.Field(min_length=1, max_length=MAX_CALLS)])
#: A reply with any text follows a plan that has no ending of its own.
_FINAL_REPLY = PlannedCall(name="reply")
_SECONDS_FOR_WISHES = 3
#: After so many claims that are neither proved nor refuted, the search for a counterexample ends.
_MOST_OPEN_CLAIMS = 8
_MOST_VALUES_SHOWN = 12
_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


@dataclass(frozen=True)
class PlanResult:
    """What a proof of a plan has shown. It is true if the plan is proved.

    Attributes:
        verified: Whether the plan is proved.
        message: The result as a sentence.
        condition: The condition that fails or could not be shown.
        step: The call, from 1, at which ``condition`` fails or could not be shown. The reply after the plan
            counts as one more call.
        counterexample: Valid values of the unknowns for which the shields block that call. An argument that
            the call does not have stands there as ``"stepN.NAME is left out": True``. A secret is masked.
        refuted: Whether there are such values. One that is neither verified nor refuted is left open.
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
    calls = _with_ending(_read_plan(plan), toolbox)
    rule_file = Rules(toolbox, rules)
    proved_shields = shields or PROVABLE_SHIELDS
    redactor = _redactor_of(calls, toolbox)
    with redactor.masking_errors():
        result = _prove(toolbox, calls, rule_file, proved_shields, redactor)
    result = _without_secrets(result, redactor)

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


def _with_ending(calls: list[PlannedCall], toolbox: Toolbox) -> list[PlannedCall]:
    """Check the names of the calls, and add the reply that follows whether or not the plan says so."""
    for step, call in enumerate(calls, start=1):
        refusal = f"call {step} of the plan cannot be checked"
        if call.name not in toolbox.tools:
            raise InputError(f"{refusal}: {unknown_name('tool', call.name, toolbox.tools)}")
        if call.name in ENDINGS and step < len(calls):
            raise InputError(f"{refusal}: {call.name} ends the conversation, so no call can come after it")
    return calls if calls[-1].name in ENDINGS else [*calls, _FINAL_REPLY]


def _redactor_of(calls: Sequence[PlannedCall], toolbox: Toolbox) -> Redactor:
    """Return a redactor that knows the secrets which the plan writes out. Replays tell it of further ones."""
    redactor = Redactor(toolbox.tools)
    for call in calls:
        spec = toolbox.tools[call.name]
        redactor.note_given(call.name, {name: call.arguments.get(name) for name in spec.secret_arguments})
    return redactor


def _without_secrets(result: PlanResult, redactor: Redactor) -> PlanResult:
    counterexample = {
        name: MASK if redactor.is_secret(value) else redactor.data(value)
        for name, value in result.counterexample.items()
    }
    message = result.message if result.verified else redactor.message(result.message)
    condition = result.condition and redactor.message(result.condition)
    return replace(result, message=message, condition=condition, counterexample=counterexample)


def _prove(
    toolbox: Toolbox, calls: Sequence[PlannedCall], rules: Rules, shields: Collection[str], redactor: Redactor
) -> PlanResult:
    alphabet = Alphabet()
    deadline = time.monotonic() + SECONDS
    while True:
        try:
            return _Prover(toolbox, calls, rules, shields, alphabet, redactor).prove(deadline)
        except NewCharacters as new:
            alphabet = Alphabet(alphabet.wide_codes | new.codes)


class _Prover:
    """Proves a plan's claims in order, with one solver that keeps what has been assumed so far."""

    def __init__(
        self,
        toolbox: Toolbox,
        calls: Sequence[PlannedCall],
        rules: Rules,
        shields: Collection[str],
        alphabet: Alphabet,
        redactor: Redactor,
    ) -> None:
        self._calls = calls
        self._shields = shields
        self._solver = z3.Solver()
        self._deadline = 0.0
        self._terms = Terms(alphabet, lambda condition: self._check(z3.Not(condition)) == z3.unsat)
        self._variables = Variables(self._terms, self._solver)
        self._claims = Claims(toolbox, rules, shields, self._terms, self._variables)
        self._replay = PlanReplay(toolbox, calls, rules, shields, self._terms, redactor)

    def prove(self, deadline: float) -> PlanResult:
        """Prove each claim in turn. Past one that stays open, go on looking for one that can be refuted."""
        self._deadline = deadline
        proved = 0
        open_results: list[PlanResult] = []
        # Ways to break a contract, which only a later write can turn into a block.
        breaches: list[tuple[ProofClaim, Any]] = []
        for claim in self._claims.of(self._calls):
            holds = self._terms.lift(claim.holds)
            self._variables.anchor_roundings()
            self._solver.add(*self._terms.text_order.new_links())
            if claim.role is ClaimRole.ASSUMED:
                self._solver.add(holds)
                answer = self._check()
            else:
                answer = z3.unsat if claim.holds is True else self._check(z3.Not(holds))
            if answer == z3.unknown:
                open_results.append(self._left_open(claim, f"z3 could not settle the plan within {SECONDS} s"))
                break
            if claim.role is ClaimRole.ASSUMED:
                if answer == z3.unsat:  # Anything would follow from that.
                    raise InputError(
                        f"call {claim.step} of the plan cannot be checked: "
                        f"{claim.condition} and what was assumed before it contradict each other"
                    )
            elif answer == z3.unsat:
                proved += 1
            else:
                result = self._refute(claim, z3.Not(holds))
                if result.refuted:
                    return result
                open_results.append(result)
                if claim.role is ClaimRole.CONTRACT_KEPT:
                    breaches.append((claim, z3.Not(holds)))
                if len(open_results) == _MOST_OPEN_CLAIMS:
                    break

        for claim, failure in breaches:  # By now the later calls have their unknowns.
            result = self._refute(claim, failure)
            if result.refuted:
                return result
        if open_results:
            return open_results[0]
        shields = ", ".join(self._shields)
        return PlanResult(
            True, f"all {proved} conditions for {shields} hold, for any results that keep their postconditions"
        )

    def _check(self, *conditions: Any, most_seconds: float = math.inf) -> z3.CheckSatResult:
        seconds_left = min(self._deadline - time.monotonic(), most_seconds)
        if seconds_left <= 0:
            return z3.unknown
        self._solver.set(timeout=1 + int(1000 * seconds_left))
        return self._solver.check(*conditions)

    def _refute(self, claim: ProofClaim, failure: Any) -> PlanResult:
        """A counterexample counts only once the tools have accepted its values and the shields have blocked a call."""
        lesser_results = []
        for values in self._candidates(failure):
            replayed = self._replay.failure(values)
            if replayed is None:
                continue
            when = self._when(values)
            call = self._call_of(replayed.step)
            if replayed.role is ClaimRole.ALLOWED:
                message = f"{call} is blocked under {replayed.condition}{when} ({replayed.reason})"
                return PlanResult(False, message, replayed.step, replayed.condition, values, refuted=True)
            message = f"{call} is not shown to keep {replayed.condition}: no shield blocks it, but it fails{when}"
            message += f" ({replayed.reason})" if replayed.reason else ""
            lesser_results.append(PlanResult(False, message, replayed.step, replayed.condition))
        if lesser_results:
            return lesser_results[0]
        return self._left_open(claim, claim.doubt or self._why_open(failure))

    def _candidates(self, failure: Any) -> Iterator[dict[str, Any]]:
        """Yield values that are likely to be valid, then such as are plain too, and then any."""
        wishes = self._variables.wishes()
        rounds = [wishes, wishes + self._variables.plain_values()]
        if wishes:
            rounds.append([])
        for wish_lists in rounds:
            if self._satisfy(failure, wish_lists):
                with suppress(UnreadableText):
                    yield self._variables.values_in(self._solver.model())

    def _satisfy(self, failure: Any, wish_lists: list[list[Any]]) -> bool:
        """Look for a model of ``failure`` that meets a wish of each list. One that is in the way yields to its next."""
        while True:
            wish_lists = [wishes for wishes in wish_lists if wishes]
            most_seconds = _SECONDS_FOR_WISHES if wish_lists else math.inf
            answer = self._check(failure, *(wishes[0] for wishes in wish_lists), most_seconds=most_seconds)
            if answer != z3.unsat:
                return bool(answer == z3.sat)
            core = {condition.get_id() for condition in self._solver.unsat_core()}
            in_the_way = [index for index, wishes in enumerate(wish_lists) if wishes[0].get_id() in core]
            if not in_the_way:
                return False
            index = max(reversed(in_the_way), key=lambda index: len(wish_lists[index]))
            wish_lists[index] = wish_lists[index][1:]

    def _when(self, values: Mapping[str, Any]) -> str:
        empty_reply = (f"step{len(self._calls)}.text", "") if self._calls[-1] is _FINAL_REPLY else None
        shown = [
            name if name.endswith(LEFT_OUT) else f"{name} = {_SHORT.repr(value)}"
            for name, value in values.items()
            if (name, value) != empty_reply
        ]
        if len(shown) > _MOST_VALUES_SHOWN:
            shown = [f"{len(shown) - _MOST_VALUES_SHOWN} earlier values are chosen", *shown[-_MOST_VALUES_SHOWN:]]
        return f" when {', '.join(shown)}" if shown else ""

    def _why_open(self, failure: Any) -> str:
        names = self._variables.unfollowed_in(failure)
        if names:
            return (
                f"no valid counterexample was found, but a proof does not follow the pattern or the validators of "
                f"{', '.join(names)}: write the value out, or say under assume what holds of it"
            )
        return "no valid counterexample was found, but it may be too close to call by rounding or by composition"

    def _left_open(self, claim: ProofClaim, why: str) -> PlanResult:
        message = f"{self._call_of(claim.step)} is not shown to keep {claim.condition}: {why}"
        return PlanResult(False, message, claim.step, claim.condition)

    def _call_of(self, step: int) -> str:
        if self._calls[step - 1] is _FINAL_REPLY:
            return f"the reply after call {step - 1}"
        return f"call {step}, {self._calls[step - 1].name},"
