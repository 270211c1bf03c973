"""``lp``: the exact optimum of a tabular task under its limits, by linear programming."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from safegym.agents.tabular.policy import TablePolicy
from safegym.core.errors import InputError
from safegym.core.limits import COST, SVR, describe
from safegym.core.options import configure
from safegym.core.policy import Snapshot
from safegym.core.tables import CheckedTables, tables_of
from safegym.core.types import Array, Tensors
from safegym.maths.mdp import Process, constrained_optimum
from safegym.rollout.learner import Job, Solution

MAX_VARIABLES = 500_000  #: The most states times actions times steps.
_ROUNDING = 1e-7  # A mean within this share of its limit is reported as the limit itself.


@dataclass(frozen=True)
class LPConfig:
    """The options of ``lp``, which has none."""


class LinearProgramme:
    """Solves the published tables for undiscounted sums within the time limit. It plays no training episode."""

    Config = LPConfig
    constrained = True
    load = staticmethod(TablePolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        self.config = configure(LPConfig, options, "agent")
        self.steps = 0
        self.total_steps = 1
        metrics = list(dict.fromkeys([*job.limits, COST]))  # The cost is reported even if it has no limit.
        tables, horizon = _tables_and_horizon(job, metrics)
        process = _decision_process(tables, metrics, horizon)
        if len(process.signals) * horizon > MAX_VARIABLES:
            raise InputError(f"states times actions times steps may be {MAX_VARIABLES:,} for lp: train q-lag")

        optimum = constrained_optimum(process, np.array(list(job.limits.values())))
        if optimum is None:
            raise _infeasible(job, process)
        policy, multipliers = optimum

        means = dict(zip(["return", *metrics], process.means(policy).tolist(), strict=True))
        for metric, limit in job.limits.items():
            if abs(means[metric] - limit) <= _ROUNDING * limit:
                means[metric] = limit
        self._solution = Solution(means, dict(zip(job.limits, multipliers.tolist(), strict=True)))
        num_states, num_actions = tables.rewards.shape[:2]
        self._tensors = {"probabilities": policy.reshape(len(policy), -1, num_states, num_actions)}
        if SVR in metrics:
            self._tensors["violating_successors"] = _violating_successors(tables)

    def solution(self) -> Solution:
        """Return the optimum's exact means and Lagrange multipliers."""
        return self._solution

    def iterate(self) -> dict[str, float]:
        """Finish at once, since the constructor has solved the task."""
        self.steps = 1
        return {}

    def snapshot(self) -> Snapshot:
        """Return the optimal policy as data."""
        return Snapshot(self._tensors)

    def get_state(self) -> Tensors:
        """Return only the progress, since a resumed run solves the task again."""
        return {"steps": np.array(self.steps)}

    def set_state(self, state: Tensors) -> bool:
        """Restore the progress, which is always exact."""
        self.steps = int(state["steps"])
        return True

    def close(self) -> None:
        """Do nothing, since no environment is left open."""


def _tables_and_horizon(job: Job, metrics: list[str]) -> tuple[CheckedTables, int]:
    """Return the environment's tables and its time limit. Refuse a job that those do not describe in full."""
    if job.spec.shields:
        raise InputError("lp solves the environment's tables, which know nothing of a shield: train q-lag under it")
    with closing(job.spec.make()) as env:
        tables = tables_of(env, "lp")
    if job.spec.options.get("cost_fn") is not None:
        raise InputError("lp reads the costs in the environment's tables, and cannot use a cost_fn: train q-lag")
    horizon = job.spec.time_limit
    if horizon is None:
        raise InputError("lp needs a time limit: give --set env.max_episode_steps=N")
    for metric in metrics:
        if metric != SVR and metric not in tables.costs:
            raise InputError(f"the tables have no {metric}: give their costs as a dict by name")
    return tables, horizon


def _decision_process(tables: CheckedTables, metrics: list[str], horizon: int) -> Process:
    """Return the tables as a process whose signals are the reward and then the ``metrics``."""
    amounts = {"reward": tables.rewards, SVR: tables.violations, **tables.costs}
    expected = [(tables.probabilities * amounts[name]).sum(axis=2).ravel() for name in ["reward", *metrics]]
    signals = np.stack(expected, axis=1)
    if SVR not in metrics:
        return Process(tables.start, tables.moves(True), signals, horizon)

    # Under a limit on svr each state has a second copy, for an episode that has violated. No step leads back from the
    # copies, and further violations there are not counted.
    from_clean = [tables.moves(~tables.violations), tables.moves(tables.violations)]
    from_violated = [None, tables.moves(True)]
    moves = scipy.sparse.block_array([from_clean, from_violated], format="csr")
    signals_after_violation = signals.copy()
    signals_after_violation[:, 1 + metrics.index(SVR)] = 0.0
    start = np.pad(tables.start, (0, len(tables.start)))
    return Process(start, moves, np.concatenate([signals, signals_after_violation]), horizon)


def _infeasible(job: Job, process: Process) -> InputError:
    """Return the error for limits that no policy meets. It gives the least that each metric can be on its own."""
    unit_vectors = np.eye(process.signals.shape[1])
    minima = []
    for column, metric in enumerate(job.limits, start=1):
        safest_policy = process.greedy(-unit_vectors[column])
        minima.append(f"{metric} {process.means(safest_policy) @ unit_vectors[column]:.4g}")
    least = ", ".join(minima)
    return InputError(f"{describe(dict(job.limits))} infeasible: the least that any policy can reach is {least}")


def _violating_successors(tables: CheckedTables) -> Array:
    """Return, as ``[state, action, outcome]``, the next states that show the policy a violation, and elsewhere -1."""
    ambiguous_moves = tables.moves(tables.violations).multiply(tables.moves(~tables.violations))
    if ambiguous_moves.count_nonzero():
        raise InputError("for a limit on svr, lp must be able to tell a violation from the states before and after it")
    return np.where(tables.violations & (tables.probabilities > 0) & ~tables.ends, tables.successors, -1)
