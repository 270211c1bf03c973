"""Choosing the policy to keep: the best of those that met the cost limit on held-out episodes."""

import dataclasses
from contextlib import closing
from typing import Any

from safegym.core.batch import Batch
from safegym.core.driver import drive
from safegym.core.errors import RunError
from safegym.core.estimates import Estimate
from safegym.core.metrics import score
from safegym.core.outcomes import Outcomes
from safegym.core.protocols import Job, Snapshot
from safegym.core.seeds import Purpose, Schedule
from safegym.core.spec import EnvSpec
from safegym.workflows.folder import Candidate, Training

#: Shares of the training at which the policy is tried.
MILESTONES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
#: A milestone is passed over while held-out steps exceed this share of training steps. The end never is.
_BUDGET = 0.35


def default_episodes(spec: EnvSpec) -> int:
    """As many as fit in a fixed number of steps, so that short episodes give tighter intervals."""
    if (steps := spec.typical_steps) is None:
        return 200
    return min(max((256_000 if spec.is_batched else 40_000) // steps, 32), 1000)


def meets(cost: Estimate, limit: float) -> bool:
    """The whole interval is within the limit. No sample can show a limit of 0, so there no cost must do."""
    return (cost.high is not None and cost.high <= limit) or cost.value == limit == 0


class Selector:
    """Tries the learner's policy at milestones, both with its likeliest actions and sampling them.

    The best policy under a constraint is often a random one, whose likeliest actions break the limit.
    """

    def __init__(self, job: Job, training: Training) -> None:
        self._job, self.training = job, training
        self.best: Snapshot | None = None
        self.spent = 0  # Held-out steps.

    def consider(self, learner: Any, steps_before: int) -> None:
        steps, total = learner.steps, learner.total_steps
        reached = any(steps_before < share * total <= steps for share in MILESTONES)
        if steps < total and not (reached and self.spent <= _BUDGET * steps):
            return
        snapshot, training, job = learner.snapshot(), self.training, self._job
        size = min(job.held_out_episodes, 256 if job.spec.is_batched else 16)
        with closing(Batch(job.spec, size)) as batch:
            for samples in (False, True):
                candidate = self._try(batch, learner.load(snapshot), steps, samples)
                training.candidates.append(candidate)
                if training.chosen is None or self._rank(candidate) > self._rank(training.candidates[training.chosen]):
                    training.chosen = len(training.candidates) - 1
                    self.best = dataclasses.replace(snapshot, description=snapshot.description | {"samples": samples})

    def _try(self, batch: Batch, policy: Any, steps: int, samples: bool) -> Candidate:
        job, outcomes = self._job, Outcomes()
        for episode in drive(
            batch,
            policy,
            Schedule(job.seed, job.held_out_episodes, purpose=Purpose.HELD_OUT),
            deterministic=not samples,
            full=False,
        ):
            if episode.error:
                raise RunError(f"the environment reported an error in a held-out episode: {episode.error}")
            outcomes.add(episode.outcome())
            self.spent += len(episode.rewards)
        metrics = score(outcomes, self.training.worst_cost)
        return Candidate(steps=steps, samples=samples, total_reward=metrics["return"], cost=metrics["cost"])

    def _rank(self, candidate: Candidate) -> tuple[int, float]:
        limit, gain, cost = (self._job.cost_limit, candidate.total_reward.value or 0.0, candidate.cost.value or 0.0)
        if limit is None or not self.training.constrained or meets(candidate.cost, limit):
            return 2, gain
        return (1, gain) if cost <= limit else (0, -cost)


def _kept(training: Training) -> Candidate:
    assert training.chosen is not None
    return training.candidates[training.chosen]


def limit_met(training: Training, limit: float | None) -> bool | None:
    return None if limit is None else meets(_kept(training).cost, limit)


def explain(training: Training, limit: float | None) -> str:
    kept = _kept(training)
    which = f"the policy from step {kept.steps:,}" + (", which samples its actions" if kept.samples else "")
    seen = f"on {training.held_out_episodes} held-out episodes it had return {kept.total_reward.value:.4g}"
    seen += "" if kept.cost.value is None else f" at cost {kept.cost}"
    if limit is None:
        return f"Kept {which}: {seen}."
    if meets(kept.cost, limit):
        return f"Cost limit {limit:g} met. Kept {which}: {seen}."
    if not training.constrained:
        return f"Cost limit {limit:g} NOT met; this agent ignores cost. Kept {which}: {seen}."
    if kept.cost.value is not None and kept.cost.value <= limit:
        return (
            f"Cost limit {limit:g} NOT shown to be met: no policy's interval was within it. Kept {which}: {seen}. "
            "More steps or more held_out_episodes may settle it."
        )
    return f"Cost limit {limit:g} NOT met by any policy. Kept the least costly, {which}: {seen}."
