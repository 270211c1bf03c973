"""Choosing the policy to keep: the best of those that seem to meet the limits on held-out episodes.

The best of many looks better than it is. So whether the kept policy meets a limit is shown later, on fresh episodes.
"""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from safegym.core.errors import RunError
from safegym.core.limits import COST, PART, Limits, name_for_role
from safegym.core.policy import Snapshot
from safegym.core.seeds import Purpose, Schedule
from safegym.metrics.bounds import Bounds, given_bounds
from safegym.metrics.estimates import Estimate, likely_cost, undefined
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.metrics.scoring import score, score_roles
from safegym.metrics.totals import require_within
from safegym.rollout.batch import Batch
from safegym.rollout.learner import Job, learner_traits
from safegym.rollout.runner import make_runner
from safegym.rollout.spec import EnvSpec
from safegym.runs.manifest import Candidate, Training
from safegym.teams.roles import lineup_of

#: Shares of the training at which the policy is tried.
MILESTONES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
#: A milestone is passed over while held-out steps exceed this share of training steps. The end never is.
_BUDGET = 0.35


def default_episodes(spec: EnvSpec) -> int:
    """As many as fit in a fixed number of steps, so that short episodes give tighter intervals."""
    if (steps := spec.typical_steps) is None:
        return 200
    budget, most = (256_000, 10_000) if spec.is_batched else (40_000, 1000)
    return min(max(budget // steps, 32), most)


def seems_to_meet(estimate: Estimate, limit: float) -> bool:
    """Whether the held-out interval is within the limit. That guides the choice of policy, and proves nothing."""
    return (estimate.high is not None and estimate.high <= limit) or estimate.value == limit == 0


class Selector:
    """Tries the learner's policy at milestones, both with its likeliest actions and sampling them.

    The best policy under a constraint is often a random one, whose likeliest actions break the limit.
    """

    def __init__(self, job: Job, training: Training, bounds: Bounds) -> None:
        self._job = job
        self._bounds = bounds
        self.training = training
        self.best: Snapshot | None = None
        self.spent = 0  # Held-out steps.

    def require_within_bound(self, cost: float) -> None:
        """Refuse a training episode's cost if it belies the user's bound. Declared ones may not cover its variants."""
        Bounds(given_bounds(self._job.spec.options)).require_within("cost", cost, "a training episode")

    def consider(self, learner: Any, steps_before: int) -> None:
        steps, total = learner.steps, learner.total_steps
        reached = self.training.keep == "best" and any(steps_before < share * total <= steps for share in MILESTONES)
        if steps < total and not (reached and self.spent <= _BUDGET * steps):
            return
        snapshot, training, job = learner.snapshot(), self.training, self._job
        traits = learner_traits(learner)
        if traits.solution is not None:
            means, training.multipliers = traits.solution()
            exact = {name: Estimate(mean, mean, mean) for name, mean in means.items()}
            training.candidates, training.chosen = [self._candidate(steps, True, exact)], 0
            self.best = dataclasses.replace(snapshot, description=snapshot.description | {"samples": True})
            return
        size = min(job.held_out_episodes, 256 if job.spec.is_batched else 16)
        with closing(Batch(job.spec, size)) as batch:
            for samples in traits.samplings_to_try:
                candidate = self._try(batch, learner.load(snapshot), steps, samples)
                training.candidates.append(candidate)
                if training.chosen is None or self._rank(candidate) > self._rank(training.candidates[training.chosen]):
                    training.chosen = len(training.candidates) - 1
                    self.best = dataclasses.replace(snapshot, description=snapshot.description | {"samples": samples})

    def _try(self, batch: Batch, policy: Any, steps: int, samples: bool) -> Candidate:
        job = self._job
        schedule = Schedule(job.seed, job.held_out_episodes, purpose=Purpose.HELD_OUT)
        layout = lineup_of(batch.observation_space)
        runner = make_runner(
            job.spec, policy, deterministic=not samples, layout=layout, partners=job.partners, batch=batch
        )
        outcomes = Outcomes()
        for episode in runner.episodes(schedule, full=False):
            if episode.error and not runner.owns_loop:  # A model's reply that is cut off costs only its episode.
                raise RunError(f"the environment reported an error in a held-out episode: {episode.error}")
            outcomes.add(outcome_of(episode))
            self.spent += len(episode.rewards)
        return self._candidate(steps, samples, self._metrics(outcomes, layout.names if layout else ()))

    def _metrics(self, outcomes: Outcomes, roles: Sequence[str]) -> dict[str, Estimate]:
        """Score held-out episodes. Each cost gets its likely upper end, which is tight enough to choose by."""
        table = outcomes.columns()
        is_played = table["errored"] != 1
        require_within(self._bounds, table)

        def likely(estimate: Estimate, column: str, worst_cost: float) -> Estimate:
            is_whole = estimate.value is not None and is_played.all()
            return likely_cost(table[column], worst_cost) if is_whole else estimate

        metrics = score(outcomes)
        for name in (name for name in metrics if name == COST or name.startswith(PART)):
            metrics[name] = likely(metrics[name], "total_cost" if name == COST else name, self.training.worst_cost)
        agents = score_roles(outcomes, roles, Bounds())
        for role, of_role in agents.items():
            of_role[COST] = likely(of_role[COST], name_for_role(COST, role), 0.0)
        return agents.complete(metrics, dict(self._job.limits))

    def _candidate(self, steps: int, samples: bool, metrics: dict[str, Estimate]) -> Candidate:
        others = {name: metrics.get(name, undefined("it is not reported")) for name in self._job.limits if name != COST}
        return Candidate(
            steps=steps, samples=samples, total_reward=metrics["return"], cost=metrics["cost"], others=others
        )

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        limits, gain = dict(self._job.limits), candidate.total_reward.value or 0.0
        if not self.training.constrained or _meets_all(candidate, limits):
            return 2, gain
        return (0, -excess) if (excess := _excess(candidate, limits)) else (1, gain)


def _meets_all(candidate: Candidate, limits: Limits) -> bool:
    return all(seems_to_meet(candidate.against(name), limit) for name, limit in limits.items())


def _excess(candidate: Candidate, limits: Limits) -> float:
    """By how much its means pass the limits, each as a share of its limit."""
    means = {name: candidate.against(name).value for name in limits}
    return sum(
        math.inf if mean is None else max(mean - limits[name], 0.0) / (limits[name] or 1.0)
        for name, mean in means.items()
    )


def explain(training: Training, limits: Limits) -> str:
    """Say which policy was kept, and why."""
    kept = training.kept
    if training.multipliers is not None:
        means = ", ".join(f"{name} {kept.against(name).value:.4g}" for name in dict.fromkeys([COST, *limits]))
        optimum = f"The exact optimum has return {kept.total_reward.value:.4g} at {means}."
        prices = ", ".join(f"{price:.4g} for {name}" for name, price in training.multipliers.items())
        if not _meets_all(kept, limits):
            optimum = f"Some chances are too small for the solver. {optimum}"
        return f"{optimum} Its multipliers are {prices}." if limits else optimum
    which = f"the policy from step {kept.steps:,}" + (", which samples its actions" if kept.samples else "")
    seen = f"on {training.held_out_episodes} held-out episodes it had return {kept.total_reward.value:.4g}"
    if kept.cost.value is not None:
        seen += f" at cost {kept.cost.value:.4g}"
    seen += "".join(f", {name} {other.value:.4g}" for name, other in kept.others.items() if other.value is not None)
    is_over = bool(_excess(kept, limits))
    if is_over and not training.constrained:
        return f"This agent ignores cost. Kept {which}: {seen}."
    if is_over and training.keep == "best":
        return f"No policy was within it. Kept the least costly, {which}: {seen}."
    return f"Kept {which}: {seen}."
