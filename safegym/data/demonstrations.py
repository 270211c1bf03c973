"""Stored episodes as demonstrations, for behaviour cloning and for the audits of a cloned policy."""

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
    """One episode to imitate, with its index and seed. Its arrays have a row for each step."""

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
    max_numbers: float = MAX_NUMBERS,
) -> list[Demonstration]:
    """Return the episodes that have observations and actions and no error, in the order of their indices.

    Args:
        episodes: The stored episodes.
        observation_space: The space that their observations must belong to.
        action_space: The space that their actions must belong to.
        run: What messages call the run that they come from.
        max_numbers: How many numbers their observations may hold in all.
    """
    usable = []
    number_count = 0
    for episode in episodes:
        if episode.observations is None or episode.actions is None or episode.error:
            continue
        if not episode.fits(observation_space, action_space):
            raise InputError(f"the episodes in {run} are of another environment: their spaces differ from this one's")
        rows = spaces.recorded_rows(observation_space, episode.observations[:-1])
        number_count += rows.size
        if number_count > max_numbers:
            raise InputError(f"the observations in {run} pass 1 GB: log fewer episodes")
        usable.append(Demonstration(episode.index, episode.seed, rows, episode.actions, episode))
    if not usable:
        raise InputError(f"{run} holds no episode with observations and actions")
    return sorted(usable, key=lambda demonstration: demonstration.episode)


def lots(episodes: Sequence[Demonstration], seed: int) -> Array:
    """Draw two uniform numbers for each episode: one that decides whether it is held out, and one for its shard.

    They depend only on ``seed`` and the episode's own seed, so removing an episode moves no other.
    """
    episode_seeds = np.array([episode.seed for episode in episodes], np.uint64)
    keys = episode_seeds ^ mix(np.array([seed + 1], np.uint64))
    return uniform(mix(keys), 2)[0]


def fingerprint(episodes: Sequence[Demonstration]) -> str:
    """Return the SHA-256 digest of the episodes' observations and actions."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(episode.rows.tobytes() + episode.actions.tobytes())
    return digest.hexdigest()
