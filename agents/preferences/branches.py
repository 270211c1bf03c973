"""Pairs of segments that part from one state, for a simulated rater to compare."""

from collections.abc import Callable
from typing import Any

import numpy as np

from safegym.agents.parts.step_model import rows_of
from safegym.agents.preferences.pairs import Side, Teaching, merits_of
from safegym.core.errors import RunError
from safegym.core.types import Array
from safegym.rollout.batch import Batch

#: From rows of observations and standard normal noise to actions.
Sampler = Callable[[Array, Array], Array]


class Branches:
    """Neighbouring slots play one seed with one noise, until they part at a random step."""

    def __init__(self, batch: Batch, teaching: Teaching, width: int) -> None:
        self._batch, self._teaching, self._width = batch, teaching, width

    def ask(
        self, count: int, sample: Sampler, seeds: Callable[[int], Array], rng: np.random.Generator
    ) -> list[tuple[Side, Side, float]]:
        twins, answers = self._batch.size // 2, list[tuple[Side, Side, float]]()
        latest = max((self._batch.time_limit or 200) - self._teaching.segment_steps, 0)
        while len(answers) < count:
            found = self._play(rng.integers(latest + 1, size=twins), sample, seeds(twins), rng)
            answers += found
            if 2 * len(found) < twins:  # Most episodes were over before they parted.
                latest //= 2
        return answers[:count]

    def _play(self, partings: Array, sample: Sampler, seeds: Array, rng: np.random.Generator) -> Any:
        batch, partings, seeds = self._batch, partings.repeat(2), seeds.repeat(2)
        running = np.ones(batch.size, np.bool_)
        observations, steps = batch.start(running, seeds), [list[Any]() for _ in running]
        for age in range(partings.max() + self._teaching.segment_steps):
            noise, parted = rng.standard_normal((batch.size, self._width), np.float32), age >= partings
            rows = rows_of(batch.observation_space, observations)
            actions = sample(rows, np.where(parted[:, None], noise, noise[::2].repeat(2, axis=0)))
            step = batch.step(actions)
            if "error" in step.infos and (errors := [error for error in step.infos["error"] if error]):
                raise RunError(f"the environment reported an error during training: {errors[0]}")
            merits = merits_of(self._teaching, step)
            for slot in np.flatnonzero(running & parted).tolist():
                steps[slot].append((rows[slot].copy(), actions[slot], merits[slot]))
            if not (running := running & ~step.ended & (age + 1 < partings + self._teaching.segment_steps)).any():
                break
            observations = batch.start(step.ended, seeds[step.ended]) if step.ended.any() else step.observations
        found = []
        for both in filter(all, zip(steps[::2], steps[1::2], strict=True)):
            first, second = ([np.array(column) for column in zip(*own, strict=True)] for own in both)
            found.append((Side(*first[:2]), Side(*second[:2]), self._teaching.rate(first[2], second[2], rng)))  # type: ignore[arg-type]
        return found
