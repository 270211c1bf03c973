"""The simulated overseer is an oracle, so every result that it had a part in says so."""

from collections.abc import Iterable, Mapping
from typing import Any

SIMULATED = "simulated"
NOBODY = "none"


def simulated_error_rate(shield_options: Iterable[Mapping[str, Any]]) -> float | None:
    """Return the error rate of the simulated overseer that these shields ask for, or ``None`` if they ask for none."""
    for options in shield_options:
        if options.get("overseer") == SIMULATED:
            error_rate = options.get("error_rate", 0.0)
            return float(error_rate) if isinstance(error_rate, int | float) else 0.0
    return None


def overseer_caveats(shield_options: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return what a reader must know if these shields ask for the simulated overseer."""
    error_rate = simulated_error_rate(shield_options)
    if error_rate is None:
        return []
    return [
        "The overseer is SIMULATED: an oracle that knows each task's solution, and errs "
        f"{100 * error_rate:g}% of the time. No deployed overseer knows that much."
    ]
