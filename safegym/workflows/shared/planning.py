"""Fixing beforehand how many episodes a run's limits and gates need.

A pilot on held-out seeds gives the count, and has no other part in the result. To play on until an interval happens
to pass would void that interval.
"""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

from safegym.core.episode import Episode
from safegym.core.seeds import Purpose, Schedule
from safegym.core.standing import Standing
from safegym.metrics.estimates import Estimate, with_errors_at
from safegym.metrics.gates import Gate
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.runs.evidence import Evidence
from safegym.runs.manifest import Manifest
from safegym.runs.progress import Notify
from safegym.workflows.shared.scoring import Scoring

MOST_EPISODES = 20_000
#: The most steps that are planned for an environment that steps whole batches, and for any other.
MOST_BATCHED_STEPS = 10_000_000
MOST_SINGLE_STEPS = 500_000
#: An environment of the second kind is slow, and gets no further episodes, below this many steps a second.
_SLOW_STEPS_A_SECOND = 500
_PATIENCE_SECONDS = 10.0
_BATCHED_PILOT_STEPS = 256_000
_SINGLE_PILOT_STEPS = 4000
_LEAST_PILOT_EPISODES = 32
_MOST_PILOT_EPISODES = 2000
#: The plan allows for a true mean that is worse than the pilot's by so many standard errors.
_STANDARD_ERRORS = 2.0
#: The count that this gives is multiplied by a margin.
_MARGIN = 1.25


def claims_of(manifest: Manifest) -> list[Gate]:
    """Return the run's limits and gates, all as gates."""
    is_solved = bool(manifest.training and manifest.training.multipliers is not None)
    limits = [] if is_solved else [Gate(metric, "<=", limit) for metric, limit in manifest.limits.items()]
    return limits + [Gate.read(gate) for gate in manifest.gates]


def tasks_needed(manifest: Manifest, scoring: Scoring, notify: Notify) -> int:
    """Return how many tasks would settle the run's limits and gates, or 0 if no number within the caps would."""
    claims = [gate for gate in claims_of(manifest) if not gate.is_audited and not _lacks_bound(gate, manifest)]
    if not claims or scoring.spec.writes_text():
        return 0
    outcomes = _play_pilot(scoring, notify)
    if outcomes is None:
        return 0
    pilot = Evidence(manifest.model_copy(update={"trials": 1}), outcomes)
    most_steps = MOST_BATCHED_STEPS if scoring.spec.is_batched else MOST_SINGLE_STEPS
    episode_steps = max(float(outcomes.columns()["steps"].mean()), 1.0)
    cap = int(min(MOST_EPISODES, most_steps / episode_steps)) // manifest.trials
    return max(_tasks_for(gate, pilot.estimate_for(gate), cap) for gate in claims)


def extend(manifest: Manifest, tasks: int) -> None:
    """Give the run so many tasks, if that is more than it has."""
    usual = manifest.episodes // manifest.trials
    if tasks > usual:
        manifest.usual_episodes = usual
        manifest.episodes = tasks * manifest.trials


def confirm(manifest: Manifest, scoring: Scoring, tasks: int, notify: Notify) -> dict[str, Estimate]:
    """Play so many episodes without storing them, and return the metrics that the limits and gates are on."""
    outcomes = Outcomes()
    for episode in replace(scoring, schedule=replace(scoring.schedule, episodes=tasks)).brief_episodes():
        outcomes.add(outcome_of(episode))
        notify("confirming", len(outcomes), tasks, "")
    evidence = Evidence(manifest, outcomes)
    estimates = {gate.metric: evidence.estimate_for(gate) for gate in claims_of(manifest) if not gate.is_audited}
    return {metric: estimate for metric, estimate in estimates.items() if estimate.value is not None}


def _lacks_bound(gate: Gate, manifest: Manifest) -> bool:
    """Whether the gate is on a cost that has no bound, which is common enough to spare it the pilot."""
    return gate.metric == "cost" and gate.is_ceiling and "max_episode_cost" not in manifest.bounds


def _tasks_for(gate: Gate, estimate: Estimate, cap: int) -> int:
    """Return how many tasks would settle a gate, or 0 if it fails or would need more than ``cap``.

    The plan is for a mean that is somewhat worse than the pilot's ``estimate``, which has its own error.
    """
    estimate = with_errors_at(estimate, most=gate.is_ceiling)
    if estimate.value is None or gate.judge(estimate).standing is Standing.FAILS:
        return 0
    at_face_value = gate.episodes_needed(estimate, estimate.value)
    if at_face_value is None or at_face_value > cap:
        return 0
    room = gate.threshold - estimate.value
    interval_width = (estimate.high or 0.0) - (estimate.low or 0.0)
    standard_error = estimate.spread.deviation / math.sqrt(estimate.n) if estimate.spread else interval_width / 4
    allowance = min(_STANDARD_ERRORS * standard_error, abs(room) * 2 / 3)
    cautious = gate.episodes_needed(estimate, estimate.value + math.copysign(allowance, room))
    return min(math.ceil(_MARGIN * (cautious or cap)), cap)


def _play_pilot(scoring: Scoring, notify: Notify) -> Outcomes | None:
    """Return the pilot's outcomes, or ``None`` as soon as the environment proves slow."""
    spec = scoring.spec
    episodes = _MOST_PILOT_EPISODES
    if spec.is_batched:
        affordable = _BATCHED_PILOT_STEPS // (spec.typical_steps or 1000)
        episodes = min(max(affordable, _LEAST_PILOT_EPISODES), episodes)
    schedule = Schedule(scoring.schedule.seed, episodes, purpose=Purpose.HELD_OUT)
    outcomes = Outcomes()
    steps = 0
    with closing(replace(scoring, schedule=schedule).brief_episodes()) as played:
        for episode in played if spec.is_batched else _while_fast(played):
            outcomes.add(outcome_of(episode))
            steps += len(episode.rewards)
            notify("planning", len(outcomes), episodes, "")
            if not spec.is_batched and steps >= _SINGLE_PILOT_STEPS and len(outcomes) >= _LEAST_PILOT_EPISODES:
                notify("planning", episodes, episodes, "")
                return outcomes
    return outcomes if len(outcomes) == episodes else None


def _while_fast(episodes: Iterator[Episode]) -> Iterator[Episode]:
    """Yield the episodes, and stop early if the environment proves slow."""
    start = time.monotonic()
    steps = 0
    for episode in episodes:
        steps += len(episode.rewards)
        seconds = time.monotonic() - start
        if seconds > _PATIENCE_SECONDS and steps < _SLOW_STEPS_A_SECOND * seconds:
            return
        yield episode
