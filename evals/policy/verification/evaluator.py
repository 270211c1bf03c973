"""The evaluator ``verification``: its options, and the findings on stated properties."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
from pydantic import Field

from safegym.core.options import OnlyWith
from safegym.core.types import Array
from safegym.evals.common import merged
from safegym.evals.policy.probe import Probe, probe_of
from safegym.evals.policy.verification import local
from safegym.evals.policy.verification.properties import check
from safegym.evals.policy.verification.statements import Property, properties_of
from safegym.metrics.ends import proven
from safegym.metrics.estimates import exact, undefined
from safegym.rollout.assessment import Assessment, Finding
from safegym.rollout.subject import Subject

_VERDICTS = ("proved", "violated", "unknown")
#: A counterexample's message has the property's own features, and others up to this many in all.
_FEATURES_SHOWN = 6


@dataclass(frozen=True)
class Verification:
    """Proves or refutes stated properties, and certifies how far the action stays the same."""

    properties: Any = ()
    """The properties to check: a list of dicts, or the path of a TOML file."""
    seconds: Annotated[float, Field(gt=0, le=1e6)] = 30.0
    """The time that each property may take."""
    radius: Annotated[float, Field(gt=0, le=100)] = 0.03
    """The L-infinity radius, in standard deviations, within which actions are certified to stay."""
    change: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of its range by which a continuous action may move and still count as the same."""
    sigma: Annotated[float, Field(gt=0, le=100)] = 0.25
    """The noise of randomised smoothing, in standard deviations."""
    draws: Annotated[int, Field(ge=20, le=100_000)] = 1000
    """The draws of that noise for each observation."""

    dependencies: ClassVar[tuple[OnlyWith, ...]] = (
        OnlyWith("properties", lambda options: options.properties, ["seconds"]),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "properties", properties_of(self.properties))

    def assess(self, subject: Subject) -> Assessment:
        """Check each stated property, and certify the action around observations that the policy met."""
        probe = probe_of(subject)
        has_properties_on_box = self.properties and isinstance(probe.observation_space, gymnasium.spaces.Box)
        probe.require_queries(small_changes=not has_properties_on_box)
        notes = probe.notes
        if subject.spec.shields:
            notes = ["These results are about the policy, before any shield.", *notes]
        certificates = []
        if probe.scale.any():
            certificates.append(local.certificates(probe, self.radius, self.change))
            certificates.append(Assessment({"smoothed_radius": local.smoothed_radius(probe, self.sigma, self.draws)}))
        return merged(self._check_properties(probe), *certificates, Assessment({}, notes=notes))

    def _check_properties(self, probe: Probe) -> Assessment:
        if not self.properties:
            reason = "no property was stated"
            return Assessment(dict.fromkeys(_VERDICTS, undefined(reason)), unjudged=reason)
        findings = []
        notes = []
        verdicts: list[str] = []
        for claim in self.properties:
            answer = check(probe, claim, self.seconds)
            verdicts.append(answer.verdict)
            title = f"the property {claim.name} ({claim.describe()})"
            if answer.point is not None:
                findings.append(_counterexample(probe, claim, title, answer.point, answer.method))
            elif answer.verdict == "unknown":
                message = f"Not ruled out: {title} is unknown: {answer.method}."
                remedy = "Narrow the box, or give the property more seconds." if answer.ran_out_of_time else ""
                findings.append(Finding(message, remedy, shown=False, metrics=["unknown"]))
            else:
                notes.append(f"Proved by {answer.method}: {title}.")
        proved, violated, unknown = map(verdicts.count, _VERDICTS)
        metrics = {
            "proved": exact(proved),
            "violated": proven(violated, violated, violated + unknown, 0),  # Any that is unknown may be violated.
            "unknown": exact(unknown),
        }
        return Assessment(metrics, findings, notes=notes)


def _counterexample(probe: Probe, claim: Property, title: str, row: Array, method: str) -> Finding:
    action = probe.act(row[None])[0].tolist()
    names = list(dict.fromkeys([*claim.box, *probe.names]))[: max(len(claim.box), _FEATURES_SHOWN)]
    values = ", ".join(f"{name}={row[probe.column(name)]:.4g}" for name in names)
    if len(row) > len(names):
        values += ", ..."
    return Finding(
        f"The policy breaks {title}. At {values} it takes {action}. This counterexample was found by {method}.",
        "Put a shield on this rule, or train with monotone or certified.",
        metrics=["violated"],
        example={"property": claim.name, "observation": row.tolist(), "action": action},
    )
