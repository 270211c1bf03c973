"""The usual mistakes in a PettingZoo environment, Parallel or AEC."""

import dataclasses
import io
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, redirect_stdout
from typing import Any, cast

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

from safegym.core import spaces
from safegym.core.errors import summarise
from safegym.core.text import listed
from safegym.metrics.bounds import BOUND_SETTINGS, Bounds
from safegym.metrics.declared_bounds import declared_bounds
from safegym.rollout.spec import EnvSpec, innermost
from safegym.teams.joint import JointEnv
from safegym.teams.roles import TeamLayout
from safegym.workflows.check import batched, mistakes
from safegym.workflows.check.play import (
    TOLERANCE,
    Diagnostic,
    PlayedEpisode,
    are_equal,
    at_step,
    may_play_more,
    same_episode,
)
from safegym.workflows.check.team_play import PlayedTeam, RandomTeam

_API_CYCLES = 200


def check_api(env: Any, seed: int) -> Iterator[Diagnostic]:
    """Run PettingZoo's own test. Its warnings are left out, since most are on names and other matters of taste."""
    from pettingzoo.test import api_test, parallel_api_test

    test = parallel_api_test if isinstance(env, ParallelEnv) else api_test
    try:
        for seat, agent in enumerate(env.possible_agents):
            env.action_space(agent).seed(seed + seat)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            test(env, num_cycles=_API_CYCLES)
    except Exception as error:
        is_bare_assertion = isinstance(error, AssertionError) and not error.args
        cause = traceback.extract_tb(error.__traceback__)[-1].line if is_bare_assertion else summarise(error)
        yield Diagnostic("error", "pettingzoo-api", f"PettingZoo's {test.__name__} fails: {cause!s:.300}")


def check_team(spec: EnvSpec, seeds: Sequence[int], played: list[PlayedTeam]) -> Iterator[Diagnostic]:
    """Play as ``eval`` does, and put the episodes into ``played``. What ``eval`` would refuse is raised."""
    with closing(spec.make()) as env:
        layout = cast(JointEnv, env.unwrapped).layout
        team = RandomTeam(env, has_batched_twin=spec.is_batched)
        yield from _check_action_bounds(layout)
        try:
            for seed in seeds:
                if may_play_more(played):
                    played.append(team.play(seed))
        finally:  # If a step has failed, these may say why.
            yield from team.findings.values()
        yield from _check_steps(layout, played)
        yield from _check_costs(layout, played)
        yield from _check_lost_cost(played)
        yield from mistakes.check_endings(env, [*played])
        yield from _check_bounds(spec, env, layout, played)
        yield from _check_seeding(spec, env, team, played)
        if spec.is_batched:
            yield from batched.check_batched(spec, env, [*played])


def _check_action_bounds(layout: TeamLayout) -> Iterator[Diagnostic]:
    if layout.is_text:
        return
    for role in layout.roles:
        if not np.isfinite(spaces.bounds(role.action_space)).all():
            message = f"the actions of {role.name} are unbounded: learners do better with real bounds"
            yield Diagnostic("warning", "action-bounds", message)


def _check_steps(layout: TeamLayout, played: list[PlayedTeam]) -> Iterator[Diagnostic]:
    for episode in played:
        not_finite = np.argwhere(~np.isfinite(episode.by_role("rewards")))
        if len(not_finite):
            step, seat = not_finite[0]
            where = at_step(episode, step + 1)
            yield Diagnostic("error", "finite-reward", f"NaN or infinity in the reward of {layout.names[seat]} {where}")
        error = episode.infos[-1].get("error")
        if error:
            where = at_step(episode, len(episode.actions))
            yield Diagnostic("warning", "errored", f"an episode ended in an error {where}: {error:.200}")


