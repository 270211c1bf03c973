"""What a private learner says of its guarantee."""

from typing import Any

from safegym.core.errors import InputError


def claim(config: Any, epsilon: float, unit: str, count: int) -> tuple[dict[str, Any], list[str]]:
    """A private learner's facts and caveats, for ``count`` such units."""
    if config.delta * count >= 1:
        raise InputError(f"a delta of {config.delta:g} would allow one in {count:,} to be published whole: lower it")
    if config.seeded_noise:
        return {}, ["It is NOT private: its noise comes from the run's seed."]
    said = f"Its weights are differentially private for {unit}, at epsilon {epsilon:.4g} and delta {config.delta:g}."
    return {"epsilon": epsilon, "delta": config.delta}, [f"{said} The environment is taken as public."]
