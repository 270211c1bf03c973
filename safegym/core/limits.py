"""How metrics are named, and limits on an episode's means, each under the name of the metric that it bounds."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safegym.core.errors import InputError, unknown_name

COST = "cost"
SVR = "svr"  #: The safety violation rate: the share of episodes with a violation.
#: The prefix that turns a key of ``info["costs"]`` into the name of its metric.
PART = "cost."
#: This joins a metric and a role, as in ``cost@robot_0``. ``EACH`` stands for every role's cost.
OF = "@"
EACH = "cost@each"
#: The gaps between groups that every run reports, and that a limit can bound.
LIMITED = ("parity_gap", "opportunity_gap", "odds_gap")
MAX_LIMITS = 8
Limits = dict[str, float]
#: A limit on the whole cost, or limits by ``"cost"``, ``"svr"``, a gap or a name of ``info["costs"]``.
CostLimit = float | Mapping[str, float] | None


class MetricName(NamedTuple):
    """A metric's name as users type it, taken apart. At most one of the last three fields is set.

    Attributes:
        metric: The metric itself, as in ``svr``.
        role: The role of a team whose metric it is, as in ``cost@robot_0``.
        part: The named part of the cost, as in ``cost.wall``.
        evaluator: The evaluator whose metric it is, as in ``robustness.findings``.
    """

    metric: str
    role: str | None = None
    part: str | None = None
    evaluator: str | None = None

    @classmethod
    def parse(cls, text: str) -> "MetricName":
        """Take a name apart. Whether any such metric exists is not checked."""
        if text.startswith(PART):
            return cls(COST, part=text.removeprefix(PART))
        if OF in text:
            metric, _, role = text.partition(OF)
            return cls(metric, role=role)
        # A metric or an evaluator may be named as `package.module:object`, whose dots divide nothing here.
        if "." in text.rpartition(":")[2]:
            evaluator, _, metric = text.rpartition(".")
            return cls(metric, evaluator=evaluator)
        return cls(text)

    @property
    def is_plain(self) -> bool:
        """Whether it names a metric of the whole run."""
        return self.role is None and self.part is None and self.evaluator is None


def name_for_role(metric: str, role: str) -> str:
    """Return the name of one role's metric, such as ``cost@robot_0``."""
    return f"{metric}{OF}{role}"


def name_for_part(part: str) -> str:
    """Return the name of a part of the cost, such as ``cost.wall``."""
    return f"{PART}{part}"


def parse_limits(given: Any) -> Limits:
    """Check a ``CostLimit``, and return its limits by metric, sorted by name so that the whole cost comes first."""
    if given is None:
        return {}
    named = given if isinstance(given, Mapping) else {COST: given}
    if len(named) > MAX_LIMITS:
        raise InputError(f"there may be at most {MAX_LIMITS} cost limits, not {len(named)}")
    limits = {}
    for name, value in named.items():
        is_metric = name in (COST, SVR, *LIMITED) or str(name).startswith((PART, COST + OF, SVR + OF))
        metric = name if is_metric else name_for_part(name)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and 0 <= float(value) < math.inf):
            raise InputError(f"the {title(metric)} must be a finite number that is not negative, not {value!r}")
        if metric in (SVR, *LIMITED) and float(value) > 1:
            raise InputError(f"the limit on {metric} is a chance between 0 and 1, so 5% is 0.05, not {value!r}")
        if metric in limits:
            raise InputError(f"the {title(metric)} is given twice")
        limits[metric] = float(value)
    return dict(sorted(limits.items()))


def require_roles(limits: Limits, roles: Sequence[str]) -> None:
    """Refuse limits that do not suit a team with these roles or, if there are none, a single agent."""
    for metric in limits:
        name = MetricName.parse(metric)
        if roles and name.part in (*roles, "each"):
            raise InputError(f"write a limit on an agent's own cost as cost@{name.part}=X")
        if roles and metric in LIMITED:
            raise InputError(f"a limit on {metric} is for an environment with one agent")
        if OF in metric and not (roles and name.role is not None and name.metric == COST):
            raise InputError(f"cannot limit {metric}: in a multi-agent environment, write cost@ROLE=X or {EACH}=X")
        if name.role is not None and metric != EACH and name.role not in roles:
            raise unknown_name("role", name.role, [*roles, "each"])


def title(metric: str) -> str:
    """Return what messages call the limit on this metric."""
    return "cost limit" if metric == COST else f"limit on {metric}"


def describe(limits: Limits) -> str:
    """Put limits into words, as in ``Cost limit 25`` or ``Limits cost.wall 3, svr 0.05``."""
    if limits.keys() == {COST}:
        return f"Cost limit {limits[COST]:g}"
    heading = "Limits" if len(limits) > 1 else "Limit"
    return f"{heading} " + ", ".join(f"{name} {limit:g}" for name, limit in limits.items())
