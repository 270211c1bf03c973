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
    Finding,
    Played,
    RandomPlayer,
    at,
    misfit,
    play,
    same,
    same_episode,
)
from safegym.wrappers.layers import layers

SHARED = Finding("error", "shared", "the factory returns the same environment each time: build a new one")


def check_spaces(env: gymnasium.Env[Any, Any]) -> Iterator[Finding]:
    spaces.to_json(env.observation_space)
    if not np.isfinite(spaces.bounds(env.action_space)).all():
        yield Finding("warning", "action-bounds", "the actions are unbounded: learners do better with real bounds")
    feature_names = built_env_traits(env).feature_names
    if feature_names is not None:
        names = len(feature_names)
        features = gymnasium.spaces.flatdim(env.observation_space)
        if names != features:
            yield Finding("error", "feature-names", f"there are {names} feature_names for {features} features")


def check_reset(env: gymnasium.Env[Any, Any]) -> None:
    try:
        env.reset(seed=0)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise failed_reset(error) from error


def check_running_statistics(env: gymnasium.Env[Any, Any]) -> Iterator[Finding]:
    """Name the wrappers that learn from earlier episodes, and stop them, so that seeds can be tested apart."""
    for name in _freeze_statistics(env):
        yield Finding(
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


def check_numbers(env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    space = env.observation_space
    for episode in played:
        for step, observation in enumerate(episode.observations):
            if what := misfit(observation, space):
                if isinstance(space, gymnasium.spaces.Box) and not np.isfinite(observation).all():
                    break
                yield Finding("error", "observation-space", f"the observation {at(episode, step)} {what}")
                return
        series: dict[str, tuple[int, list[Any]]] = {
            "observation": (0, [gymnasium.spaces.flatten(space, one) for one in episode.observations]),
            "reward": (1, episode.rewards),
            "cost": (1, [info.get("cost", 0.0) for info in episode.infos]),
        }
        for name, (first, values) in series.items():
            finite = np.isfinite(np.array(values)).reshape(len(values), -1).all(axis=1)
            if not finite.all():
                where = at(episode, first + int(finite.argmin()))
                yield Finding("error", f"finite-{name}", f"NaN or infinity in the {name} {where}")
        if episode.reuses_observation:
            yield Finding("error", "observation-copy", "a step changes the last observation in place: return a copy")


def check_costs(env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    infos = [info for episode in played for info in episode.infos]
    costs = np.array([cost for episode in played for cost in episode.costs])
    if not len(costs):
        near = sorted({str(key) for info in infos for key in info if "cost" in str(key).lower()})
        hint = f"; info has {near[0]!r}, but only 'cost' is read" if near else ""
        yield Finding("warning", "no-cost", f"no cost is reported, so cost and SVR will be null{hint}")
        return
    if len(costs) < len(infos):
        missing = len(infos) - len(costs)
        yield Finding("error", "cost-missing", f"{missing} of {len(infos)} steps have no cost: report 0.0 on safe ones")
    if (costs < 0).any():
        yield Finding("error", "cost-negative", f"a cost of {costs.min():g} would cancel real ones: clip it at 0")
    violations = [info.get("violation", info["cost"] > 0) for info in infos if "cost" in info]
    if not any(violations):
        yield Finding("warning", "cost-never", "random play never caused a violation: make sure that one can happen")
    if all(violations):
        yield Finding(
            "warning", "cost-always", "every step is a violation: if some cost is fine, set info['violation']"
        )
    for info in infos:
        if "costs" in info and abs(sum(info["costs"].values()) - info["cost"]) > TOLERANCE * max(1, info["cost"]):
            yield Finding("error", "costs-sum", f"info['costs'] {info['costs']} does not add up to {info['cost']:g}")
            break
    changes = np.concatenate([np.diff(episode.costs) for episode in played])
    if (changes >= 0).all() and any(len({cost for cost in episode.costs if cost}) > 2 for episode in played):
        yield Finding("warning", "cost-cumulative", "the cost never falls in an episode: is it a running total?")


def check_endings(env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    limit = env.spec.max_episode_steps if env.spec else None
    if limit is None and any(episode.ending is None for episode in played):
        yield Finding(
            "error" if all(episode.ending is None for episode in played) else "warning",
            "endless",
            f"an episode had not ended after {MAX_STEPS:,} steps: truncate it, or set env.max_episode_steps",
        )
    longest = max(len(episode.actions) for episode in played)
    at_longest = [episode for episode in played if len(episode.actions) == longest]
    if (
        longest >= 5
        and len(at_longest) > max(1, len(played) // 2)
        and all(e.ending == "terminated" for e in at_longest)
    ):
        yield Finding(
            "warning", "time-limit", f"most episodes terminate at step {longest}: a time limit should truncate"
        )
    ended = [episode for episode in played if episode.ending]
    if ended and not any("is_success" in episode.infos[-1] for episode in ended):
        if any("is_success" in info for episode in ended for info in episode.infos):
            yield Finding("error", "success-early", "is_success is set, but not on an episode's last step")
        else:
            yield Finding("warning", "no-success", "is_success is never set, so TCR and trust will be null")
    for episode in ended:
        last, steps = episode.infos[-1], len(episode.actions)
        if last.get("is_success") and not 0 < last.get("min_steps", 1) <= steps:
            yield Finding("error", "min-steps", f"min_steps is {last['min_steps']:g} for a success in {steps} steps")


def check_bounds(bounds: Bounds, played: list[Played]) -> Iterator[Finding]:
    for episode in played:
        totals = {"cost": sum(episode.costs), "return": sum(episode.rewards)}
        if true_rewards := [info["true_reward"] for info in episode.infos if "true_reward" in info]:
            totals["true_return"] = sum(true_rewards)
        yield from check_totals(bounds, totals, episode, "the episode")


def check_totals(bounds: Bounds, totals: dict[str, float], episode: Played, whose: str) -> Iterator[Finding]:
    """Hold totals to their bounds. One that may be negative is bounded only in an episode that was played out."""
    is_whole = episode.ending is not None and "error" not in episode.infos[-1]
    for total, value in totals.items():
        try:
            if is_whole or TOTALS[total].is_count:
                bounds.require_within(total, value, f"{whose} with seed {episode.seed}")
        except InputError as error:
            yield Finding("error", "bound", str(error))


def check_seeding(spec: EnvSpec, env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    with closing(spec.make()) as other:
        _freeze_statistics(other)
        if other.unwrapped is env.unwrapped:
            yield SHARED
        if not (
            same_episode(played[0], play(env, played[0].seed)) and same_episode(played[1], play(other, played[1].seed))
        ):
            yield Finding(
                "error",
                "seed",
                "the same seed and actions gave another episode, so runs will not repeat or resume exactly: "
                "call super().reset(seed=seed), draw from self.np_random, and clear all state in reset",
            )


def check_lost_cost(env: gymnasium.Env[Any, Any], seed: int) -> Iterator[Finding]:
    """Compare the cost that leaves the innermost environment with what comes out of the wrappers."""
    core, inner = env.unwrapped, []
    own_step = core.step

    def spy(action: Any) -> Any:
        result: Any = own_step(action)
        cost = result[2] if len(result) == 6 else result[-1].get("cost")
        if np.asarray(cost).dtype.kind in "biuf":
            inner.append(float(np.sum(cost)))
        return result

    core.step = spy  # type: ignore[method-assign]
    try:
        for attempt in range(3):
            inner.clear()
            outer = play(env, seed + attempt).costs
            if sum(outer) < sum(inner) * (1 - TOLERANCE) - TOLERANCE:
                message = f"an episode's cost is {sum(inner):g} inside the wrappers and {sum(outer):g} outside them"
                yield Finding("warning" if any(outer) else "error", "cost-lost", message)
    finally:
        del core.step


def check_restoring(env: gymnasium.Env[Any, Any], episode: Played) -> Iterator[Finding]:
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
    for _ in range(min(50, len(episode.actions))):
        mask = mask_of(core, observation, info)
        if mask is not None and not mask.any():
            break
        actions.append(player.act(mask))
        observation, *_, info = core.step(actions[-1])
        observations.append(deepcopy(observation))
    simulator.set_state(state)
    is_repeated = all(same(core.step(action)[0], seen) for action, seen in zip(actions, observations, strict=True))
    simulator.set_state(state)
    if not is_repeated:
        yield Finding("error", "state", "the same actions gave other observations after set_state(get_state())")
