"""What a differentially private learner says of its guarantee."""

from typing import Any, NamedTuple

from safegym.core.errors import InputError


class PrivacyClaim(NamedTuple):
    """The entries that a private learner adds to its ``facts``, and the sentences that it adds to its ``caveats``."""

    facts: dict[str, Any]
    caveats: list[str]


def privacy_claim(epsilon: float, delta: float, *, unit: str, units: int, seeded_noise: bool) -> PrivacyClaim:
    """State an ``(epsilon, delta)`` guarantee, and refuse a ``delta`` that is too large to mean anything.

    Args:
        epsilon: The epsilon that the whole training spends.
        delta: The delta at which it was computed.
        unit: What is protected, in words, such as "each logged episode".
        units: How many of those there are.
        seeded_noise: Whether the noise comes from the run's seed, in which case there is no guarantee.
    """
    if delta * units >= 1:
        raise InputError(f"a delta of {delta:g} would allow one in {units:,} to be published whole: lower it")
    if seeded_noise:
        return PrivacyClaim({}, ["It is NOT private: its noise comes from the run's seed."])
    caveat = (
        f"Its weights are differentially private for {unit}, at epsilon {epsilon:.4g} and delta {delta:g}. "
        "The environment is taken as public."
    )
    return PrivacyClaim({"epsilon": epsilon, "delta": delta}, [caveat])
