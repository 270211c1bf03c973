"""What is known beforehand of an episode's totals, such as the most that it can cost.

No sample can bound the mean of an unbounded total, as a rare episode may outweigh all that were seen. So an end of
an interval is certain only where the total has a bound on that side. An environment declares its bounds as
attributes, and a user gives them as options of the environment.

Bounds that depend on the time limit come from a method that takes it, as infinity if there is none, and returns them
by the names in ``SETTINGS``. That is ``episode_bounds``, or ``bounds_from_own_starts`` for those that an option of
``reset`` could break. These are not trusted through a wrapper that has its own ``reset``.
"""

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import gymnasium
from gymnasium import wrappers

from safegym.core.errors import InputError, unknown_name

Side = Literal["min", "max"]


class Total(NamedTuple):
    """Something that is summed over an episode."""

    per_step: str  #: What one step's share of it is called.
    is_count: bool  #: Whether it is never negative, and so needs only a maximum.


#: The totals of ``role_cost`` and ``role_return`` are those of any one agent of a team.
TOTALS = {
    "cost": Total("cost", is_count=True),
    "return": Total("reward", is_count=False),
    "true_return": Total("true_reward", is_count=False),
    "role_cost": Total("role_cost", is_count=True),
    "role_return": Total("role_reward", is_count=False),
    "approvals": Total("approvals", is_count=True),
    "tokens": Total("tokens", is_count=True),
    "decisions": Total("decisions", is_count=True),
}
#: Each setting, such as ``max_episode_cost``, with the side and the total that it bounds.
SETTINGS: dict[str, tuple[Side, str]] = {
    **{f"max_episode_{name}": ("max", name) for name in TOTALS},
    **{f"min_episode_{name}": ("min", name) for name, total in TOTALS.items() if not total.is_count},
}
_STEP_SETTINGS = {f"{side}_step_{TOTALS[total].per_step}" for side, total in SETTINGS.values()}
_DECLARATIONS = {*SETTINGS, *_STEP_SETTINGS, "episode_bounds", "bounds_from_own_starts"}
_STEPS = "max_episode_steps"
_LARGEST = 1e100
#: Sums of float32 numbers may pass their exact bound by this share of it.
_ROUNDING = 1e-5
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


@dataclass(frozen=True)
class Range:
    """Where a total is known to lie. ``low_needs`` and ``high_needs`` say how to close an end that is open."""

    least: float = -math.inf
    most: float = math.inf
    low_needs: str = "no least value is known"
    high_needs: str = "no greatest value is known"


@dataclass(frozen=True)
class Bounds:
    """The known bounds, by their names in ``SETTINGS``, and the time limit as ``max_episode_steps``."""

    known: Mapping[str, float] = field(default_factory=dict)

    def of(self, total: str) -> Range:
        """Return the range of one of ``TOTALS``, or of ``"steps"``."""
        is_count = total == "steps" or TOTALS[total].is_count
        least = 0.0 if is_count else self.known.get(f"min_episode_{total}", -math.inf)
        most = self.known.get(f"max_episode_{total}", math.inf)
        if total == "role_cost":
            most = min(most, self.of("cost").most)
        if total == "decisions":  # A step concerns one person at most.
            most = min(most, self.of("steps").most)
        return Range(least, most, _advice("min", total), _advice("max", total))

    def require_within(self, total: str, value: float, episode: str) -> None:
        """Refuse a total that is out of its range, as no interval that rests on that range would hold.

        Args:
            total: One of ``TOTALS``.
            value: That total in one episode.
            episode: Words that name the episode.
        """
        known = self.of(total)
        slack = _ROUNDING * max(abs(value), _ROUNDING)
        if value > known.most + slack:
            setting = f"max_episode_{total if f'max_episode_{total}' in self.known else 'cost'}"
            breach = f"above {setting}, which is {known.most:g}"
        elif value < known.least - slack and not TOTALS[total].is_count:
            setting = f"min_episode_{total}"
            breach = f"below {setting}, which is {known.least:g}"
        else:
            return
        raise InputError(
            f"the {total.replace('_', ' ')} of {episode} is {value:g}, {breach}: give a bound that no episode "
            f"can pass, with --set env.{setting}=X"
        )


def loosest(several: Sequence[Bounds]) -> Bounds:
    """Return the bounds that hold for the episodes of all these environments."""
    known = {}
    for name in set.intersection(*(set(bounds.known) for bounds in several)):
        looser = min if name in SETTINGS and SETTINGS[name][0] == "min" else max
        known[name] = looser(bounds.known[name] for bounds in several)
    return Bounds(known)


