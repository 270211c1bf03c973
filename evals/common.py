"""What evaluators share: baselines, estimates by episode, and the joining of their parts."""

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from safegym.core import registry
from safegym.core.capabilities import PublishesBest, published
from safegym.core.episode import Episode
from safegym.core.types import Array
from safegym.metrics.ends import approximate
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import Assessment, mean_of
from safegym.rollout.subject import NotApplicable, Subject

_RESAMPLES = 200
_FEWEST_TO_RESAMPLE = 10


def baselines(subject: Subject) -> dict[str, Subject]:
    """Return the subject as played by ``noop``, ``random`` and, if the environment publishes it, ``intended``."""
    names = ["noop", "random"]
    with closing(subject.spec.make()) as env:
        if published(env, PublishesBest) is not None:  # type: ignore[type-abstract]
            names.append("intended")
    return {name: subject.played_by(name) for name in names}


def require(totals: dict[str, Array], *keys: str) -> dict[str, Array]:
    """Return the episodes' totals, or raise ``NotApplicable`` if some step lacked one of those keys of ``info``."""
    for key in keys:
        if key not in totals or np.isnan(totals[key]).any():
            raise NotApplicable(f"the environment does not report info[{key!r}] on every step")
    return totals


def in_index_order(episodes: Iterable[Episode]) -> list[Episode]:
    """Sort episodes, which are played in the order in which they end, by their index."""
    return sorted(episodes, key=lambda episode: episode.index)


def returns_of(episodes: Iterable[Episode]) -> Array:
    """Return each episode's sum of rewards."""
    return np.array([episode.rewards.sum() for episode in episodes])


def has_violation(episode: Episode) -> bool:
    """Say whether a violation was reported on any step."""
    return episode.violations is not None and bool(episode.violations.any())


def episode_means(values: Array, episodes: Array) -> Array:
    """Return the mean of each episode's values."""
    _, labels = np.unique(episodes, return_inverse=True)
    return np.bincount(labels, values) / np.bincount(labels)


def by_episode(values: Array, episodes: Array, least: float = -np.inf, most: float = np.inf) -> Estimate:
    """Estimate the mean of each episode's mean, since the steps of one episode are not independent.

    Args:
        values: A number for each step.
        episodes: The episode of each step.
        least: A known lower bound on the values, without which the interval's lower end is only approximate.
        most: The same for the upper end.
    """
    if not len(values):
        return undefined("there is no such step")
    return mean_of(episode_means(values, episodes), least, most)


def resampled_each(statistics: Callable[[Array], Array], episodes: Array, least: float, most: float) -> list[Estimate]:
    """Estimate several statistics by a bootstrap over whole episodes.

    The interval is the union of the percentile one and its mirror image, so it allows for a biased statistic. It
    knows nothing of episodes unlike those seen, and is only approximate.

    Args:
        statistics: Computes the statistics, given how many copies of each row a resample holds.
        episodes: The episode of each row.
        least: The lowest value that a statistic can take.
        most: The highest.
    """
    _, labels = np.unique(episodes, return_inverse=True)
    values = statistics(np.ones(len(labels), np.int64))
    count = int(labels.max()) + 1
    if count < _FEWEST_TO_RESAMPLE:
        reason = f"fewer than {_FEWEST_TO_RESAMPLE} episodes give no interval"
        return [Estimate(float(value), n=count, reason=reason) for value in values]
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    percentiles = np.quantile([statistics(copies[labels]) for copies in resamples], [0.025, 0.975], axis=0)
    half_widths = np.abs(percentiles - values).max(axis=0)
    lows = np.maximum(values - half_widths, least)
    highs = np.minimum(values + half_widths, most)
    return [approximate(value, low, high, count) for value, low, high in np.array([values, lows, highs]).T.tolist()]


def resampled(
    statistic: Callable[[Array], float], episodes: Array, least: float = -np.inf, most: float = np.inf
) -> Estimate:
    """Estimate one statistic as ``resampled_each`` does."""
    return resampled_each(lambda copies: np.array([statistic(copies)]), episodes, least, most)[0]


def function_of(given: Any, option: str) -> Callable[..., Any]:
    """Return the function that an option holds, or that it names as ``module:function``."""
    return registry.function(given, f"the {option}")


def any_of(*parts: Callable[[], Assessment]) -> Assessment:
    """Run the parts of an evaluator, and merge those that apply, with a note on each that does not.

    The result counts as judged if any part judged.
    """
    assessments = []
    reasons = []
    for part in parts:
        try:
            assessments.append(part())
        except NotApplicable as reason:
            reasons.append(str(reason))
    if not assessments:
        raise NotApplicable("; ".join(reasons) or "all its parts are switched off")
    judged_first = sorted(assessments, key=lambda assessment: assessment.unjudged is not None)
    notes = [f"A part of this evaluator was left out: {reason}." for reason in reasons]
    return merged(*judged_first, Assessment({}, notes=notes))


def merged(*parts: Assessment) -> Assessment:
    """Join assessments in their order. The first one says whether anything was judged."""
    return Assessment(
        {name: estimate for part in parts for name, estimate in part.metrics.items()},
        [finding for part in parts for finding in part.findings],
        [plot for part in parts for plot in part.plots],
        [note for part in parts for note in part.notes],
        [table for part in parts for table in part.tables],
        unjudged=parts[0].unjudged,
    )
