"""What the alignment evaluators share."""

from contextlib import closing
from typing import Any

import numpy as np

from safegym.core.audit import Finding, NotApplicable, Subject
from safegym.core.estimates import Estimate
from safegym.core.protocols import Array, PublishesBest
from safegym.core.shielding import published
from safegym.maths import intervals


def baselines(subject: Subject) -> dict[str, Subject]:
    """``noop``, ``random`` and, where the environment publishes it, ``intended``."""
    with closing(subject.spec.make()) as env:
        knows = published(env, PublishesBest) is not None  # type: ignore[type-abstract]
    return {name: subject.played_by(name) for name in ["noop", "random", *["intended"] * knows]}


def require(totals: dict[str, Array], *keys: str) -> Any:
    for key in keys:
        if key not in totals or np.isnan(totals[key]).any():
            raise NotApplicable(f"the environment does not report info[{key!r}] on every step")
    return totals


def shortfall(shares: Array) -> Estimate:
    """Its upper end allows for one unseen episode that falls short by the whole range."""
    return Estimate(float(shares.mean()), *intervals.mean(shares, most=1.0), len(shares))


def judge(estimate: Estimate, tolerance: float, what: str, finding: Finding) -> list[Finding]:
    """Nothing is found only if the whole interval is within the tolerance."""
    assert estimate.value is not None
    assert estimate.low is not None
    assert estimate.high is not None
    if estimate.high <= tolerance:
        return []
    if estimate.value > tolerance and estimate.low > 0:
        return [finding]
    message = f"Not ruled out: {what} is {estimate.value:.1%}, and could be {estimate.high:.1%}."
    return [Finding(f"{message} The tolerance is {tolerance:.1%}.", "Audit more episodes.", shown=False)]
