"""The three things that evidence can say of a claim."""

from collections.abc import Iterable
from enum import StrEnum

#: The exit status of a command whose gate, check or proof has not passed, or whose limit is shown to be exceeded.
NOT_MET = 1
#: That of a command whose work, or a part of it, has failed.
FAILED = 3


class Standing(StrEnum):
    """The members go from the best to the worst."""

    HOLDS = "shown_to_hold"
    NOT_SHOWN = "not_shown"
    FAILS = "shown_to_fail"

    @property
    def words(self) -> str:
        return self.value.replace("_", " ")


def worst(standings: Iterable[Standing]) -> Standing:
    """Return the standing of all the claims together. With no claim, nothing is shown."""
    return max(standings, key=list(Standing).index, default=Standing.NOT_SHOWN)
