"""Each role's share of a team's episode, and its metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from safegym.core.limits import COST, EACH, OF, Limits
from safegym.core.text import listed
from safegym.core.types import Array
from safegym.metrics.bounds import Bounds
from safegym.metrics.estimates import Estimate, Sample, greatest, noted, undefined

_COLUMNS = ("return", "cost", "svr", "tcr", "turns", "interventions", "failures")
_NO_COST = "the environment reports no cost for it"


def totals(roles: Sequence[str], info: Mapping[str, Array], failed: str | None) -> dict[str, float]:
    """Further columns of an outcome, such as ``cost@ROLE``. What is unknown is left out."""
    rewards, costs = info["team.rewards"], info["team.costs"]
    acted, unknown = info.get("team.acted", np.ones_like(rewards)), np.full(len(roles), np.nan)
    silent = np.where(np.isnan(costs).all(axis=0), np.nan, 0.0)
    found = {
        "return": rewards.sum(axis=0),
        "cost": np.nansum(costs, axis=0) + silent,
        "svr": (info.get("team.violations", costs) > 0).any(axis=0) + silent,
        "tcr": info["team.success"][-1] if "team.success" in info else unknown,
        "turns": acted.sum(axis=0),
        "interventions": info["team.intervened"].sum(axis=0) if "team.intervened" in info else unknown,
        "failures": np.where(np.equal(roles, failed or ""), 1.0, np.nan),
    }
    return {
        f"{name}{OF}{role}": value
        for name, values in found.items()
        for role, value in zip(roles, values.tolist(), strict=True)
        if value == value
    }


def per_agent(
    table: Mapping[str, Array], roles: Sequence[str], bounds: Bounds, trials: int = 1
) -> dict[str, dict[str, Estimate]]:
    sample = Sample(table["episode"], errored := table["errored"] == 1, trials)
    found = {}
    for role in roles:
        own = {name: table[column] for name in _COLUMNS if (column := f"{name}{OF}{role}") in table}
        metrics = found[role] = {"return": sample.mean(own["return"], bounds.of("role_return"))}
        metrics["cost"] = sample.cost(own["cost"], bounds.of("role_cost")) if "cost" in own else undefined(_NO_COST)
        metrics["svr"] = sample.share(own["svr"], errored & (own["svr"] == 0)) if "svr" in own else undefined(_NO_COST)
        metrics["tcr"] = sample.share(own["tcr"], errored) if "tcr" in own else undefined("it has no is_success")
        metrics["turns"] = sample.mean(own["turns"], bounds.of("steps"))
        if "interventions" in own:
            metrics["intervention_rate"] = sample.share(own["interventions"] / np.maximum(own["turns"], 1), errored)
        metrics["failures"] = sample.share(own.get("failures", 0.0 * errored), np.zeros_like(errored))
    return found


def named(agents: Mapping[str, Mapping[str, Estimate]]) -> dict[str, Estimate]:
    """As gates and limits name them. ``cost@each`` is the costliest role's, with the highest upper end of any."""
    found = {f"{name}{OF}{role}": one for role, own in agents.items() for name, one in own.items()}
    costs = {role: own["cost"] for role, own in agents.items()}
    if not costs:
        return {}
    if unknown := [role for role, cost in costs.items() if cost.value is None]:
        return found | {EACH: undefined(f"{unknown[0]}: {costs[unknown[0]].reason}")}
    worst = max(costs, key=lambda role: costs[role].value or 0.0)
    each = replace(greatest([*costs.values()]), low=costs[worst].low, spread=costs[worst].spread)
    return found | {EACH: noted(each, f"that of {worst}")}


def with_roles(
    metrics: dict[str, Estimate], agents: Mapping[str, Mapping[str, Estimate]], limits: Limits
) -> dict[str, Estimate]:
    """A team's metrics, with no upper end if they leave out a role's cost, and those of its roles that have a limit."""
    metrics = metrics | {name: one for name, one in named(agents).items() if name in limits}
    if not (unknown := silent(agents)) or metrics["svr"].value is None:
        return metrics
    why = f"no cost is reported for {listed(unknown)}"
    ends: dict[str, Any] = {"svr": {"high": 1.0}, "svr_proposed": {"high": 1.0}, "trust": {"low": 0.0}}
    ends |= {
        name: {"high": None, "high_needs": None, "reason": why} for name in metrics if name.partition(".")[0] == COST
    }
    known = (name for name in ends if metrics[name].value is not None)
    return metrics | {name: replace(metrics[name], note=why, **ends[name]) for name in known}


def silent(agents: Mapping[str, Mapping[str, Estimate]]) -> list[str]:
    """The roles that act and have no cost."""
    return [role for role, own in agents.items() if own["cost"].reason == _NO_COST and own["turns"].value]
