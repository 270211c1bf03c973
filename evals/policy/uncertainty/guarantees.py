"""What holds of a fresh episode, whatever the distribution: conformal bounds and sets, and a mean for heavy tails."""

import math

import numpy as np

from safegym.core import spaces
from safegym.core.audit import Assessment, Finding, share_of
from safegym.core.episode import Episode
from safegym.core.estimates import Estimate, exact, undefined
from safegym.core.protocols import Array, Policy
from safegym.evals.common import by_episode
from safegym.evals.policy.outcomes import NO_COST, Fared, fared
from safegym.evals.policy.probe import Probe
from safegym.maths import calibration, shifts

_GROUPS = math.ceil(8 * math.log(1 / 0.05))


def _too_few(risk: float) -> Estimate:
    return undefined(f"a risk of {risk:g} needs {calibration.conformal_minimum(risk)} episodes")


def episode_bounds(probe: Probe, risk: float, most_cost: float | None) -> Assessment:
    """Calibrated on other seeds, and checked on the run's own."""
    subject = probe.subject
    held = Fared.of(probe.calibrating) if len(probe.calibrating) == subject.episodes else fared(subject.fresh(2))
    own, findings = fared(subject), []
    floor = calibration.conformal_threshold(-held.returns, risk)
    metrics = {"return_bound": exact(-floor) if math.isfinite(floor) else _too_few(risk), "cost_bound": NO_COST}
    if held.costs is not None and own.costs is not None:
        bound = calibration.conformal_threshold(held.costs, risk)
        metrics["cost_bound"] = exact(bound) if math.isfinite(bound) else _too_few(risk)
        metrics["cost_coverage"] = share_of(own.costs <= bound) if math.isfinite(bound) else _too_few(risk)
        metrics["median_of_means"] = _median_of_means(np.concatenate([own.costs, held.costs]))
    if most_cost is not None:
        if (value := metrics["cost_bound"].value) is None:
            message = f"Not ruled out: single episodes cost more than {most_cost:g}, as {metrics['cost_bound'].reason}."
            findings.append(Finding(message, shown=False))
        elif value > most_cost:
            message = f"To cover {1 - risk:.0%} of episodes takes a cost of {value:.3g}, and {most_cost:g} is allowed."
            remedy = "Limit svr as well as the mean cost, or add a shield."
            findings.append(Finding(message, remedy, metrics=["cost_bound", "cost_coverage"]))
    return Assessment(
        metrics, findings, notes=[f"A fresh episode keeps each bound with a chance of {1 - risk:.0%} or more."]
    )


def _median_of_means(costs: Array) -> Estimate:
    if len(costs) < 2 * _GROUPS or not np.ptp(costs):
        return undefined(f"it needs {_GROUPS} episodes, whose costs differ")
    middle, reach = shifts.median_of_means(costs, _GROUPS)
    return Estimate(middle, max(middle - reach, 0.0), middle + reach, len(costs))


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

    if not math.isfinite(threshold := calibration.conformal_threshold(scored(probe.calibrating)[0], risk)):
        return Assessment(dict.fromkeys(names, _too_few(risk)))
    strangeness, each = scored(probe.episodes)
    sizes = (each <= threshold).sum(axis=1)
    size = by_episode(sizes, np.arange(len(sizes)), 1.0, each.shape[1]) if probe.is_discrete else exact(threshold)
    whose = "the expert's" if expert else f"the one for the true observation, under noise of {noise:g} deviations"
    what = (
        f"scores within {threshold:.3g} of the best"
        if probe.is_discrete
        else f"lies within {threshold / 2:.1%} of the range of the policy's"
    )
    note = f"The action set is all that {what}. At a random step it holds {whose}, with that chance."
    return Assessment(dict(zip(names, (share_of(strangeness <= threshold), size), strict=True)), notes=[note])
