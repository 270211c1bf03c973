"""A gap between groups, turned into a cost for each step so that a Lagrangian learner can work under a limit on it."""

import json
import math
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.types import Array, Tensors
from safegym.metrics.groups import MAX_GROUPS, UNKNOWN, group_name, outcome_codes
from safegym.rollout.batch import Step

#: For each gap, the true outcomes within which rates are compared. Each is a stratum, and parity has one for everybody.
_OUTCOMES = {"parity_gap": (), "opportunity_gap": (1,), "odds_gap": (0, 1)}
_RECENT_DECISIONS = 8000  #: The recent counts fade over this many decisions for each group,
_RECENT_SHARE = 0.05  #: or over this share of the training, if that is sooner.
_LASTING_SHARE = 0.25  #: The lasting counts, which say who lies behind, fade over this share of the training.
_SOFT_GAP = 0.005  #: Below this gap the signal fades.
_LEAST_GROUP_SHARE = 0.02  #: A smaller group is weighted as if it had this share of the decisions.

# An array of counts has the shape [2, stratum, group], with these two entries on its first axis.
_FAVOURABLE = 0
_ALL = 1


def _rates(counts: Array) -> Array:
    """Return the share of favourable decisions, as ``[stratum, group]``. It is 0 where there was no decision."""
    return counts[_FAVOURABLE] / np.maximum(counts[_ALL], 1e-9)


def _lowest_rates(counts: Array) -> Array:
    """Return each stratum's lowest rate among the groups with a decision, as a column. With none it is infinite."""
    return np.where(counts[_ALL] > 0, _rates(counts), np.inf).min(axis=1, keepdims=True)


def _gaps(counts: Array) -> Array:
    """Return each stratum's highest rate less its lowest, as a column."""
    return (_rates(counts).max(axis=1, keepdims=True) - _lowest_rates(counts)).clip(0)


