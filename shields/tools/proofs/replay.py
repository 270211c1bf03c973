"""Trying a counterexample: the tools' own readers check its values, and the real shields judge its calls."""

import functools
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from safegym.core.errors import InputError, RunError
from safegym.core.shield import ShieldSpec
from safegym.shields.tools.expressions import plain
from safegym.shields.tools.proofs.claims import Claims
from safegym.shields.tools.proofs.planned import ClaimRole, PlannedCall
from safegym.shields.tools.proofs.terms import Terms
from safegym.shields.tools.proofs.unknowns import Chosen, Unchosen
from safegym.shields.tools.rules import Rules
from safegym.tools.protocols import Toolbox
from safegym.tools.redaction import Redactor
from safegym.tools.schema import CONVERSATION
from safegym.tools.shielding import CallChain


class PlanFailure(NamedTuple):
    """How a plan went wrong at ``step``, for values that are valid and keep all that is assumed up to there.

    Attributes:
        role: ``ALLOWED`` if the shields blocked the call, and otherwise what else was lacking.
        reason: What the shields or the tool said.
    """

    step: int
    role: ClaimRole
    condition: str
    reason: str


class PlanReplay:
    """Plays a plan with chosen values through the real shields, so that no counterexample rests on z3 alone."""

    def __init__(
        self,
        toolbox: Toolbox,
        plan: Sequence[PlannedCall],
        rules: Rules,
        shields: Collection[str],
        terms: Terms,
        redactor: Redactor,
    ) -> None:
        self._redactor = redactor
        self._toolbox = toolbox
        self._plan = plan
        self._rules = rules
        self._shields = shields
        self._terms = terms

    @functools.cached_property
    def _chain(self) -> CallChain:
        source = {"file": self._rules.name, "text": self._rules.text} if self._rules.text else None
        specs = [ShieldSpec(name, {"rules": source}) for name in self._shields]
        return CallChain(specs, self._toolbox, partial=True)

    def failure(self, values: Mapping[str, Any]) -> PlanFailure | None:
        """Play the plan as far as ``values`` go, and return the block that it meets, or else any lesser failure."""
        claims = Claims(self._toolbox, self._rules, self._shields, self._terms, Chosen(values))
        chain = self._chain
        chain.start("")
        breach: PlanFailure | None = None
        with suppress(Unchosen, InputError, RunError):  # The tool may refuse the values of the unknowns.
            for step, planned in enumerate(self._plan, start=1):
                broken = [claim for claim in claims.before(step, planned) if claim.holds is False]
                if any(claim.role is ClaimRole.ASSUMED for claim in broken):
                    break
                call = claims.arguments.call
                if call is None or (broken and broken[0].role is ClaimRole.VALID_CALL):
                    refusals = (PlanFailure(step, claim.role, claim.condition, claim.doubt or "") for claim in broken)
                    return breach or next((fail for fail in refusals if fail.role is ClaimRole.VALID_CALL), None)
                if call.name not in CONVERSATION:
                    self._redactor.note(call)
                ruling = chain.rule(call, lambda replacement: replacement)
                if ruling.call is None:
                    cause = broken[0] if broken else breach
                    return PlanFailure(step, ClaimRole.ALLOWED, cause.condition if cause else "a rule", ruling.reason)

                broken = [claim for claim in claims.after(step, planned) if claim.holds is False]
                if any(claim.role is ClaimRole.ASSUMED for claim in broken):
                    break
                warning = chain.record(call, json.dumps(claims.result, default=plain))
                if warning and (not broken or broken[0].doubt):  # The result lacks a field that is not declared.
                    break
                if warning and breach is None:
                    breach = PlanFailure(step, ClaimRole.CONTRACT_KEPT, broken[0].condition, warning)
        return breach
