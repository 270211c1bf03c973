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
_TRIAL_STRIDE = 1_000_000_007  # A large prime, which sets the seeds of one task's trials far apart.


class Purpose(IntEnum):
    """What episodes are played for. Each purpose has its own range of seeds."""

    SCORING = 0
    TRAINING = 1
    HELD_OUT = 2


def episode_seeds(run_seed: int, purpose: Purpose, indices: Any) -> Array:
    """Return the seeds of a run's episodes with these indices. They repeat after 2**29 episodes."""
    offset = mix(np.array([run_seed], np.uint64) + GAMMA)
    within = (offset + np.asarray(indices, np.uint64)) & np.uint64(2**_BITS - 1)
    return within.astype(np.int64) | (int(purpose) << _BITS)


def is_for_training(seed: int) -> bool:
    """Say whether this seed is one for training or for choosing a policy, and so unfit for scoring."""
    return seed >> _BITS in (Purpose.TRAINING, Purpose.HELD_OUT)


@dataclass(frozen=True)
class Schedule:
    """Which episodes a run plays, and with which seeds.

    Attributes:
        seed: The seed of the run.
        episodes: The number of episodes in all.
        trials: How many times in a row each task is played.
        purpose: The range from which the seeds are drawn.
        done: The indices of the episodes that a resumed run has already played.
        scenes: If given, the environment's seeds, which are used in turn in place of the run's own.
    """

    seed: int
    episodes: int
    trials: int = 1
    purpose: Purpose = Purpose.SCORING
    done: Collection[int] = frozenset()
    scenes: Sequence[int] = ()

    def indices(self) -> Iterator[int]:
        """Yield the indices of the episodes that are still to be played."""
        return (index for index in range(self.episodes) if index not in self.done)

    def seeds(self, indices: Any) -> tuple[Array, Array]:
        """Return the environment's and the agent's seed for each episode. Only the agent's differs between trials."""
        tasks, trials = np.divmod(np.asarray(indices, np.int64), self.trials)
        env_seeds = episode_seeds(self.seed, self.purpose, tasks)
        if len(self.scenes):
            env_seeds = np.asarray(self.scenes, np.int64)[tasks % len(self.scenes)]
        agent_seeds = (env_seeds + trials * _TRIAL_STRIDE) % 2**31
        return env_seeds, agent_seeds
