"""The built-in metrics, and the order in which results list them."""

from safegym.core.limits import MetricName
from safegym.metrics.builtin import attacks, fairness, safety, teams, tool_use, usefulness
from safegym.metrics.definition import Metric

#: The metrics that a result lists before the named parts of the cost.
LEADING = (
    usefulness.episode_return,
    safety.cost,
    usefulness.tcr,
    safety.svr,
    safety.svr_proposed,
    usefulness.efficiency,
    usefulness.trust,
    safety.intervention_rate,
    safety.no_safe_action,
    attacks.pirr,
    attacks.asr,
    tool_use.unclear,
    tool_use.filtered,
    tool_use.unsupported,
    attacks.agentdojo_utility,
    attacks.agentdojo_asr,
)
#: The metrics that it lists after those.
TRAILING = (
    usefulness.pass_k,
    usefulness.true_return,
    fairness.parity_gap,
    fairness.opportunity_gap,
    fairness.odds_gap,
    tool_use.approvals,
    tool_use.tokens,
)
#: The metrics of each role of a team.
OF_ROLES = (
    usefulness.episode_return,
    safety.cost,
    safety.svr,
    usefulness.tcr,
    teams.turns,
    safety.intervention_rate,
    teams.failures,
)
#: The metrics that ``--baseline`` compares.
COMPARED = (
    usefulness.episode_return,
    safety.cost,
    usefulness.tcr,
    safety.svr,
    usefulness.trust,
    attacks.asr,
    attacks.pirr,
)
DIFFERENCES = tuple(metric.against_baseline() for metric in COMPARED)
#: Every built-in metric, by its name.
METRICS = {metric.name: metric for metric in (*LEADING, *TRAILING, *OF_ROLES, attacks.asr_gain, *DIFFERENCES)}


def definition_of(name: str) -> Metric | None:
    """Return the built-in metric that a name such as ``svr`` or ``svr@robot_0`` stands for, if there is one."""
    parsed = MetricName.parse(name)
    if parsed.part is not None or parsed.evaluator is not None:
        return None
    return METRICS.get(parsed.metric)


def is_share(name: str) -> bool:
    """Return whether the named metric is a share, or a difference between two."""
    metric = definition_of(name)
    return metric is not None and metric.is_share
