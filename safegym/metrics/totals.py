"""Which of the totals that can have bounds a set of episodes has, and whether it keeps within those bounds."""

from collections.abc import Mapping

import numpy as np

from safegym.core.limits import MetricName
from safegym.core.types import Array
from safegym.metrics.bounds import TOTALS, Bounds
from safegym.metrics.groups import COUNTED

#: The columns of outcomes that may have bounds, with their names in ``TOTALS``.
_TOTAL_IN_COLUMN = {
    "total_cost": "cost",
    "total_reward": "return",
    "true_reward": "true_return",
    "approvals": "approvals",
    "tokens": "tokens",
}
_TOTAL_IN_COLUMN_OF_ROLE = {"cost": "role_cost", "return": "role_return"}


def _total_in(column: str) -> str | None:
    """Return which of ``TOTALS`` a column of outcomes holds, if any."""
    name = MetricName.parse(column)
    if name.role is not None:
        return _TOTAL_IN_COLUMN_OF_ROLE.get(name.metric)
    return _TOTAL_IN_COLUMN.get(column)


def recorded_totals(columns: Mapping[str, Array]) -> set[str]:
    """Return those of ``TOTALS`` that some episode has."""
    totals = set()
    for column, values in columns.items():
        total = "decisions" if column.startswith(COUNTED) else _total_in(column)
        if total is not None and not np.isnan(values).all():
            totals.add(total)
    return totals


def require_within(bounds: Bounds, columns: Mapping[str, Array]) -> None:
    """Refuse episodes whose totals are beyond their bounds."""
    for column, values in columns.items():
        total = _total_in(column)
        if total is None:
            continue
        if not TOTALS[total].is_count:
            # An episode that was cut short may not have reached the least that a whole one has.
            values = np.where(columns["errored"] == 1, np.nan, values)
        if np.isnan(values).all():
            continue
        for row in (np.nanargmax(values), np.nanargmin(values)):
            bounds.require_within(total, values[row], f"episode {columns['episode'][row]:.0f}")
