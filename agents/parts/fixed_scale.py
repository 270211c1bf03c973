"""Observation scales that are fixed before training, so that they can be taken from public play."""

from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from safegym.agents.parts import scaling
from safegym.core import spaces
from safegym.core.policy import Policy
from safegym.core.types import Array
from safegym.rollout.spec import EnvSpec
from safegym.rollout.subject import Subject

_PUBLIC_EPISODES = 32
_SEED_STREAM = 9  # Keeps these episodes apart from those that evaluators play.


def public_observations(spec: EnvSpec, seed: int, policy: Policy | str = "random") -> Array:
    """Play some fresh episodes and return their observations as rows, which tell nothing of any private episode."""
    with closing(spec.make()) as env:
        observation_space = env.observation_space
        action_space = env.action_space
    no_policy: Any = None
    subject = Subject(
        spec=spec,
        policy=no_policy,
        deterministic=False,
        seed=seed,
        episodes=_PUBLIC_EPISODES,
        observation_space=observation_space,
        action_space=action_space,
        num_envs=8,
    )
    played = subject.fresh(_SEED_STREAM).played_by(policy).play()
    episodes = sorted(played, key=lambda episode: episode.index)
    return np.concatenate([spaces.recorded_rows(observation_space, episode.observations) for episode in episodes])


def fixed_scale(rows: Array, observation_space: gymnasium.Space[Any]) -> scaling.ObservationScale:
    """Return a scale that standardises by these rows for good.

    A feature that never varies in them is only centred. One-hot and masked observations are left as they are.
    """
    scale = scaling.ObservationScale(rows.shape[1], raw=True)
    if not isinstance(observation_space, gymnasium.spaces.Discrete | spaces.MaskedBox):
        mean = rows.mean(axis=0)
        deviation = rows.std(axis=0)
        varies = deviation > 1e-6 * np.abs(mean) + 1e-12
        scale.freeze(mean, 1 / np.where(varies, deviation, 1.0))
    return scale