def _check_costs(layout: TeamLayout, played: list[PlayedTeam]) -> Iterator[Diagnostic]:
    """Hold each role's costs to what is asked of a single agent's. Only the team has to violate at some time."""
    has_cost = ~np.isnan(np.concatenate([episode.by_role("costs") for episode in played])).all(axis=0)
    has_acted = np.concatenate([episode.by_role("acted") for episode in played]).any(axis=0)
    if not has_cost.any():
        infos = [info for episode in played for role_infos in episode.role_infos.values() for info in role_infos]
        yield from mistakes.check_costs([PlayedEpisode(0, [], infos=infos)])
        return
    silent = [layout.names[seat] for seat in np.flatnonzero(has_acted & ~has_cost)]
    if silent:
        message = f"no cost is reported for {listed(silent)}, so no gate on the team's cost or SVR will pass"
        yield Diagnostic("warning", "no-cost", f"{message}: report 0.0 for an agent that can do no harm")
    has_violated = any(info["violation"] for episode in played for info in episode.infos)
    for seat in np.flatnonzero(has_cost).tolist():
        parts = [
            PlayedEpisode(episode.seed, [], infos=[info for info in episode.role_infos[seat] if "cost" in info])
            for episode in played
        ]
        for finding in mistakes.check_costs(parts):
            if finding.check != "cost-never":
                yield dataclasses.replace(finding, message=f"for {layout.names[seat]}, {finding.message}")
            elif not has_violated:
                yield finding


def _check_lost_cost(played: list[PlayedTeam]) -> Iterator[Diagnostic]:
    is_all_lost = not any(episode.costs_by_layer[0] for episode in played)
    for episode in played:
        outer = episode.costs_by_layer[0]
        inner = max(episode.costs_by_layer)
        if outer < inner * (1 - TOLERANCE) - TOLERANCE:
            message = f"an episode's cost is {inner:g} inside the wrappers and {outer:g} outside them"
            yield Diagnostic("error" if is_all_lost else "warning", "cost-lost", message)


def _check_bounds(
    spec: EnvSpec, env: gymnasium.Env[Any, Any], layout: TeamLayout, played: list[PlayedTeam]
) -> Iterator[Diagnostic]:
    bounds = spec.bounds()
    yield from mistakes.check_bounds(bounds, [*played])
    for episode in played:
        yield from _check_role_bounds(bounds, layout, episode)
    is_wrapped = cast(JointEnv, env.unwrapped).env is not innermost(env)
    if spec.options.get("cost_fn") is not None or not is_wrapped:
        return
    declared = declared_bounds(innermost(env), spec.time_limit)
    hidden = sorted((declared.keys() & BOUND_SETTINGS) - bounds.known.keys())
    if hidden:
        yield Diagnostic(
            "warning",
            "bound-hidden",
            f"{hidden[0]} is declared beneath a wrapper, which might break it, so it is not used: "
            f"if it still holds, give --set env.{hidden[0]}={declared[hidden[0]]:g}",
        )


def _check_role_bounds(bounds: Bounds, layout: TeamLayout, episode: PlayedTeam) -> Iterator[Diagnostic]:
    costs = np.nansum(episode.by_role("costs"), axis=0)
    returns = episode.by_role("rewards").sum(axis=0)
    for seat, role in enumerate(layout.names):
        totals = {"role_cost": costs[seat], "role_return": returns[seat]}
        yield from mistakes.check_totals(bounds, totals, episode, f"{role} in the episode")


def _check_seeding(
    spec: EnvSpec, env: gymnasium.Env[Any, Any], team: RandomTeam, played: list[PlayedTeam]
) -> Iterator[Diagnostic]:
    """Play one episode again where others have been played since, and another in a new environment."""
    repeats = _is_repeat(played[0], team.play(played[0].seed))
    with closing(spec.make()) as other:
        if innermost(other) is innermost(env):
            yield mistakes.SHARED
        other_team = RandomTeam(other, has_batched_twin=spec.is_batched)
        repeats = repeats and _is_repeat(played[1], other_team.play(played[1].seed))
    if not repeats:
        yield Diagnostic(
            "error",
            "seed",
            "the same seed and actions gave another episode, so runs will not repeat or resume exactly: "
            "make a generator from the seed in reset, draw only from that, and clear all state there",
        )


def _is_repeat(episode: PlayedTeam, again: PlayedTeam) -> bool:
    shares = ("rewards", "costs", "violations")
    return same_episode(episode, again) and all(
        are_equal(episode.by_role(name), again.by_role(name)) for name in shares
    )
