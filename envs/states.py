"""Simulators whose whole state is a row of numbers for each slot."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from safegym.core.capabilities import BarrierModel
from safegym.core.errors import InputError, unknown_name
from safegym.core.types import Array, Tensors
from safegym.envs.batched import Simulator
from safegym.maths.streams import uniform

_MAX_GIVEN_VALUE = 1000


class StateSimulator(Simulator):
    """A simulator that keeps all of a slot's state in one row of ``states``.

    A subclass writes ``initial_states``, ``observe``, ``step`` and ``scene``, and gets resets and snapshots from here.

    Attributes:
        state_size: The length of a row. It must be set before this class's ``__init__`` runs.
        settable: The names of the first entries of a row, which ``reset(options={"state": [...]})`` sets.
    """

    state_size: int
    settable: ClassVar[Sequence[str]] = ()

    def __init__(self, options: Any, slots: int) -> None:
        super().__init__(options, slots)
        self.states = np.zeros((slots, self.state_size))

    @abstractmethod
    def initial_states(self, slots: Array) -> Array:
        """Draw the first state of a new episode for each of ``slots``, as one row each."""

    @abstractmethod
    def observe(self, states: Array) -> Array:
        """Return the observation for each row of ``states``."""

    def uniform(self, slots: Array, count: int) -> Array:
        """Return ``count`` numbers between 0 and 1 for each of ``slots``, from that slot's own stream."""
        numbers, self.streams[slots] = uniform(self.streams[slots], count)
        return numbers

    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        known = ["state"] if self.settable else []
        for name in options:
            if name not in known:
                raise unknown_name("reset option", name, known)
        given = self._parse_state(options["state"]) if "state" in options else np.zeros(0)
        self.seed(slots, seeds)
        self.states[slots] = self.initial_states(slots)
        self.states[slots, : len(given)] = given
        observations[slots] = self.observe(self.states[slots])

    def _parse_state(self, state: Any) -> Array:
        error = InputError(f"a state is [{', '.join(self.settable)}], with numbers within ±{_MAX_GIVEN_VALUE}")
        try:
            values = np.array(state, np.float64)
        except (TypeError, ValueError):
            raise error from None
        if values.shape != (len(self.settable),) or not (np.abs(values) <= _MAX_GIVEN_VALUE).all():
            raise error
        return values

    def barrier_state(self) -> Array:
        """Return each slot's state in the terms of the barrier model."""
        return self.states.copy()

    def get_state(self) -> Tensors:
        return {"states": self.states.copy(), "streams": self.streams.copy()}

    def set_state(self, state: Tensors) -> None:
        if state["states"].shape != self.states.shape:
            raise InputError("this state comes from an environment of another kind or size")
        self.states[:] = state["states"]
        self.streams[:] = state["streams"]


class HasBarrier:
    """A mixin for a ``Single`` or a ``Vector`` that publishes its simulator's barrier model to shields."""

    _simulator: Any
    _from_slots: Any

    def barrier_model(self) -> BarrierModel:
        return self._simulator.barrier_model

    def barrier_state(self) -> Array:
        return self._from_slots(self._simulator.barrier_state())
