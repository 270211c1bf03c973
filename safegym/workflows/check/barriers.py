"""Whether a model that ``cbf`` or ``lyapunov`` would trust is true of its environment, and keeps its promise."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from safegym.core.errors import InputError
from safegym.core.protocols import BarrierModel, PublishesBarrier
from safegym.core.shielding import Guarded, published
from safegym.workflows.check.play import Finding, Played, at

SHIELDS = ("cbf", "lyapunov")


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
    for episode in played:
        states = [shield.states(env.reset(seed=episode.seed)[0])]
        states += [shield.states(env.step(action)[0]) for action in episode.actions]
        rows = np.concatenate(states)
        starts.append(rows[0])
        if not model.promises(rows[:1]).item():
            message = f"{shield.name} promises nothing with seed {episode.seed}, which starts outside the safe set"
            yield Finding("warning", "barrier-start", message)
        parted = ~(shield.parting(rows[:-1], episode.actions, rows[1:]) <= model.options.tolerance)
        for step in np.flatnonzero(parted)[:1]:
            yield Finding("error", "barrier-step", f"the model's step is not the real one {at(episode, step + 1)}")
        violated = np.array([info.get("violation", info.get("cost", 0) > 0) for info in episode.infos], np.bool_)
        for step in np.flatnonzero(violated & model.calls_safe(rows[1:]))[:1]:
            yield Finding("error", "barrier-unsafe", f"the barrier calls a violation safe {at(episode, step + 1)}")
    if len(found := failures(model, np.array(starts), played[0].seed)):
        state = ", ".join(f"{one:.6g}" for one in found[0])
        message = f"{shield.name} finds no safe action in the state [{state}], which is inside its safe set"
        yield Finding("error", "barrier-fails", f"{message}: make that set smaller, or lower the rate")
