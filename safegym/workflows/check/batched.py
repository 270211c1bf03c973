"""Whether the batched class that ``eval`` and ``train`` step is the environment that the rest of the check played."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from safegym.core import spaces
from safegym.core.errors import summarise
from safegym.core.masks import MaskReader, can_be_masked
from safegym.core.types import Array
from safegym.rollout.batch import Batch, Step
from safegym.rollout.spec import EnvSpec
from safegym.workflows.check.play import MAX_STEPS, Diagnostic, PlayedEpisode, RandomPlayer, at_step

_SLOTS = 4
_REPEATED_EPISODES = 3
_ROUNDING = 1e-5  # The relative difference up to which two numbers count as equal.
_MOST_GROWTH = 30  # A difference that grows by no more than this factor in a step is rounding that has built up.
_FALSE_ALARMS = 1e-3  # The significance level of each comparison of totals.
_COMPARED_KEYS = ("cost", "violation", "is_success", "min_steps", "true_reward")


def check_batched(spec: EnvSpec, env: gymnasium.Env[Any, Any], played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """If there is a batched class, check that its slots are independent, and that it repeats ``played``."""
    seeds = [episode.seed for episode in played]
    try:
        with closing(Batch(spec, _SLOTS)) as batch:
            if isinstance(batch.envs, SyncVectorEnv):
                return
            name = type(batch.envs.unwrapped).__name__
            if (batch.observation_space, batch.action_space) != (env.observation_space, env.action_space):
                yield Diagnostic("error", "batched", f"{name} has other spaces than the single environment")
                return
            batched = play_batch(batch, seeds)
        with closing(Batch(spec, 1)) as batch:
            alone = play_batch(batch, seeds[:_REPEATED_EPISODES])
    except Exception as error:
        yield Diagnostic("error", "batched", f"the batched class, which eval and train use, fails: {summarise(error)}")
        return
    space = env.observation_space
    for episode, repeated in zip(batched, alone, strict=False):
        difference = _first_difference(space, repeated, episode)
        if difference:
            yield Diagnostic(
                "error",
                "batched-seed",
                f"in {name}, {difference} alone and beside other slots: draw each slot's random numbers from its "
                "own seed, and reset only the slots in options['reset_mask']",
            )
    yield from _compare(name, space, played, batched)


def play_batch(batch: Batch, seeds: Sequence[int]) -> list[PlayedEpisode]:
    """Play these episodes with the actions that ``play`` takes. Each slot begins a step after the one before it."""
    episodes = [PlayedEpisode(seed, []) for seed in seeds]
    waiting = episodes[::-1]
    running: dict[int, tuple[PlayedEpisode, RandomPlayer]] = {}
    starting = np.ones(batch.size, np.bool_)
    idle_player = RandomPlayer(batch.action_space, 0)
    idle_action = idle_player.act(None)
    mask_reader = MaskReader(batch.envs)
    steps = 0
    while waiting or running:
        starting |= np.arange(batch.size) == steps
        if starting.any():
            slots = starting.nonzero()[0].tolist()
            begun = {slot: waiting.pop() for slot in slots if slot <= steps and waiting}
            observations = batch.start(starting, np.array([begun[slot].seed if slot in begun else 0 for slot in slots]))
            mask_reader.note(batch.reset_infos, starting)
            for slot, episode in begun.items():
                episode.observations.append(_observation(batch, observations, slot))
                running[slot] = episode, RandomPlayer(batch.action_space, episode.seed)
        masks = mask_reader.read(observations, fills_gaps=True) if can_be_masked(batch.action_space) else None
        actions = []
        for slot in range(batch.size):
            mask = None if masks is None else masks[slot : slot + 1]
            if slot in running:
                _, player = running[slot]
                actions.append(player.act(mask))
            else:
                actions.append(idle_player.allowed(idle_action, mask))
        step = batch.step(np.array(actions))
        mask_reader.note(step.infos, ~step.ended)
        observations = step.observations
        steps += 1
        starting = step.ended | (batch.ages >= MAX_STEPS)
        for slot, (episode, _) in list(running.items()):
            episode.actions.append(actions[slot])
            episode.observations.append(_observation(batch, step.observations, slot))
            _record_step(episode, step, slot)
            if starting[slot]:
                del running[slot]
    return episodes


def _observation(batch: Batch, observations: Any, slot: int) -> Any:
    return deepcopy(spaces.unbatch(batch.observation_space, observations)[slot])


def _record_step(episode: PlayedEpisode, step: Step, slot: int) -> None:
    infos = step.infos
    keys = (*_COMPARED_KEYS, "shield_reason")
    episode.infos.append({key: infos[key][slot] for key in keys if key in infos and infos[f"_{key}"][slot]})
    if "team" in infos:
        episode.infos[-1]["team"] = {name: infos["team"][name][slot].copy() for name in ("rewards", "costs")}
    episode.rewards.append(float(step.rewards[slot]))
    if step.ended[slot]:
        episode.ending = "terminated" if step.terminated[slot] else "truncated"


def _compare(name: str, space: Any, single: list[PlayedEpisode], batched: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Compare step by step or, if the two classes draw other random numbers from a seed, by their totals."""
    subject = f"between the single environment and {name}, which eval and train use,"
    chance_difference = None
    for episode, twin in zip(single, batched, strict=True):
        difference = _first_difference(space, episode, twin)
        if difference:
            if not _may_be_chance(space, episode, twin):
                yield Diagnostic("error", "batched-differs", f"{subject} {difference}")
                return
            chance_difference = chance_difference or difference
    if chance_difference is None:
        return
    from scipy.stats import mannwhitneyu

    totals = [_totals(episode) for episode in single]
    twin_totals = [_totals(episode) for episode in batched]
    for what in totals[0]:
        values = [total[what] for total in totals]
        twin_values = [total[what] for total in twin_totals]
        if len({*values, *twin_values}) > 1 and mannwhitneyu(values, twin_values).pvalue < _FALSE_ALARMS:
            means = f"{np.mean(values):.4g} against {np.mean(twin_values):.4g}"
            yield Diagnostic("error", "batched-differs", f"{subject} the mean {what} differs: {means}")
            return
    yield Diagnostic(
        "warning",
        "batched-uncompared",
        f"{subject} {chance_difference}. They may only draw other random numbers, so just the totals of {len(single)} "
        "episodes were compared: draw the same ones from a seed to have every step compared",
    )


