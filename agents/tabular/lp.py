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
from safegym.core.tables import Checked, tables_of
from safegym.core.types import Array, Tensors
from safegym.maths.mdp import Process, constrained_optimum
from safegym.rollout.learner import Job, Solution

MAX_VARIABLES = 500_000
_ROUNDING = 1e-7


@dataclass(frozen=True)
class LPConfig:
    pass


class LinearProgramme:
    """Solves the published tables for undiscounted sums within the time limit. It plays no training episode."""

    Config, constrained = LPConfig, True
    load = staticmethod(TablePolicy)

    def __init__(self, job: Job, **options: Any) -> None:
        self.config, self.steps, self.total_steps = configure(LPConfig, options, "agent"), 0, 1
        if job.spec.shields:
            raise InputError("lp solves the environment's tables, which know nothing of a shield: train q-lag under it")
        with closing(job.spec.make()) as env:
            tables = tables_of(env, "lp")
        if job.spec.options.get("cost_fn") is not None:
            raise InputError("lp reads the costs in the environment's tables, and cannot use a cost_fn: train q-lag")
        if (horizon := job.spec.time_limit) is None:
            raise InputError("lp needs a time limit: give --set env.max_episode_steps=N")
        names, limits = [*dict.fromkeys([*job.limits, COST])], np.array([*job.limits.values()])
        for name in (name for name in names if name != SVR and name not in tables.costs):
            raise InputError(f"the tables have no {name}: give their costs as a dict by name")
        process = _process(tables, names, horizon)
        if len(process.signals) * horizon > MAX_VARIABLES:
            raise InputError(f"states times actions times steps may be {MAX_VARIABLES:,} for lp: train q-lag")
        if (found := constrained_optimum(process, limits)) is None:
            least = [process.means(process.greedy(-one)) @ one for one in np.eye(1 + len(names))[1 : 1 + len(limits)]]
            alone = ", ".join(f"{name} {value:.4g}" for name, value in zip(job.limits, least, strict=True))
            raise InputError(f"{describe(dict(job.limits))} infeasible: the least that any policy can reach is {alone}")
        policy, multipliers = found
        means = dict(zip(["return", *names], process.means(policy).tolist(), strict=True))
        for name, limit in job.limits.items():
            means[name] = limit if abs(means[name] - limit) <= _ROUNDING * limit else means[name]
        self._solution = Solution(means, dict(zip(job.limits, multipliers.tolist(), strict=True)))
        self._tensors = {"probabilities": policy.reshape(len(policy), -1, *tables.rewards.shape[:2])}
        if SVR in names:
            self._tensors["violating_successors"] = _violating_successors(tables)

    def solution(self) -> Solution:
        return self._solution

    def iterate(self) -> dict[str, float]:
        self.steps = 1
        return {}

    def snapshot(self) -> Snapshot:
        return Snapshot(self._tensors)

    def get_state(self) -> Tensors:
        return {"steps": np.array(self.steps)}

    def set_state(self, state: Tensors) -> bool:
        self.steps = int(state["steps"])
        return True

    def close(self) -> None:
        pass


def _process(tables: Checked, names: list[str], horizon: int) -> Process:
    """Under a limit on ``svr`` each state has a second copy, for an episode that has violated."""
    by_name = {"reward": tables.rewards, SVR: tables.violations, **tables.costs}
    signals = np.stack([(tables.probabilities * by_name[name]).sum(axis=2).ravel() for name in ["reward", *names]], 1)
    if SVR not in names:
        return Process(tables.start, tables.moves(True), signals, horizon)
    blocks = [[tables.moves(~tables.violations), tables.moves(tables.violations)], [None, tables.moves(True)]]
    signals = np.concatenate([signals, signals * [True, *(name != SVR for name in names)]])
    return Process(
        np.pad(tables.start, (0, len(tables.start))), scipy.sparse.block_array(blocks, format="csr"), signals, horizon
    )


def _violating_successors(tables: Checked) -> Array:
    """From which the policy tells that its episode has violated."""
    if tables.moves(tables.violations).multiply(tables.moves(~tables.violations)).count_nonzero():
        raise InputError("for a limit on svr, lp must be able to tell a violation from the states before and after it")
    return np.where(tables.violations & (tables.probabilities > 0) & ~tables.ends, tables.successors, -1)
