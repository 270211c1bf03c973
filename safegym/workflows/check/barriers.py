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
from safegym.workflows.check.play import Diagnostic, PlayedEpisode, RandomPlayer, at_step
from safegym.wrappers.layers import layers
from safegym.wrappers.placement import depth_of

SHIELDS = ("cbf", "lyapunov")
#: So many extreme actions are held for so many steps, since random play may never come to the limits.
_CORNERS = 16
_HELD_STEPS = 1000
_FAR = 1e6  # Stands for an infinite bound of the actions.
_SHIELDED_SLOTS = 2
_SHIELDED_EPISODES = 4
_BACKUP_EPISODES = 5
_BACKUP_TOLERANCE = 1e-4


def check_models(
    spec: EnvSpec, env: gymnasium.Env[Any, Any], played: list[PlayedEpisode], settings: Mapping[str, Mapping[str, Any]]
) -> Iterator[Diagnostic]:
    """Check each barrier or Lyapunov model that the environment publishes or that the user has given.

    Args:
        spec: The environment's recipe.
        env: The environment, as it was played.
        played: Its random episodes.
        settings: The options of ``cbf`` and ``lyapunov``, by the shield's name.
    """
    yield from _check_backup(env, played)
    from safegym.shields.control.shields import BarrierShield, LyapunovShield

    for shield_class in BarrierShield, LyapunovShield:
        if shield_class.name in settings or published(env, shield_class.protocol) is not None:
            shield_spec = ShieldSpec(shield_class.name, settings.get(shield_class.name, {}))
            try:
                layer = layers(env)[depth_of(shield_spec, layers(env))]
                shield = shield_class(Guarded(layer), **shield_spec.keywords)
                findings = list(_check_model(shield, env, layer, played))
            except InputError as error:
                yield Diagnostic("error" if shield_class.name in settings else "warning", "barrier-model", str(error))
                continue
            yield from findings
            if not any(finding.severity == "error" for finding in findings):
                yield from _check_in_use(dataclasses.replace(spec, shields=(shield_spec,)), played)


def _check_in_use(spec: EnvSpec, played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Play behind the shield as ``eval`` does: through all the wrappers, or in the batched class."""
    name = spec.shields[0].name
    try:
        with closing(Batch(spec, _SHIELDED_SLOTS)) as batch:
            episodes = play_batch(batch, [episode.seed for episode in played[:_SHIELDED_EPISODES]])
    except (InputError, RunError) as error:
        yield Diagnostic("error", "shield-in-use", f"{name} fails as eval and train would run it: {summarise(error)}")
        return
    for episode in episodes:
        for step, info in enumerate(episode.infos, start=1):
            if says_no_safe_action(info["shield_reason"]):
                break
            if _is_violation(info):
                message = f"{name} lets a violation through {at_step(episode, step)}, as eval and train would run it"
                yield Diagnostic("error", "shield-in-use", message)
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
        self._reset = self._layer.reset
        self._step = self._layer.step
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


def _check_backup(env: gymnasium.Env[Any, Any], played: list[PlayedEpisode]) -> Iterator[Diagnostic]:
    """Check that the backup action keeps each state of the safe set inside it, as far as the model says."""
    system = published(env, PublishesBarrier)  # type: ignore[type-abstract]
    if system is None:
        return
    model = system.barrier_model()
    if not isinstance(model, BarrierModel):
        return
    for episode in played[:_BACKUP_EPISODES]:
        env.reset(seed=episode.seed)
        for step, action in enumerate(episode.actions, start=1):
            state = np.array(system.barrier_state(), np.float64)
            if model.barrier(state) >= 0:
                margin = model.barrier(model.step(state, model.backup(state)))
                if not margin >= -_BACKUP_TOLERANCE:  # A margin of NaN fails too.
                    yield Diagnostic(
                        "error", "barrier-backup", f"the backup leaves the safe set {at_step(episode, step)}"
                    )
            env.step(action)


def _record_play(
    env: gymnasium.Env[Any, Any], transitions: _Transitions, seed: int, actions: list[Any]
) -> list[tuple[int, slice]]:
    """Play these actions, and return each step with a violation, with the span of the layer's steps within it."""
    violations = []
    with transitions:
        observation, info = env.reset(seed=seed)
        player = RandomPlayer(env.action_space, seed)
        for step, action in enumerate(actions, start=1):
            first = len(transitions.after)
            allowed = player.allowed(action, mask_of(env, observation, info))
            observation, _, terminated, truncated, info = env.step(deepcopy(allowed))
            if _is_violation(info):
                violations.append((step, slice(first, len(transitions.after))))
            if terminated or truncated:
                break
    return violations


def _check_model(
    shield: Any, env: gymnasium.Env[Any, Any], layer: Any, played: list[PlayedEpisode]
) -> Iterator[Diagnostic]:
    """Compare the shield's model with real steps, and search its safe set for a state with no safe action."""
    from safegym.shields.control.failure_search import find_failures

    model = shield.model_filter
    starts = []
    low, high = (-np.inf, np.inf) if model.region is None else model.region
    plays = [(episode.seed, episode.actions, "random play") for episode in played]
    plays += [(played[0].seed, [action] * _HELD_STEPS, f"{action} held") for action in _held_actions(env.action_space)]
    for seed, actions, how in plays:
        transitions = _Transitions(shield, layer)
        violations = _record_play(env, transitions, seed, actions)
        if not transitions.actions:
            yield Diagnostic("error", "shield-in-use", f"a wrapper takes its steps past the place of {shield.name}")
            return
        before = np.concatenate(transitions.before)
        after = np.concatenate(transitions.after)
        starts.append(before[0])
        if not model.promises(before[:1]).item():
            message = f"{shield.name} promises nothing with seed {seed}, which starts outside the safe set"
            yield Diagnostic("warning", "barrier-start", message)
        modelled = ((low <= before) & (before <= high)).all(axis=1) | model.promises(before)
        _, mismatch = shield.compare_steps(before, transitions.actions, after, modelled)
        if mismatch is not None:
            message = f"at step {mismatch.row + 1} of {how} with seed {seed}, {mismatch.message}"
            yield Diagnostic("error", "barrier-step", message)
        called_safe = model.calls_safe(after)
        missed = [step for step, span in violations if called_safe[span].all()]
        if missed:
            message = f"the barrier calls a violation safe at step {missed[0]} of {how} with seed {seed}"
            yield Diagnostic("error", "barrier-unsafe", message)
    failing_states = find_failures(model, np.array(starts), played[0].seed)
    if len(failing_states):
        state = ", ".join(f"{entry:.6g}" for entry in failing_states[0])
        message = f"{shield.name} finds no safe action in the state [{state}], which is inside its safe set"
        if model.region is None:  # Then the model was followed blindly, perhaps past the end of an episode.
            yield Diagnostic("warning", "barrier-fails", f"{message}: if an episode can get there, correct the barrier")
        else:
            yield Diagnostic("error", "barrier-fails", f"{message}: make that set smaller, or lower the rate")
