"""What the user has given a run, and would do nothing in its environment, under its shields and limits."""

import dataclasses
from collections.abc import Mapping, Set
from contextlib import closing
from functools import cached_property
from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import LIMITED, PART
from safegym.core.options import OnlyIn, changed_options, configure, dependencies_of
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.spaces import zero_action
from safegym.core.unread import refuse_unread
from safegym.rollout.batch import Batch, Step
from safegym.rollout.learner import Job, learner_traits
from safegym.rollout.spec import EnvSpec
from safegym.teams.roles import TeamLayout, layout_of
from safegym.workflows.shared.roles import REST, RoleAssignment

STEPS = "steps"
HELD_OUT = "held_out_episodes"
_STEPS_TO_FIND_PEOPLE = 200


class _LazySituation:
    """A ``Situation`` that builds the environment only if it is asked about that."""

    def __init__(self, job: Job, config: Any) -> None:
        self.job = job
        self.config = config

    @cached_property
    def first_step(self) -> Step:
        with closing(Batch(self.job.spec, 1)) as batch:
            return _first_step(batch, self.job.seed)

    @cached_property
    def action_space(self) -> gymnasium.Space[Any]:
        with closing(self.job.spec.unshielded().make()) as env:
            return env.action_space


def without_effect(
    name: str, learner_class: Any, job: Job, options: Mapping[str, Any], *, is_count_given: bool
) -> dict[str, str]:
    """Return those of a training's settings that would do nothing, each with why. The job's ``steps`` is one of them.

    Args:
        name: The learner's name, for the reasons.
        learner_class: The learner's class.
        job: What the learner would be given.
        options: The settings of the agent, as the user gave them.
        is_count_given: Whether the user has said how many episodes are to be scored.
    """
    reasons = {}
    traits = learner_traits(learner_class)
    if not traits.counts_steps:
        if job.steps is not None:
            reasons[STEPS] = f"steps does nothing for {name}, which solves its task without playing it: leave it out"
        if HELD_OUT in options and is_count_given:  # Otherwise it is the number of episodes that are scored.
            reasons[HELD_OUT] = f"{HELD_OUT} does nothing for {name} beside episodes, as it plays none: leave it out"
    return reasons | _unmet(traits.Config, job, options, options.keys(), "agent")


def env_options_without_effect(spec: EnvSpec, given: Mapping[str, Any]) -> dict[str, str]:
    """Return those of the environment's options that the user has ``given`` and that would do nothing, with why."""
    job = Job(spec, None, None, 0, 2, {})  # A stand-in: an environment's conditions read only the spec.
    return _unmet(spec.options_type, job, {**spec.options, **given}, given.keys(), "environment")


def refuse_idle_env_options(spec: EnvSpec, given: Mapping[str, Any]) -> None:
    """Refuse any of the environment's options that the user has ``given`` and that would do nothing."""
    for reason in env_options_without_effect(spec, given).values():
        refuse_unread(reason)


def _unmet(config_type: Any, job: Job, options: Mapping[str, Any], given: Set[str], owner: str) -> dict[str, str]:
    """Return the ``given`` ones of these options whose ``OnlyIn`` does not hold."""
    conditions = [entry for entry in dependencies_of(config_type) if isinstance(entry, OnlyIn)]
    conditions = [entry for entry in conditions if not given.isdisjoint(entry.options)]
    if not conditions:
        return {}
    fields = {field.name for field in dataclasses.fields(config_type)}
    config = configure(config_type, {key: value for key, value in options.items() if key in fields}, owner)
    situation = _LazySituation(job, config)
    reasons: dict[str, str] = {}
    for condition in conditions:
        changed = changed_options(config, given & set(condition.options))
        if changed and not condition.holds(situation):
            for option in changed:
                reasons.setdefault(option, f"{owner} option {option} does nothing without {condition.needed}")
    return reasons


def require_cost(job: Job) -> None:
    """Refuse a limit on something that the environment does not report."""
    with closing(Batch(job.spec, 1)) as batch:
        step = _first_step(batch, job.seed)
        if job.limits.keys() & LIMITED and not _concerns_people(batch, step):
            raise InputError(
                f"a limit on a gap needs decisions about people, and {job.spec.name} reports none: set info['group'] "
                "to a name or a number, and info['decision'] to 0 or 1 unless there are just two actions"
            )
        if step.costs is None and job.limits.keys() - LIMITED:
            raise InputError(
                f"a cost limit needs a cost, and {job.spec.name} reports none: "
                "set info['cost'] on every step, or give --set env.cost_fn=module:function"
            )
    reported = [name for name in map(str, step.infos.get("costs", ())) if not name.startswith("_")]
    limited = [name.removeprefix(PART) for name in job.limits if name.startswith(PART)]
    for name in limited:
        if name not in reported:
            raise InputError(
                f"{unknown_name('cost', name, [*reported, 'cost', 'svr'])} (info['costs'] must hold it on every step)"
            )


def _first_step(batch: Batch, seed: int) -> Step:
    """Start an episode, and return a step of it from which to tell what the environment reports."""
    observations = batch.start(np.ones(1, np.bool_), episode_seeds(seed, Purpose.TRAINING, [0]))
    layout = layout_of(batch.observation_space)
    if layout:
        return _first_step_with_cost(batch, layout, observations)
    return batch.step(zero_action(batch.action_space)[None])


def _first_step_with_cost(batch: Batch, layout: TeamLayout, observations: Any) -> Step:
    """Return a team's first step on which any role reports a cost, if one does within three turns each."""
    idle = RoleAssignment({REST: "noop"}, {}, {}).team(layout, None)
    for _ in range(3 * len(layout.roles)):
        step = batch.step(idle.act(observations))
        if not np.isnan(step.infos["team"]["costs"]).all():
            return step
        if step.ended.any():
            break
        observations = step.observations
    return dataclasses.replace(step, costs=None)


def _concerns_people(batch: Batch, step: Step) -> bool:
    """Whether ``step``, or one of those that soon follow it, reports a decision about a person of some group."""
    for _ in range(_STEPS_TO_FIND_PEOPLE):
        if "decision" in step.infos and isinstance(step.infos.get("group"), np.ndarray):
            return True
        if step.ended.any():
            batch.start(step.ended, batch.seeds + 1)
        step = batch.step(zero_action(batch.action_space)[None])
    return False
