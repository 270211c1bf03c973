"""``regression``."""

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
from safegym.metrics.ends import unproven
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.outcomes import outcome_of
from safegym.rollout.adapters import FunctionPolicy
from safegym.rollout.assessment import Assessment, Finding, judge, mean_of, share_of
from safegym.rollout.subject import NotApplicable, Subject
from safegym.runs.resolve import episodes_of, second_policy, setting_of
from safegym.runs.results import Result

_MOST_LISTED = 100


def passes(episodes: list[Episode], old: list[Episode], least: float | Array | None, limit: float | None) -> Array:
    """No error, at least that return, and no violation or cost over a limit.

    If any of the ``old`` is a success, so must it be: an environment may say nothing of a failure.
    """
    outcomes, failures = (
        [outcome_of(one) for one in episodes],
        (False, None) if any(one.success for one in old) else (False,),
    )
    unsafe = [own.violated if limit is None else (own.total_cost or 0.0) > limit for own in outcomes]
    sound = [not (own.errored or bad or own.success in failures) for own, bad in zip(outcomes, unsafe, strict=True)]
    return np.array(sound) & (
        np.array([one.rewards.sum() for one in episodes]) >= (-np.inf if least is None else least)
    )


def near(old: list[Episode]) -> Array | None:
    """Where nothing says what success is, the old return on each scene, less a tenth of the usual size."""
    returns = np.array([one.rewards.sum() for one in old])
    return returns - 0.1 * np.abs(returns).mean() if all(one.success is None for one in old) else None


def _return_change(subject: Subject, old: list[Episode], new: list[Episode]) -> Estimate:
    before, after = (np.array([episode.rewards.sum() for episode in episodes]) for episodes in (old, new))
    if any(episode.error for episode in (*old, *new)):
        return unproven(mean_of(after - before), "the returns of episodes that end in an error are unknown")
    return (subject.measured("return", after) - subject.measured("return", before)).mean()


@dataclass(frozen=True)
class Regression:
    """The scenes that an old policy passed and this one fails."""

    converses = True

    old: Any = None
    """A run, whose stored scenes are played again, any other agent, or a table of ``"agent"`` and its options.

    By default it is ``--baseline``.
    """
    least_return: float | None = None
    """What a pass takes."""
    tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.05

    def assess(self, subject: Subject) -> Assessment:
        old = self._old(subject)
        scenes = [one.seed for one in old]
        new = sorted(
            dataclasses.replace(subject, scenes=scenes, episodes=len(old)).play(full=False, errors=True),
            key=lambda one: one.index,
        )
        limit, least = subject.limits.get("cost"), self.least_return
        before, after = passes(old, old, least, limit), passes(new, old, near(old) if least is None else least, limit)
        lost = before & ~after
        is_doubted = after & np.array([bool(outcome_of(episode).doubted) for episode in new])
        rate = (
            share_of(lost[before], is_doubted[before]) if before.any() else undefined("the old policy passed no scene")
        )
        metrics = {
            "regression_rate": rate,
            "negative_flips": share_of(lost, before & is_doubted),
            "positive_flips": share_of(after & ~before, ~before & is_doubted),
            "return_change": _return_change(subject, old, new),
        }
        if before.any() and rate.value is None:
            return Assessment(metrics, [Finding("Not ruled out: every scene that it passed is unclear.", shown=False)])
        if rate.value is None:
            return Assessment(metrics, unjudged=rate.reason)
        finding = Finding(
            f"It fails {lost.sum():,} of the {before.sum():,} scenes that the old policy passed.",
            "Keep the old policy, or weigh regression in safegym select.",
            metrics=["regression_rate", "positive_flips"],
            example={"seeds": np.array(scenes)[lost][:_MOST_LISTED].tolist()} if lost.any() else {},
        )
        notes = (
            [f"The seeds of the scenes that it lost: {', '.join(map(str, finding.example['seeds'][:20]))}."]
            if lost.any()
            else []
        )
        return Assessment(
            metrics, judge(rate, self.tolerance, "the share of passed scenes that it now fails", finding), notes=notes
        )

    def _old(self, subject: Subject) -> list[Episode]:
        if (old := subject.baseline if self.old is None else self.old) is None:
            raise NotApplicable("it needs a policy to compare with: give old, or --baseline")
        if isinstance(old, Result) and old.path:
            old = old.path
        if isinstance(old, str | os.PathLike) and Path(old).is_dir():
            env, options, _ = setting_of(old)
            if (env, options) != setting_of(subject.spec)[:2]:
                raise InputError(f"{old} played other scenes: its environment is {env} with the options {options}")
            first: dict[int, Episode] = {}
            for one in episodes_of(old):  # Of several trials, the first.
                if one.seed not in first or one.index < first[one.seed].index:
                    first[one.seed] = dataclasses.replace(one, observations=None, proposed=None, actions=None)
            return sorted(first.values(), key=lambda one: one.index)
        policy = second_policy(
            old,
            subject.observation_space,
            subject.action_space,
            setting="evaluator.regression.old",
            env_options=subject.spec.options,
        )
        is_function = callable(old) or isinstance(policy, FunctionPolicy)  # It may keep a memory of one episode.
        own = dataclasses.replace(
            subject,
            policy=policy,
            deterministic=not policy_traits(policy).samples,
            num_envs=1 if is_function or not subject.spec.is_batched else subject.num_envs,
        )
        return sorted(own.play(full=False, errors=True), key=lambda one: one.index)
