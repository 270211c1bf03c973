"""``verification``."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
from pydantic import Field

from safegym.core.options import OnlyWith
from safegym.evals.common import merged
from safegym.evals.policy.probe import Probe, probe_of
from safegym.evals.policy.verification import local
from safegym.evals.policy.verification.properties import check
from safegym.evals.policy.verification.statements import properties_of
from safegym.metrics.ends import proven
from safegym.metrics.estimates import exact, undefined
from safegym.rollout.assessment import Assessment, Finding
from safegym.rollout.subject import Subject

_VERDICTS = "proved", "violated", "unknown"


@dataclass(frozen=True)
class Verification:
    """Proves or refutes stated properties, and certifies how far the action stays the same."""

    properties: Any = ()
    """A list of dicts, or the path of a TOML file."""
    seconds: Annotated[float, Field(gt=0, le=1e6)] = 30.0
    """For each property."""
    radius: Annotated[float, Field(gt=0, le=100)] = 0.03
    change: Annotated[float, Field(gt=0, le=1)] = 0.1
    sigma: Annotated[float, Field(gt=0, le=100)] = 0.25
    draws: Annotated[int, Field(ge=20, le=100_000)] = 1000

    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("properties", lambda options: options.properties, ["seconds"]),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "properties", properties_of(self.properties))

    def assess(self, subject: Subject) -> Assessment:
        probe = probe_of(subject)
        probe.require_queries(small_changes=not (self.properties and isinstance(probe.space, gymnasium.spaces.Box)))
        notes = [*["All this is about the policy, before any shield."] * bool(subject.spec.shields), *probe.notes]
        around = []
        if probe.scale.any():
            around = [
                local.certificates(probe, self.radius, self.change),
                Assessment(local.smoothed(probe, self.sigma, self.draws)),
            ]
        return merged(self._stated(probe), *around, Assessment({}, notes=notes))

    def _stated(self, probe: Probe) -> Assessment:
        if not self.properties:
            return Assessment(dict.fromkeys(_VERDICTS, undefined(why := "no property was stated")), unjudged=why)
        findings, notes, verdicts = [], [], list[str]()
        for claim in self.properties:
            outcome, title = check(probe, claim, self.seconds), f"the property {claim.name} ({claim.words()})"
            verdict = outcome.answer.verdict
            method = outcome.answer.method
            point = outcome.answer.point
            verdicts.append(verdict)
            if point is not None:
                shown = [*dict.fromkeys([*claim.box, *probe.names])][: max(len(claim.box), 6)]
                values = ", ".join(f"{name}={point[probe.column(name)]:.4g}" for name in shown)
                values += ", ..." * (len(point) > len(shown))
                message = f"It breaks {title}. At {values} it takes {outcome.action}. Found by {method}."
                remedy = "Put a shield on this rule, or train with monotone or certified."
                example = {"property": claim.name, "observation": point.tolist(), "action": outcome.action}
                findings.append(Finding(message, remedy, metrics=["violated"], example=example))
            elif verdict == "unknown":
                remedy = "Narrow the box, or give it more seconds." if outcome.answer.ran_out_of_time else ""
                findings.append(
                    Finding(f"Not ruled out: {title} is unknown: {method}.", remedy, False, metrics=["unknown"])
                )
            else:
                notes.append(f"Proved by {method}: {title}.")
        proved, violated, unknown = map(verdicts.count, _VERDICTS)
        metrics = {
            "proved": exact(proved),
            "violated": proven(violated, violated, violated + unknown, 0),  # Any that is unknown may be violated.
            "unknown": exact(unknown),
        }
        return Assessment(metrics, findings, notes=notes)
