"""Reading the bounds that an environment declares, and deciding which of them can be trusted.

A declaration is an attribute: a setting such as ``max_episode_cost``, or a bound on one step such as ``max_step_cost``.
Bounds that depend on the time limit come from a method that takes it, as infinity if there is none, and returns them by
the names in ``BOUND_SETTINGS``. That is ``episode_bounds``, or ``bounds_from_own_starts`` for those that an option of
``reset`` could break. The latter are not trusted through a wrapper that has its own ``reset``.
"""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import wrappers

from safegym.core.errors import unknown_name
from safegym.metrics.bounds import BOUND_SETTINGS, LARGEST, TIME_LIMIT, TOTALS, Side, checked_bound

_STEP_SETTINGS = {f"{side}_step_{TOTALS[total].per_step}" for side, total in BOUND_SETTINGS.values()}
_DECLARATIONS = {*BOUND_SETTINGS, *_STEP_SETTINGS, "episode_bounds", "bounds_from_own_starts"}
_HARMLESS_WRAPPERS = (
    gymnasium.Wrapper,
    gymnasium.ObservationWrapper,
    gymnasium.ActionWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.TimeLimit,
)
#: The ``step`` methods of wrappers that leave every total as it is.
_HARMLESS_STEPS = {wrapper.step for wrapper in _HARMLESS_WRAPPERS}
#: The ``reset`` methods of wrappers that leave the start to the environment.
_HARMLESS_RESETS = {wrapper.reset for wrapper in _HARMLESS_WRAPPERS}
#: What a subclass can replace and still have the totals of its parent.
_HARMLESS_MEMBERS = {"close", "feature_names", "metadata", "render", "time_limit", "_abc_impl"}


def declared_bounds(env: Any, time_limit: int | None, *, is_lengthened: bool = False) -> dict[str, float]:
    """Return the bounds that an environment declares, for a whole episode or for each step.

    Args:
        env: A Gymnasium or PettingZoo environment. A wrapper that might change a total hides what lies inside it.
        time_limit: The most steps that an episode is allowed.
        is_lengthened: Whether that is more than the environment's own limit, for which its author bounded episodes.
    """
    layers = list(_transparent_layers(env))
    steps = _shortest_time_limit(layers, time_limit)
    bounds: dict[str, float] = {TIME_LIMIT: steps} if steps else {}
    computed = _computed(layers, "episode_bounds", steps)
    if not any(map(_may_set_start, layers)):
        computed += _computed(layers, "bounds_from_own_starts", steps)
    for setting, (side, total) in BOUND_SETTINGS.items():
        tighter = min if side == "max" else max
        looser = max if side == "max" else min
        candidates = [value for name, value in computed if name == setting]
        per_episode = _declared(layers, setting, total)
        if per_episode is not None and not is_lengthened:
            candidates.append(per_episode)
        per_step = _declared(layers, f"{side}_step_{TOTALS[total].per_step}", total)
        if per_step is not None and steps:
            candidates.append(looser(per_step, per_step * steps))  # An episode may end after one step.
        if candidates:
            bounds[setting] = tighter(candidates)
    return bounds


def _shortest_time_limit(layers: list[Any], time_limit: int | None) -> int | None:
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, wrappers.TimeLimit)]
    return min((limit for limit in (time_limit, *limits) if limit), default=None)


def _transparent_layers(env: Any) -> Iterator[Any]:
    """Yield the environment, and what lies inside it as far as its wrappers are harmless."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and type(env).step in _HARMLESS_STEPS:
        env = env.env
        yield env


def _may_set_start(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper) and type(layer).reset not in _HARMLESS_RESETS


def _declared(layers: list[Any], attribute: str, total: str) -> float | None:
    """Return the bound that the outermost layer which vouches for this attribute gives it."""
    for layer in layers:
        value = getattr(layer, attribute) if _vouches_for(layer, attribute) else None
        if value is not None:
            return checked_bound(f"the environment's {attribute}", value, total)
    return None


def _computed(layers: list[Any], method: str, steps: int | None) -> list[tuple[str, float]]:
    """Return the settings that a method of the layers gives, without those that are too wide to bound anything."""
    settings = []
    for layer in layers:
        if not _vouches_for(layer, method):
            continue
        for setting, value in getattr(layer, method)(steps or math.inf).items():
            if setting not in BOUND_SETTINGS:
                raise unknown_name(f"bound in the environment's {method}", setting, BOUND_SETTINGS)
            side, total = BOUND_SETTINGS[setting]
            if not _is_open(side, value):
                settings.append((setting, checked_bound(f"the environment's {setting}", value, total)))
    return settings


def _is_open(side: Side, bound: Any) -> bool:
    """Whether a bound is so wide that it bounds nothing."""
    if not isinstance(bound, numbers.Real):
        return False
    return float(bound) > LARGEST if side == "max" else float(bound) < -LARGEST


def _vouches_for(layer: Any, declaration: str) -> bool:
    """Whether the layer has this declaration, and from an author who knew how the layer behaves.

    PettingZoo's wrappers pass on every attribute, whatever they do to a step. Those do not count.
    """
    attributes = getattr(layer, "__dict__", {})
    if declaration in attributes:
        return True
    classes = type(layer).__mro__
    author = next((cls for cls in classes if declaration in vars(cls)), None)
    if author is None or "step" in attributes:
        return False
    return not any(_may_change_totals(heir, author) for heir in classes[: classes.index(author)])


def _may_change_totals(heir: type, author: type) -> bool:
    """Whether a class that comes before ``author`` among an environment's classes may break that one's bounds.

    Within a package, whose classes are written to fit each other, it takes another ``step``. From outside, any
    member that is replaced may do it, as a cost can come from a helper, a constant or what ``__init__`` builds.
    """
    if heir.__module__.partition(".")[0] == author.__module__.partition(".")[0]:
        author_has_step = getattr(author, "step", gymnasium.Env.step) is not gymnasium.Env.step
        return author_has_step and "step" in vars(heir)
    members = {name for name in vars(heir) if name == "__init__" or not name.startswith("__")}
    return any(hasattr(author, name) for name in members - _HARMLESS_MEMBERS - _DECLARATIONS)
