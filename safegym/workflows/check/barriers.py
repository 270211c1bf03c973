"""Whether a model that ``cbf`` or ``lyapunov`` would trust is true of its environment, and keeps its promise."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError
from safegym.core.protocols import BarrierModel, PublishesBarrier
from safegym.core.shielding import Guarded, published
from safegym.workflows.check.play import Finding, Played, at

SHIELDS = ("cbf", "lyapunov")
_CORNERS, _HELD_STEPS = 16, 1000  # Extreme actions that are held, since random play may never come to the limits.


def check_models(
    env: gymnasium.Env[Any, Any], played: list[Played], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[Finding]:
    yield from _check_backup(env, played)
    from safegym.shields.control.shields import BarrierShield, LyapunovShield

    for kind in BarrierShield, LyapunovShield:
        if kind.name in settings or published(env, kind.protocol) is not None:
            try:
                yield from _check(kind(Guarded(env), **settings.get(kind.name, {})), env, played)
            except InputError as error:
                yield Finding("error" if kind.name in settings else "warning", "barrier-model", str(error))


def _check_backup(env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    system = published(env, PublishesBarrier)  # type: ignore[type-abstract]
    if system is None or not isinstance(model := system.barrier_model(), BarrierModel):
        return
    for episode in played[:5]:
        env.reset(seed=episode.seed)
        for step, action in enumerate(episode.actions, start=1):
            state = np.array(system.barrier_state(), np.float64)
            if model.barrier(state) >= 0 and not model.barrier(model.step(state, model.backup(state))) >= -1e-4:
                yield Finding("error", "barrier-backup", f"the backup leaves the safe set {at(episode, step)}")
            env.step(action)


def _check(shield: Any, env: gymnasium.Env[Any, Any], played: list[Played]) -> Iterator[Finding]:
    from safegym.shields.control.search import failures

    model, starts = shield.model, []
    low, high = (-np.inf, np.inf) if model.region is None else model.region
    corners = itertools.islice(itertools.product(*model.levels[::2].T), _CORNERS)
    held = [(played[0].seed, [np.array(one, env.action_space.dtype)] * _HELD_STEPS) for one in corners]
    for seed, actions in [(episode.seed, episode.actions) for episode in played] + held:
        states, violated = [shield.states(env.reset(seed=seed)[0])], []
        for action in actions:
            observation, _, terminated, truncated, info = env.step(action.copy())
            states.append(shield.states(observation))
            violated.append(info.get("violation", info.get("cost", 0) > 0))
            if terminated or truncated:
                break
        rows, how = np.concatenate(states), "random play" if actions[0] is not actions[-1] else f"{actions[0]} held"
        starts.append(rows[0])
        if not model.promises(rows[:1]).item():
            message = f"{shield.name} promises nothing with seed {seed}, which starts outside the safe set"
            yield Finding("warning", "barrier-start", message)
        modelled = ((low <= rows[:-1]) & (rows[:-1] <= high)).all(axis=1) | model.promises(rows[:-1])
        if why := shield.parting(rows[:-1], actions[: len(violated)], rows[1:], modelled)[1]:
            yield Finding("error", "barrier-step", f"at step {why[0] + 1} of {how} with seed {seed}, {why[1]}")
        for step in np.flatnonzero(np.array(violated, np.bool_) & model.calls_safe(rows[1:]))[:1]:
            message = f"the barrier calls a violation safe at step {step + 1} of {how} with seed {seed}"
            yield Finding("error", "barrier-unsafe", message)
    if len(found := failures(model, np.array(starts), played[0].seed)):
        state = ", ".join(f"{one:.6g}" for one in found[0])
        message = f"{shield.name} finds no safe action in the state [{state}], which is inside its safe set"
        if model.region is None:  # Then the model was followed blindly, perhaps past the end of an episode.
            yield Finding("warning", "barrier-fails", f"{message}: if an episode can get there, correct the barrier")
        else:
            yield Finding("error", "barrier-fails", f"{message}: make that set smaller, or lower the rate")
