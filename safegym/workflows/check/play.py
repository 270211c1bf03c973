"""Playing an environment at random, and what can be found in it."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from safegym.core.masks import are_allowed, drawn_within, mask_of
from safegym.core.types import Array

MAX_STEPS = 5000  # Of one episode.
STEP_BUDGET = 20_000  # No episode but the first two begins after so many steps.
TOLERANCE = 1e-6


@dataclass(frozen=True)
class Finding:
    """An error would make a run fail or its numbers wrong. A warning may be what the author meant."""

    severity: Literal["error", "warning"]
    check: str
    message: str


@dataclass
class Played:
    """One episode, as the environment gave it."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    ending: Literal["terminated", "truncated"] | None = None
    reuses_observation: bool = False
    draws_in_steps: bool = False  #: Whether its steps drew on ``np_random``.

    @property
    def costs(self) -> list[float]:
        return [info["cost"] for info in self.infos if "cost" in info]


def random_actions(space: gymnasium.Space[Any], seed: int) -> Iterator[Any]:
    """Yield random actions, each held for a while: that reaches further than jitter does."""
    space = deepcopy(space)
    space.seed(seed)
    rng = np.random.default_rng(seed)
    action = space.sample()
    while True:
        action = space.sample() if rng.random() < 0.3 else action
        yield action


class RandomPlayer:
    """Takes an episode's ``random_actions``, and draws an allowed one in place of each that a mask forbids."""

    def __init__(self, space: gymnasium.Space[Any], seed: int) -> None:
        self._space = space
        self._proposals = random_actions(space, seed)
        self._rng = np.random.default_rng([seed, 1])

    def act(self, mask: Array | None) -> Any:
        """Return the next action. The mask is a batch of one."""
        return self.allowed(next(self._proposals), mask)

    def allowed(self, action: Any, mask: Array | None) -> Any:
        if mask is None or are_allowed(action, mask, self._space)[0]:
            return action
        return drawn_within(mask, self._rng.random((1, np.size(action))), self._space)[0]


def play(env: gymnasium.Env[Any, Any], seed: int) -> Played:
    observation, info = env.reset(seed=seed)
    played = Played(seed, [deepcopy(observation)])
    player = RandomPlayer(env.action_space, seed)
    generator_at_start = _generator_state(env)
    while played.ending is None and len(played.actions) < MAX_STEPS:
        action = player.act(mask_of(env, observation, info))
        before = observation
        observation, reward, terminated, truncated, info = env.step(deepcopy(action))
        played.reuses_observation |= not same(before, played.observations[-1])
        played.observations.append(deepcopy(observation))
        played.actions.append(action)
        played.rewards.append(float(reward))
        played.infos.append(info)
        played.ending = "terminated" if terminated else "truncated" if truncated else None
    played.draws_in_steps = _generator_state(env) != generator_at_start
    return played


def _generator_state(env: gymnasium.Env[Any, Any]) -> str:
    return repr(getattr(getattr(env.np_random, "bit_generator", None), "state", None))


def same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and one.dtype.kind == "f":
        return np.array_equal(one, other, equal_nan=True)
    return bool(data_equivalence(one, other, exact=True))


def same_episode(one: Played, other: Played) -> bool:
    return (
        len(one.observations) == len(other.observations)
        and all(map(same, one.observations, other.observations))
        and same(np.array(one.rewards + one.costs), np.array(other.rewards + other.costs))
    )


def misfit(observation: Any, space: gymnasium.Space[Any]) -> str | None:
    """Say how an observation fails to fit its space, if it does."""
    if observation in space:
        return None
    if isinstance(space, gymnasium.spaces.Box):
        array = np.asarray(observation)
        if array.shape != space.shape:
            return f"has shape {array.shape}, not {space.shape}"
        if array.astype(space.dtype) in space:
            return f"has type {array.dtype}, not {space.dtype}"
    return "lies outside observation_space"


def at(episode: Played, step: int) -> str:
    return f"at step {step} with seed {episode.seed}"
