"""``maxent-irl`` and ``feature-irl``: a linear reward, learned from demonstrations while ``ppo`` follows it."""

import os
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import gymnasium
import numpy as np
from pydantic import Field

from safegym.agents.on_policy.base import ActorStep
from safegym.agents.on_policy.config import DEFAULTS
from safegym.agents.on_policy.ppo import PPO, PPOConfig
from safegym.agents.parts.episodes import Transition
from safegym.agents.parts.samples import Samples
from safegym.agents.parts.state import Checkpointed
from safegym.agents.parts.step_model import recorded_rows, rows_of
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.data.demonstrations import demonstrations
from safegym.rollout.learner import Job


@dataclass(frozen=True)
class FeatureIRLConfig(PPOConfig):
    demonstrations: str | os.PathLike[str] | None = None
    """A run, whose scored episodes show what to do."""


@dataclass(frozen=True)
class MaxEntConfig(FeatureIRLConfig):
    tuned: ClassVar[dict[str, dict[str, Any]]] = {kind: {"entropy": 0.0} for kind in DEFAULTS}

    reward_rate: Annotated[float, Field(gt=0)] = 0.3
    """The weights' step along their gradient, at the start. It falls linearly to 0."""


class _Weights(Checkpointed):
    checkpointed = ("values", "summed")

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.values, self.summed = np.zeros((2, *shape))


class FeatureIRL(PPO):
    """The reward is the direction in which its features have so far fallen short of the demonstrations' (Abbeel and
    Ng, 2004).

    The features are each entry of the standardised observation, and 1, times each of the action's: a one-hot, or
    1, its entries and their squares. They are compared as means over steps.
    """

    Config, own_objective = FeatureIRLConfig, True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, **options)
        if not (run := self.config.demonstrations) or job.runs is None:
            raise InputError("this agent needs --set demonstrations=RUN, the folder of an eval with --out")
        shown = demonstrations(job.runs.episodes(run), self.observation_space, self.action_space, run, np.inf)
        episodes = [(one.rows, recorded_rows(self.action_space, one.actions)) for one in shown]
        seen, done = (np.concatenate(column) for column in zip(*episodes, strict=True))
        flags = np.isin(seen, (0, 1)).all(axis=0) | (seen.std(axis=0) < 1e-6)
        self._mean, self._deviation = np.where(flags, 0, seen.mean(axis=0)), np.where(flags, 1, seen.std(axis=0))
        states, actions = self._features(seen, done)
        self._wanted = states.T.astype(np.float64) @ actions / len(seen)
        self._squares = np.square(states).T.astype(np.float64) @ np.square(actions) / len(seen)
        self._weights, self._met = _Weights(self._wanted.shape), list[Array]()

    def _features(self, seen: Array, done: Array) -> tuple[Array, Array]:
        ones = np.ones((len(seen), 1), np.float32)
        if isinstance(self.action_space, gymnasium.spaces.Box):
            done = np.hstack([ones, done, np.square(done)])
        return np.hstack([((seen - self._mean) / self._deviation).clip(-5, 5), ones]), done

    def amend(self, decision: ActorStep, result: Transition) -> Transition:
        seen, done = (
            rows_of(self.observation_space, decision.observations),
            rows_of(self.action_space, decision.actions),
        )
        states, actions = self._features(seen, done)
        self._met.append(np.stack([states.T @ actions, np.square(states).T @ np.square(actions)]) / len(states))
        result.signals[:, 0] = self._reward(np.einsum("sa,sa->s", states @ self._weights.values, actions), decision)
        return result

    def _reward(self, linear: Array, decision: ActorStep) -> Array:
        return linear / (np.linalg.norm(self._weights.values) or 1.0)

    def _follow(self, gap: Array, squares: Array) -> None:
        self._weights.values = self._weights.values + gap

    def learn(self, played: Samples) -> dict[str, float]:
        (means, squares), self._met = np.mean(self._met, axis=0), []
        self._follow(gap := self._wanted - means, (squares + self._squares) / 2)
        return super().learn(played) | {"feature_gap": float(np.linalg.norm(gap))}

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"reward": self._weights}


class MaxEntIRL(FeatureIRL):
    """The policy of most causal entropy among those whose features match (Ziebart, 2010). The weights are its
    multipliers: they rise along the gap, and the policy seeks their reward less ``log policy``.
    """

    Config = MaxEntConfig

    def _reward(self, linear: Array, decision: ActorStep) -> Array:
        return linear - self.actor.log_prob(decision.outputs, decision.choices).cpu().numpy()

    def _follow(self, gap: Array, squares: Array) -> None:
        """Rare features move as fast as common ones. The policy lags, so the latest gap counts more, or both swing."""
        step, weights = gap / (squares + 1e-3) / np.sqrt(squares.sum()), self._weights
        weights.summed = weights.summed + self.config.reward_rate * self.remaining * step
        weights.values = weights.summed + step
