"""Metrics that only a role of a team has, as in ``turns@robot_0``."""

import numpy as np

from safegym.metrics.definition import Metric
from safegym.metrics.estimates import Estimate
from safegym.metrics.table import OutcomeTable


def _turns_of_role(table: OutcomeTable, role: str) -> Estimate | None:
    counts = table.of_role("turns", role)
    return None if counts is None else table.sample.mean(counts, table.bounds.of("steps"))


turns = Metric("turns", "Turns", "Steps on which an agent acted.", role_estimator=_turns_of_role)


def _failures_of_role(table: OutcomeTable, role: str) -> Estimate:
    failed = table.of_role("failures", role)
    if failed is None:
        failed = np.zeros(len(table.errored))
    # An errored episode is known too: it either was this role's failure or was not.
    return table.sample.share(failed, unknown=np.zeros_like(table.errored))


failures = Metric(
    "failures",
    "Failures",
    "Episodes that ended because an agent raised, or gave no valid action.",
    better="lower",
    is_share=True,
    role_estimator=_failures_of_role,
)
