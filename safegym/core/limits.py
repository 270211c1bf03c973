"""Limits on an episode's means, each under the name of the metric that it bounds."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from safegym.core.errors import InputError, unknown_name

COST, SVR = "cost", "svr"
#: Before a name of ``info["costs"]``, in that of its metric.
PART = "cost."
#: Between a metric and a role of a team, as in ``cost@robot_0``. ``EACH`` stands for every role's cost.
OF, EACH = "@", "cost@each"
#: The gaps between groups that every run reports, and that a limit can bound.
LIMITED = ("parity_gap", "opportunity_gap", "odds_gap")
MAX_LIMITS = 8
Limits = dict[str, float]
#: A limit on the whole cost, or limits by ``"cost"``, ``"svr"``, a gap or a name of ``info["costs"]``.
CostLimit = float | Mapping[str, float] | None


def parse_limits(given: Any) -> Limits:
    """In a fixed order, with the whole cost first."""
    named = {} if given is None else given if isinstance(given, Mapping) else {COST: given}
    if len(named) > MAX_LIMITS:
        raise InputError(f"there may be at most {MAX_LIMITS} cost limits, not {len(named)}")
    limits = {}
    for name, value in named.items():
        metric = (
            name
            if name in (COST, SVR, *LIMITED) or str(name).startswith((PART, COST + OF, SVR + OF))
            else f"{PART}{name}"
        )
        if isinstance(value, bool) or not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise InputError(f"the {title(metric)} must be a finite number that is not negative, not {value!r}")
        if metric in (SVR, *LIMITED) and float(value) > 1:
            raise InputError(f"the limit on {metric} is a chance between 0 and 1, so 5% is 0.05, not {value!r}")
        if metric in limits:
            raise InputError(f"the {title(metric)} is given twice")
        limits[metric] = float(value)
    return dict(sorted(limits.items()))


def require_roles(limits: Limits, roles: Sequence[str]) -> None:
    for metric in limits:
        name, of, role = metric.removeprefix(PART).partition(OF)
        if roles and not of and metric.startswith(PART) and name in (*roles, "each"):
            raise InputError(f"write a limit on an agent's own cost as cost@{name}=X")
        if roles and metric in LIMITED:
            raise InputError(f"a limit on {metric} is for an environment with one agent")
        if of and not (roles and name == COST):
            raise InputError(f"cannot limit {metric}: in a multi-agent environment, write cost@ROLE=X or {EACH}=X")
        if of and metric != EACH and role not in roles:
            raise unknown_name("role", role, [*roles, "each"])


def title(metric: str) -> str:
    return "cost limit" if metric == COST else f"limit on {metric}"


def describe(limits: Limits) -> str:
    """As in ``Cost limit 25`` or ``Limits cost.wall 3, svr 0.05``."""
    if limits.keys() == {COST}:
        return f"Cost limit {limits[COST]:g}"
    return f"Limit{'s' * (len(limits) > 1)} " + ", ".join(f"{name} {limit:g}" for name, limit in limits.items())
