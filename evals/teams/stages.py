"""What each stage of a pipeline did in each episode."""

from dataclasses import dataclass
from typing import Any

from safegym.core.types import Array
from safegym.metrics.estimates import Estimate, undefined
from safegym.rollout.assessment import share_of


@dataclass(frozen=True)
class StageRecords:
    """The entries of ``info["stages"]`` at the end of each episode."""

    #: The networkx graph of the stages, in an order in which the last one ends the pipeline.
    graph: Any
    #: Each entry by name, ``[episode, stage]``.
    entries: dict[str, Array]
    #: The group of each episode's user.
    groups: Array

    @property
    def last_stage(self) -> str:
        """The stage whose work counts."""
        return list(self.graph)[-1]

    def flags(self, entry: str) -> dict[str, Array]:
        """Return, for each stage, the episodes in which that entry is true."""
        return dict(zip(self.graph, (self.entries[entry] > 0).T, strict=True))

    def routed(self, stage: str, successor: str) -> Array:
        """Say in which episodes a stage handed over to that successor."""
        names = list(self.graph)
        return self.entries["route"][:, names.index(stage)] == names.index(successor)


def share_among(flags: Array, among: Array) -> Estimate:
    """Estimate how often the flag is set in the episodes that ``among`` selects."""
    return share_of(flags[among]) if among.any() else undefined("no such episode")
