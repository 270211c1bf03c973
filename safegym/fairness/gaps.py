"""The metrics of group fairness."""

from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.estimates import Estimate, greatest, undefined
from safegym.core.options import finite_array
from safegym.core.people import FEWEST, GAPS, MAX_GROUPS, UNKNOWN, Tally, group_name, outcome_codes
from safegym.core.protocols import Array
from safegym.maths.intervals import TAIL
from safegym.maths.rates import rates

_BINS = 10


def binary(name: str, values: Any, missing: bool = False) -> Array:
    array = finite_array(name, values, 1, missing=missing)
    if not (np.isin(array, (0, 1)) | np.isnan(array)).all():
        raise InputError(f"each of {name} must be 0 or 1")
    return array


def coded(groups: Any, count: int) -> tuple[list[str], Array]:
    if np.shape(groups) != (count,):
        raise InputError(f"give one group for each of the {count:,} rows")
    names, codes = np.unique([group_name(one) for one in np.asarray(groups).tolist()], return_inverse=True)
    if len(names) > MAX_GROUPS:
        raise InputError(f"there may be {MAX_GROUPS} groups, not {len(names):,}: put values into bands")
    return names.tolist(), codes


def calibration(tally: Tally, scores: Array | None, tail: float = TAIL) -> list[Estimate]:
    """Each group's expected calibration error over ten equal bins. The ends come from every bin's own interval."""
    count = len(tally.names)
    if scores is None or not ((scores >= 0) & (scores <= 1)).all():
        return [undefined("there is no score" if scores is None else "not every score is a chance from 0 to 1")] * count
    if (tally.outcomes == UNKNOWN).any():
        return [undefined(str(tally.rates("base")))] * count
    cells = tally.groups.astype(np.int32) * _BINS + np.minimum(scores * _BINS, _BINS - 1).astype(np.int32)
    seen = rates(cells, count * _BINS, tally.outcomes == 1, None, tally.episodes)
    said = np.bincount(cells, scores, count * _BINS) / np.maximum(seen.totals, 1)
    low, high = np.nan_to_num(seen.ends(tail / np.count_nonzero(seen.totals)))
    errors = [
        np.abs(seen.values - said),
        np.maximum(low - said, said - high).clip(0),
        np.maximum(high - said, said - low),
    ]
    sums = (np.array([*errors, np.ones(len(said))]) * seen.totals).reshape(4, count, _BINS).sum(axis=2).T.tolist()
    few = undefined(f"a group has fewer than {tally.fewest} people")
    return [
        Estimate(one / n, least / n, most / n, int(n)) if n >= tally.fewest else few for one, least, most, n in sums
    ]


def measured(tally: Tally, scores: Array | None, tail: float = TAIL, partial: bool = False) -> dict[str, Estimate]:
    own = {name: tally.gap(name, tail, partial) for name in GAPS}
    errors = calibration(tally, scores, tail)
    errors = [one for one in errors if one.value is not None or not partial] or errors
    first = {"parity_gap": own["parity_gap"], "parity_ratio": tally.ratio(tail, partial)}
    return first | own | {"calibration_error": greatest(errors)}


def metrics(
    decisions: Any, groups: Any, outcomes: Any = None, *, scores: Any = None, episodes: Any = None, fewest: int = FEWEST
) -> dict[str, Estimate]:
    """Each gap is between the two groups that lie furthest apart. A decision of 1 is the favourable one."""
    chosen = binary("the decisions", decisions) == 1
    others = {"outcomes": outcomes, "scores": scores, "episodes": episodes}
    for name in (name for name, own in others.items() if own is not None and np.shape(own) != chosen.shape):
        raise InputError(f"give one of the {name} for each of the {len(chosen):,} decisions")
    known = outcome_codes(None if outcomes is None else binary("the outcomes", outcomes, missing=True), len(chosen))
    if episodes is not None and None in [*episodes]:
        raise InputError("each decision needs its episode")
    clusters = None if episodes is None else np.unique(episodes, return_inverse=True)[1]
    tally = Tally(*coded(groups, len(chosen)), chosen, known, clusters, None, max(fewest, 1))
    return measured(tally, None if scores is None else finite_array("the scores", scores, 1, missing=True))
