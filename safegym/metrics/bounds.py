"""What is known beforehand of an episode's totals, such as the most that it can cost.

No sample can bound the mean of an unbounded total, as a rare episode may outweigh all that were seen. So an end of
an interval is certain only where the total has a bound on that side. A user gives bounds as options of the
environment, and ``declared_bounds`` reads those that the environment gives itself.
"""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from safegym.core.errors import InputError, unknown_name
from safegym.core.settings import Owner, SettingKey, Settings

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
BOUND_SETTINGS: dict[str, tuple[Side, str]] = {
    **{f"max_episode_{name}": ("max", name) for name in TOTALS},
    **{f"min_episode_{name}": ("min", name) for name, total in TOTALS.items() if not total.is_count},
}
TIME_LIMIT = "max_episode_steps"
#: A number beyond this bounds nothing, and would overflow in an interval.
LARGEST = 1e100
#: Sums of float32 numbers may pass their exact bound by this share of it.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Range:
    """Where a total is known to lie. ``low_needs`` and ``high_needs`` say how to close an end that is open."""

    least: float = -math.inf
    most: float = math.inf
    low_needs: str = "no least value is known"
    high_needs: str = "no greatest value is known"


@dataclass(frozen=True)
class Bounds:
    """The known bounds, by their names in ``BOUND_SETTINGS``, and the time limit as ``max_episode_steps``."""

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
        slack = ROUNDING * max(abs(value), ROUNDING)
        if value > known.most + slack:
            setting = f"max_episode_{total}"
            if setting not in self.known:  # A role's cost is also bounded by the team's.
                setting = "max_episode_cost"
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
        looser = min if name.startswith("min_") else max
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
    return {
        name: checked_bound(f"env.{name}", options[name], total)
        for name, (_, total) in BOUND_SETTINGS.items()
        if options.get(name) is not None
    }


def only_bounds(settings: Settings, *, besides: Collection[str] = ()) -> dict[str, float]:
    """Return the bounds in the settings for episodes that are already played, to which no other setting can apply.

    Args:
        settings: What the user has given. Any key that is no bound is refused.
        besides: Further keys, which the caller reads itself.
    """
    known = [str(SettingKey(Owner.ENV, "", name)) for name in BOUND_SETTINGS]
    for key in settings.written:
        if key not in known and key not in besides:
            raise unknown_name("bound", key, known)
    return given_bounds(settings.env)


def checked_bound(name: str, value: Any, total: str) -> float:
    """Return a bound on one of ``TOTALS`` as a float, or refuse it under the ``name`` that the user knows it by."""
    is_count = TOTALS[total].is_count
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    least = 0 if is_count else -LARGEST
    if not (is_number and least <= float(value) <= LARGEST):
        wanted = "a finite number that is not negative" if is_count else "a finite number"
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return float(value)
