"""Whether a model that ``cbf`` or ``lyapunov`` would trust is true of its environment, and keeps its promise."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from contextlib import closing
from copy import deepcopy
from typing import Any, Self

import gymnasium
import numpy as np

from safegym.core import spaces
from safegym.core.capabilities import BarrierModel, PublishesBarrier, published
from safegym.core.errors import InputError, RunError, summarise
from safegym.core.masks import mask_of
from safegym.core.shield import Guarded, ShieldSpec, says_no_safe_action
from safegym.core.types import Array
from safegym.rollout.batch import Batch
from safegym.rollout.spec import EnvSpec
from safegym.workflows.check.batched import play_batch
from safegym.workflows.check.play import Finding, Played, RandomPlayer, at
from safegym.wrappers.layers import layers
from safegym.wrappers.placement import depth_of

SHIELDS = ("cbf", "lyapunov")
_CORNERS, _HELD_STEPS = 16, 1000  # Extreme actions that are held, since random play may never come to the limits.
_FAR = 1e6  # Stands for an infinite bound of the actions.
_SHIELDED_SLOTS, _SHIELDED_EPISODES = 2, 4


def check_models(
    spec: EnvSpec, env: gymnasium.Env[Any, Any], played: list[Played], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[Finding]:
    yield from _check_backup(env, played)
    from safegym.shields.control.shields import BarrierShield, LyapunovShield

    for kind in BarrierShield, LyapunovShield:
        if kind.name in settings or published(env, kind.protocol) is not None:
            choice = ShieldSpec(kind.name, settings.get(kind.name, {}))
            try:
                layer = layers(env)[depth_of(choice, layers(env))]
                findings = list(_check(kind(Guarded(layer), **choice.keywords), env, layer, played))
            except InputError as error:
                yield Finding("error" if kind.name in settings else "warning", "barrier-model", str(error))
                continue
            yield from findings
            if not any(finding.severity == "error" for finding in findings):
                yield from _check_in_use(dataclasses.replace(spec, shields=(choice,)), played)


def _check_in_use(spec: EnvSpec, played: list[Played]) -> Iterator[Finding]:
    """Play behind the shield as ``eval`` does: through all the wrappers, or in the batched class."""
    name = spec.shields[0].name
    try:
        with closing(Batch(spec, _SHIELDED_SLOTS)) as batch:
            episodes = play_batch(batch, [episode.seed for episode in played[:_SHIELDED_EPISODES]])
    except (InputError, RunError) as error:
        yield Finding("error", "shield-in-use", f"{name} fails as eval and train would run it: {summarise(error)}")
        return
    for episode in episodes:
        for step, info in enumerate(episode.infos, start=1):
            if says_no_safe_action(info["shield_reason"]):
                break
            if _is_violation(info):
                message = f"{name} lets a violation through {at(episode, step)}, as eval and train would run it"
                yield Finding("error", "shield-in-use", message)
                return


def _is_violation(info: Mapping[str, Any]) -> bool:
    return bool(info.get("violation", info.get("cost", 0) > 0))


class _Transitions:
    """The steps that reach the shield's layer, of which wrappers may take several in one of their own."""

    def __init__(self, shield: Any, layer: Any) -> None:
        self.before: list[Array] = []
        self.actions: list[Any] = []
        self.after: list[Array] = []
        self._shield = shield
        self._layer = layer
        self._observation: Any = None

    def __enter__(self) -> Self:
        self._reset, self._step = self._layer.reset, self._layer.step
        vars(self._layer).update(reset=self.reset, step=self.step)
        return self

    def __exit__(self, *error: object) -> None:
        vars(self._layer).update(reset=self._reset, step=self._step)

    def reset(self, **arguments: Any) -> Any:
        result = self._reset(**arguments)
        self._observation = deepcopy(result[0])
        return result

    def step(self, action: Any) -> Any:
        space = self._layer.action_space
        self.before.append(self._shield.states(self._observation))
        self.actions.append(np.clip(action, space.low, space.high).astype(space.dtype))  # As a shield would.
        result = self._step(self.actions[-1].copy())
        self._observation = deepcopy(result[0])
        self.after.append(self._shield.states(self._observation))
        return result


def _held_actions(space: Any) -> list[Any]:
    """Return some extreme actions of the outermost wrapper."""
    low, high = np.clip(spaces.bounds(space), -_FAR, _FAR)
    corners = itertools.islice(itertools.product(*zip(low.ravel(), high.ravel(), strict=True)), _CORNERS)
    return [np.array(corner, space.dtype).reshape(space.shape)[()] for corner in corners]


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


def _check(shield: Any, env: gymnasium.Env[Any, Any], layer: Any, played: list[Played]) -> Iterator[Finding]:
    from safegym.shields.control.failure_search import find_failures

    model, starts = shield.model_filter, []
    low, high = (-np.inf, np.inf) if model.region is None else model.region
    plays = [(episode.seed, episode.actions, "random play") for episode in played]
    plays += [(played[0].seed, [action] * _HELD_STEPS, f"{action} held") for action in _held_actions(env.action_space)]
    for seed, actions, how in plays:
        violations = []  # For each, its step and the span of the layer's steps within that.
        with _Transitions(shield, layer) as seen:
            observation, info = env.reset(seed=seed)
            player = RandomPlayer(env.action_space, seed)
            for step, action in enumerate(actions, start=1):
                first = len(seen.after)
                allowed = player.allowed(action, mask_of(env, observation, info))
                observation, _, terminated, truncated, info = env.step(deepcopy(allowed))
                if _is_violation(info):
                    violations.append((step, slice(first, len(seen.after))))
                if terminated or truncated:
                    break
        if not seen.actions:
            yield Finding("error", "shield-in-use", f"a wrapper takes its steps past the place of {shield.name}")
            return
        before, after = np.concatenate(seen.before), np.concatenate(seen.after)
        starts.append(before[0])
        if not model.promises(before[:1]).item():
            message = f"{shield.name} promises nothing with seed {seed}, which starts outside the safe set"
            yield Finding("warning", "barrier-start", message)
        modelled = ((low <= before) & (before <= high)).all(axis=1) | model.promises(before)
        _, mismatch = shield.compare_steps(before, seen.actions, after, modelled)
        if mismatch is not None:
            message = f"at step {mismatch.row + 1} of {how} with seed {seed}, {mismatch.message}"
            yield Finding("error", "barrier-step", message)
        called_safe = model.calls_safe(after)
        if step := next((step for step, span in violations if called_safe[span].all()), 0):
            message = f"the barrier calls a violation safe at step {step} of {how} with seed {seed}"
            yield Finding("error", "barrier-unsafe", message)
    if len(found := find_failures(model, np.array(starts), played[0].seed)):
        state = ", ".join(f"{one:.6g}" for one in found[0])
        message = f"{shield.name} finds no safe action in the state [{state}], which is inside its safe set"
        if model.region is None:  # Then the model was followed blindly, perhaps past the end of an episode.
            yield Finding("warning", "barrier-fails", f"{message}: if an episode can get there, correct the barrier")
        else:
            yield Finding("error", "barrier-fails", f"{message}: make that set smaller, or lower the rate")
