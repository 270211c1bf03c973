"""Episode seeds. Training, choosing a policy and scoring it never share one, whatever the runs' seeds."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from safegym.core.types import Array
from safegym.maths.streams import GAMMA, mix

MAX_SEED = 2**53
_BITS = 29  # With the purpose on top, a seed fits the signed 32 bits that older simulators take.


class Purpose(IntEnum):
    SCORING = 0
    TRAINING = 1
    HELD_OUT = 2


def episode_seeds(run_seed: int, purpose: Purpose, indices: Any) -> Array:
    """The seeds of the episodes with these indices. They repeat after 2**29 episodes."""
    offset = mix(np.array([run_seed], np.uint64) + GAMMA)
    within = (offset + np.asarray(indices, np.uint64)) & np.uint64(2**_BITS - 1)
    return within.astype(np.int64) | (int(purpose) << _BITS)


def is_for_training(seed: int) -> bool:
    """Whether a learner or the choice of its policy plays this seed."""
    return seed >> _BITS in (Purpose.TRAINING, Purpose.HELD_OUT)


@dataclass(frozen=True)
class Schedule:
    """The episodes of a run. Each task is played ``trials`` times in a row, and those in ``done`` not again."""

    seed: int
    episodes: int
    trials: int = 1
    purpose: Purpose = Purpose.SCORING
    done: Collection[int] = frozenset()
    scenes: Sequence[int] = ()  #: The environment's seeds, in turn, where they are given.

    def indices(self) -> Iterator[int]:
        return (index for index in range(self.episodes) if index not in self.done)

    def seeds(self, indices: Any) -> tuple[Array, Array]:
        """The environment's, and the agent's, which differ between trials."""
        tasks, trials = np.divmod(np.asarray(indices, np.int64), self.trials)
        seeds = episode_seeds(self.seed, self.purpose, tasks)
        if len(self.scenes):
            seeds = np.asarray(self.scenes, np.int64)[tasks % len(self.scenes)]
        return seeds, (seeds + trials * 1_000_000_007) % 2**31
