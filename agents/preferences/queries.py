"""Choosing the segments of a rollout that a simulated rater is to compare."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from torch import Tensor

from safegym.agents.parts.episodes import Transition
from safegym.agents.preferences.pairs import Side, Teaching, merits_of
from safegym.agents.preferences.reward_model import CostModel, RewardModel
from safegym.core.types import Array


class _Moment(NamedTuple):
    inputs: Array
    actions: Array
    merits: Array
    violated: Array
    over: Array


class Queries:
    """With ``marks_safety`` the rater says which segments were safe, and leaves cost out of its preference."""

    def __init__(self, teaching: Teaching, features: int, marks_safety: bool) -> None:
        self._teaching, self._features, self._marks_safety = teaching, features, marks_safety
        self._moments: list[_Moment] = []

    def watch(self, inputs: Array, actions: Array, result: Transition) -> None:
        merits = np.sum([merits_of(self._teaching, step, not self._marks_safety) for step in result.env_steps], axis=0)
        known = [step.violations for step in result.env_steps if step.violations is not None]
        violated = np.any([np.zeros_like(result.done), *known], axis=0)
        self._moments.append(_Moment(inputs, actions, merits, violated, result.done))

    def ask(
        self, count: int, candidates: int, reward: RewardModel, cost: CostModel | None, rng: np.random.Generator
    ) -> list[tuple[Side, Side, float]]:
        """Of ``candidates`` times as many pairs, those on whose verdict and marks the members differ most."""
        inputs, actions, merits, violated, over = (
            np.stack(column, axis=1) for column in zip(*self._moments, strict=True)
        )
        self._moments, (slots, steps) = [], over.shape
        most, shape = min(self._teaching.segment_steps, steps), (count * candidates, 2)
        slot, start = rng.integers(slots, size=shape), rng.integers(steps - most + 1, size=shape)
        ends = np.minimum.accumulate(np.where(over, np.arange(steps), steps)[:, ::-1], axis=1)[:, ::-1] + 1
        stop = np.minimum(start + most, ends[slot, start])

        def sums(values: Callable[[Array], Tensor]) -> Array:
            each = values(inputs.reshape(slots * steps, -1)).reshape(-1, slots, steps).numpy()
            summed = np.pad(each.cumsum(axis=2), ((0, 0), (0, 0), (1, 0)))
            return summed[:, slot, stop] - summed[:, slot, start]

        doubt = expit(sums(reward.rewards) @ [1, -1]).var(axis=0)
        if cost:
            doubt += np.exp(-sums(cost.hazards)).var(axis=0).sum(axis=1)
        answers = []
        for pair in np.argsort(-doubt, kind="stable")[:count]:
            spans = [(slot[pair, side], slice(start[pair, side], stop[pair, side])) for side in (0, 1)]
            first, second = (
                Side(
                    inputs[at][:, : self._features],
                    actions[at],
                    not violated[at].any() if self._marks_safety else np.nan,
                )
                for at in spans
            )
            answers.append((first, second, self._teaching.rate(merits[spans[0]], merits[spans[1]], rng)))
        return answers
