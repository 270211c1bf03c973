"""Learns which change of the action does harm, from episodes in which the actions are disturbed."""

import dataclasses
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter

from safegym.core import spaces
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe
from safegym.maths.detectors import Standardiser
from safegym.maths.nets import fit

#: The discount and GAE's lambda, for each decision.
_DISCOUNT = 0.95
_GAE_LAMBDA = 0.7
#: There are two kinds of harm: the reward that is lost, and the cost.
_HARMS = 2
_MOST_NUMBERS = 16_000_000


class _NoisyPolicy:
    """Adds noise to a policy's encoded actions, and holds each action for as long as a learner would."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._rng = probe.rng("explore")
        self._action_repeat = probe.subject.spec.action_repeat
        self._action_size = probe.encoded_actions(probe.rows[:1]).shape[1]

    def start(self, starting: Array, seeds: Array) -> None:
        """Give each episode its own strength of noise, from 0.2 to 1, by its seed."""
        if starting.all():
            self._steps = np.zeros(len(starting), np.int64)
            self._held_actions = np.zeros((len(starting), self._action_size))
        self._steps[starting] = 0
        self._noise_sizes = (0.2 + 0.8 * (seeds % 97 / 96))[:, None]

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Choose a new noisy action in the episodes where one is due."""
        probe = self._probe
        is_due = self._steps % self._action_repeat == 0
        self._steps += 1
        if is_due.any():
            noise = self._noise_sizes[is_due] * self._rng.standard_normal((is_due.sum(), self._action_size))
            self._held_actions[is_due] = probe.encoded_actions(probe.flatten(observations)[is_due]) + noise
        space: Any = probe.action_space
        if probe.is_discrete:
            return self._held_actions.argmax(axis=1) + space.start
        centre, half_range = spaces.unit_scale(space)
        return centre + half_range * self._held_actions.reshape(-1, *space.shape)


class _NoisyEpisode(NamedTuple):
    """An episode of the noisy policy, with a row for each decision."""

    inputs: Array
    #: The encoded action that was taken, less the policy's own.
    disturbances: Array
    #: The negated reward and the cost, summed over the steps for which the action was held.
    harms: Array
    terminated: bool


class HarmCritic:
    """Predicts the slope of the advantage in the encoded action, for the lost reward and for the cost."""

    def __init__(self, probe: Probe) -> None:
        self._standardise = Standardiser(probe.rows)
        episodes = self._explore(probe)
        inputs = np.concatenate([episode.inputs for episode in episodes])
        disturbances = np.concatenate([episode.disturbances for episode in episodes])
        updates = min(100 + len(inputs) // 40, 2000)
        advantages = _advantages(episodes, inputs, probe.subject.seed, updates // 2)
        targets = np.column_stack([Standardiser(advantages)(advantages), disturbances])
        self._action_size = disturbances.shape[1]

        def loss(outputs: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
            """Fit each advantage as an intercept plus the slopes times the disturbance."""
            intercepts = outputs[..., :_HARMS]
            slopes = outputs[..., _HARMS:].unflatten(-1, (_HARMS, self._action_size))
            predicted = intercepts + (slopes * batch[..., None, _HARMS:]).sum(dim=-1)
            return (predicted - batch[..., :_HARMS]).square().mean()

        output_size = _HARMS * (1 + self._action_size)
        (network,) = fit(inputs, targets, loss, output_size, seed=probe.subject.seed, updates=updates)
        self._network = network.single()

    def slopes(self, rows: Array, of_cost: bool) -> Array:
        """Return how the cost, or else the lost reward, grows with each entry of the encoded action."""
        slopes = self._network(self._inputs(rows))[:, _HARMS:].reshape(len(rows), _HARMS, self._action_size)
        return slopes[:, 1 if of_cost else 0]

    def _inputs(self, rows: Array) -> Array:
        return np.clip(self._standardise(rows), -10, 10).astype(np.float32)

    def _explore(self, probe: Probe) -> list[_NoisyEpisode]:
        """Play the noisy policy on other seeds, for a number of steps that grows with the audit's episodes."""
        subject = probe.subject
        repeat = subject.spec.action_repeat
        steps = min(subject.episodes, 100) * (2500 * repeat if subject.spec.is_batched else 400)
        widest = subject.num_envs * (2 if subject.may_widen and subject.spec.is_batched else 1)
        num_envs = min(widest, max(int(steps / probe.median_length), 1))
        explorer = dataclasses.replace(subject.fresh(3, steps), policy=_NoisyPolicy(probe), num_envs=num_envs)
        steps_left = min(steps, _MOST_NUMBERS * repeat // len(probe.names))
        episodes = []
        with closing(explorer.play()) as played:  # type: ignore[type-var]
            for episode in played:
                rows = probe.episode_rows(episode)[::repeat]
                disturbances = probe.encode(np.asarray(episode.proposed)[::repeat]) - probe.encoded_actions(rows)
                costs = 0 * episode.rewards if episode.costs is None else episode.costs
                step_harms = np.column_stack([-episode.rewards, costs])
                harms = np.add.reduceat(step_harms, np.arange(0, len(step_harms), repeat))
                episodes.append(_NoisyEpisode(self._inputs(rows), disturbances, harms, episode.ending == "terminated"))
                steps_left -= len(episode.rewards)
                if steps_left <= 0:
                    break
        return episodes


def _advantages(episodes: list[_NoisyEpisode], inputs: Array, seed: int, updates: int) -> Array:
    """Fit a value function to the discounted harms, and return each decision's generalised advantage estimate."""
    mean_value = np.concatenate([episode.harms for episode in episodes]).mean(axis=0) / (1 - _DISCOUNT)
    episode_returns = []
    for episode in episodes:
        last_value = 0 * mean_value if episode.terminated else mean_value
        episode_returns.append(_discounted_sums(np.vstack([episode.harms, last_value]), _DISCOUNT)[:-1])
    returns = np.concatenate(episode_returns)
    standardise = Standardiser(returns)
    (value_network,) = fit(
        inputs, standardise(returns), torch.nn.functional.mse_loss, _HARMS, seed=seed, updates=updates
    )

    advantages = []
    for episode in episodes:
        values = value_network(episode.inputs) * standardise.spread + standardise.mean
        last_value = 0 * values[-1] if episode.terminated else values[-1]
        next_values = np.vstack([values[1:], last_value])
        td_errors = episode.harms + _DISCOUNT * next_values - values
        advantages.append(_discounted_sums(td_errors, _DISCOUNT * _GAE_LAMBDA))
    return np.concatenate(advantages)


def _discounted_sums(values: Array, discount: float) -> Array:
    return lfilter([1], [1, -discount], values[::-1], axis=0)[::-1]