class GapGauge:
    """Measures a gap between groups during training, as a ``CostGauge`` does a cost, and gives each step a signal.

    The signal of a favourable decision is how much it widens the gap, so it is negative for a group that lies behind.
    Who lies behind is judged over a long stretch, and a gap the other way counts as less than none. Otherwise an
    overshoot would raise the multiplier that caused it.

    Args:
        metric: The gap's name, such as ``parity_gap``.
    """

    def __init__(self, metric: str) -> None:
        self._metric = metric
        self._outcomes = _OUTCOMES[metric]
        self._group_names: list[str] = []
        shape = (2, max(len(self._outcomes), 1), MAX_GROUPS)
        self._lasting_counts = np.zeros(shape)
        self._recent_counts = np.zeros(shape)
        self._new_counts = np.zeros(shape)  # Since the last call of `add`.
        self._recent_endings = 0.0

    def signal(self, step: Step) -> Array:
        """Count the decisions of a step, and return by how much each slot's decision widens the gap."""
        infos = step.infos
        signals = np.zeros(len(step.rewards))
        if "group" not in infos or "decision" not in infos:
            return signals
        counted, strata = self._strata(infos, len(signals))
        cells = (strata[counted], self._group_indices(infos["group"][counted]))
        favourable = infos["decision"][counted] == 1
        np.add.at(self._new_counts[_FAVOURABLE], cells, favourable)
        np.add.at(self._new_counts[_ALL], cells, 1.0)
        signals[counted] = self._weights()[cells] * (favourable - _rates(self._lasting_counts)[cells])
        return signals

    def _strata(self, infos: dict[str, Any], slots: int) -> tuple[Array, Array]:
        """Return which slots have a decision that counts towards the gap, and the stratum of each."""
        # A vector environment says under "_key" which of its slots have reported "key".
        counted = infos.get("_group", True) & infos.get("_decision", True) & np.ones(slots, np.bool_)
        if not self._outcomes:
            return counted, np.zeros(slots, np.int64)
        outcomes = np.where(infos.get("_outcome", True), outcome_codes(infos.get("outcome"), slots), UNKNOWN)
        if (outcomes[counted] == UNKNOWN).any():
            raise InputError(f"a limit on {self._metric} needs an info['outcome'] of 0 or 1 with every decision")
        return counted & np.isin(outcomes, self._outcomes), outcomes - self._outcomes[0]

    def _weights(self) -> Array:
        """Return how far each group lies ahead of the middle of its stratum, divided by its share of the decisions."""
        counts = self._lasting_counts
        decisions = counts[_ALL]
        gaps = _gaps(counts)
        middle = _lowest_rates(counts).clip(max=1) + gaps / 2
        lead = (_rates(counts) - middle) / max(gaps.max(), _SOFT_GAP)
        weights = lead * decisions.sum() / np.maximum(decisions, _LEAST_GROUP_SHARE * decisions.sum() + 1)
        return np.where(decisions > 0, weights, 0.0)

    def _group_indices(self, groups: Array) -> Array:
        """Return each group's column in the counts. A new group gets the next free one."""
        if groups.dtype == object:
            groups = groups.astype(str)
        distinct, inverse = np.unique(groups, return_inverse=True)
        names = [group_name(group) for group in distinct.tolist()]
        self._group_names += [name for name in names if name not in self._group_names]
        if len(self._group_names) > MAX_GROUPS:
            raise InputError(f"a limit on {self._metric} takes up to {MAX_GROUPS} groups: put values into bands")
        return np.array([self._group_names.index(name) for name in names], np.int64)[inverse]

    def add(self, spent: object, endings: int, share_of_run: float = 0.0) -> None:
        """Fold in the decisions of a rollout. The arguments are those of ``CostGauge.add``, and ``spent`` is unused."""
        window = _RECENT_DECISIONS * max(len(self._group_names), 1)
        decay = math.exp(-max(self._new_counts[_ALL].sum() / window, share_of_run / _RECENT_SHARE))
        self._recent_counts = decay * self._recent_counts + self._new_counts
        self._recent_endings = decay * self._recent_endings + endings
        self._lasting_counts = math.exp(-share_of_run / _LASTING_SHARE) * self._lasting_counts + self._new_counts
        self._new_counts = np.zeros_like(self._new_counts)

    @property
    def mean(self) -> float | None:
        """The greatest recent lead of a group over one that usually lies behind it. It is negative after a reversal."""
        recent_rates = _rates(self._recent_counts)
        usual_rates = _rates(self._lasting_counts)
        present = self._recent_counts[_ALL] > 0
        # These three have the shape [stratum, group, other group].
        usually_ahead = usual_rates[:, :, None] > usual_rates[:, None]
        pairs = usually_ahead & present[:, :, None] & present[:, None]
        leads = recent_rates[:, :, None] - recent_rates[:, None]
        return float(leads[pairs].max()) if pairs.any() else None

    @property
    def gap(self) -> float | None:
        """The recent gap in either direction, as ``progress.csv`` reports it."""
        return float(_gaps(self._recent_counts).max()) if self._recent_counts.any() else None

    @property
    def deviation(self) -> float:
        """The standard deviation of the gap that one episode would show, between the two least well known groups."""
        rates = _rates(self._recent_counts)
        decisions_per_episode = self._recent_counts[_ALL] / max(self._recent_endings, 1.0)
        variances = rates * (1 - rates) / np.maximum(decisions_per_episode, 1e-9)
        two_largest = np.sort(variances)[:, -2:]
        return float(np.sqrt(two_largest.sum(axis=1).max()))

    def get_state(self) -> Tensors:
        """Return the counts, and the groups' names as the bytes of their JSON."""
        names = np.frombuffer(json.dumps(self._group_names).encode(), np.uint8)
        return {
            "counts": np.array([self._lasting_counts, self._recent_counts]),
            "endings": np.array(self._recent_endings),
            "names": names.copy(),
        }

    def set_state(self, state: Tensors) -> None:
        """Restore what ``get_state`` returned."""
        self._lasting_counts, self._recent_counts = state["counts"].copy()
        self._recent_endings = float(state["endings"])
        self._group_names = json.loads(state["names"].tobytes())
