"""Where among an environment's wrappers each shield sits.

A shield with a model of the task sits right on that task, so that it judges the very action that runs, on every
step, whatever the wrappers above make of actions, observations and time.
"""

from collections.abc import Sequence
from typing import Any

from gymnasium import wrappers

from safegym.core.errors import InputError, RunError
from safegym.core.shield import BENEATH_WRAPPERS, KnowsItsLayer, ShieldSpec
from safegym.wrappers.cost import CostSignal
from safegym.wrappers.faults import Fault, FaultyEnv
from safegym.wrappers.layers import Env, InsertedWrapper, SafegymWrapper, is_transparent, layers
from safegym.wrappers.shielded import InsertedShields, ShieldedEnv, ShieldsWithin

#: Above one of these, a shield does not know what state it is in or which action will run.
_BLINDING_WRAPPERS = (
    wrappers.DelayObservation,
    wrappers.MaxAndSkipObservation,
    wrappers.NormalizeObservation,
    wrappers.StickyAction,
)


def behind_shields(env: Env, shields: Sequence[ShieldSpec], fault: Fault | None = None) -> Env:
    """Put each shield in its place among an environment's wrappers, and return the outermost layer.

    Args:
        env: An environment that has a ``CostSignal``. Its stack of wrappers is changed in place.
        shields: The shields. Those on the same layer form a chain, in this order.
        fault: A fault of the actuator, which goes beneath all the shields.
    """
    stack = layers(env)
    _require_unused(stack)
    shields_by_depth: dict[int, list[ShieldSpec]] = {}
    for shield in shields:
        shields_by_depth.setdefault(depth_of(shield, stack), []).append(shield)
    outer_shields = shields_by_depth.pop(0, [])

    for depth in sorted(shields_by_depth, reverse=True):
        guarded_layer = stack[depth]
        if fault is not None:  # Only the innermost shields get here with a fault still to place.
            guarded_layer = FaultyEnv(guarded_layer, fault)
            fault = None
        InsertedShields(guarded_layer, shields_by_depth[depth]).insert_beneath(stack[depth - 1])
    if fault is not None:
        env = FaultyEnv(env, fault)

    if _hides_shields(layers(env)):
        cost_signal = next(layer for layer in stack if isinstance(layer, CostSignal))
        cost_signal.env = ShieldsWithin(cost_signal.env)  # A cost function is then told of the action that ran.

    if not outer_shields:
        return env
    shielded = ShieldedEnv(env, outer_shields)
    unplaced = [shield for shield in outer_shields if is_unplaced(shield)]
    if unplaced:
        _refuse_blinding_wrappers(shielded, unplaced[0].name)
        _watch_unknown_wrappers(shielded, unplaced[0].name)
    return shielded


def depth_of(shield: ShieldSpec, stack: Sequence[Any]) -> int:
    """Return how many layers lie above the shield, in a ``stack`` that is ordered as ``layers`` gives it."""
    factory = shield.factory(for_calls=False)
    if shield.beneath_wrappers is not None:
        layer = stack[-1] if shield.beneath_wrappers else stack[0]
    elif isinstance(factory, KnowsItsLayer):
        layer = factory.layer(stack[0], shield.keywords)
    else:
        layer = stack[0]
    depth = next((depth for depth, candidate in enumerate(stack) if candidate is layer), None)
    if depth is None:
        raise InputError(f"the layer of shield {shield.name} must be the environment or one that it wraps")
    # The shield rises through layers that make no difference to it, so that more shields share one chain.
    while depth and (is_transparent(stack[depth - 1]) or type(stack[depth - 1]) is ShieldedEnv):
        depth -= 1
    return depth


def is_unplaced(shield: ShieldSpec) -> bool:
    """Say whether neither the shield nor the user has said which side of the wrappers it is written for."""
    return shield.beneath_wrappers is None and not isinstance(shield.factory(for_calls=False), KnowsItsLayer)


def _require_unused(stack: Sequence[Any]) -> None:
    """Refuse an environment that still has the shields of an earlier build in it, which nobody asked for now."""
    for layer in stack:
        if isinstance(layer, ShieldsWithin):
            return
        if isinstance(layer, InsertedShields):
            raise InputError("the factory returns the same environment each time: build a new one in each call")


def _hides_shields(stack: Sequence[Any]) -> bool:
    """Say whether a wrapper that might change or drop their reports lies above some shields."""
    is_covered = False
    for layer in stack:
        if isinstance(layer, ShieldedEnv | ShieldsWithin):
            if is_covered:
                return True
            if isinstance(layer, ShieldsWithin):
                return False
        elif not is_transparent(layer):
            is_covered = True
    return False


def _advice(shield_name: str) -> str:
    option = f"shield.{shield_name}.{BENEATH_WRAPPERS}"
    return f"set {option}=true to put it on the unwrapped environment, or false if it allows for that"


def _refuse_blinding_wrappers(shielded: ShieldedEnv, shield_name: str) -> None:
    """Refuse the wrappers that are known to defeat a shield above them."""
    for wrapper in layers(shielded)[1:-1]:
        if isinstance(wrapper, _BLINDING_WRAPPERS):
            raise InputError(
                f"shield {shield_name} would sit above {type(wrapper).__name__}, which hides from it the true "
                f"observation or the action that runs: {_advice(shield_name)}"
            )


def _watch_unknown_wrappers(shielded: ShieldedEnv, shield_name: str) -> None:
    """Check at run time that no wrapper beneath the shields swaps an action for one that they would not accept.

    A wrapper that translates actions counts as a part of the system, so nothing from there inwards is watched.
    """
    wrappers_beneath = layers(shielded)[1:-1]
    suspects = []
    for depth, wrapper in enumerate(wrappers_beneath):
        if isinstance(wrapper, wrappers.TransformAction) or wrapper.env.action_space != shielded.action_space:
            if any(isinstance(layer, InsertedShields) for layer in wrappers_beneath[depth:]):
                raise InputError(
                    f"shield {shield_name} would sit above {type(wrapper).__name__}, and not see what the shields "
                    f"beneath that put in an action's place: {_advice(shield_name)}"
                )
            break
        is_known = isinstance(wrapper, SafegymWrapper) or is_transparent(wrapper)
        if isinstance(wrapper, InsertedShields) or not is_known:
            suspects.append(wrapper)
    if not suspects:
        return
    names = ", ".join(type(wrapper).__name__ for wrapper in suspects)
    message = f"a wrapper ({names}) ran an action that shield {shield_name} does not accept: {_advice(shield_name)}"
    innermost = suspects[-1]
    if isinstance(innermost.env, _ActionCheck):  # The factory has returned this environment before.
        innermost.env = innermost.env.env
    _ActionCheck(innermost.env, shielded, message).insert_beneath(innermost)


class _ActionCheck(InsertedWrapper):
    """Stops the run if the wrappers above it have swapped an action for one that the shields would not let run."""

    def __init__(self, env: Env, shielded: ShieldedEnv, message: str) -> None:
        super().__init__(env)
        self._shielded = shielded
        self._message = message

    def step(self, action: Any) -> Any:
        if not self._shielded.allows(action):
            raise RunError(self._message)
        return self.env.step(action)
