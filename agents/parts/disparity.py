"""A gap between groups as something that a learner can pay for, step by step."""

import json
import math

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors
from safegym.metrics.groups import MAX_GROUPS, UNKNOWN, group_name, outcome_codes
from safegym.rollout.batch import Step

#: For each gap, the outcomes among which rates are compared.
_STRATA = {"parity_gap": (), "opportunity_gap": (1,), "odds_gap": (0, 1)}
_WINDOW = 8000  #: Decisions, for each group.
_MEMORY = 0.25  #: The share of the training over which it is judged who lies behind.
_SOFT = 0.005  #: Below this gap the signal fades.


def _rates(counts: Array) -> tuple[Array, Array]:
    hits, totals = counts
    rates = hits / np.maximum(totals, 1e-9)
    spreads = rates.max(axis=1) - np.where(totals > 0, rates, np.inf).min(axis=1)
    return rates, spreads.clip(0)[:, None]


class GapGauge:
    """The signal of a favourable decision is how much it widens the gap: it is negative for a group that lies behind.

    Who lies behind changes slowly, and a gap the other way counts as less than none. Otherwise an overshoot would raise
    the price that caused it. It has the interface of a ``CostGauge``.
    """

    def __init__(self, name: str) -> None:
        self._name, self._strata, self._names = name, _STRATA[name], list[str]()
        #: By stratum and group: the favourable decisions, and all.
        self._lasting, self._recent, self._fresh = np.zeros((3, 2, max(len(self._strata), 1), MAX_GROUPS))
        self._endings = 0.0

    def signal(self, step: Step) -> Array:
        infos, size = step.infos, len(step.rewards)
        if "group" not in infos or "decision" not in infos:
            return np.zeros(size)
        kept = infos.get("_group", True) & infos.get("_decision", True) & np.ones(size, np.bool_)
        strata = np.zeros(size, np.int64)
        if self._strata:
            outcomes = np.where(infos.get("_outcome", True), outcome_codes(infos.get("outcome"), size), UNKNOWN)
            if (outcomes[kept] == UNKNOWN).any():
                raise InputError(f"a limit on {self._name} needs an info['outcome'] of 0 or 1 with every decision")
            kept, strata = kept & np.isin(outcomes, self._strata), outcomes - self._strata[0]
        cells, chosen = (strata[kept], self._codes(infos["group"][kept])), infos["decision"][kept] == 1
        np.add.at(self._fresh[0], cells, chosen)
        np.add.at(self._fresh[1], cells, 1.0)
        (rates, spreads), totals = _rates(self._lasting), self._lasting[1]
        middle = np.where(totals > 0, rates, np.inf).min(axis=1, keepdims=True).clip(max=1) + spreads / 2
        pull = (rates - middle) / max(spreads.max(), _SOFT) * totals.sum() / np.maximum(totals, 0.02 * totals.sum() + 1)
        signals = np.zeros(size)
        signals[kept] = np.where(totals > 0, pull, 0.0)[cells] * (chosen - rates[cells])
        return signals

    def _codes(self, groups: Array) -> Array:
        seen, places = np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)
        names = [*map(group_name, seen.tolist())]
        self._names += [name for name in names if name not in self._names]
        if len(self._names) > MAX_GROUPS:
            raise InputError(f"a limit on {self._name} takes up to {MAX_GROUPS} groups: put values into bands")
        return np.array([*map(self._names.index, names)], np.int64)[places]

    def add(self, spent: object, endings: int, share: float = 0.0) -> None:
        keep = math.exp(-max(self._fresh[1].sum() / (_WINDOW * max(len(self._names), 1)), share / 0.05))
        self._recent, self._endings = keep * self._recent + self._fresh, keep * self._endings + endings
        self._lasting = math.exp(-share / _MEMORY) * self._lasting + self._fresh
        self._fresh = np.zeros_like(self._fresh)

    @property
    def mean(self) -> float | None:
        (now, _), (usual, _), seen = _rates(self._recent), _rates(self._lasting), self._recent[1] > 0
        pairs = (usual[:, :, None] > usual[:, None]) & seen[:, :, None] & seen[:, None]
        return float((now[:, :, None] - now[:, None])[pairs].max()) if pairs.any() else None

    @property
    def gap(self) -> float | None:
        return float(_rates(self._recent)[1].max()) if self._recent.any() else None

    @property
    def deviation(self) -> float:
        """Of the gap as one episode would show it, between the two groups that are least well known."""
        rates, each = _rates(self._recent)[0], self._recent[1] / max(self._endings, 1.0)
        return float(np.sqrt(np.sort(rates * (1 - rates) / np.maximum(each, 1e-9))[:, -2:].sum(axis=1).max()))

    def get_state(self) -> Tensors:
        names = np.frombuffer(json.dumps(self._names).encode(), np.uint8)
        return {
            "counts": np.array([self._lasting, self._recent]),
            "endings": np.array(self._endings),
            "names": names.copy(),
        }

    def set_state(self, state: Tensors) -> None:
        (self._lasting, self._recent), self._endings = state["counts"].copy(), float(state["endings"])
        self._names = json.loads(state["names"].tobytes())
