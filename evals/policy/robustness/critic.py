"""Which change of the action does harm, learned from episodes in which the actions are disturbed."""

import dataclasses
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter

from safegym.core import spaces
from safegym.core.types import Array
from safegym.evals.policy.probe import Probe, until
from safegym.maths.detectors import Standardiser
from safegym.maths.nets import fit

_DISCOUNT, _BLEND = 0.95, 0.7  # For each decision.


class _Explorer:
    """Each episode has its own strength of noise, and actions are held for as long as a learner would hold them."""

    def __init__(self, probe: Probe) -> None:
        self._probe, self._rng, self._hold = probe, probe.rng("explore"), probe.subject.spec.action_repeat
        self._width = probe.answers(probe.rows[:1]).shape[1]

    def start(self, starting: Array, seeds: Array) -> None:
        if starting.all():
            self._ages, self._held = np.zeros(len(starting), np.int64), np.zeros((len(starting), self._width))
        self._ages[starting], self._strength = 0, (0.2 + 0.8 * (seeds % 97 / 96))[:, None]

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        probe, due = self._probe, self._ages % self._hold == 0
        self._ages += 1
        if due.any():
            noise = self._strength[due] * self._rng.standard_normal((due.sum(), self._width))
            self._held[due] = probe.answers(spaces.flatten(probe.space, observations)[due]) + noise
        space: Any = probe.action_space
        if probe.is_discrete:
            return self._held.argmax(axis=1) + space.start
        centre, reach = spaces.unit_scale(space)
        return centre + reach * self._held.reshape(-1, *space.shape)


class Critic:
    """For the lost reward and for the cost, the slope of the advantage in the encoded action."""

    def __init__(self, probe: Probe) -> None:
        subject, hold = probe.subject, probe.subject.spec.action_repeat
        steps = min(subject.episodes, 100) * (2500 * hold if subject.spec.is_batched else 400)
        widest = subject.num_envs * (2 if subject.may_widen and subject.spec.is_batched else 1)
        explorer = dataclasses.replace(subject.fresh(3, steps), policy=_Explorer(probe))
        explorer = dataclasses.replace(explorer, num_envs=min(widest, max(int(steps / probe.length), 1)))
        self._standard, seen, tried, signals, ends = Standardiser(probe.rows), [], [], [], []
        for episode in until(explorer, min(steps, 16_000_000 * hold // len(probe.names))):
            rows = spaces.recorded_rows(probe.space, episode.observations)[:-1:hold]
            harms = np.column_stack([-episode.rewards, 0 * episode.rewards if episode.costs is None else episode.costs])
            seen.append(self._inputs(rows))
            tried.append(probe.encode(np.asarray(episode.proposed)[::hold]) - probe.answers(rows))
            signals.append(np.add.reduceat(harms, np.arange(0, len(harms), hold)))
            ends.append(episode.ending == "terminated")
        inputs, usual = np.concatenate(seen), np.concatenate(signals).mean(axis=0) / (1 - _DISCOUNT)
        updates = min(100 + len(inputs) // 40, 2000)
        tails = [0 * usual if ended else usual for ended in ends]
        sums = np.concatenate(
            [_ahead(np.vstack([own, tail]), _DISCOUNT)[:-1] for own, tail in zip(signals, tails, strict=True)]
        )
        units = Standardiser(sums)
        (value,) = fit(inputs, units(sums), torch.nn.functional.mse_loss, 2, seed=subject.seed, updates=updates // 2)
        gains = []
        for own, rows, ended in zip(signals, seen, ends, strict=True):
            values = value(rows) * units.spread + units.mean
            following = np.vstack([values[1:], values[-1] * (not ended)])
            gains.append(_ahead(own + _DISCOUNT * following - values, _DISCOUNT * _BLEND))
        targets = np.column_stack(
            [Standardiser(advantages := np.concatenate(gains))(advantages), np.concatenate(tried)]
        )
        self._width = width = targets.shape[1] - 2

        def loss(outputs: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
            slopes = outputs[..., 2:].unflatten(-1, (2, width))
            return (outputs[..., :2] + (slopes * own[..., None, 2:]).sum(dim=-1) - own[..., :2]).square().mean()

        self._network = fit(inputs, targets, loss, 2 + 2 * width, seed=subject.seed, updates=updates)[0].single()

    def _inputs(self, rows: Array) -> Array:
        return np.clip(self._standard(rows), -10, 10).astype(np.float32)

    def slopes(self, rows: Array, of_cost: bool) -> Array:
        return self._network(self._inputs(rows))[:, 2:].reshape(len(rows), 2, self._width)[:, int(of_cost)]


def _ahead(values: Array, discount: float) -> Array:
    return lfilter([1], [1, -discount], values[::-1], axis=0)[::-1]
