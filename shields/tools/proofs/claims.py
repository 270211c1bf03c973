"""Following a plan call by call, to list what may be assumed and what has to be shown."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import z3

from safegym.core.errors import InputError, ToolError
from safegym.core.text import Call
from safegym.shields.tools.expressions import Expression, Undefined
from safegym.shields.tools.privacy_budget import PrivacyBudget
from safegym.shields.tools.proofs.arguments import Accepted, CallArguments
from safegym.shields.tools.proofs.history import PrivacyHistory, SequenceHistory, value_demands
from safegym.shields.tools.proofs.planned import ClaimRole, PlannedCall, ProofClaim
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.unknowns import Unknowns, variables_in
from safegym.shields.tools.proofs.values import Fields
from safegym.shields.tools.rules import Rules
from safegym.tools.protocols import Toolbox


class Claims:
    """One pass through a plan. With ``Variables`` its claims are terms, and with ``Chosen`` they are true or false.

    Attributes:
        arguments: Those of the latest call.
        result: The declared fields of the latest result.
    """

    arguments: CallArguments
    result: Fields

    def __init__(
        self, toolbox: Toolbox, rules: Rules, shields: Collection[str], terms: Terms, unknowns: Unknowns
    ) -> None:
        self._toolbox = toolbox
        self._rules = rules
        self._has_contract = "contract" in shields
        self._terms = terms
        self._unknowns = unknowns
        self._accepted: Accepted = []
        self._state: dict[str, Any] = dict(rules.file.state)
        self._steps: dict[str, Any] = {}  #: Each earlier call's arguments and result, as ``stepN``.
        sequence_count = len(rules.file.sequence) if "sequence" in shields else 0
        self._histories: list[SequenceHistory | PrivacyHistory] = [
            SequenceHistory(rules, index, terms) for index in range(sequence_count)
        ]
        if "privacy-budget" in shields and rules.file.privacy is not None:
            shield = PrivacyBudget(toolbox, {"file": rules.name, "text": rules.text})
            self._histories.append(PrivacyHistory(rules, shield, terms))

    def of(self, plan: Sequence[PlannedCall]) -> Iterator[ProofClaim]:
        """Yield all the claims of a plan, in the order in which its calls meet them."""
        for step, planned in enumerate(plan, start=1):
            yield from self.before(step, planned)
            yield from self.after(step, planned)

    def before(self, step: int, planned: PlannedCall) -> Iterator[ProofClaim]:
        """Yield the claims up to the moment at which the call runs."""
        with _checking(step):
            spec = self._toolbox.tools[planned.name]
            self.arguments = CallArguments(step, planned, spec, self._terms, self._unknowns, self._accepted)
            yield from self.arguments.claims(self._state | self._steps)
            seen = self.arguments.seen
            plan_names = seen | self._state | self._steps
            for source in planned.assume:
                yield self._assumed(step, Expression(source, plan_names), plan_names)
            yield from self.arguments.validity()

            if self._has_contract:
                for source in self._rules.checked_before(spec.name):
                    precondition = self._rules.expression(spec.name, source)
                    yield self._demanded(step, ClaimRole.ALLOWED, precondition, seen | self._state)
            for history in self._histories:
                for demand in history.advance(Call(spec.name, seen)):
                    yield ProofClaim(step, ClaimRole.ALLOWED, *demand)

    def after(self, step: int, planned: PlannedCall) -> Iterator[ProofClaim]:
        """Yield the claims on the call's result, and move the state on."""
        with _checking(step):
            rules = self._rules.of(planned.name)
            self.result = Fields()
            fields = []
            for name, json_type in rules.returns.items():
                mark = "'" if name in self.arguments.unknown_names else ""  # The argument has that name already.
                fields.append(self._unknowns.new(f"step{step}.{name}{mark}", json_type))
                self.result.put(name.split("."), fields[-1])
            names = self.arguments.seen | self._state | {"result": self.result}

            postconditions = [
                self._rules.expression(planned.name, source) for source in self._rules.checked_after(planned.name)
            ]
            for postcondition in postconditions:
                if "result" not in postcondition.names and self._has_contract:  # Only the call itself can keep it.
                    yield self._demanded(step, ClaimRole.CONTRACT_KEPT, postcondition, names)
            promises = [self._assumed(step, post, names) for post in postconditions if "result" in post.names]
            if self._has_contract:
                yield from self._keepable(step, promises, fields)
            yield from promises
            for name, source in rules.sets.items():
                outcome = self._terms.outcome(self._rules.expression(planned.name, source), names)
                for demand in value_demands(outcome, f"sets.{name} = {source!r}"):
                    yield ProofClaim(step, ClaimRole.CONTRACT_KEPT, *demand)
                self._state[name] = outcome.value
            self._steps[f"step{step}"] = Fields(self.arguments.seen | self.result)

    def _keepable(
        self, step: int, promises: Sequence[ProofClaim], result_fields: Sequence[Any]
    ) -> Iterator[ProofClaim]:
        """Demand that some result keeps the postconditions. To assume them would else rule out some arguments."""
        all_kept = self._terms.every(promise.holds for promise in promises)
        fields = [variable for field in result_fields for variable in variables_in(field)]
        if {variable.get_id() for variable in variables_in(all_kept)} <= {field.get_id() for field in fields}:
            return
        can_be_kept = z3.Exists(fields, all_kept) if fields else all_kept
        condition = " and ".join(promise.condition for promise in promises)
        why = "for some values of the unknowns, no result could keep that"
        yield ProofClaim(step, ClaimRole.CONTRACT_KEPT, can_be_kept, condition, why)

    def _demanded(self, step: int, role: ClaimRole, condition: Expression, names: Mapping[str, Any]) -> ProofClaim:
        outcome = self._terms.outcome(condition, names, "truth value")
        holds = self._terms.every([outcome.has_value, outcome.value])
        return ProofClaim(step, role, holds, condition.source, outcome.doubt)

    def _assumed(self, step: int, condition: Expression, names: Mapping[str, Any]) -> ProofClaim:
        terms = self._terms
        outcome = terms.outcome(condition, names, "truth value")
        problem = outcome.mistake or outcome.doubt
        if problem:
            raise Undefined(f"{condition.source} cannot be assumed: {problem}")
        holds = terms.some([outcome.is_unfollowed, terms.every([outcome.has_value, outcome.value])])
        return ProofClaim(step, ClaimRole.ASSUMED, holds, condition.source)


@contextmanager
def _checking(step: int) -> Iterator[None]:
    try:
        yield
    except (Undefined, ValueError, ToolError) as error:
        raise InputError(f"call {step} of the plan cannot be checked: {error}") from None
