"""``maxent-irl`` and ``feature-irl``: a linear reward, learned from demonstrations while ``ppo`` follows it."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from pydantic import Field

from safegym.agents.on_policy.base import ActorStep
from safegym.agents.on_policy.ppo import PPO, PPOConfig
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.agents.parts.step_model import is_flag_or_constant, recorded_rows, rows_of
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.demonstrations import demonstrations
from safegym.rollout.learner import Job

_CLIP = 5  # A standardised feature is clipped to this many of the demonstrations' standard deviations.


@dataclass(frozen=True)
class FeatureIRLConfig(PPOConfig):
    """The options of ``feature-irl``: those of ``ppo``, and the demonstrations."""

    demonstrations: str | os.PathLike[str] | None = None
    """The folder of a run, whose scored episodes show what to do."""


@dataclass(frozen=True)
class MaxEntConfig(FeatureIRLConfig):
    """The options of ``maxent-irl``. Its reward holds the entropy already, so by default there is no bonus."""

    default_table: ClassVar[dict[str, Any]] = {"entropy": 0.0}

    reward_rate: Annotated[float, Field(gt=0)] = 0.3
    """The step size of the reward's weights, at the start. It falls linearly to 0."""


class _RewardWeights(Checkpointed):
    """The weights of the linear reward, as ``[observation's feature, action's feature]``."""

    checkpointed = ("values", "summed")

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.values = np.zeros(shape)
        self.summed = np.zeros(shape)  # The sum of the steps so far, which only maxent-irl keeps.


class FeatureIRL(PPO):
    """Apprenticeship learning by matching feature expectations (Abbeel and Ng, 2004).

    The reward is the direction in which the policy's features have so far fallen short of the demonstrations'.
    A feature is the product of one of the observation's and one of the action's. The observation's are its
    standardised entries, and 1. The action's are its one-hot or else 1, its entries and their squares. Features are
    compared as means over steps.
    """

    Config = FeatureIRLConfig
    own_objective = True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        observations, actions = self._read_demonstrations(job)
        left_raw = is_flag_or_constant(observations)
        self._mean = np.where(left_raw, 0, observations.mean(axis=0))
        self._deviation = np.where(left_raw, 1, observations.std(axis=0))

        state_features, action_features = self._features(observations, actions)
        steps = len(observations)
        self._expert_means = state_features.T.astype(np.float64) @ action_features / steps
        self._expert_squares = np.square(state_features).T.astype(np.float64) @ np.square(action_features) / steps
        self._weights = _RewardWeights(self._expert_means.shape)
        self._rollout_moments: list[Array] = []  # For each step, the features' means and their mean squares.

    def _read_demonstrations(self, job: Job) -> tuple[Array, Array]:
        """Return the observations and the actions of all demonstrated steps, as rows."""
        run = self.config.demonstrations
        if not run or job.runs is None:
            raise InputError("this agent needs --set demonstrations=RUN, the folder of an eval with --out")
        observations = []
        actions = []
        for episode in demonstrations(job.runs.episodes(run), self.observation_space, self.action_space, run, np.inf):
            observations.append(episode.rows)
            actions.append(recorded_rows(self.action_space, episode.actions))
        return np.concatenate(observations), np.concatenate(actions)

    def _features(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        """Return the features of rows of observations, and those of rows of actions."""
        ones = np.ones((len(observations), 1), np.float32)
        standardised = ((observations - self._mean) / self._deviation).clip(-_CLIP, _CLIP)
        if isinstance(self.action_space, gymnasium.spaces.Box):
            actions = np.hstack([ones, actions, np.square(actions)])
        return np.hstack([standardised, ones]), actions

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        """Record the step's features, and put the learned reward in place of the environment's."""
        observations = rows_of(self.observation_space, decision.observations)
        actions = rows_of(self.action_space, decision.actions)
        state_features, action_features = self._features(observations, actions)
        sums = state_features.T @ action_features
        squares = np.square(state_features).T @ np.square(action_features)
        self._rollout_moments.append(np.stack([sums, squares]) / len(observations))

        linear_reward = np.einsum("sa,sa->s", state_features @ self._weights.values, action_features)
        result.signals[:, 0] = self._reward(linear_reward, decision)
        return result

    def learn(self, played: Samples) -> dict[str, float]:
        """Move the reward's weights by the gap in features, and then update the policy."""
        means, squares = np.mean(self._rollout_moments, axis=0)
        self._rollout_moments = []
        feature_gap = self._expert_means - means
        self._update_weights(feature_gap, (squares + self._expert_squares) / 2)
        return super().learn(played) | {"feature_gap": float(np.linalg.norm(feature_gap))}

    def _reward(self, linear_reward: Array, decision: ActorStep) -> Array:
        return linear_reward / (np.linalg.norm(self._weights.values) or 1.0)

    def _update_weights(self, feature_gap: Array, mean_squares: Array) -> None:
        self._weights.values = self._weights.values + feature_gap

    def parts(self) -> dict[str, Any]:
        """Add the reward's weights to the checkpoint."""
        return super().parts() | {"reward": self._weights}


class MaxEntIRL(FeatureIRL):
    """Finds the policy of most causal entropy among those whose features match (Ziebart, 2010).

    The reward's weights are that problem's Lagrange multipliers. They rise along the gap in features, and the policy
    seeks their reward less its own log-probability.
    """

    Config = MaxEntConfig

    def _reward(self, linear_reward: Array, decision: ActorStep) -> Array:
        return linear_reward - self.actor.log_prob(decision.outputs, decision.choices).cpu().numpy()

    def _update_weights(self, feature_gap: Array, mean_squares: Array) -> None:
        weights = self._weights
        step = feature_gap / (mean_squares + 1e-3) / np.sqrt(mean_squares.sum())  # Rare features move as fast as any.
        weights.summed = weights.summed + self.config.reward_rate * self.remaining * step
        weights.values = weights.summed + step  # The policy lags, so the latest gap counts more, or both would swing.
