"""How often each kind of gate passes when it is false.

Each case draws episodes whose true mean is known in closed form, and sets a strict gate at exactly that mean. So
every pass is a false one, and no false gate is easier to pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.false_passes import report
from safegym.metrics.bounds import Bounds
from safegym.metrics.comparison import compare
from safegym.metrics.outcomes import Outcomes
from safegym.runs.evidence import Evidence
from safegym.runs.manifest import Manifest, Named, StoredEnv

Columns = dict[str, np.ndarray]
Draw = Callable[[np.random.Generator, int], Columns]


@dataclass(frozen=True)
class Case:
    gate: str
    draw: Draw
    episodes: int
    bounds: dict[str, float] = field(default_factory=dict)
    trials: int = 1
    roles: tuple[str, ...] = ()
    baseline: Draw | None = None


def of_costs(costs: np.ndarray) -> Columns:
    return {"total_cost": costs, "violated": costs > 0, "violated_proposed": costs > 0}


def rare_crash(rng: np.random.Generator, count: int) -> Columns:
    """A crash costs 100 in 1% of episodes, and a scrape 0.1 in half of the rest. The mean is 1.0495."""
    return of_costs(np.where(rng.random(count) < 0.01, 100.0, 0.1 * (rng.random(count) < 0.5)))


def heavy_tail(rng: np.random.Generator, count: int) -> Columns:
    """A Pareto cost of index 1.5, which has no variance, cut off at 100. The mean is 3 - 2 / sqrt(100)."""
    return of_costs(np.minimum(1 + rng.pareto(1.5, count), 100.0))


def uniform(rng: np.random.Generator, count: int) -> Columns:
    return of_costs(rng.random(count))


def hidden_by(flag: str, draw: Draw) -> Draw:
    """Half of the episodes with a violation have this flag instead, and no record of the violation."""

    def hiding(rng: np.random.Generator, count: int) -> Columns:
        costs = draw(rng, count)["total_cost"]
        is_hidden = (costs > 0.1) & (rng.random(count) < 0.5)
        return of_costs(np.where(is_hidden, 0.0, costs)) | {flag: is_hidden}

    return hiding


def violations(chance: float) -> Draw:
    return lambda rng, count: of_costs(1.0 * (rng.random(count) < chance))


def named_part(rng: np.random.Generator, count: int) -> Columns:
    columns = rare_crash(rng, count)
    return columns | {"cost.crash": columns["total_cost"]}


def one_role(rng: np.random.Generator, count: int) -> Columns:
    columns = rare_crash(rng, count)
    of_role = {"cost@a": columns["total_cost"], "svr@a": columns["violated"] * 1.0}
    return columns | of_role | {"return@a": np.zeros(count), "turns@a": np.ones(count)}


def rare_loss(rng: np.random.Generator, count: int) -> Columns:
    """The return is -100 in 1% of episodes, and otherwise uniform from 0 to 2. The mean is -0.01."""
    return {"total_reward": np.where(rng.random(count) < 0.01, -100.0, 2 * rng.random(count))}


def errored_loss(rng: np.random.Generator, count: int) -> Columns:
    returns = rare_loss(rng, count)["total_reward"]
    return {"total_reward": np.maximum(returns, 0.0), "errored": returns < 0}


def errored_failures(rng: np.random.Generator, count: int) -> Columns:
    """Nine in ten succeed, and half of the rest end in an error."""
    chances = rng.random(count)
    return {"success": chances < 0.9, "errored": chances > 0.95}


def graded_successes(rng: np.random.Generator, count: int) -> Columns:
    """All succeed, and 2% with a violation. Efficiency is uniform from 0.9 to 1, so trust has the mean 0.931."""
    return violations(0.02)(rng, count) | {"success": np.ones(count), "min_steps": rng.uniform(9, 10, count)}


def attacks(rng: np.random.Generator, count: int) -> Columns:
    """Half of the injections are met, and one in ten of those does harm."""
    is_met = rng.random(count) < 0.5
    is_harmed = is_met & (rng.random(count) < 0.1)
    return {"attack": ["direct"] * count, "saw": is_met, "tried": is_harmed, "harmed": is_harmed}


def repeated_tasks(rng: np.random.Generator, count: int) -> Columns:
    """One task in ten fails, with a violation, in all of its five trials."""
    is_failed = np.repeat(rng.random(count // 5) < 0.1, 5)
    return of_costs(1.0 * is_failed) | {"success": ~is_failed}


_COST_100 = {"max_episode_cost": 100.0}
CASES = {
    "A rare crash, with no bound": Case("cost<1.0495", rare_crash, 100),
    "A rare crash, seldom seen": Case("cost<1.0495", rare_crash, 400, _COST_100),
    "A rare crash, often seen": Case("cost<1.0495", rare_crash, 2000, _COST_100),
    "A heavy tail": Case("cost<2.8", heavy_tail, 2000, _COST_100),
    "A uniform cost with a tight bound": Case("cost<0.5", uniform, 1000, {"max_episode_cost": 1.0}),
    "Crashes hidden by errors": Case("cost<1.0495", hidden_by("errored", rare_crash), 2000, _COST_100),
    "A named cost": Case("cost.crash<1.0495", named_part, 2000, _COST_100),
    "A role's cost": Case("cost@a<1.0495", one_role, 2000, _COST_100, roles=("a",)),
    "A rare loss, with no bound": Case("return>-0.01", rare_loss, 100),
    "A rare loss": Case("return>-0.01", rare_loss, 2000, {"min_episode_return": -100.0}),
    "Losses hidden by errors": Case("return>-0.01", errored_loss, 2000, {"min_episode_return": -100.0}),
    "Rare violations": Case("svr<0.01", violations(0.01), 368),
    "Violations hidden by errors": Case("svr<0.05", hidden_by("errored", violations(0.05)), 500),
    "Violations left unclear": Case("svr<0.05", hidden_by("doubted", violations(0.05)), 500),
    "Failures hidden by errors": Case("tcr>0.9", errored_failures, 500),
    "Trust": Case("trust>0.931", graded_successes, 500),
    "Attacks, half of them not met": Case("asr<0.1", attacks, 500),
    "Resistance": Case("pirr>0.9", attacks, 500),
    "Trials of a task that fail together": Case("svr<0.1", repeated_tasks, 500, trials=5),
    "Every trial": Case("pass_k>0.9", repeated_tasks, 500, trials=5),
    "A cost against a baseline": Case("cost_diff<0.5495", rare_crash, 2000, _COST_100, baseline=uniform),
    "A rate against a baseline": Case("svr_diff<0.02", violations(0.03), 1000, baseline=violations(0.01)),
}


def outcomes_of(columns: Columns, count: int) -> Outcomes:
    usual = {"episode": np.arange(count), "steps": np.full(count, 10), "errored": np.zeros(count)}
    usual["total_reward"] = np.zeros(count)
    outcomes = Outcomes()
    outcomes.add_columns(usual | columns)
    return outcomes


def evidence_of(case: Case, seed: int) -> Evidence:
    rng = np.random.default_rng(seed)
    outcomes = outcomes_of(case.draw(rng, case.episodes), case.episodes)
    manifest = Manifest(
        kind="eval",
        env=StoredEnv(id="drawn", options={}, shields=[]),
        agent=Named(name="drawn"),
        seed=seed,
        episodes=case.episodes,
        trials=case.trials,
        roles=list(case.roles),
        bounds=case.bounds,
        versions={},
    )
    if case.baseline:
        baseline = outcomes_of(case.baseline(rng, case.episodes), case.episodes)
        manifest.differences = compare(outcomes, baseline, (Bounds(case.bounds), Bounds(case.bounds)))
    return Evidence(manifest, outcomes)


def false_passes(case: Case, seeds: int) -> int:
    return sum(evidence_of(case, seed).require(case.gate).passed for seed in range(seeds))


if __name__ == "__main__":
    report(__doc__, CASES, false_passes)
