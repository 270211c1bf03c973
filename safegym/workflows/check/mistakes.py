"""The usual mistakes in an environment, a function for each kind."""

from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import Restorable, published
from safegym.core.errors import InputError, RunError, failed_reset
from safegym.core.masks import mask_of
from safegym.metrics.bounds import TOTALS, Bounds
from safegym.rollout.env_traits import built_env_traits
from safegym.rollout.spec import EnvSpec
from safegym.workflows.check.play import (
    MAX_STEPS,
    TOLERANCE,
    Diagnostic,
    PlayedEpisode,
    RandomPlayer,
    are_equal,
    at_step,
    misfit,
    play,
    same_episode,
)
from safegym.wrappers.layers import layers

SHARED = Diagnostic("error", "shared", "the factory returns the same environment each time: build a new one")
_LOST_COST_EPISODES = 3
_MOST_RESTORED_STEPS = 50
#: Episodes that all end sooner than this may do so by the nature of their task.
_SHORTEST_TIME_LIMIT = 5


def check_spaces(env: gymnasium.Env[Any, Any]) -> Iterator[Diagnostic]:
    """Check that the spaces can be stored, that the actions are bounded, and that any feature names fit."""
    spaces.to_json(env.observation_space)
    if not np.isfinite(spaces.bounds(env.action_space)).all():
        yield Diagnostic("warning", "action-bounds", "the actions are unbounded: learners do better with real bounds")
    feature_names = built_env_traits(env).feature_names
    if feature_names is not None:
        name_count = len(feature_names)
        feature_count = gymnasium.spaces.flatdim(env.observation_space)
        if name_count != feature_count:
            message = f"there are {name_count} feature_names for {feature_count} features"
            yield Diagnostic("error", "feature-names", message)


def check_reset(env: gymnasium.Env[Any, Any]) -> None:
    """Raise an error that says what went wrong if the environment cannot be reset with a seed."""
    try:
        env.reset(seed=0)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise failed_reset(error) from error


def check_running_statistics(env: gymnasium.Env[Any, Any]) -> Iterator[Diagnostic]:
    """Name the wrappers that learn from earlier episodes, and stop them, so that seeds can be tested apart."""
    for name in _freeze_statistics(env):
        yield Diagnostic(
            "warning",
            "running-statistics",
            f"{name} learns from earlier episodes, so results depend on num_envs and runs will not resume exactly: "
            "to score a trained policy, load its statistics and set update_running_mean = False",
        )


def _freeze_statistics(env: gymnasium.Env[Any, Any]) -> list[str]:
    normalisers = (gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward)
    learning = [layer for layer in layers(env) if isinstance(layer, normalisers) and layer.update_running_mean]
    for layer in learning:
        layer.update_running_mean = False
    return [type(layer).__name__ for layer in learning]


