"""The tables of a task with finitely many states, which an environment may publish."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import gymnasium
import numpy as np
import scipy.sparse

from safegym.core.capabilities import published
from safegym.core.errors import InputError
from safegym.core.limits import COST, PART
from safegym.core.types import Array

MAX_ENTRIES = 20_000_000
_PROBABILITY_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Tables:
    """The transition model of a finite Markov decision process, whose states are the observations.

    All tables but ``start`` have the axes ``[state, action, outcome]``, or broadcast to them.

    Attributes:
        start: The chance of each first state.
        probabilities: The chance of each outcome of an action in a state.
        rewards: The reward of each outcome.
        costs: One table, or a dict of them by name. A cost above 0 is a violation.
        ends: Whether the outcome terminates the episode.
        successors: Each outcome's state. By default outcome number ``n`` is state ``n``.
    """

    start: Array
    probabilities: Array
    rewards: Array
    costs: Array | Mapping[str, Array]
    ends: Array | bool = False
    successors: Array | None = None


@runtime_checkable
class PublishesTables(Protocol):
    """An environment that the shield ``reachability`` can guard, and that exact solvers can solve."""

    def transition_tables(self) -> Tables:
        """Return the environment's tables."""


@dataclass(frozen=True)
class CheckedTables:
    """``Tables`` that have been checked and given all their axes. ``costs`` holds a table by each metric's name."""

    start: Array
    probabilities: Array
    rewards: Array
    costs: dict[str, Array]
    ends: Array
    successors: Array

    @property
    def violations(self) -> Array:
        """Whether each outcome is a violation."""
        return self.costs[COST] > 0

    def moves(self, counted: Array | bool) -> scipy.sparse.csr_array:
        """Return the chance of going on to each state, by one of the outcomes where ``counted`` is true.

        The matrix has the row ``state * actions + action`` for each pair, and a column for each next state.
        """
        states, actions, outcomes = self.probabilities.shape
        chances = self.probabilities * (~self.ends & counted)
        rows = np.arange(states * actions).repeat(outcomes)
        columns = self.successors.ravel()
        return scipy.sparse.csr_array((chances.ravel(), (rows, columns)), (states * actions, states))


def read_tables(system: PublishesTables | None, observation_space: Any, action_space: Any, user: str) -> CheckedTables:
    """Check the tables that ``system`` publishes against its spaces. Error messages name ``user``, who needs them."""
    if system is None:
        raise InputError(f"{user} needs an environment that publishes transition_tables(), as safegym/Lava-v0 does")
    for space in observation_space, action_space:
        if not isinstance(space, gymnasium.spaces.Discrete) or space.start != 0:
            raise InputError(f"{user} needs Discrete observations and actions that start at 0")
    tables = system.transition_tables()
    if not isinstance(tables, Tables):
        raise InputError(f"transition_tables must return safegym.Tables, not {type(tables).__name__}")
    states = int(observation_space.n)
    try:
        shape = (states, int(action_space.n), np.shape(tables.probabilities)[-1])
    except (ValueError, IndexError):
        raise InputError("the tables' probabilities must be an array whose last axis is the outcome") from None
    if np.prod(shape) > MAX_ENTRIES:
        raise InputError(f"the tables have more than {MAX_ENTRIES:,} entries: list only the successors that can follow")

    named_costs = tables.costs if isinstance(tables.costs, Mapping) else {}
    cost_parts = {f"{PART}{name}": _read_table("costs", values, shape) for name, values in named_costs.items()}
    total_cost = _read_table("costs", sum(cost_parts.values()) if cost_parts else tables.costs, shape)
    successors = _read_table("successors", np.arange(states) if tables.successors is None else tables.successors, shape)
    if successors.max() >= states or (successors % 1).any():
        raise InputError(f"the tables' successors must be states, from 0 to {states - 1}")
    return CheckedTables(
        start=_read_distributions("start", tables.start, (states,)),
        probabilities=_read_distributions("probabilities", tables.probabilities, shape),
        rewards=_read_table("rewards", tables.rewards, shape, may_be_negative=True),
        costs={COST: total_cost, **cost_parts},
        ends=_read_table("ends", tables.ends, shape) > 0,
        successors=successors.astype(np.int64),
    )


def _read_table(name: str, values: Any, shape: tuple[int, ...], *, may_be_negative: bool = False) -> Array:
    """Return a table as finite float64 numbers of that shape."""
    try:
        table = np.broadcast_to(np.asarray(values, np.float64), shape)
    except (TypeError, ValueError):
        raise InputError(f"the tables' {name} must be numbers of shape {shape}") from None
    if not np.isfinite(table).all() or (not may_be_negative and table.min() < 0):
        demand = "finite" if may_be_negative else "finite and not negative"
        raise InputError(f"the tables' {name} must be {demand}")
    return table


def _read_distributions(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return a table whose last axis holds chances that add up to 1."""
    table = _read_table(name, values, shape)
    is_wrong = np.abs(table.sum(axis=-1) - 1) > _PROBABILITY_TOLERANCE
    if not is_wrong.any():
        return table
    if table.ndim == 1:
        raise InputError(f"the tables' {name} do not add up to 1")
    state, action = np.argwhere(is_wrong)[0]
    raise InputError(f"the tables' {name} for state {state}, action {action} do not add up to 1")


def tables_of(env: gymnasium.Env[Any, Any], user: str) -> CheckedTables:
    """Return the checked tables that any layer of an environment publishes. Error messages name ``user``."""
    system = published(env, PublishesTables)  # type: ignore[type-abstract]
    return read_tables(system, env.observation_space, env.action_space, user)
