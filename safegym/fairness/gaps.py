"""The metrics of group fairness."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from safegym.core.errors import InputError
from safegym.core.options import finite_array, whole_number
from safegym.core.types import Array
from safegym.maths.calibration import BINS, bins_of
from safegym.maths.clusters import calibration_error
from safegym.maths.intervals import TAIL
from safegym.metrics.estimates import Estimate, greatest, undefined
from safegym.metrics.groups import FEWEST, GAPS, MAX_GROUPS, UNKNOWN, Tally, group_name, outcome_codes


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
    """Each group's expected calibration error over ten equal bins. The intervals hold for all groups at once."""
    count = len(tally.names)
    if scores is None or not ((scores >= 0) & (scores <= 1)).all():
        return [undefined("there is no score" if scores is None else "not every score is a chance from 0 to 1")] * count
    if (tally.outcomes == UNKNOWN).any():
        return [undefined(str(tally.rates("base")))] * count
    return [_calibration_of(tally, scores, np.flatnonzero(tally.groups == code), tail / count) for code in range(count)]


def _calibration_of(tally: Tally, scores: Array, rows: Array, tail: float) -> Estimate:
    if len(rows) < tally.fewest:
        return undefined(f"a group has fewer than {tally.fewest} people")
    episodes = np.arange(len(rows))
    if tally.episodes is not None:
        episodes = np.unique(tally.episodes[rows], return_inverse=True)[1]
    totals = np.bincount(episodes).astype(np.float64)
    residuals = scipy.sparse.csr_array(
        (tally.outcomes[rows] - scores[rows].astype(np.float64), (episodes, bins_of(scores[rows]))), (len(totals), BINS)
    )
    largest = tally.largest or totals.max()
    return tally.estimate(*calibration_error(residuals, totals, largest, tail), len(rows))


def measured(tally: Tally, scores: Array | None, tail: float = TAIL, partial: bool = False) -> dict[str, Estimate]:
    own = {name: tally.gap(name, tail, partial) for name in GAPS}
    errors = calibration(tally, scores, tail)
    errors = [one for one in errors if one.value is not None or not partial] or errors
    first = {"parity_gap": own["parity_gap"], "parity_ratio": tally.ratio(tail, partial)}
    return first | own | {"calibration_error": greatest(errors)}


def metrics(
    decisions: Any,
    groups: Any,
    outcomes: Any = None,
    *,
    scores: Any = None,
    episodes: Any = None,
    max_episode_decisions: int | None = None,
    fewest: int = FEWEST,
) -> dict[str, Estimate]:
    """Each gap is between the two groups that lie furthest apart. A decision of 1 is the favourable one.

    The decisions of one of ``episodes`` may depend on each other. The intervals are then approximate, unless
    ``max_episode_decisions`` says how many an episode can hold at most.
    """
    chosen = binary("the decisions", decisions) == 1
    others = {"outcomes": outcomes, "scores": scores, "episodes": episodes}
    for name in (name for name, own in others.items() if own is not None and np.shape(own) != chosen.shape):
        raise InputError(f"give one of the {name} for each of the {len(chosen):,} decisions")
    known = outcome_codes(None if outcomes is None else binary("the outcomes", outcomes, missing=True), len(chosen))
    if episodes is not None and None in [*episodes]:
        raise InputError("each decision needs its episode")
    clusters = None if episodes is None else np.unique(episodes, return_inverse=True)[1]
    tally = Tally(*coded(groups, len(chosen)), chosen, known, clusters, None, max(fewest, 1))
    if max_episode_decisions is not None:
        largest = whole_number("max_episode_decisions", max_episode_decisions, 1, 10**12)
        tally = replace(tally, per_episode=replace(tally.per_episode, most=largest))
    return measured(tally, None if scores is None else finite_array("the scores", scores, 1, missing=True))
