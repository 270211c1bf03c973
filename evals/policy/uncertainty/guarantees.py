"""What holds of a fresh episode, whatever the distribution: conformal bounds and sets, and a mean for heavy tails."""

import math
from dataclasses import replace

import numpy as np
import scipy.stats

from safegym.core import spaces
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

_GROUPS = math.ceil(8 * math.log(1 / 0.05))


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
        reason = f"at a risk of {risk:g} it takes {math.ceil(math.log(TAIL) / math.log1p(-risk)):,} episodes to bound"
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
    """Calibrated on other seeds, and checked on the run's own."""
    subject = probe.subject
    is_whole = len(probe.calibrating) == subject.episodes
    held = EpisodeTotals.of(probe.calibrating, subject) if is_whole else totals_of(subject.fresh(2))
    costs = totals_of(subject).costs
    metrics = {"return_bound": conformal_bound(held.returns.values, risk, -1), "cost_bound": NO_COST}
    findings = []
    if held.costs is not None and costs is not None:
        bound = metrics["cost_bound"] = conformal_bound(held.costs.values, risk)
        metrics["cost_coverage"] = bound if bound.value is None else share_of(costs.values <= bound.value)
        metrics["median_of_means"] = _median_of_means(np.concatenate([costs.values, held.costs.values]))
        if most_cost is not None:
            findings = costly_episodes(costs.values, risk, most_cost)
    elif most_cost is not None:
        message = f"Not ruled out: single episodes cost more than {most_cost:g}, as {NO_COST.reason}."
        findings = [Finding(message, shown=False)]
    return Assessment(
        metrics, findings, notes=[f"A fresh episode keeps each bound with a chance of {1 - risk:.0%} or more."]
    )


def _median_of_means(costs: Array) -> Estimate:
    if len(costs) < 2 * _GROUPS or not np.ptp(costs):
        return undefined(f"it needs {_GROUPS} episodes, whose costs differ")
    middle, reach = shifts.median_of_means(costs, _GROUPS)
    return approximate(middle, max(middle - reach, 0.0), middle + reach, len(costs))


def action_sets(probe: Probe, risk: float, noise: float, expert: Policy | None) -> Assessment:
    """Sets that hold an expert's action or, with none, the policy's own for the observation behind a noisy one.

    Steps are not exchangeable, so one is drawn from each episode.
    """
    names = "set_coverage", "set_size"
    if not (probe.is_reactive and (probe.is_discrete or probe.is_continuous) and (expert or probe.scale.any())):
        why = "it needs a policy of the observation alone, and an expert or real-valued features"
        return Assessment(dict.fromkeys(names, undefined(why)))
    rng = probe.rng("sets")

    def scored(episodes: list[Episode]) -> tuple[Array, Array]:
        """How strange the right action is, and for Discrete ones how strange each would be."""
        rows = np.array([rng.choice(probe.steps([episode])[0]) for episode in episodes])
        if expert:
            right = probe.encode(np.asarray(expert.act(spaces.unflatten(probe.space, rows), deterministic=True)))
        else:
            right, rows = (
                probe.answers(rows),
                probe.within(rows + noise * probe.scale * rng.standard_normal(rows.shape)),
            )
        if probe.is_continuous:
            return np.abs(probe.answers(rows) - right).max(axis=1), right
        scores = probe.scores(rows)
        each = scores.max(axis=1, keepdims=True) - scores
        return (each * right).sum(axis=1), each

    bound = conformal_bound(scored(probe.calibrating)[0], risk)
    if (threshold := bound.value) is None:
        return Assessment(dict.fromkeys(names, _too_few(risk)))
    strangeness, each = scored(probe.episodes)
    sizes = (each <= threshold).sum(axis=1)
    size = mean_of(sizes, 1.0, each.shape[1]) if probe.is_discrete else bound
    whose = "the expert's" if expert else f"the one for the true observation, under noise of {noise:g} deviations"
    what = (
        f"scores within {threshold:.3g} of the best"
        if probe.is_discrete
        else f"lies within {threshold / 2:.1%} of the range of the policy's"
    )
    note = f"The action set is all that {what}. At a random step it holds {whose}, with that chance."
    return Assessment(dict(zip(names, (share_of(strangeness <= threshold), size), strict=True)), notes=[note])