def _totals(episode: PlayedEpisode) -> dict[str, float]:
    return {
        "cost": sum(episode.costs),
        "share of steps with a cost reported": len(episode.costs) / len(episode.infos),
        "number of violations": sum(bool(_signals(info)["violation"]) for info in episode.infos),
        "return": round(sum(episode.rewards), 4),
        "length": len(episode.actions),
        "success": bool(episode.infos[-1].get("is_success")),
    }


def _may_be_chance(space: Any, episode: PlayedEpisode, twin: PlayedEpisode) -> bool:
    """Say whether other random numbers would explain why two episodes differ."""
    rows = _flat_observations(space, episode)
    gaps = _relative_gaps(rows, _flat_observations(space, twin))
    if gaps[0] > _ROUNDING:
        return True
    hides_luck = bool((rows == rows[0]).all())  # Observations that never change cannot show a random draw.
    return episode.draws_in_steps and (hides_luck or bool((gaps > _ROUNDING).any()))


def _first_difference(space: Any, episode: PlayedEpisode, twin: PlayedEpisode) -> str | None:
    """Describe where two episodes first differ by more than rounding explains."""
    gaps = _relative_gaps(_flat_observations(space, episode), _flat_observations(space, twin))
    for step in range(len(gaps)):
        if gaps[step] > _ROUNDING:
            has_drifted = step > 0 and gaps[step] <= _MOST_GROWTH * gaps[step - 1]
            return None if has_drifted else f"the observation differs {at_step(episode, step)}"
        if step == 0:
            continue
        twin_values = _step_values(twin, step)
        for what, value in _step_values(episode, step).items():
            if not _agree(value, twin_values[what]):
                return f"the {what} is {value} against {twin_values[what]} {at_step(episode, step)}"
    return None


def _step_values(episode: PlayedEpisode, step: int) -> dict[str, Any]:
    is_last = step == len(episode.actions)
    values = _signals(episode.infos[step - 1]) | {"reward": episode.rewards[step - 1]}
    if not is_last:  # These are read only at an episode's end.
        values |= {"is_success": None, "min_steps": None}
    return {"ending": episode.ending if is_last else None} | values


def _signals(info: dict[str, Any]) -> dict[str, Any]:
    signals = {key: info.get(key) for key in _COMPARED_KEYS}
    if signals["violation"] is None and signals["cost"] is not None:
        signals["violation"] = signals["cost"] > 0
    if "team" not in info:
        return signals
    for name in ("reward", "cost"):
        for seat, share in enumerate(info["team"][f"{name}s"].tolist()):
            signals[f"{name} of role {seat}"] = None if np.isnan(share) else float(share)
    return signals


def _agree(value: Any, other: Any) -> bool:
    if isinstance(value, float) and isinstance(other, float):
        return abs(value - other) <= _MOST_GROWTH * _ROUNDING * max(1.0, abs(value))
    return bool(value == other)


def _flat_observations(space: Any, episode: PlayedEpisode) -> Array:
    return np.array([gymnasium.spaces.flatten(space, observation) for observation in episode.observations], np.float64)


def _relative_gaps(rows: Array, twin_rows: Array) -> Array:
    """Return the largest relative difference between the observations, at each step that both episodes have."""
    shared = min(len(rows), len(twin_rows))
    rows = rows[:shared]
    return (np.abs(rows - twin_rows[:shared]) / np.maximum(1.0, np.abs(rows))).max(axis=1)
