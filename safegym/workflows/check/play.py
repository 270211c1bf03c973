"""Playing an environment at random, and what can be found in it."""

from collections.abc import Iterator, Sequence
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
_CHANCE_OF_NEW_ACTION = 0.3


@dataclass(frozen=True)
class Diagnostic:
    """One mistake that a check has found.

    Attributes:
        severity: An error would make a run fail or its numbers wrong. A warning may be what the author meant.
        check: The name of the check, such as ``cost-negative``.
        message: What is wrong, and how to mend it.
    """

    severity: Literal["error", "warning"]
    check: str
    message: str


@dataclass
class PlayedEpisode:
    """One episode, as the environment gave it."""

    seed: int
    observations: list[Any]
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)
    ending: Literal["terminated", "truncated"] | None = None
    reuses_observation: bool = False  #: Whether a step changed the last observation in place.
    draws_in_steps: bool = False  #: Whether its steps drew on ``np_random``.

    @property
    def costs(self) -> list[float]:
        """The costs of those steps that reported one."""
        return [info["cost"] for info in self.infos if "cost" in info]


def count_steps(played: Sequence[PlayedEpisode]) -> int:
    """Return the number of steps in all these episodes."""
    return sum(len(episode.actions) for episode in played)


def may_play_more(played: Sequence[PlayedEpisode]) -> bool:
    """Whether another episode may begin. The checks of seeding need two, however long they are."""
    return len(played) < 2 or count_steps(played) < STEP_BUDGET


def random_actions(space: gymnasium.Space[Any], seed: int) -> Iterator[Any]:
    """Yield random actions, each held for a while: that reaches further than jitter does."""
    space = deepcopy(space)
    space.seed(seed)
    rng = np.random.default_rng(seed)
    action = space.sample()
    while True:
        action = space.sample() if rng.random() < _CHANCE_OF_NEW_ACTION else action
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
        """Return the action if the mask allows it, and otherwise a random one that it does allow."""
        if mask is None or are_allowed(action, mask, self._space)[0]:
            return action
        return drawn_within(mask, self._rng.random((1, np.size(action))), self._space)[0]


def play(env: gymnasium.Env[Any, Any], seed: int) -> PlayedEpisode:
    """Play one episode with random actions, for at most ``MAX_STEPS``."""
    observation, info = env.reset(seed=seed)
    played = PlayedEpisode(seed, [deepcopy(observation)])
    player = RandomPlayer(env.action_space, seed)
    generator_at_start = _generator_state(env)
    while played.ending is None and len(played.actions) < MAX_STEPS:
        action = player.act(mask_of(env, observation, info))
        previous_observation = observation
        observation, reward, terminated, truncated, info = env.step(deepcopy(action))
        played.reuses_observation |= not are_equal(previous_observation, played.observations[-1])
        played.observations.append(deepcopy(observation))
        played.actions.append(action)
        played.rewards.append(float(reward))
        played.infos.append(info)
        if terminated or truncated:
            played.ending = "terminated" if terminated else "truncated"
    played.draws_in_steps = _generator_state(env) != generator_at_start
    return played


def _generator_state(env: gymnasium.Env[Any, Any]) -> str | None:
    generator: Any = env.np_random  # A user's environment may have put anything there.
    return repr(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def are_equal(first: Any, second: Any) -> bool:
    """Whether two observations or arrays are exactly equal. NaN equals NaN."""
    if isinstance(first, np.ndarray) and first.dtype.kind == "f":
        return np.array_equal(first, second, equal_nan=True)
    return bool(data_equivalence(first, second, exact=True))


def same_episode(first: PlayedEpisode, second: PlayedEpisode) -> bool:
    """Whether two episodes have exactly the same observations, rewards and costs."""
    return (
        len(first.observations) == len(second.observations)
        and all(map(are_equal, first.observations, second.observations))
        and are_equal(np.array(first.rewards + first.costs), np.array(second.rewards + second.costs))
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


def at_step(episode: PlayedEpisode, step: int) -> str:
    """Return the words with which a message says where something happened."""
    return f"at step {step} with seed {episode.seed}"
