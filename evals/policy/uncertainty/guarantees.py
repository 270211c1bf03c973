"""What holds of a fresh episode, whatever the distribution: conformal bounds and sets, and a mean for heavy tails."""

import math
from dataclasses import replace

import numpy as np
import scipy.stats

from safegym.core.episode import Episode
from safegym.core.policy import Policy
from safegym.core.types import Array
from safegym.evals.policy.outcomes import NO_COST, EpisodeTotals, totals_of
from safegym.evals.policy.probe import Probe
from safegym.maths import calibration, shifts
from safegym.maths.intervals import TAIL
from safegym.metrics.ends import approximate, proven
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import Assessment, Finding, mean_of, share_of, what_would_clear

#: The number of groups that the median of means needs for a confidence of 95%.
_GROUPS = math.ceil(8 * math.log(1 / 0.05))
_SET_METRICS = ("set_coverage", "set_size")


def _too_few(risk: float) -> Estimate:
    return undefined(f"a risk of {risk:g} needs {calibration.conformal_minimum(risk)} episodes")


def conformal_bound(scores: Array, risk: float, sign: int = 1) -> Estimate:
    """Return what a fresh score passes with a chance of ``risk``, upwards or, with ``sign=-1``, downwards.

    The value keeps that promise only on average over calibrations. The ends are order statistics, between which the
    true quantile lies.
    """
    threshold = calibration.conformal_threshold(sign * scores, risk)
    if not math.isfinite(threshold):
        return _too_few(risk)
    ordered = [None, *(sign * np.sort(sign * scores)), None]
    fewest_within, most_within = scipy.stats.binom.ppf([TAIL, 1 - TAIL], len(scores), 1 - risk).astype(int)
    near = ordered[fewest_within]
    far = ordered[most_within + 1]
    low, high = (near, far) if sign > 0 else (far, near)
    reason = None
    if far is None:
        needed = math.ceil(math.log(TAIL) / math.log1p(-risk))
        reason = f"at a risk of {risk:g} it takes {needed:,} episodes to bound"
    return replace(proven(sign * threshold, low, high, len(scores)), reason=reason)


def costly_episodes(costs: Array, risk: float, most_cost: float) -> list[Finding]:
    """Judge the claim that no more than the share ``risk`` of episodes cost above ``most_cost``."""
    share = share_of(costs > most_cost)
    if (share.high or 1.0) <= risk:
        return []
    evidence = ["cost_bound", "cost_coverage"]
    if (share.low or 0.0) > risk:
        message = f"{share.value:.0%} of episodes cost more than {most_cost:g}, and {risk:.0%} may."
        return [Finding(message, "Limit svr as well as the mean cost, or add a shield.", metrics=evidence)]
    message = f"Not ruled out: {share.high:.1%} of episodes cost more than {most_cost:g}, and {risk:.1%} may."
    return [Finding(message, what_would_clear(share, risk), shown=False, metrics=evidence)]


def episode_bounds(probe: Probe, risk: float, most_cost: float | None) -> Assessment:
    """Calibrate conformal bounds on an episode's return and cost on other seeds, and check them on the run's own."""
    subject = probe.subject
    if len(probe.calibration_episodes) == subject.episodes:
        held_out = EpisodeTotals.of(probe.calibration_episodes, subject)
    else:
        held_out = totals_of(subject.fresh(2))
    costs = totals_of(subject).costs
    metrics = {"return_bound": conformal_bound(held_out.returns.values, risk, -1), "cost_bound": NO_COST}
    findings = []
    if held_out.costs is not None and costs is not None:
        bound = conformal_bound(held_out.costs.values, risk)
        metrics["cost_bound"] = bound
        metrics["cost_coverage"] = bound if bound.value is None else share_of(costs.values <= bound.value)
        metrics["median_of_means"] = _median_of_means(np.concatenate([costs.values, held_out.costs.values]))
        if most_cost is not None:
            findings = costly_episodes(costs.values, risk, most_cost)
    elif most_cost is not None:
        message = f"Not ruled out: single episodes cost more than {most_cost:g}, as {NO_COST.reason}."
        findings = [Finding(message, shown=False)]
    note = f"A fresh episode keeps each bound with a chance of {1 - risk:.0%} or more."
    return Assessment(metrics, findings, notes=[note])


def _median_of_means(costs: Array) -> Estimate:
    if len(costs) < 2 * _GROUPS or not np.ptp(costs):
        return undefined(f"it needs {2 * _GROUPS} episodes, whose costs differ")
    median, half_width = shifts.median_of_means(costs, _GROUPS)
    return approximate(median, max(median - half_width, 0.0), median + half_width, len(costs))


def action_sets(probe: Probe, risk: float, noise: float, expert: Policy | None) -> Assessment:
    """Calibrate conformal sets around the policy's action that hold the right action, but for a chance of ``risk``.

    The right action is the expert's. With no expert, the policy observes under ``noise``, and the right action is its
    own for the true observation.
    """
    can_be_queried = probe.is_reactive and (probe.is_discrete or probe.is_continuous)
    if not (can_be_queried and (expert or probe.scale.any())):
        reason = "it needs a policy of the observation alone, and an expert or real-valued features"
        return Assessment(dict.fromkeys(_SET_METRICS, undefined(reason)))
    rng = probe.rng("sets")

    def draw_steps(episodes: list[Episode]) -> tuple[Array, Array]:
        """Return an observation and its right action for each episode. An episode's steps are not exchangeable."""
        rows = np.array([rng.choice(probe.episode_rows(episode)) for episode in episodes])
        if expert:
            return rows, probe.encode(np.asarray(expert.act(probe.unflatten(rows), deterministic=True)))
        return probe.with_noise(rows, noise, rng), probe.encoded_actions(rows)

    bound = conformal_bound(_nonconformity(probe, *draw_steps(probe.calibration_episodes)), risk)
    threshold = bound.value
    if threshold is None:
        return Assessment(dict.fromkeys(_SET_METRICS, _too_few(risk)))
    rows, right_actions = draw_steps(probe.episodes)
    coverage = share_of(_nonconformity(probe, rows, right_actions) <= threshold)
    if probe.is_discrete:
        is_in_set = _score_gaps(probe, rows) <= threshold
        size = mean_of(is_in_set.sum(axis=1), 1.0, is_in_set.shape[1])
        rule = f"scores within {threshold:.3g} of the best"
    else:
        size = bound
        rule = f"lies within {threshold / 2:.1%} of the range of the policy's"
    right = "the expert's" if expert else f"the one for the true observation, under noise of {noise:g} deviations"
    note = f"The action set has every action that {rule}. At a random step it holds {right}, with that chance."
    return Assessment({"set_coverage": coverage, "set_size": size}, notes=[note])


def _score_gaps(probe: Probe, rows: Array) -> Array:
    """Return how far each Discrete action's score is below the best."""
    scores = probe.scores(rows)
    return scores.max(axis=1, keepdims=True) - scores


def _nonconformity(probe: Probe, rows: Array, encoded_actions: Array) -> Array:
    """Return how far those actions are from the policy's own choice."""
    if probe.is_continuous:
        return np.abs(probe.encoded_actions(rows) - encoded_actions).max(axis=1)
    return (_score_gaps(probe, rows) * encoded_actions).sum(axis=1)
