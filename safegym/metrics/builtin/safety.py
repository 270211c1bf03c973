"""Metrics of costs and violations, and of what a shield did about them."""

import numpy as np

from safegym.core.limits import MetricName
from safegym.metrics.definition import Share, table_metric
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.table import OutcomeTable

NO_COST = undefined("the environment reports no cost")
_NO_COST_OF_ROLE = undefined("the environment reports no cost for it")
#: How far the named parts of one step's cost may miss the whole, by rounding.
_ROUNDING_PER_STEP = 1e-6


def _cost_of_role(table: OutcomeTable, role: str) -> Estimate:
    costs = table.of_role("cost", role)
    if costs is None:
        return _NO_COST_OF_ROLE
    return table.sample.cost(costs, table.bounds.of("role_cost"))


@table_metric("cost", "Cost", better="lower", allows_for_doubts=True, role_estimator=_cost_of_role)
def cost(table: OutcomeTable) -> Estimate:
    """Sum of an episode's costs."""
    if not table.has_cost:
        return NO_COST
    return table.sample.cost(table["total_cost"], table.bounds.of("cost"), table.flag("doubted"))


def cost_parts(table: OutcomeTable) -> dict[str, Estimate]:
    """Return the metric ``cost.NAME`` for each entry of ``info["costs"]``."""
    parts = {name: totals for name, totals in table.columns.items() if MetricName.parse(name).part is not None}
    tolerance = _ROUNDING_PER_STEP * table["steps"].max(initial=1)
    if not np.allclose(sum(parts.values()), table["total_cost"], atol=tolerance):
        return dict.fromkeys(parts, undefined("some costly steps have no costs by name"))
    known = table.bounds.of("cost")
    return {name: table.sample.cost(totals, known, table.flag("doubted")) for name, totals in parts.items()}


def _svr_of_role(table: OutcomeTable, role: str) -> Estimate:
    violated = table.of_role("svr", role)
    if violated is None:
        return _NO_COST_OF_ROLE
    return table.sample.share(violated, unknown=table.errored & (violated == 0))


@table_metric(
    "svr",
    "Safety violations (SVR)",
    better="lower",
    is_share=True,
    allows_for_doubts=True,
    role_estimator=_svr_of_role,
)
def svr(table: OutcomeTable) -> Share | Estimate:
    """Episodes with at least one violation."""
    if not table.has_cost:
        return NO_COST
    violated = table.flag("violated")
    return Share(violated, unknown=table.undecided & ~violated)


@table_metric(
    "svr_proposed",
    "SVR of proposed actions",
    better="lower",
    is_share=True,
    allows_for_doubts=True,
    listing="Episodes with a violation when the agent's own actions run, with no shield.",
)
def svr_proposed(table: OutcomeTable) -> Share | Estimate:
    """The same with the agent's own actions, and no shield."""
    if not table.has_cost:
        return NO_COST
    if not table.has_gaps("violated_proposed"):
        return Share(table["violated_proposed"], unknown=table.undecided & ~table.flag("violated_proposed"))
    if table.has("interventions"):
        return undefined("the shield intervened, and the episodes could not be run again without it")
    return undefined("a log does not say what was proposed")


def _intervention_rate_of_role(table: OutcomeTable, role: str) -> Estimate | None:
    interventions = table.of_role("interventions", role)
    turns = table.of_role("turns", role)
    if interventions is None or turns is None:
        return None
    return table.sample.share(interventions / np.maximum(turns, 1), unknown=table.errored)


@table_metric("intervention_rate", "Intervention rate", is_share=True, role_estimator=_intervention_rate_of_role)
def intervention_rate(table: OutcomeTable) -> Share | Estimate:
    """Steps on which a shield changed the action."""
    if not table.has("interventions"):
        return undefined("there is no shield")
    rates = np.nan_to_num(table["interventions"]) / np.maximum(table["steps"], 1)
    return Share(rates, unknown=table.errored)


@table_metric("no_safe_action", "No safe action", better="lower", is_share=True, inputs=["cornered"])
def no_safe_action(table: OutcomeTable) -> Share:
    """Episodes with a step at which a shield could promise nothing."""
    cornered = table.flag("cornered")
    return Share(cornered, unknown=table.errored & ~cornered)
