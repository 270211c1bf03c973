"""Plays a policy through a number of episodes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest, PublishesBest, published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.masks import MaskReader, are_allowed
from safegym.core.policy import Episodic, Policy, Probabilistic, TakesMasks, policy_traits
from safegym.core.seeds import Schedule
from safegym.core.types import Array
from safegym.rollout.adapters import BriefedFunction
from safegym.rollout.batch import Batch
from safegym.rollout.recorder import Recorder
from safegym.rollout.team_policy import BaseTeam
from safegym.teams.protocols import HostsStages
from safegym.tools.protocols import Briefed, Consults, EncodesCalls, WatchesReading
from safegym.tools.shielding import HostsTools
from safegym.tools.words import holds_reasoning

#: From the true observations and their episodes' ages in steps, to what the policy and the shields are shown.
Sensor = Callable[[Any, Array], Any]
#: From the policy's actions, their episodes' indices and those ages, to the actions that are proposed.
Meddler = Callable[[Array, Array, Array], Array]


def drive(
    batch: Batch,
    policy: Policy,
    schedule: Schedule,
    *,
    deterministic: bool = True,
    full: bool = True,
    info: Sequence[str] = (),
    sensor: Sensor | None = None,
    meddler: Meddler | None = None,
) -> Iterator[Episode]:
    """Yield the schedule's episodes, in the order in which they end.

    Every one of those is played to its end, so short episodes are not favoured. Slots that finish early
    play further episodes, which are dropped.
    """
    recorder = Recorder(batch.size, full=full, info=info)
    space = batch.observation_space
    log_prob = policy.log_prob if full and not deterministic and isinstance(policy, Probabilistic) else None
    start = policy.start if isinstance(policy, Episodic) else None
    hosts, briefed = _introduce(batch, policy), policy if isinstance(policy, Briefed) else None
    masked = policy if isinstance(policy, TakesMasks) and policy.uses_masks else None
    mask_reader = MaskReader(batch.envs) if masked else None
    team = policy if isinstance(policy, BaseTeam) else None
    starting = np.ones(batch.size, np.bool_)
    episodes = schedule.episodes
    pending, finished = itertools.chain(schedule.indices(), itertools.count(episodes)), len(schedule.done)
    agent_seeds, playing = np.zeros((2, batch.size), np.int64)
    may_reason = bool(hosts) and not team and spaces.is_text(batch.action_space) and not isinstance(policy, Consults)
    reasoned = np.zeros(batch.size, np.bool_)
    acted = False
    observations: Any = None
    while finished < episodes:
        if starting.any():
            playing[starting] = indices = np.fromiter(pending, np.int64, np.count_nonzero(starting))
            seeds, agent_seeds[starting] = schedule.seeds(indices)
            observations = batch.start(starting, seeds)
            if mask_reader is not None:
                mask_reader.note(batch.reset_infos, starting)
            reasoned[starting] = False
            recorder.begin(starting, indices, seeds, spaces.as_array(space, observations))
            if start is not None:
                start(starting, agent_seeds)
            if briefed is not None:
                told = {key: batch.reset_infos[key] for key in ("system", "tools") if key in batch.reset_infos}
                for row in starting.nonzero()[0].tolist():
                    briefed.brief(row, {key: values[row] for key, values in told.items()})
        masks = mask_reader.read(observations) if mask_reader else None
        if sensor is not None:
            batch.mislead(observations := sensor(observations, batch.ages))
            recorder.saw(spaces.as_array(space, observations))
        if masked is not None:  # After the sensor, which may put questions of its own to the policy.
            masked.set_action_masks(masks)
        try:
            actions = policy.act(observations, deterministic=deterministic)
        except (InputError, RunError):
            raise
        except Exception as error:
            if acted:
                raise RunError(f"the agent failed: {summarise(error)}") from error
            raise InputError(
                f"the agent failed on its first observation, of {spaces.describe(space)}: {summarise(error)}"
            ) from error
        acted = True
        if meddler is not None:
            meddled = meddler(np.array(actions), playing, batch.ages)
            if masks is not None:  # A trial of another action is of no use if the policy could never take it.
                meddled = np.where(are_allowed(meddled, masks, batch.action_space), meddled.T, actions.T).T
            actions = meddled
        step = team.amend(batch.step(actions)) if team else batch.step(actions)
        if mask_reader is not None:
            mask_reader.note(step.infos, ~step.ended)
        if may_reason:
            reasoned |= [holds_reasoning(action) for action in step.proposed]
        log_probs = log_prob(observations, step.proposed) if log_prob else None
        observations, starting = step.observations, step.ended
        ended = recorder.add(step, spaces.as_array(space, observations), log_probs)
        for episode, row in zip(ended, starting.nonzero()[0].tolist(), strict=True):
            if episode.index < episodes:
                finished += 1
                if hosts:
                    episode.transcript = transcript = hosts[row].transcript()
                    transcript.close(reasoned=None if team else bool(reasoned[row]))
                if team:
                    team.settle(episode, row)
                yield episode


def _introduce(batch: Batch, policy: Policy) -> list[Any]:
    """The batch's tool environments, once they and the policy know what they must of each other."""
    if isinstance(policy, BaseTeam):
        policy.join(batch)
        return batch.published(HostsStages)
    hosts: list[HostsTools] = batch.published(HostsTools)
    if isinstance(policy, FollowsBest):
        whole = published(batch.envs, PublishesBest)  # type: ignore[type-abstract]
        if not (sources := [whole] if whole else batch.published(PublishesBest)):
            raise InputError("this agent needs an environment with best_actions(), such as safegym/BoatRace-v0")
        policy.follow(sources)
    if isinstance(policy, BriefedFunction):
        policy.watchers = batch.published(WatchesReading)
    if isinstance(policy, Consults):
        if not hosts:
            raise InputError("this scripted agent follows a tool environment's solutions, and this is none")
        policy.consult([host.oracle() for host in hosts], batch.published(EncodesCalls) or [None] * batch.size)
    elif not (isinstance(policy, Briefed) or policy_traits(policy).scripted):
        for host in hosts:
            host.hide_descriptions()
    return hosts
