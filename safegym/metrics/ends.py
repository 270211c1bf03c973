"""Estimates that say what their ends are worth. Evaluators and toolkits build intervals by these and by means alone."""

from dataclasses import replace

from safegym.metrics.estimates import Estimate, Spread

#: What an end lacks if it rests on large samples or on resampling, and no setting would make it certain.
ONLY_APPROXIMATE = "its interval is only approximate, so it describes and passes no gate"
_ONLY_SEARCHED = "a stronger attack or search may find more, so gate on the evaluator's findings"


def proven(value: float, low: float | None, high: float | None, n: int) -> Estimate:
    """Return an estimate each of whose ends is wrong with a chance of at most 2.5%, however few the samples."""
    return Estimate(float(value), _optional(low), _optional(high), int(n))


def approximate(value: float, low: float, high: float, n: int, needs: str = ONLY_APPROXIMATE) -> Estimate:
    """Return an estimate whose ends pass no gate and clear nothing."""
    return unproven(proven(value, low, high, n), needs)


def unproven(estimate: Estimate, needs: str = ONLY_APPROXIMATE, *, low: bool = True, high: bool = True) -> Estimate:
    """Mark ends of an estimate as not certain, so that they pass no gate.

    Args:
        estimate: The estimate. One that has no value is returned as it is.
        needs: What would make those ends certain.
        low: Whether to mark the lower end.
        high: Whether to mark the upper end.
    """
    if estimate.value is None:
        return estimate
    return replace(
        estimate,
        low_needs=needs if low else estimate.low_needs,
        high_needs=needs if high else estimate.high_needs,
    )


def at_least(estimate: Estimate) -> Estimate:
    """Mark what an attack or a search reached, where a better one might reach a higher figure."""
    return unproven(estimate, _ONLY_SEARCHED, low=False)


def at_most(estimate: Estimate) -> Estimate:
    """Mark what an attack or a search reached, where a better one might reach a lower figure."""
    return unproven(estimate, _ONLY_SEARCHED, high=False)


def rescaled(estimate: Estimate, origin: float, unit: float) -> Estimate:
    """Return the estimate of ``(mean - origin) / unit``, for a unit above 0.

    The two may be measured on the same episodes: an end that bounds the mean then bounds that share of what was
    measured.
    """

    def scaled(number: float | None) -> float | None:
        return None if number is None else float((number - origin) / unit)

    spread = estimate.spread
    if spread is not None:
        spread = Spread(float(spread.deviation / unit), scaled(spread.least), scaled(spread.most))
    return replace(
        estimate, value=scaled(estimate.value), low=scaled(estimate.low), high=scaled(estimate.high), spread=spread
    )


def _optional(number: float | None) -> float | None:
    return None if number is None else float(number)
