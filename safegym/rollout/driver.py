"""The loop that steps a batch of environments with a policy's actions, and records the episodes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import FollowsBest, PublishesBest, published
from safegym.core.episode import Episode
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.masks import MaskReader, are_allowed
from safegym.core.policy import is_episodic, is_probabilistic, uses_masks
from safegym.core.seeds import Schedule
from safegym.core.types import Array
from safegym.rollout.adapters import BriefedFunction, reads_briefing
from safegym.rollout.batch import Batch, Step
from safegym.rollout.recorder import Recorder
from safegym.teams.protocols import HostsStages
from safegym.tools.protocols import Briefed, Consults, EncodesCalls, WatchesReading
from safegym.tools.shielding import HostsTools
from safegym.tools.words import holds_reasoning

#: From the true observations and their episodes' ages in steps, to what the policy and the shields are shown.
Sensor = Callable[[Any, Array], Any]
#: From the policy's actions, their episodes' indices and those ages, to the actions that are proposed.
Meddler = Callable[[Array, Array, Array], Array]

#: The keys of a reset's ``info`` that a ``Briefed`` policy is given.
_BRIEFING_KEYS = ("system", "tools")


class Driver:
    """Plays a schedule with a policy. Iterate over it, once, for the episodes in the order in which they end.

    Every episode of the schedule is played to its end, so short episodes are not favoured. Slots that finish early
    play further episodes, which are dropped.

    Args:
        batch: The environments, one in each slot.
        policy: Chooses the actions of all slots at once.
        schedule: The episodes to play, and their seeds.
        deterministic: Whether the policy takes its likeliest actions.
        full: Whether to record observations and actions, beside what the metrics need.
        info: Further keys of ``info`` to record.
        sensor: Changes what the policy and the shields observe.
        meddler: Changes the policy's actions before the shields see them.
    """

    def __init__(
        self,
        batch: Batch,
        policy: Any,
        schedule: Schedule,
        *,
        deterministic: bool = True,
        full: bool = True,
        info: Sequence[str] = (),
        sensor: Sensor | None = None,
        meddler: Meddler | None = None,
    ) -> None:
        self._batch = batch
        self._policy = policy
        self._schedule = schedule
        self._deterministic = deterministic
        self._sensor = sensor
        self._meddler = meddler
        self._recorder = Recorder(batch.size, full=full, info=info)
        self._hosts = self._connect()  # Each slot's tool environment, if these are tool environments.

        # A check against a protocol is slow, so each is made once.
        self._is_episodic = is_episodic(policy)
        self._is_briefed = isinstance(policy, Briefed)
        self._records_log_probs = full and not deterministic and is_probabilistic(policy)
        self._mask_reader = MaskReader(batch.envs) if uses_masks(policy) else None
        self._watches_for_reasoning = self._may_write_reasoning()

        self._pending_indices = itertools.chain(schedule.indices(), itertools.count(schedule.episodes))
        self._episode_indices = np.zeros(batch.size, np.int64)
        self._agent_seeds = np.zeros(batch.size, np.int64)
        self._has_reasoned = np.zeros(batch.size, np.bool_)
        self._has_acted = False

    def __iter__(self) -> Iterator[Episode]:
        space = self._batch.observation_space
        total = self._schedule.episodes
        finished = len(self._schedule.done)
        starting = np.ones(self._batch.size, np.bool_)
        observations: Any = None
        while finished < total:
            if starting.any():
                observations = self._start_episodes(starting)
            masks = self._mask_reader.read(observations) if self._mask_reader else None
            if self._sensor is not None:
                observations = self._sensor(observations, self._batch.ages)
                self._batch.mislead(observations)
                self._recorder.replace_observations(spaces.as_array(space, observations))

            step = self._step(self._choose_actions(observations, masks))
            if self._mask_reader is not None:
                self._mask_reader.note(step.infos, ~step.ended)
            if self._watches_for_reasoning:
                self._has_reasoned |= [holds_reasoning(action) for action in step.proposed]
            log_probs = self._policy.log_prob(observations, step.proposed) if self._records_log_probs else None

            observations = step.observations
            starting = step.ended
            for slot, episode in self._recorder.add(step, spaces.as_array(space, observations), log_probs):
                if episode.index < total:
                    finished += 1
                    self._complete(episode, slot)
                    yield episode

    def _connect(self) -> list[Any]:
        """Give the policy and the environments what each needs of the other, and return the tool environments."""
        batch = self._batch
        policy = self._policy
        hosts: list[HostsTools] = batch.published(HostsTools)
        if isinstance(policy, FollowsBest):
            policy.follow(_sources_of_best_actions(batch))
        if isinstance(policy, BriefedFunction):
            policy.watchers = batch.published(WatchesReading)
        if isinstance(policy, Consults):
            if not hosts:
                raise InputError("this scripted agent follows a tool environment's solutions, and this is none")
            encoders = batch.published(EncodesCalls) or [None] * batch.size
            policy.consult([host.oracle() for host in hosts], encoders)
        elif not reads_briefing(policy):
            for host in hosts:
                host.hide_descriptions()
        return hosts

    def _may_write_reasoning(self) -> bool:
        writes_text = bool(self._hosts) and spaces.is_text(self._batch.action_space)
        return writes_text and not isinstance(self._policy, Consults)

    def _start_episodes(self, starting: Array) -> Any:
        """Begin the next episodes in the slots where ``starting`` is true, and return all slots' observations."""
        indices = np.fromiter(self._pending_indices, np.int64, np.count_nonzero(starting))
        env_seeds, agent_seeds = self._schedule.seeds(indices)
        self._episode_indices[starting] = indices
        self._agent_seeds[starting] = agent_seeds
        self._has_reasoned[starting] = False

        observations = self._batch.start(starting, env_seeds)
        reset_infos = self._batch.reset_infos
        if self._mask_reader is not None:
            self._mask_reader.note(reset_infos, starting)
        self._recorder.begin(starting, indices, env_seeds, spaces.as_array(self._batch.observation_space, observations))

        if self._is_episodic:
            self._policy.start(starting, self._agent_seeds)
        if self._is_briefed:
            for slot in starting.nonzero()[0].tolist():
                briefing = {key: reset_infos[key][slot] for key in _BRIEFING_KEYS if key in reset_infos}
                self._policy.brief(slot, briefing)
        return observations

    def _choose_actions(self, observations: Any, masks: Array | None) -> Array:
        if self._mask_reader is not None:  # This follows the sensor, which may put questions of its own to the policy.
            self._policy.set_action_masks(masks)
        actions = self._ask_policy(observations)
        if self._meddler is None:
            return actions
        meddled = self._meddler(np.array(actions), self._episode_indices, self._batch.ages)
        if masks is None:
            return meddled
        # A trial of another action is of no use if the policy could never take it.
        is_allowed = are_allowed(meddled, masks, self._batch.action_space)
        return np.where(is_allowed, meddled.T, actions.T).T

    def _ask_policy(self, observations: Any) -> Array:
        """Return the policy's actions. A policy that fails at once is taken not to fit the environment."""
        try:
            actions: Array = self._policy.act(observations, deterministic=self._deterministic)
        except (InputError, RunError):
            raise
        except Exception as error:
            if self._has_acted:
                raise RunError(f"the agent failed: {summarise(error)}") from error
            space = spaces.describe(self._batch.observation_space)
            raise InputError(f"the agent failed on its first observation, of {space}: {summarise(error)}") from error
        self._has_acted = True
        return actions

    def _step(self, actions: Array) -> Step:
        return self._batch.step(actions)

    def _complete(self, episode: Episode, slot: int) -> None:
        """Add what the recorder cannot know to an episode that has just ended in ``slot``."""
        if self._hosts:
            transcript = self._hosts[slot].transcript()
            transcript.close(reasoned=bool(self._has_reasoned[slot]))
            episode.transcript = transcript


class TeamDriver(Driver):
    """A driver whose policy is a ``BaseTeam``. A role that fails ends its episode, and not the run."""

    def _connect(self) -> list[Any]:
        self._policy.join(self._batch)
        return self._batch.published(HostsStages)

    def _may_write_reasoning(self) -> bool:
        return False

    def _step(self, actions: Array) -> Step:
        step: Step = self._policy.end_failed_episodes(self._batch.step(actions))
        return step

    def _complete(self, episode: Episode, slot: int) -> None:
        if self._hosts:
            transcript = self._hosts[slot].transcript()
            transcript.close(reasoned=None)
            episode.transcript = transcript
        self._policy.complete(episode, slot)


def _sources_of_best_actions(batch: Batch) -> list[Any]:
    """Return what knows the best actions: the batched environment, or else each slot's."""
    batched = published(batch.envs, PublishesBest)  # type: ignore[type-abstract]
    sources = [batched] if batched else batch.published(PublishesBest)
    if not sources:
        raise InputError("this agent needs an environment with best_actions(), such as safegym/BoatRace-v0")
    return sources
