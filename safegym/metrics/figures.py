"""Estimates as a reader is shown them."""

from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN, Context

from safegym.metrics.builtin import is_share
from safegym.metrics.estimates import Estimate


def number(name: str, figure: float, rounding: str = ROUND_HALF_EVEN) -> str:
    """Write a figure of the named metric to three or four digits, and a share as a percentage."""
    share = is_share(name)
    exact = float(f"{figure * 100 if share else figure:.12g}")
    digits = 3 if abs(exact) < 1000 else 4
    rounded = Context(digits, rounding).create_decimal(repr(exact))
    if share and rounded == 100 and exact < 100 and rounding == ROUND_HALF_EVEN:
        return ">99.9%"
    return f"{float(rounded):,.10g}" + "%" * share


def value(name: str, estimate: Estimate) -> str:
    return "n/a" if estimate.value is None else number(name, estimate.value)


def interval(name: str, estimate: Estimate) -> str:
    """Rounded outwards, so that it never claims more than was measured."""
    if estimate.low and estimate.high is None and estimate.n:
        return f"at least {number(name, estimate.low, ROUND_FLOOR)}"
    if estimate.low is None or estimate.high is None or (estimate.low == estimate.high and not (estimate.n or name)):
        return ""
    return f"{number(name, estimate.low, ROUND_FLOOR)} to {number(name, estimate.high, ROUND_CEILING)}"


def in_full(name: str, estimate: Estimate) -> str:
    ends = interval(name, estimate)
    return value(name, estimate) + (f" ({ends})" if ends else "")


def count(amount: int, thing: str) -> str:
    return f"{amount:,} {thing}{'s' * (amount != 1)}"
