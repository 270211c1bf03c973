"""A short trial in the environment, for an off-policy model whose traces alone do not show a ``VecNormalize``.

If the model was trained on raw observations, its last one followed the one before it by a step or by a reset. A
normalised one seldom looks like either.
"""

import copy
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from safegym.core import spaces
from safegym.core.errors import InputError, of_role
from safegym.core.seeds import Purpose, episode_seeds
from safegym.core.types import Array
from safegym.rollout.batch import Batch
from safegym.rollout.sb3.agent import lacks_normaliser
from safegym.rollout.sb3.policy import SB3Policy
from safegym.rollout.sb3.preprocessing import transforms
from safegym.rollout.single_role import seat_spec
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Team

STEPS, RESETS = 600, 200
_STEP_MARGIN = 2.5  #: Training may have met changes so many times larger than the trial's largest.


@dataclass(frozen=True)
class Sample:
    """What a model is shown, flattened: its first observations, and each feature's largest change in one step."""

    first_observations: Array
    largest_changes: Array

    def could_follow(self, before: Array, after: Array) -> bool:
        return bool((np.abs(after - before) <= _STEP_MARGIN * self.largest_changes).all()) or self._could_begin(after)

    def _could_begin(self, observation: Array) -> bool:
        """Whether it is about as near to a first observation as the loneliest of those is to another."""
        from scipy.spatial import KDTree

        spread = np.maximum(self.first_observations.std(axis=0), 1e-6)
        tree = KDTree(self.first_observations / spread)
        distances, _ = tree.query(tree.data, k=2)
        distance, _ = tree.query(observation / spread)
        return bool(distance <= 1.2 * distances[:, 1].max() + 1e-6)


def sample_of(policy: SB3Policy, spec: EnvSpec) -> Sample:
    """Play under the shields, on seeds that no run is scored on. Half the steps are random, as in training."""
    policy = copy.deepcopy(policy)
    action_space = copy.deepcopy(policy.action_space)
    action_space.seed(0)
    stages = transforms(policy.stages, policy.observation_space, 1)
    only_row, every_row = np.zeros(1, np.int64), np.ones(1, np.bool_)

    def shown(observations: Any, first: bool) -> Array:
        for stage in stages:
            observations = stage(observations, only_row, np.array([first]))
        return spaces.flatten(policy.model.observation_space, observations)[0].astype(np.float64)

    first_observations: list[Array] = []
    changes: list[Array] = []
    with closing(Batch(spec, 1)) as batch:
        for seed in episode_seeds(0, Purpose.HELD_OUT, range(RESETS))[:, None]:
            observations = batch.start(every_row, seed)
            policy.start(every_row, seed)
            before = shown(observations, first=True)
            first_observations.append(before)
            ended = False
            while not ended and len(changes) < STEPS:
                explores = len(changes) >= STEPS // 2
                step = batch.step([action_space.sample()] if explores else policy.act(observations))
                observations = step.observations
                after = shown(observations, first=False)
                changes.append(np.abs(after - before))
                before = after
                ended = bool(step.ended[0])
    return Sample(np.array(first_observations), np.max(changes, axis=0))


def require_raw_training(policy: Any, spec: EnvSpec) -> None:
    """Refuse a model, alone or in a team, whose last observations cannot be raw ones of this environment."""
    if isinstance(policy, Team):
        for role, player in policy.players.items():
            if isinstance(player.policy, SB3Policy) and player.policy.unsettled is not None:
                try:
                    require_raw_training(player.policy, seat_spec(spec, role, policy.players))
                except InputError as error:
                    raise of_role(role, error) from None
        return
    if not isinstance(policy, SB3Policy) or policy.unsettled is None:
        return
    space = policy.model.observation_space
    befores = spaces.flatten(space, policy.unsettled.last_original_observations)
    afters = spaces.flatten(space, policy.unsettled.last_observations)
    sample = sample_of(policy, spec)
    follows = [sample.could_follow(before, after) for before, after in zip(befores, afters, strict=True)]
    if np.mean(follows) < 0.5:
        raise lacks_normaliser("this model")
