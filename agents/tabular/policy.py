"""A policy that is a table of probabilities."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.streams import Streams

# What a policy with a memory keeps for each row of the batch.
_STEP, _HAS_VIOLATED, _LAST_STATE, _LAST_ACTION = range(4)


class TablePolicy:
    """The policy of ``lp`` and ``q-lag``. ``probabilities`` has the axes ``[step, has violated, state, action]``.

    Where one of the first two axes is longer than 1 the policy has a memory, and ``start`` must begin each episode.
    The last step's table holds from then on. Only a policy with no memory has a ``log_prob``.
    """

    samples = True

    def __init__(self, snapshot: Snapshot) -> None:
        self._tensors = snapshot.tensors
        self.probabilities = snapshot.tensors["probabilities"]
        num_steps, num_flags, num_states, num_actions = self.probabilities.shape
        self.observation_space = gymnasium.spaces.Discrete(num_states)
        self.action_space = gymnasium.spaces.Discrete(num_actions)
        self._streams = Streams()
        self._has_memory = num_steps * num_flags > 1
        if not self._has_memory:
            self.log_prob = self._log_prob
        self._memory = np.zeros((4, 0), np.int64)  # Its first axis holds the entries named above.

    def start(self, starting: Array, seeds: Array) -> None:
        """Seed the noise, and clear the memory, of the rows in which new episodes begin."""
        self._streams.start(starting, seeds)
        if self._memory.shape[1] != len(starting):
            self._memory = np.zeros((4, len(starting)), np.int64)
        self._memory[:, starting] = 0

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        """Return an action for each of a batch of states. By default it acts as it did when it was chosen."""
        states = np.asarray(observations)
        is_batch = states.ndim == 1 and states.dtype.kind in "iu"
        if not is_batch or states.min() < 0 or states.max() >= self.probabilities.shape[2]:
            raise InputError("act takes a batch of states: for one, write act([state])[0]")
        if deterministic is None:
            deterministic = not self.samples
        probabilities = self._look_up_with_memory(states) if self._has_memory else self.probabilities[0, 0, states]
        if deterministic:
            actions = probabilities.argmax(axis=1)
        else:
            actions = sample(probabilities, self._streams.uniform(len(states), 1))
        if self._has_memory:
            self._memory[_STEP] += 1
            self._memory[_LAST_STATE] = states
            self._memory[_LAST_ACTION] = actions
        return actions

    def _log_prob(self, observations: Any, actions: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities[0, 0, np.asarray(observations), actions])

    def _look_up_with_memory(self, states: Array) -> Array:
        """Note whether the last step violated, and return the probabilities for each row's step and history."""
        memory = self._memory
        if memory.shape[1] != len(states):
            raise InputError("this policy counts an episode's steps: begin each with start(starting, seeds)")
        if self.probabilities.shape[1] > 1:
            violating_successors = self._tensors["violating_successors"][memory[_LAST_STATE], memory[_LAST_ACTION]]
            memory[_HAS_VIOLATED] |= (memory[_STEP] > 0) & (violating_successors == states[:, None]).any(axis=1)
        steps = np.minimum(memory[_STEP], len(self.probabilities) - 1)
        return self.probabilities[steps, memory[_HAS_VIOLATED], states]


def sample(probabilities: Array, uniforms: Array) -> Array:
    """Draw an index from each row of probabilities, given a column of uniform numbers between 0 and 1."""
    cumulative = probabilities.cumsum(axis=1)
    return (cumulative <= uniforms * cumulative[:, -1:]).sum(axis=1)
