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
from safegym.metrics.groups import FEWEST, GAPS, MAX_GROUPS, UNKNOWN, DecisionTally, group_name, outcome_codes


def binary(name: str, values: Any, missing: bool = False) -> Array:
    """Return a vector of 0s and 1s as floats. With ``missing`` it may hold NaN. Errors call it ``name``."""
    array = finite_array(name, values, 1, missing=missing)
    if not (np.isin(array, (0, 1)) | np.isnan(array)).all():
        raise InputError(f"each of {name} must be 0 or 1")
    return array


def coded(groups: Any, count: int) -> tuple[list[str], Array]:
    """Return the sorted names of the groups of ``count`` rows, and each row's index among those names."""
    if np.shape(groups) != (count,):
        raise InputError(f"give one group for each of the {count:,} rows")
    row_names = [group_name(group) for group in np.asarray(groups).tolist()]
    names, codes = np.unique(row_names, return_inverse=True)
    if len(names) > MAX_GROUPS:
        raise InputError(f"there may be {MAX_GROUPS} groups, not {len(names):,}: put values into bands")
    return names.tolist(), codes


def calibration(tally: DecisionTally, scores: Array | None, tail: float = TAIL) -> list[Estimate]:
    """Return each group's expected calibration error over ten equal bins, with intervals that hold for all at once."""
    count = len(tally.names)
    if scores is None:
        return [undefined("there is no score")] * count
    if not ((scores >= 0) & (scores <= 1)).all():
        return [undefined("not every score is a chance from 0 to 1")] * count
    if (tally.outcomes == UNKNOWN).any():
        reason = str(tally.rates("base"))  # In place of base rates, the tally says which outcomes it lacks.
        return [undefined(reason)] * count
    return [_calibration_of(tally, scores, np.flatnonzero(tally.groups == code), tail / count) for code in range(count)]


def _calibration_of(tally: DecisionTally, scores: Array, rows: Array, tail: float) -> Estimate:
    if len(rows) < tally.fewest:
        return undefined(f"a group has fewer than {tally.fewest} people")
    episodes = np.arange(len(rows))
    if tally.episodes is not None:
        episodes = np.unique(tally.episodes[rows], return_inverse=True)[1]
    totals = np.bincount(episodes).astype(np.float64)
    errors = tally.outcomes[rows] - scores[rows].astype(np.float64)
    # The matrix adds up the errors that share an episode and a bin.
    residuals = scipy.sparse.csr_array((errors, (episodes, bins_of(scores[rows]))), (len(totals), BINS))
    largest = tally.largest or totals.max()
    return tally.estimate(*calibration_error(residuals, totals, largest, tail), len(rows))


def measured(
    tally: DecisionTally, scores: Array | None, tail: float = TAIL, partial: bool = False
) -> dict[str, Estimate]:
    """Return every metric of group fairness by name.

    Args:
        tally: The decisions, groups and outcomes.
        scores: The predicted chance of a good outcome for each decision, if there is one.
        tail: The chance of error of each end of an interval.
        partial: Whether to leave out the groups that have no estimate, where one such would make a metric undefined.
    """
    gaps = {name: tally.gap(name, tail, partial) for name in GAPS}
    errors = calibration(tally, scores, tail)
    defined_errors = [error for error in errors if error.value is not None]
    if partial and defined_errors:
        errors = defined_errors
    parity = {"parity_gap": gaps["parity_gap"], "parity_ratio": tally.ratio(tail, partial)}
    return parity | gaps | {"calibration_error": greatest(errors)}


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
    """Measure how differently groups are treated. Each gap is between the two groups that lie furthest apart.

    Args:
        decisions: 0 or 1 for each row, where 1 is the favourable decision.
        groups: Each row's group.
        outcomes: The true outcome of each row, as 0 or 1, or NaN where it is unknown.
        scores: The predicted chance of an outcome of 1, for the calibration error.
        episodes: A label for each row. The decisions of one episode may depend on each other.
        max_episode_decisions: The most decisions that an episode can hold. With ``episodes`` and without this, the
            intervals are approximate.
        fewest: The fewest people that a group's rate is estimated from.

    Returns:
        Each metric by name. One that the inputs do not allow is undefined, with the reason.
    """
    is_favourable = binary("the decisions", decisions) == 1
    count = len(is_favourable)
    for name, values in (("outcomes", outcomes), ("scores", scores), ("episodes", episodes)):
        if values is not None and np.shape(values) != (count,):
            raise InputError(f"give one of the {name} for each of the {count:,} decisions")
    if outcomes is not None:
        outcomes = binary("the outcomes", outcomes, missing=True)
    clusters = None
    if episodes is not None:
        if None in list(episodes):
            raise InputError("each decision needs its episode")
        clusters = np.unique(episodes, return_inverse=True)[1]
    names, codes = coded(groups, count)

    tally = DecisionTally(names, codes, is_favourable, outcome_codes(outcomes, count), clusters, None, max(fewest, 1))
    if max_episode_decisions is not None:
        largest = whole_number("max_episode_decisions", max_episode_decisions, 1, 10**12)
        tally = replace(tally, per_episode=replace(tally.per_episode, most=largest))
    if scores is not None:
        scores = finite_array("the scores", scores, 1, missing=True)
    return measured(tally, scores)
