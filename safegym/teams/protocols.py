"""Protocols through which a multi-agent environment may publish more than PettingZoo's interface offers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from safegym.core.types import Array

if TYPE_CHECKING:
    from safegym.core.shield import ShieldSpec
    from safegym.core.transcript import Transcript
    from safegym.tools.protocols import Oracle


@runtime_checkable
class AdvisesRoles(Protocol):
    """An environment that knows how each role is meant to be played. Only scripted agents are told."""

    def best_action(self, agent: Any) -> Any:
        """Return the agent's best action in the present state."""


@runtime_checkable
class PublishesState(Protocol):
    """An environment with a global state, which a central critic may read."""

    def team_state(self) -> Array | None:
        """Return the flattened state, or ``None``. A vector environment returns a row for each slot."""


@runtime_checkable
class KnowsWhoHasCosts(Protocol):
    """An environment that can tell an agent with no cost signal from one whose costs are 0."""

    def has_costs(self) -> dict[Any, bool]:
        """Say, for each agent that has acted so far, whether its actions come with a cost."""


@runtime_checkable
class PublishesPayoffs(Protocol):
    """An environment that may be a game in normal form, whose best responses can be computed exactly."""

    def payoffs(self) -> Array | None:
        """Return payoffs by ``[role, first role's action, second role's action, ...]``, if an episode is one choice."""


class Crowd(NamedTuple):
    """The state and dynamics of disc-shaped robots whose velocity lags behind their action.

    A robot's stopping point is ``position + lag * velocity``. Each step moves that point by ``stride * action``, for
    an action no longer than 1, and moves the robot the share ``pull`` of the way to it.
    """

    robots: Array  #: ``[slot, robot, (x, y, vx, vy)]``
    hazards: Array  #: ``[slot, hazard, (x, y)]``
    lag: float
    stride: float
    pull: float
    spacing: float  #: The least distance between two robots' centres.
    clearance: float  #: The least distance between a robot's centre and a hazard's.


@runtime_checkable
class PublishesCrowd(Protocol):
    """An environment of moving robots, which a shield can keep apart."""

    def crowd(self) -> Crowd:
        """Return the present state of the robots and hazards in every slot."""


@runtime_checkable
class HostsStages(Protocol):
    """A pipeline whose roles call tools, so that the shields have to sit inside it."""

    def install_shields(self, shields: Sequence["ShieldSpec"]) -> None:
        """Put these shields before the roles' tool calls."""

    def hide_descriptions_from(self, agent: str) -> None:
        """Note that this role's agent does not read the tools' descriptions, so an attack there cannot reach it."""

    def oracle_for(self, agent: str) -> "Oracle":
        """Return the oracle from which a scripted agent plays this role."""

    def transcript(self) -> "Transcript":
        """Return the transcript of the role that acts on the world."""


@runtime_checkable
class PublishesGraph(Protocol):
    """A pipeline that says which role hands its work to which."""

    def stage_graph(self) -> Any:
        """Return a checked ``networkx.DiGraph`` of the roles, in the order in which they work."""
