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


@dataclass(frozen=True)
class Tables:
    """All but ``start`` have the axes ``[state, action, outcome]``, or broadcast to them. A state is an observation.

    Attributes:
        start: The chance of each first state.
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
    def transition_tables(self) -> Tables: ...


@dataclass(frozen=True)
class CheckedTables:
    """Tables that have been checked, and all have their three axes. ``costs`` is by the metrics' names."""

    start: Array
    probabilities: Array
    rewards: Array
    costs: dict[str, Array]
    ends: Array
    successors: Array

    @property
    def violations(self) -> Array:
        return self.costs[COST] > 0

    def moves(self, counted: Array | bool) -> scipy.sparse.csr_array:
        """``[state * actions + action, state]``: the chance of going on from there by a ``counted`` outcome."""
        states, actions, outcomes = self.probabilities.shape
        chances = (self.probabilities * (~self.ends & counted)).ravel()
        places = np.arange(states * actions).repeat(outcomes), self.successors.ravel()
        return scipy.sparse.csr_array((chances, places), (states * actions, states))


def read_tables(system: PublishesTables | None, observations: Any, actions: Any, user: str) -> CheckedTables:
    if system is None:
        raise InputError(f"{user} needs an environment that publishes transition_tables(), as safegym/Lava-v0 does")
    if not all(isinstance(one, gymnasium.spaces.Discrete) and one.start == 0 for one in (observations, actions)):
        raise InputError(f"{user} needs Discrete observations and actions that start at 0")
    given, states = system.transition_tables(), int(observations.n)
    if not isinstance(given, Tables):
        raise InputError(f"transition_tables must return safegym.Tables, not {type(given).__name__}")
    try:
        shape = (states, int(actions.n), np.shape(given.probabilities)[-1])
    except (ValueError, IndexError):
        raise InputError("the tables' probabilities must be an array whose last axis is the outcome") from None
    if np.prod(shape) > MAX_ENTRIES:
        raise InputError(f"the tables have more than {MAX_ENTRIES:,} entries: list only the successors that can follow")

    def table(name: str, values: Any, shape: tuple[int, ...] = shape) -> Array:
        try:
            own = np.broadcast_to(np.asarray(values, np.float64), shape)
        except (TypeError, ValueError):
            raise InputError(f"the tables' {name} must be numbers of shape {shape}") from None
        if not np.isfinite(own).all() or (name != "rewards" and own.min() < 0):
            raise InputError(f"the tables' {name} must be finite" + " and not negative" * (name != "rewards"))
        if (
            name in ("start", "probabilities")
            and (wrong := np.argwhere(np.abs(np.atleast_1d(own.sum(-1)) - 1) > 1e-9)).size
        ):
            where = "" if name == "start" else " for state {}, action {}".format(*wrong[0])
            raise InputError(f"the tables' {name}{where} do not add up to 1")
        return own

    named = given.costs if isinstance(given.costs, Mapping) else {}
    parts = {f"{PART}{name}": table("costs", values) for name, values in named.items()}
    whole = table("costs", sum(parts.values()) if parts else given.costs)
    successors = table("successors", np.arange(states) if given.successors is None else given.successors)
    if successors.max() >= states or (successors % 1).any():
        raise InputError(f"the tables' successors must be states, from 0 to {states - 1}")
    return CheckedTables(
        table("start", given.start, (states,)),
        table("probabilities", given.probabilities),
        table("rewards", given.rewards),
        {COST: whole, **parts},
        table("ends", given.ends) > 0,
        successors.astype(np.int64),
    )


def tables_of(env: gymnasium.Env[Any, Any], user: str) -> CheckedTables:
    system = published(env, PublishesTables)  # type: ignore[type-abstract]
    return read_tables(system, env.observation_space, env.action_space, user)
