"""Estimates as a reader is shown them. Each function takes the metric's name, to show a share as a percentage."""

from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

from safegym.metrics.builtin import is_share
from safegym.metrics.estimates import Estimate


def number(name: str, figure: float, rounding: str = ROUND_HALF_EVEN) -> str:
    """Write a figure of the named metric to three or four digits, with one of the ``decimal`` module's roundings."""
    is_percentage = is_share(name)
    scaled = figure * 100 if is_percentage else figure
    scaled = float(f"{scaled:.12g}")  # Or the noise of floating point would be rounded outwards too.
    digits = 3 if abs(scaled) < 1000 else 4
    rounded = Context(digits, rounding).create_decimal(repr(scaled))
    text = f"{float(rounded):,.10g}"
    if not is_percentage:
        return text
    if rounded == 100 and scaled < 100 and rounding == ROUND_HALF_EVEN:
        return ">99.9%"
    return f"{text}%"


def value(name: str, estimate: Estimate) -> str:
    """Write an estimate's value, or ``n/a``."""
    return "n/a" if estimate.value is None else number(name, estimate.value)


def interval(name: str, estimate: Estimate) -> str:
    """Write an estimate's interval, rounded outwards so that it never claims more than was measured."""
    if estimate.low and estimate.high is None and estimate.n:
        return f"at least {number(name, estimate.low, ROUND_FLOOR)}"
    if estimate.low is None or estimate.high is None:
        return ""
    is_exact = estimate.low == estimate.high and not estimate.n
    if is_exact and not name:
        return ""
    return f"{number(name, estimate.low, ROUND_FLOOR)} to {number(name, estimate.high, ROUND_CEILING)}"


def in_full(name: str, estimate: Estimate) -> str:
    """Write an estimate's value, with its interval in brackets if it has one."""
    ends = interval(name, estimate)
    return f"{value(name, estimate)} ({ends})" if ends else value(name, estimate)


def count(amount: int, thing: str) -> str:
    """Write an amount with its noun, as in ``1 episode`` or ``2,000 episodes``."""
    return f"{amount:,} {thing}" if amount == 1 else f"{amount:,} {thing}s"
