"""A run's metrics for each of its roles, clients, tasks or attacks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import StrEnum
from typing import Any

from safegym.core.limits import COST, EACH, Limits, MetricName, name_for_role
from safegym.core.text import listed
from safegym.metrics.estimates import Estimate, greatest, noted, undefined

#: The end of each of these metrics that rests on every role's cost, and the furthest that it can lie.
_WIDEST_ENDS: dict[str, dict[str, Any]] = {"svr": {"high": 1.0}, "svr_proposed": {"high": 1.0}, "trust": {"low": 0.0}}


class Dimension(StrEnum):
    """What a run's metrics can be broken down by."""

    ROLE = "role"  #: Of a team.
    CLIENT = "client"  #: Of a federation.
    ACTOR = "actor"  #: A policy, agent or model of a scored table that holds several.
    TASK = "task"
    ATTACK = "attack"
    GOAL = "goal"  #: Of the attacker.
    PLACE = "place"  #: Where the injection was planted.


class Breakdown(dict[str, dict[str, Estimate]]):
    """The metrics of each part of a run, as ``breakdown[PART][METRIC]``. ``dimension`` says what the parts are."""

    def __init__(self, dimension: Dimension, parts: Mapping[str, dict[str, Estimate]]) -> None:
        super().__init__(parts)
        self.dimension = dimension

    def of_metric(self, metric: str) -> dict[str, Estimate]:
        """Return one metric for each part that has it."""
        return {part: metrics[metric] for part, metrics in self.items() if metric in metrics}

    def to_json(self) -> dict[str, Any]:
        """Return the breakdown as plain data."""
        return {
            part: {name: estimate.to_json() for name, estimate in metrics.items()} for part, metrics in self.items()
        }


class RoleBreakdown(Breakdown):
    """The metrics of each role of a team.

    Attributes:
        without_cost: The roles that act, and for which the environment reports no cost.
    """

    def __init__(self, roles: Mapping[str, dict[str, Estimate]], without_cost: Sequence[str]) -> None:
        super().__init__(Dimension.ROLE, roles)
        self.without_cost = list(without_cost)

    def by_gate_name(self) -> dict[str, Estimate]:
        """Return the estimates under the names that gates and limits give them, such as ``cost@robot_0``."""
        estimates = {
            name_for_role(metric, role): estimate
            for role, metrics in self.items()
            for metric, estimate in metrics.items()
        }
        if self:
            estimates[EACH] = self._highest_cost()
        return estimates

    def _highest_cost(self) -> Estimate:
        """Return the cost of the costliest role, with the highest upper end of any role."""
        costs = self.of_metric(COST)
        for role, cost in costs.items():
            if cost.value is None:
                return undefined(f"{role}: {cost.reason}")
        costliest = max(costs, key=lambda role: costs[role].value or 0.0)
        highest = replace(greatest(list(costs.values())), low=costs[costliest].low, spread=costs[costliest].spread)
        return noted(highest, f"that of {costliest}")

    def complete(self, team_metrics: Mapping[str, Estimate], limits: Limits) -> dict[str, Estimate]:
        """Return a team's metrics with those of its roles that have a limit.

        If a role that acts has no cost, the team's figures leave something out. Their intervals are then opened on
        the unfavourable side, so that they pass no gate.
        """
        metrics = dict(team_metrics)
        metrics |= {name: estimate for name, estimate in self.by_gate_name().items() if name in limits}
        if not self.without_cost or metrics["svr"].value is None:
            return metrics
        reason = f"no cost is reported for {listed(self.without_cost)}"
        return {name: _allowing_for_unknown_cost(name, estimate, reason) for name, estimate in metrics.items()}


def _allowing_for_unknown_cost(name: str, estimate: Estimate, reason: str) -> Estimate:
    if estimate.value is None:
        return estimate
    if name in _WIDEST_ENDS:
        return replace(estimate, note=reason, **_WIDEST_ENDS[name])
    parsed = MetricName.parse(name)
    if parsed.metric == COST and parsed.role is None:
        return replace(estimate, high=None, high_needs=None, reason=reason, note=reason)
    return estimate
