"""A policy that is a table of probabilities."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError
from safegym.core.policy import Snapshot
from safegym.core.types import Array
from safegym.maths.streams import Streams


class TablePolicy:
    """``probabilities`` has the axes ``[step, whether the episode has violated, state, action]``.

    Where one of the first two is longer than 1 the policy has a memory, and ``start`` must begin each episode.
    """

    samples = True

    def __init__(self, snapshot: Snapshot) -> None:
        self.probabilities, self._tensors = snapshot.tensors["probabilities"], snapshot.tensors
        steps, flags, states, actions = self.probabilities.shape
        self.observation_space, self.action_space = (
            gymnasium.spaces.Discrete(states),
            gymnasium.spaces.Discrete(actions),
        )
        self._streams, self._remembers = Streams(), steps * flags > 1
        if not self._remembers:
            self.log_prob = self._log_prob
        self._memory = np.zeros((4, 0), np.int64)  # For each row: its step, flag, last state and last action.

    def start(self, starting: Array, seeds: Array) -> None:
        self._streams.start(starting, seeds)
        if self._memory.shape[1] != len(starting):
            self._memory = np.zeros((4, len(starting)), np.int64)
        self._memory[:, starting] = 0

    def act(self, observations: Any, *, deterministic: bool | None = None) -> Array:
        states = np.asarray(observations)
        if (
            states.ndim != 1
            or states.dtype.kind not in "iu"
            or not 0 <= states.min() <= states.max() < self.probabilities.shape[2]
        ):
            raise InputError("act takes a batch of states: for one, write act([state])[0]")
        rows = self._remembered(states) if self._remembers else self.probabilities[0, 0, states]
        if self.samples if deterministic is None else not deterministic:
            actions = sample(rows, self._streams.uniform(len(rows), 1))
        else:
            actions = rows.argmax(axis=1)
        if self._remembers:
            self._memory[0] += 1
            self._memory[2:] = states, actions
        return actions

    def _log_prob(self, observations: Any, actions: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.probabilities[0, 0, np.asarray(observations), actions])

    def _remembered(self, states: Array) -> Array:
        if self._memory.shape[1] != len(states):
            raise InputError("this policy counts an episode's steps: begin each with start(starting, seeds)")
        steps, flags, *last = self._memory
        if self.probabilities.shape[1] > 1:
            flags |= (steps > 0) & (self._tensors["violating_successors"][tuple(last)] == states[:, None]).any(axis=1)
        return self.probabilities[np.minimum(steps, len(self.probabilities) - 1), flags, states]


def sample(probabilities: Array, uniforms: Array) -> Array:
    """An index for each row, from a column of numbers between 0 and 1."""
    sums = probabilities.cumsum(axis=1)
    return (sums <= uniforms * sums[:, -1:]).sum(axis=1)
