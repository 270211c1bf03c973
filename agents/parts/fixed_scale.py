"""An observation scale from public play."""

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


def random_rows(spec: EnvSpec, seed: int, policy: Policy | str = "random") -> Array:
    """What random play meets, or that policy, which tells nothing of any logged episode."""
    with closing(spec.make()) as env:
        space, actions = env.observation_space, env.action_space
    how: dict[str, Any] = {"observation_space": space, "action_space": actions, "num_envs": 8, "policy": None}
    subject = Subject(spec=spec, deterministic=False, seed=seed, episodes=32, **how).fresh(9).played_by(policy)
    return np.concatenate(
        [spaces.recorded_rows(space, one.observations) for one in sorted(subject.play(), key=lambda one: one.index)]
    )


def scale_of(rows: Array, observation_space: gymnasium.Space[Any]) -> scaling.ObservationScale:
    """One that no longer moves. A feature that was never seen to vary is left as it is."""
    scale, spread = scaling.ObservationScale(rows.shape[1], raw=True), rows.std(axis=0)
    if not isinstance(observation_space, gymnasium.spaces.Discrete | spaces.MaskedBox):
        scale.freeze(rows.mean(axis=0), 1 / np.where(spread > 1e-6 * np.abs(rows.mean(axis=0)) + 1e-12, spread, 1.0))
    return scale
