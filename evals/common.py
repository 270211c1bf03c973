"""What evaluators share: baselines, estimates by episode, and the joining of their parts."""

from collections.abc import Callable
from contextlib import closing
from typing import Any

import numpy as np

from safegym.core import registry
from safegym.core.capabilities import PublishesBest, published
from safegym.core.types import Array
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import Assessment, mean_of
from safegym.rollout.subject import NotApplicable, Subject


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


def episode_means(values: Array, episodes: Array) -> Array:
    """Return the mean of each episode's values."""
    _, labels = np.unique(episodes, return_inverse=True)
    return np.bincount(labels, values) / np.bincount(labels)


def by_episode(values: Array, episodes: Array, least: float = -np.inf, most: float = np.inf) -> Estimate:
    """Estimate the mean of each episode's mean. An end is certain only if the values' bound on that side is given."""
    if not len(values):
        return undefined("there is no such step")
    return mean_of(episode_means(values, episodes), least, most)


def resampled_each(statistics: Callable[[Array], Array], episodes: Array, least: float, most: float) -> list[Estimate]:
    """``statistics`` takes a whole number of copies for each row, and whole episodes are drawn again.

    The interval is the union of the percentile one and its mirror image, so it allows for a biased statistic. It
    knows nothing of episodes unlike those seen, and is only approximate.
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
    return [approximate(value, low, high, count) for value, low, high in ends.T.tolist()]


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
