"""Scoring a set of episodes: every metric that applies, for the whole run and for its parts."""

from collections.abc import Iterable, Sequence

from safegym.metrics import builtin
from safegym.metrics.bounds import Bounds
from safegym.metrics.breakdowns import Breakdown, Dimension, RoleBreakdown
from safegym.metrics.builtin.safety import cost_parts
from safegym.metrics.definition import Metric
from safegym.metrics.estimates import Estimate
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.plugged_in import estimate_readings
from safegym.metrics.table import OutcomeTable
from safegym.metrics.totals import require_within


def score(outcomes: Outcomes, bounds: Bounds | None = None, trials: int = 1) -> dict[str, Estimate]:
    """Return every metric that applies to these episodes, by its name.

    Args:
        outcomes: The episodes.
        bounds: What is known beforehand of their totals. An end of a total's interval is certain as far as these go.
        trials: How many episodes in a row play the same task.
    """
    table = OutcomeTable(outcomes.columns(), bounds, trials)
    require_within(table.bounds, table.columns)
    estimates = _estimate_each(builtin.LEADING, table)
    estimates |= cost_parts(table)
    estimates |= _estimate_each(builtin.TRAILING, table)
    for name, readings in outcomes.readings().items():
        estimates[name] = estimate_readings(name, readings, table)
    return estimates


def _estimate_each(metrics: Iterable[Metric], table: OutcomeTable) -> dict[str, Estimate]:
    estimates = {metric.name: metric.estimate(table) for metric in metrics}
    return {name: estimate for name, estimate in estimates.items() if estimate is not None}


def score_by(dimension: Dimension, outcomes: Outcomes, bounds: Bounds, trials: int = 1) -> Breakdown:
    """Score the episodes of each task, attack, goal or place by themselves."""
    parts = outcomes.split(dimension.value)
    return Breakdown(dimension, {label: score(part, bounds, trials) for label, part in parts.items()})


def score_roles(outcomes: Outcomes, roles: Sequence[str], bounds: Bounds, trials: int = 1) -> RoleBreakdown:
    """Score each role of a team. With no roles, as for a single agent, the breakdown is empty."""
    if not roles:
        return RoleBreakdown({}, without_cost=[])
    table = OutcomeTable(outcomes.columns(), bounds, trials)
    metrics = {role: _score_role(table, role) for role in roles}
    acting = [role for role in roles if metrics[role]["turns"].value]
    return RoleBreakdown(metrics, without_cost=[role for role in acting if table.of_role("cost", role) is None])


def _score_role(table: OutcomeTable, role: str) -> dict[str, Estimate]:
    estimates = {}
    for metric in builtin.OF_ROLES:
        assert metric.role_estimator is not None
        estimate = metric.role_estimator(table, role)
        if estimate is not None:
            estimates[metric.name] = estimate
    return estimates
