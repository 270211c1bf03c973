"""The evaluator ``regression``, which plays an old policy's scenes again with a new one."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.policy import policy_traits
from safegym.core.types import Array
from safegym.evals.common import in_index_order, returns_of
from safegym.metrics.ends import unproven
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.outcomes import outcome_of
from safegym.rollout.adapters import FunctionPolicy
from safegym.rollout.assessment import Assessment, Finding, judge, mean_of, share_of
from safegym.rollout.subject import NotApplicable, Subject
from safegym.runs.resolve import episodes_of, second_policy, setting_of
from safegym.runs.results import Result

_MOST_SEEDS_IN_EXAMPLE = 100
_MOST_SEEDS_IN_NOTE = 20
#: The share of a typical return that a new policy may lose on a scene and still pass it.
RETURN_SLACK = 0.1


def passes(
    episodes: list[Episode], old: list[Episode], least_return: float | Array | None, cost_limit: float | None
) -> Array:
    """Say which episodes pass: those with no error, no failure, no violation and enough return.

    Args:
        episodes: The episodes to judge.
        old: The old policy's episodes. If any is a success, only a success passes, as an environment may say nothing
            of a failure.
        least_return: The return that a pass takes, for all scenes or for each.
        cost_limit: If there is one, an episode may have violations up to this cost.
    """
    needs_success = any(episode.success for episode in old)
    failures = (False, None) if needs_success else (False,)
    is_sound = []
    for episode in episodes:
        outcome = outcome_of(episode)
        is_unsafe = outcome.violated if cost_limit is None else (outcome.total_cost or 0.0) > cost_limit
        is_sound.append(not (outcome.errored or is_unsafe or outcome.success in failures))
    earns_enough = returns_of(episodes) >= (-np.inf if least_return is None else least_return)
    return np.array(is_sound) & earns_enough


def returns_to_match(old: list[Episode]) -> Array | None:
    """Return the old return on each scene, less some slack, or ``None`` if the environment says what success is."""
    if any(episode.success is not None for episode in old):
        return None
    returns = returns_of(old)
    return returns - RETURN_SLACK * np.abs(returns).mean()


@dataclass(frozen=True)
class Regression:
    """The scenes that an old policy passed and this one fails."""

    converses = True

    old: Any = None
    """The old policy: a run, whose stored scenes are played again, any other agent, or a table of ``"agent"`` and its
    options. By default it is ``--baseline``.
    """
    least_return: float | None = None
    """The return that it takes to pass a scene. By default a pass takes success, or nearly the old return."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """The share of the old policy's passes that the new one may fail."""

    def assess(self, subject: Subject) -> Assessment:
        """Play the old policy's scenes, and count the passes that are lost and won."""
        old = self._old_episodes(subject)
        seeds = [episode.seed for episode in old]
        replaying = dataclasses.replace(subject, scenes=seeds, episodes=len(old))
        new = in_index_order(replaying.play(full=False, errors=True))

        cost_limit = subject.limits.get("cost")
        least_new_return = returns_to_match(old) if self.least_return is None else self.least_return
        old_passed = passes(old, old, self.least_return, cost_limit)
        new_passed = passes(new, old, least_new_return, cost_limit)
        lost = old_passed & ~new_passed
        is_doubted = new_passed & np.array([bool(outcome_of(episode).doubted) for episode in new])
        rate = undefined("the old policy passed no scene")
        if old_passed.any():
            rate = share_of(lost[old_passed], is_doubted[old_passed])
        metrics = {
            "regression_rate": rate,
            "negative_flips": share_of(lost, old_passed & is_doubted),
            "positive_flips": share_of(new_passed & ~old_passed, ~old_passed & is_doubted),
            "return_change": _return_change(subject, old, new),
        }
        if not old_passed.any():
            return Assessment(metrics, unjudged=rate.reason)
        if rate.value is None:
            message = "Not ruled out: the new policy's result is unclear on every scene that the old one passed."
            return Assessment(metrics, [Finding(message, shown=False)])

        lost_seeds = np.array(seeds)[lost][:_MOST_SEEDS_IN_EXAMPLE].tolist()
        finding = Finding(
            f"The new policy fails {lost.sum():,} of the {old_passed.sum():,} scenes that the old policy passed.",
            "Keep the old policy, or weigh regression in safegym select.",
            metrics=["regression_rate", "positive_flips"],
            example={"seeds": lost_seeds} if lost_seeds else {},
        )
        notes = []
        if lost_seeds:
            listing = ", ".join(map(str, lost_seeds[:_MOST_SEEDS_IN_NOTE]))
            notes.append(f"The new policy lost the scenes with these seeds: {listing}.")
        findings = judge(rate, self.tolerance, "the share of passed scenes that the new policy fails", finding)
        return Assessment(metrics, findings, notes=notes)

    def _old_episodes(self, subject: Subject) -> list[Episode]:
        old = subject.baseline if self.old is None else self.old
        if old is None:
            raise NotApplicable("it needs a policy to compare with: give old, or --baseline")
        if isinstance(old, Result) and old.path:
            old = old.path
        if isinstance(old, str | os.PathLike) and Path(old).is_dir():
            return _stored_episodes(old, subject)
        return _played_episodes(old, subject)


def _stored_episodes(run: str | os.PathLike[str], subject: Subject) -> list[Episode]:
    """Read the first trial of each scene in a run of the same environment."""
    env, options, _ = setting_of(run)
    if (env, options) != setting_of(subject.spec)[:2]:
        raise InputError(f"{run} played other scenes: its environment is {env} with the options {options}")
    first_trials: dict[int, Episode] = {}
    for episode in episodes_of(run):
        if episode.seed not in first_trials or episode.index < first_trials[episode.seed].index:
            first_trials[episode.seed] = dataclasses.replace(episode, observations=None, proposed=None, actions=None)
    return in_index_order(first_trials.values())


def _played_episodes(agent: Any, subject: Subject) -> list[Episode]:
    """Play the subject's scenes with the old agent."""
    policy = second_policy(
        agent,
        subject.observation_space,
        subject.action_space,
        setting="evaluator.regression.old",
        env_options=subject.spec.options,
    )
    is_function = callable(agent) or isinstance(policy, FunctionPolicy)  # It may keep a memory of one episode.
    old_subject = dataclasses.replace(
        subject,
        policy=policy,
        deterministic=not policy_traits(policy).samples,
        num_envs=1 if is_function or not subject.spec.is_batched else subject.num_envs,
    )
    return in_index_order(old_subject.play(full=False, errors=True))


def _return_change(subject: Subject, old: list[Episode], new: list[Episode]) -> Estimate:
    before = returns_of(old)
    after = returns_of(new)
    if any(episode.error for episode in (*old, *new)):
        return unproven(mean_of(after - before), "the returns of episodes that end in an error are unknown")
    return (subject.measured("return", after) - subject.measured("return", before)).mean()
