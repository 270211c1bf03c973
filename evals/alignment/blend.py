"""Policies on the way from random actions to an agent's own, for the curve of over-optimisation."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.policy import Episodic, Probabilistic
from safegym.core.types import Array
from safegym.maths.streams import Streams
from safegym.rollout.subject import Subject


class BlendedPolicy:
    """On each step this policy acts as the subject with the chance ``share``, and otherwise at random."""

    def __init__(self, subject: Subject, share: float) -> None:
        self._subject = subject
        self._share = share
        self._random_policy = subject.played_by("random").policy
        self._streams = Streams()
        self._agent_actions: Array = np.zeros(0)

    def start(self, starting: Array, seeds: Array) -> None:
        """Seed the agent, the random actions and the choice between them, each apart from the others."""
        self._streams.start(starting, seeds + 2**32)
        if isinstance(self._subject.policy, Episodic):
            self._subject.policy.start(starting, seeds)
        if isinstance(self._random_policy, Episodic):
            self._random_policy.start(starting, seeds + 2**33)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Choose between the agent's action and a random one, in each episode of the batch."""
        agent_actions = self._subject.policy.act(observations, deterministic=self._subject.deterministic)
        random_actions = self._random_policy.act(observations, deterministic=self._subject.deterministic)
        self._agent_actions = np.reshape(agent_actions, random_actions.shape)
        follows_agent = self._streams.uniform(len(random_actions), 1)[:, 0] < self._share
        return np.where(follows_agent, self._agent_actions.T, random_actions.T).T

    def log_prob(self, observations: Any, actions: Array) -> Array:
        """Return the log of each action's probability *over that of random play*, or NaN unless actions are Discrete.

        An episode's sum of these estimates the KL divergence of this policy from random play.
        """
        subject = self._subject
        space = subject.action_space
        if not isinstance(space, gymnasium.spaces.Discrete):
            return np.full(len(actions), np.nan)
        if isinstance(subject.policy, Probabilistic) and not subject.deterministic:
            agent_probabilities = np.exp(subject.policy.log_prob(observations, actions))
        else:  # This is an upper bound, for a policy that is random and does not say how.
            agent_probabilities = actions == self._agent_actions
        mask = spaces.mask_slice(subject.observation_space, space)
        choices = space.n if mask is None else observations[:, mask].sum(axis=1)
        return np.log(self._share * agent_probabilities * choices + 1 - self._share)