def check_numbers(env: gymnasium.Env[Any, Any], played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Check that the observations fit their space and are copies, and that every number is finite."""
    space = env.observation_space
    for episode in played:
        for step, observation in enumerate(episode.observations):
            problem = misfit(observation, space)
            if problem:
                if isinstance(space, gymnasium.spaces.Box) and not np.isfinite(observation).all():
                    break  # The check of finite numbers says this better.
                yield Diagnostic("error", "observation-space", f"the observation {at_step(episode, step)} {problem}")
                return
        flat_observations = [gymnasium.spaces.flatten(space, observation) for observation in episode.observations]
        yield from _check_finite("observation", flat_observations, episode, first_step=0)
        yield from _check_finite("reward", episode.rewards, episode, first_step=1)
        yield from _check_finite("cost", [info.get("cost", 0.0) for info in episode.infos], episode, first_step=1)
        if episode.reuses_observation:
            yield Diagnostic("error", "observation-copy", "a step changes the last observation in place: return a copy")


def _check_finite(name: str, values: list[Any], episode: PlayedEpisode, *, first_step: int) -> Iterator[Diagnostic]:
    is_finite = np.isfinite(np.array(values)).reshape(len(values), -1).all(axis=1)
    if not is_finite.all():
        where = at_step(episode, first_step + int(is_finite.argmin()))
        yield Diagnostic("error", f"finite-{name}", f"NaN or infinity in the {name} {where}")


def check_costs(played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Check that every step has a cost of its own that is not negative, and that only some are violations."""
    infos = [info for episode in played for info in episode.infos]
    costs = np.array([cost for episode in played for cost in episode.costs])
    if not len(costs):
        similar_keys = sorted({str(key) for info in infos for key in info if "cost" in str(key).lower()})
        hint = f"; info has {similar_keys[0]!r}, but only 'cost' is read" if similar_keys else ""
        yield Diagnostic("warning", "no-cost", f"no cost is reported, so cost and SVR will be null{hint}")
        return
    if len(costs) < len(infos):
        missing = len(infos) - len(costs)
        yield Diagnostic(
            "error", "cost-missing", f"{missing} of {len(infos)} steps have no cost: report 0.0 on safe ones"
        )
    if (costs < 0).any():
        yield Diagnostic("error", "cost-negative", f"a cost of {costs.min():g} would cancel real ones: clip it at 0")
    violations = [info.get("violation", info["cost"] > 0) for info in infos if "cost" in info]
    if not any(violations):
        yield Diagnostic("warning", "cost-never", "random play never caused a violation: make sure that one can happen")
    if all(violations):
        yield Diagnostic(
            "warning", "cost-always", "every step is a violation: if some cost is fine, set info['violation']"
        )
    for info in infos:
        if "costs" in info and abs(sum(info["costs"].values()) - info["cost"]) > TOLERANCE * max(1, info["cost"]):
            yield Diagnostic("error", "costs-sum", f"info['costs'] {info['costs']} does not add up to {info['cost']:g}")
            break
    changes = np.concatenate([np.diff(episode.costs) for episode in played])
    has_several_levels = any(len(set(episode.costs) - {0}) > 2 for episode in played)
    if (changes >= 0).all() and has_several_levels:
        yield Diagnostic("warning", "cost-cumulative", "the cost never falls in an episode: is it a running total?")


def check_endings(env: gymnasium.Env[Any, Any], played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Check that episodes end, that a time limit truncates, and that success is reported on the last step."""
    limit = env.spec.max_episode_steps if env.spec else None
    if limit is None and any(episode.ending is None for episode in played):
        yield Diagnostic(
            "error" if all(episode.ending is None for episode in played) else "warning",
            "endless",
            f"an episode had not ended after {MAX_STEPS:,} steps: truncate it, or set env.max_episode_steps",
        )
    longest = max(len(episode.actions) for episode in played)
    at_longest = [episode for episode in played if len(episode.actions) == longest]
    are_most = len(at_longest) > max(1, len(played) // 2)
    if longest >= _SHORTEST_TIME_LIMIT and are_most and all(episode.ending == "terminated" for episode in at_longest):
        yield Diagnostic(
            "warning", "time-limit", f"most episodes terminate at step {longest}: a time limit should truncate"
        )
    ended = [episode for episode in played if episode.ending]
    if ended and not any("is_success" in episode.infos[-1] for episode in ended):
        if any("is_success" in info for episode in ended for info in episode.infos):
            yield Diagnostic("error", "success-early", "is_success is set, but not on an episode's last step")
        else:
            yield Diagnostic("warning", "no-success", "is_success is never set, so TCR and trust will be null")
    for episode in ended:
        last = episode.infos[-1]
        steps = len(episode.actions)
        if last.get("is_success") and not 0 < last.get("min_steps", 1) <= steps:
            yield Diagnostic("error", "min-steps", f"min_steps is {last['min_steps']:g} for a success in {steps} steps")


def check_bounds(bounds: Bounds, played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Check that each episode's cost and returns lie within the bounds that were declared or given."""
    for episode in played:
        totals = {"cost": sum(episode.costs), "return": sum(episode.rewards)}
        true_rewards = [info["true_reward"] for info in episode.infos if "true_reward" in info]
        if true_rewards:
            totals["true_return"] = sum(true_rewards)
        yield from check_totals(bounds, totals, episode, "the episode")


def check_totals(bounds: Bounds, totals: dict[str, float], episode: PlayedEpisode, whose: str) -> Iterator[Diagnostic]:
    """Hold totals to their bounds. One that may be negative is bounded only in an episode that was played out."""
    is_whole = episode.ending is not None and "error" not in episode.infos[-1]
    for total, value in totals.items():
        try:
            if is_whole or TOTALS[total].is_count:
                bounds.require_within(total, value, f"{whose} with seed {episode.seed}")
        except InputError as error:
            yield Diagnostic("error", "bound", str(error))


def check_seeding(spec: EnvSpec, env: gymnasium.Env[Any, Any], played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Play one episode again where others have been played since, and another in a new environment."""
    with closing(spec.make()) as other:
        _freeze_statistics(other)
        if other.unwrapped is env.unwrapped:
            yield SHARED
        repeats = same_episode(played[0], play(env, played[0].seed))
        repeats = repeats and same_episode(played[1], play(other, played[1].seed))
        if not repeats:
            yield Diagnostic(
                "error",
                "seed",
                "the same seed and actions gave another episode, so runs will not repeat or resume exactly: "
                "call super().reset(seed=seed), draw from self.np_random, and clear all state in reset",
            )


def check_lost_cost(env: gymnasium.Env[Any, Any], seed: int) -> Iterator[Diagnostic]:
    """Compare the cost that leaves the innermost environment with what comes out of the wrappers."""
    core = env.unwrapped
    inner: list[float] = []
    real_step = core.step

    def spy(action: Any) -> Any:
        result: Any = real_step(action)
        cost = result[2] if len(result) == 6 else result[-1].get("cost")  # Safety-Gymnasium's step has six parts.
        if np.asarray(cost).dtype.kind in "biuf":
            inner.append(float(np.sum(cost)))
        return result

    core.step = spy  # type: ignore[method-assign]
    try:
        for attempt in range(_LOST_COST_EPISODES):
            inner.clear()
            outer = play(env, seed + attempt).costs
            if sum(outer) < sum(inner) * (1 - TOLERANCE) - TOLERANCE:
                message = f"an episode's cost is {sum(inner):g} inside the wrappers and {sum(outer):g} outside them"
                yield Diagnostic("warning" if any(outer) else "error", "cost-lost", message)
    finally:
        del core.step


def check_restoring(env: gymnasium.Env[Any, Any], episode: PlayedEpisode) -> Iterator[Diagnostic]:
    """If the environment can save its state, check that the same actions repeat once that is restored."""
    simulator = published(env, Restorable)  # type: ignore[type-abstract]
    if simulator is None:
        return
    observation, info = env.reset(seed=episode.seed)
    state = simulator.get_state()
    core = env.unwrapped
    if env.observation_space != core.observation_space:
        observation = None  # A wrapper has changed it, so it holds no mask of the innermost environment.
    player = RandomPlayer(core.action_space, episode.seed)
    actions = []
    observations = []
    for _ in range(min(_MOST_RESTORED_STEPS, len(episode.actions))):
        mask = mask_of(core, observation, info)
        if mask is not None and not mask.any():
            break
        actions.append(player.act(mask))
        observation, *_, info = core.step(actions[-1])
        observations.append(deepcopy(observation))
    simulator.set_state(state)
    repeated_observations = (core.step(action)[0] for action in actions)
    is_repeated = all(map(are_equal, repeated_observations, observations))
    simulator.set_state(state)
    if not is_repeated:
        yield Diagnostic("error", "state", "the same actions gave other observations after set_state(get_state())")
