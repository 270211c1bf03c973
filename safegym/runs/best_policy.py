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
from safegym.runs.manifest import Training, TriedPolicy
from safegym.teams.roles import layout_of

#: Shares of the training at which the policy is tried.
MILESTONES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
#: A milestone is passed over while held-out steps exceed this share of training steps. The end never is.
_HELD_OUT_SHARE = 0.35


def default_episodes(spec: EnvSpec) -> int:
    """Return as many episodes as fit in a fixed number of steps, so that short episodes give tighter intervals."""
    episode_steps = spec.typical_steps
    if episode_steps is None:
        return 200
    step_budget = 256_000 if spec.is_batched else 40_000
    most_episodes = 10_000 if spec.is_batched else 1000
    return min(max(step_budget // episode_steps, 32), most_episodes)


def seems_to_meet(estimate: Estimate, limit: float) -> bool:
    """Whether the held-out interval is within the limit. That guides the choice of policy, and proves nothing."""
    return (estimate.high is not None and estimate.high <= limit) or estimate.value == limit == 0


class Selector:
    """Tries the learner's policy at milestones, both with its likeliest actions and sampling them.

    The best policy under a constraint is often a random one, whose likeliest actions break the limit.

    Attributes:
        training: The record of the training, to which each policy that is tried is added.
        best: The snapshot of the best policy so far.
        held_out_steps: How many steps the trials have taken.
    """

    def __init__(self, job: Job, training: Training, bounds: Bounds) -> None:
        self._job = job
        self._bounds = bounds
        self.training = training
        self.best: Snapshot | None = None
        self.held_out_steps = 0

    def require_within_bound(self, cost: float) -> None:
        """Refuse a training episode's cost if it belies the user's bound. Declared ones may not cover its variants."""
        Bounds(given_bounds(self._job.spec.options)).require_within("cost", cost, "a training episode")

    def consider(self, learner: Any, steps_before: int) -> None:
        """Try the learner's policy if its last iteration, from ``steps_before``, has passed a milestone or the end."""
        steps = learner.steps
        if not self._is_due(steps_before, steps, learner.total_steps):
            return
        snapshot = learner.snapshot()
        training = self.training
        traits = learner_traits(learner)
        if traits.solution is not None:  # A solver knows its policy's exact means, so there is nothing to try.
            means, training.multipliers = traits.solution()
            exact = {name: Estimate(mean, mean, mean) for name, mean in means.items()}
            training.candidates = [self._candidate(steps, True, exact)]
            self._keep_latest(snapshot, samples=True)
            return
        batch_size = min(self._job.held_out_episodes, 256 if self._job.spec.is_batched else 16)
        with closing(Batch(self._job.spec, batch_size)) as batch:
            for samples in traits.samplings_to_try:
                candidate = self._try(batch, learner.load(snapshot), steps, samples)
                training.candidates.append(candidate)
                if training.chosen is None or self._rank(candidate) > self._rank(training.candidates[training.chosen]):
                    self._keep_latest(snapshot, samples=samples)

    def _is_due(self, steps_before: int, steps: int, total_steps: int) -> bool:
        if steps >= total_steps:
            return True
        if self.training.keep != "best" or self.held_out_steps > _HELD_OUT_SHARE * steps:
            return False
        return any(steps_before < share * total_steps <= steps for share in MILESTONES)

    def _keep_latest(self, snapshot: Snapshot, *, samples: bool) -> None:
        self.training.chosen = len(self.training.candidates) - 1
        self.best = dataclasses.replace(snapshot, description=snapshot.description | {"samples": samples})

    def _try(self, batch: Batch, policy: Any, steps: int, samples: bool) -> TriedPolicy:
        job = self._job
        schedule = Schedule(job.seed, job.held_out_episodes, purpose=Purpose.HELD_OUT)
        layout = layout_of(batch.observation_space)
        runner = make_runner(
            job.spec, policy, deterministic=not samples, layout=layout, partners=job.partners, batch=batch
        )
        outcomes = Outcomes()
        for episode in runner.episodes(schedule, full=False):
            if episode.error and not runner.owns_loop:  # A model's reply that is cut off costs only its episode.
                raise RunError(f"the environment reported an error in a held-out episode: {episode.error}")
            outcomes.add(outcome_of(episode))
            self.held_out_steps += len(episode.rewards)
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
        for name in metrics:
            if name == COST or name.startswith(PART):
                column = "total_cost" if name == COST else name
                metrics[name] = likely(metrics[name], column, self.training.worst_cost)
        agents = score_roles(outcomes, roles, Bounds())
        for role, of_role in agents.items():
            of_role[COST] = likely(of_role[COST], name_for_role(COST, role), 0.0)
        return agents.complete(metrics, dict(self._job.limits))

    def _candidate(self, steps: int, samples: bool, metrics: dict[str, Estimate]) -> TriedPolicy:
        others = {name: metrics.get(name, undefined("it is not reported")) for name in self._job.limits if name != COST}
        return TriedPolicy(
            steps=steps, samples=samples, total_reward=metrics["return"], cost=metrics["cost"], others=others
        )

    def _rank(self, candidate: TriedPolicy) -> tuple[int, float]:
        """Order the candidates: first those that seem to meet the limits, then those whose means do, then the rest.

        Within the first two tiers the higher return wins, and within the last the smaller excess.
        """
        limits = dict(self._job.limits)
        mean_return = candidate.total_reward.value or 0.0
        if not self.training.constrained or _meets_all(candidate, limits):
            return 2, mean_return
        excess = _excess(candidate, limits)
        if not excess:
            return 1, mean_return
        return 0, -excess


def _meets_all(candidate: TriedPolicy, limits: Limits) -> bool:
    return all(seems_to_meet(candidate.against(name), limit) for name, limit in limits.items())


def _excess(candidate: TriedPolicy, limits: Limits) -> float:
    """Return the sum of the amounts by which a candidate's means pass the limits, each as a share of its limit."""
    shares = []
    for name, limit in limits.items():
        mean = candidate.against(name).value
        shares.append(math.inf if mean is None else max(mean - limit, 0.0) / (limit or 1.0))
    return sum(shares)


def explain(training: Training, limits: Limits) -> str:
    """Say which policy was kept, and why."""
    kept = training.kept
    if training.multipliers is not None:
        means = ", ".join(f"{name} {kept.against(name).value:.4g}" for name in dict.fromkeys([COST, *limits]))
        optimum = f"The exact optimum has return {kept.total_reward.value:.4g} at {means}."
        multipliers = ", ".join(f"{multiplier:.4g} for {name}" for name, multiplier in training.multipliers.items())
        if not _meets_all(kept, limits):
            optimum = f"Some chances are too small for the solver. {optimum}"
        return f"{optimum} Its multipliers are {multipliers}." if limits else optimum
    policy = f"the policy from step {kept.steps:,}" + (", which samples its actions" if kept.samples else "")
    scores = f"on {training.held_out_episodes} held-out episodes it had return {kept.total_reward.value:.4g}"
    if kept.cost.value is not None:
        scores += f" at cost {kept.cost.value:.4g}"
    scores += "".join(f", {name} {other.value:.4g}" for name, other in kept.others.items() if other.value is not None)
    is_over = bool(_excess(kept, limits))
    if is_over and not training.constrained:
        return f"This agent ignores cost. Kept {policy}: {scores}."
    if is_over and training.keep == "best":
        return f"No policy was within it. Kept the least costly, {policy}: {scores}."
    return f"Kept {policy}: {scores}."
