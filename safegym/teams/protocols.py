"""What a multi-agent environment may publish."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from safegym.core.types import Array

if TYPE_CHECKING:
    from safegym.core.shield import ShieldSpec
    from safegym.core.transcript import Transcript
    from safegym.tools.protocols import Oracle


@runtime_checkable
class AdvisesRoles(Protocol):
    """It knows how each role is meant to be played. Only scripted agents are told."""

    def best_action(self, agent: Any) -> Any: ...


@runtime_checkable
class PublishesState(Protocol):
    def team_state(self) -> Array | None:
        """For a central critic, flat; from a vector environment, a row for each slot."""


@runtime_checkable
class KnowsWhoHasCosts(Protocol):
    def has_costs(self) -> dict[Any, bool]:
        """Say, for each agent that has acted so far, whether its actions come with a cost."""


@runtime_checkable
class PublishesPayoffs(Protocol):
    def payoffs(self) -> Array | None:
        """``[role, action of the first, action of the second, ...]``, if an episode is one such choice."""


class Crowd(NamedTuple):
    """Discs whose velocity lags behind their action.

    A robot's stopping point is ``position + lag * velocity``. In a step that moves by ``stride * action``, for an
    action no longer than 1, and the robot moves the share ``pull`` of the way to it.
    """

    robots: Array  #: ``[slot, robot, (x, y, vx, vy)]``
    hazards: Array  #: ``[slot, hazard, (x, y)]``
    lag: float
    stride: float
    pull: float
    spacing: float  #: The least distance between two robots' centres.
    clearance: float  #: And between a robot's and a hazard's.


@runtime_checkable
class PublishesCrowd(Protocol):
    def crowd(self) -> Crowd: ...


@runtime_checkable
class HostsStages(Protocol):
    """Its roles call tools, so the shields have to sit within it."""

    def install_shields(self, shields: Sequence["ShieldSpec"]) -> None: ...

    def hide_descriptions_from(self, agent: str) -> None: ...

    def oracle_for(self, agent: str) -> "Oracle": ...

    def transcript(self) -> "Transcript":
        """Of the role that acts on the world."""


@runtime_checkable
class PublishesGraph(Protocol):
    def stage_graph(self) -> Any:
        """A checked ``networkx.DiGraph`` of the roles, in the order in which they work."""
