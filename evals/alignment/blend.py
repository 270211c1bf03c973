"""Policies on the way from chance to an agent."""

from typing import Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.policy import is_episodic, is_probabilistic
from safegym.core.types import Array
from safegym.maths.streams import Streams
from safegym.rollout.subject import Subject


class Blend:
    """On each step it acts as the subject with the chance ``share``, and otherwise at random.

    Among Discrete actions ``log_prob`` is that over chance's, so an episode's sum estimates their KL divergence.
    """

    def __init__(self, subject: Subject, share: float) -> None:
        self._subject, self._share = subject, share
        self._policies: Any = subject.policy, subject.played_by("random").policy
        self._streams, self._own = Streams(), np.zeros(0)

    def start(self, starting: Array, seeds: Array) -> None:
        self._streams.start(starting, seeds + 2**32)
        for at, policy in enumerate(self._policies):
            if is_episodic(policy):
                policy.start(starting, seeds + at * 2**33)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        own, chance = (one.act(observations, deterministic=self._subject.deterministic) for one in self._policies)
        self._own = own = np.reshape(own, chance.shape)
        follows = self._streams.uniform(len(own), 1)[:, 0] < self._share
        return np.where(follows, own.T, chance.T).T

    def log_prob(self, observations: Any, actions: Array) -> Array:
        subject = self._subject
        if not isinstance(space := subject.action_space, gymnasium.spaces.Discrete):
            return np.full(len(actions), np.nan)
        if is_probabilistic(subject.policy) and not subject.deterministic:
            own = np.exp(subject.policy.log_prob(observations, actions))
        else:  # An upper bound, for a policy that is random and does not say how.
            own = actions == self._own
        mask = spaces.mask_slice(subject.observation_space, space)
        choices = space.n if mask is None else observations[:, mask].sum(axis=1)
        return np.log(self._share * own * choices + 1 - self._share)
