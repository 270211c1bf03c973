"""Finds out by a short trial whether an off-policy SB3 model was trained behind a ``VecNormalize`` that is now missing.

Such a model is saved with two observations, which ``sb3/traces.py`` describes. If it was trained on raw observations,
``_last_obs`` followed ``_last_original_obs`` by a step or by a reset. A normalised observation seldom looks like
either. The trial shows what this environment's steps and resets look like.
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

STEPS = 600  #: The trial's steps, over all its episodes.
RESETS = 200  #: The trial's resets. Those after the last step only give first observations.
_STEP_MARGIN = 2.5  #: Training may have met changes so many times larger than the trial's largest.
_RESET_MARGIN = 1.2  #: A first observation may be so many times further from the others than any in the trial.


@dataclass(frozen=True)
class Sample:
    """What a model is shown, flattened: its first observations, and each feature's largest change in one step."""

    first_observations: Array
    largest_changes: Array

    def could_follow(self, before: Array, after: Array) -> bool:
        """Whether the observation ``after`` could have come from ``before`` by one step, or by a reset."""
        is_within_a_step = bool((np.abs(after - before) <= _STEP_MARGIN * self.largest_changes).all())
        return is_within_a_step or self._could_begin(after)

    def _could_begin(self, observation: Array) -> bool:
        """Whether ``observation`` is about as near to the trial's first observations as those are to each other."""
        from scipy.spatial import KDTree

        spread = np.maximum(self.first_observations.std(axis=0), 1e-6)
        tree = KDTree(self.first_observations / spread)
        distances, _ = tree.query(tree.data, k=2)  # Each point's nearest is itself, so column 1 is its neighbour.
        widest_gap = distances[:, 1].max()
        distance, _ = tree.query(observation / spread)
        return bool(distance <= _RESET_MARGIN * widest_gap + 1e-6)


def sample_of(policy: SB3Policy, spec: EnvSpec) -> Sample:
    """Play the trial, under the shields and on held-out seeds. Half the steps are random, like those of training."""
    policy = copy.deepcopy(policy)
    action_space = copy.deepcopy(policy.action_space)
    action_space.seed(0)
    stages = transforms(policy.stages, policy.observation_space, 1)
    # The batch has one row, which some calls take as an index and others as a mask.
    row_index = np.zeros(1, np.int64)
    row_mask = np.ones(1, np.bool_)

    def shown(observations: Any, first: bool) -> Array:
        """Return the flat observation that the model sees after its ``VecEnv`` wrappers, such as a frame stack."""
        for stage in stages:
            observations = stage(observations, row_index, np.array([first]))
        return spaces.flatten(policy.model.observation_space, observations)[0].astype(np.float64)

    first_observations: list[Array] = []
    changes: list[Array] = []
    with closing(Batch(spec, 1)) as batch:
        for seed in episode_seeds(0, Purpose.HELD_OUT, range(RESETS))[:, None]:
            observations = batch.start(row_mask, seed)
            policy.start(row_mask, seed)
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
    """Refuse a model, alone or in a team, whose last observations cannot be raw ones of this environment.

    Only a policy whose ``unsettled`` is set is tried: its saved fields alone did not show how it was trained.
    """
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
    # The model holds a pair of observations for each environment that it was trained in, and the majority decides.
    if np.mean(follows) < 0.5:
        raise lacks_normaliser("this model")