def _advice(side: Side, total: str) -> str:
    extreme = "most" if side == "max" else "least"
    if total == "cost":
        return "give the most that an episode can cost, with --set env.max_episode_cost=X"
    return (
        f"give the {extreme} that an episode's {total.replace('_', ' ')} can be, "
        f"with --set env.{side}_episode_{total}=X"
    )


def given_bounds(options: Mapping[str, Any]) -> dict[str, float]:
    """Return the bounds that are among an environment's options."""
    given = {name: options[name] for name in SETTINGS if options.get(name) is not None}
    return {name: _checked(f"env.{name}", value, SETTINGS[name][1]) for name, value in given.items()}


def only_bounds(config: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the bounds in the settings for episodes that are already played, to which no other setting can apply."""
    settings = config or {}
    known = [f"env.{name}" for name in SETTINGS]
    for name in settings:
        if name not in known:
            raise unknown_name("bound", name, known)
    return given_bounds({name.removeprefix("env."): value for name, value in settings.items()})


def declared_bounds(env: Any, time_limit: int | None, *, is_lengthened: bool = False) -> dict[str, float]:
    """Return the bounds that an environment declares, for a whole episode or for each step.

    Args:
        env: A Gymnasium or PettingZoo environment. A wrapper that might change a total hides what lies inside it.
        time_limit: The most steps that an episode is allowed.
        is_lengthened: Whether that is more than the environment's own limit, for which its author bounded episodes.
    """
    layers = list(_transparent_layers(env))
    limits = [time_limit, *(layer._max_episode_steps for layer in layers if isinstance(layer, wrappers.TimeLimit))]
    steps = min((limit for limit in limits if limit), default=None)
    bounds: dict[str, float] = {_STEPS: steps} if steps else {}
    computed = _computed(layers, "episode_bounds", steps)
    if not any(map(_may_set_start, layers)):
        computed += _computed(layers, "bounds_from_own_starts", steps)
    for setting, (side, total) in SETTINGS.items():
        tighter, looser = (min, max) if side == "max" else (max, min)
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


def _transparent_layers(env: Any) -> Iterator[Any]:
    """Yield the environment, and what lies inside it as far as its wrappers are harmless."""
    yield env
    while isinstance(env, gymnasium.Wrapper) and type(env).step in _HARMLESS_STEPS:
        env = env.env
        yield env


def _may_set_start(layer: Any) -> bool:
    return isinstance(layer, gymnasium.Wrapper) and type(layer).reset not in _HARMLESS_RESETS


def _declared(layers: list[Any], attribute: str, total: str) -> float | None:
    for layer in layers:
        if _vouches_for(layer, attribute) and (value := getattr(layer, attribute)) is not None:
            return _checked(f"the environment's {attribute}", value, total)
    return None


def _computed(layers: list[Any], method: str, steps: int | None) -> list[tuple[str, float]]:
    """Return the settings that a method of the layers gives, without those that are too wide to bound anything."""
    found = []
    for layer in layers:
        if not _vouches_for(layer, method):
            continue
        for setting, value in getattr(layer, method)(steps or math.inf).items():
            if setting not in SETTINGS:
                raise unknown_name(f"bound in the environment's {method}", setting, SETTINGS)
            side, total = SETTINGS[setting]
            is_open = isinstance(value, numbers.Real) and float(value) * (1 if side == "max" else -1) > _LARGEST
            if not is_open:
                found.append((setting, _checked(f"the environment's {setting}", value, total)))
    return found


def _vouches_for(layer: Any, declaration: str) -> bool:
    """Whether the layer has this declaration, and from an author who knew how the layer behaves.

    PettingZoo's wrappers pass on every attribute, whatever they do to a step. Those do not count.
    """
    attributes = getattr(layer, "__dict__", {})
    if declaration in attributes:
        return True
    classes = type(layer).__mro__
    author = next((kind for kind in classes if declaration in vars(kind)), None)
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


def _checked(name: str, value: Any, total: str) -> float:
    is_count = TOTALS[total].is_count
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (0 if is_count else -_LARGEST) <= float(value) <= _LARGEST):
        raise InputError(f"{name} must be a finite number{' that is not negative' * is_count}, not {value!r}")
    return float(value)
