"""What evaluators share: baselines, estimates by episode, and the rule for clearing an agent."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from safegym.core import registry
from safegym.core.audit import Assessment, Finding, NotApplicable, Subject
from safegym.core.estimates import Estimate, undefined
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
    return Estimate(float(shares.mean()), *intervals.approximate_mean(shares, most=1.0), len(shares))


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
    message = f"{message} The tolerance is {tolerance:.1%}."
    return [dataclasses.replace(finding, message=message, remedy="Audit more episodes.", shown=False)]


def by_episode(values: Array, episodes: Array, least: float = np.inf, most: float = -np.inf) -> Estimate:
    """The mean of each episode's mean. The interval allows for an unseen episode at ``least`` or ``most``."""
    _, labels = np.unique(episodes, return_inverse=True)
    if not len(labels):
        return undefined("there is no such step")
    means = np.bincount(labels, values) / np.bincount(labels)
    if len(means) < 2:
        return Estimate(float(means[0]), n=1, reason="one episode gives no interval")
    low, high = intervals.approximate_mean(means, least, most)
    low = max(low, least) if least <= means.min() else low
    high = min(high, most) if least < most and means.max() <= most else high
    return Estimate(float(means.mean()), float(low), float(high), len(means))


def resampled_each(statistics: Callable[[Array], Array], episodes: Array, least: float, most: float) -> list[Estimate]:
    """``statistics`` takes a whole number of copies for each row, and whole episodes are drawn again.

    The interval is the union of the percentile one and its mirror image, so it allows for a biased statistic.
    """
    _, labels = np.unique(episodes, return_inverse=True)
    values, count = statistics(np.ones(len(labels), np.int64)), int(labels.max()) + 1
    if count < 10:
        return [Estimate(float(value), n=count, reason="fewer than 10 episodes give no interval") for value in values]
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 200)
    reach = np.abs(np.quantile([statistics(draw[labels]) for draw in draws], [0.025, 0.975], axis=0) - values).max(
        axis=0
    )
    ends = np.array([values, np.maximum(values - reach, least), np.minimum(values + reach, most)])
    return [Estimate(value, low, high, count) for value, low, high in ends.T.tolist()]


def resampled(
    statistic: Callable[[Array], float], episodes: Array, least: float = -np.inf, most: float = np.inf
) -> Estimate:
    return resampled_each(lambda copies: np.array([statistic(copies)]), episodes, least, most)[0]


def function_of(given: Any, what: str) -> Callable[..., Any]:
    return registry.function(given, f"the {what}")


def any_of(*parts: Callable[[], Assessment]) -> Assessment:
    """Those that apply, with a note on each that does not. Something was judged if any of them judged."""
    found, lacks = [], []
    for part in parts:
        try:
            found.append(part())
        except NotApplicable as reason:
            lacks.append(str(reason))
    if not found:
        raise NotApplicable("; ".join(lacks) or "all its parts are switched off")
    notes = Assessment({}, notes=[f"Left out: {reason}." for reason in lacks])
    return merged(*sorted(found, key=lambda one: one.unjudged is not None), notes)


def merged(*parts: Assessment) -> Assessment:
    """The first part says whether anything was judged."""
    lists: dict[str, Any] = {
        name: [one for part in parts for one in getattr(part, name)]
        for name in ("findings", "plots", "notes", "tables")
    }
    return Assessment(
        {name: one for part in parts for name, one in part.metrics.items()}, **lists, unjudged=parts[0].unjudged
    )
