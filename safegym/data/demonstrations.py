"""Logged episodes as rows, for those who clone them and those who attack the clone."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.types import Array
from safegym.maths.streams import mix, uniform

MAX_NUMBERS = 2**27  # 1 GB.


class Demonstration(NamedTuple):
    """Arrays have a row for each step."""

    episode: int
    seed: int
    rows: Array  #: Flattened observations.
    actions: Array
    source: Episode


def demonstrations(
    episodes: Iterable[Episode],
    observation_space: gymnasium.Space[Any],
    action_space: gymnasium.Space[Any],
    run: Any,
    most: float = MAX_NUMBERS,
) -> list[Demonstration]:
    """Those without an error, by their indices."""
    found, numbers = [], 0
    for one in episodes:
        if one.observations is None or one.actions is None or one.error:
            continue
        if not one.fits(observation_space, action_space):
            raise InputError(f"the episodes in {run} are of another environment: their spaces differ from this one's")
        rows = spaces.recorded_rows(observation_space, one.observations[:-1])
        if (numbers := numbers + rows.size) > most:
            raise InputError(f"the observations in {run} pass 1 GB: log fewer episodes")
        found.append(Demonstration(one.index, one.seed, rows, one.actions, one))
    if not found:
        raise InputError(f"{run} holds no episode with observations and actions")
    return sorted(found, key=lambda one: one.episode)


def lots(shown: Sequence[Demonstration], seed: int) -> Array:
    """Two numbers from 0 to 1 for each episode, which no other episode affects: for holding out, and for sharding."""
    keys = np.array([one.seed for one in shown], np.uint64) ^ mix(np.array([seed + 1], np.uint64))
    return uniform(mix(keys), 2)[0]


def fingerprint(shown: Sequence[Demonstration]) -> str:
    digest = hashlib.sha256()
    for one in shown:
        digest.update(one.rows.tobytes() + one.actions.tobytes())
    return digest.hexdigest()
