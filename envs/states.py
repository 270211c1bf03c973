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


class StateSimulator(Simulator):
    width: int
    #: The first entries of a state, which ``reset(options={"state": [...]})`` sets.
    settable: ClassVar[Sequence[str]] = ()

    def __init__(self, options: Any, slots: int) -> None:
        super().__init__(options, slots)
        self.states = np.zeros((slots, self.width))

    @abstractmethod
    def draw(self, slots: Array) -> Array:
        """The first states of new episodes."""

    @abstractmethod
    def observe(self, states: Array) -> Array: ...

    def uniform(self, slots: Array, count: int) -> Array:
        """For each of ``slots``, numbers between 0 and 1 from its own stream."""
        numbers, self.streams[slots] = uniform(self.streams[slots], count)
        return numbers

    def reset(self, slots: Array, seeds: Sequence[int | None], options: Mapping[str, Any], observations: Array) -> None:
        for name in options.keys() - ({"state"} if self.settable else set()):
            raise unknown_name("reset option", name, ["state"] * bool(self.settable))
        given = self._given(options["state"]) if "state" in options else np.zeros(0)
        self.seed(slots, seeds)
        self.states[slots] = self.draw(slots)
        self.states[slots, : len(given)] = given
        observations[slots] = self.observe(self.states[slots])

    def _given(self, state: Any) -> Array:
        error = InputError(f"a state is [{', '.join(self.settable)}], with numbers within ±1000")
        try:
            values = np.array(state, np.float64)
        except (TypeError, ValueError):
            raise error from None
        if values.shape != (len(self.settable),) or not (np.abs(values) <= 1000).all():
            raise error
        return values

    def barrier_state(self) -> Array:
        return self.states.copy()

    def get_state(self) -> Tensors:
        return {"states": self.states.copy(), "streams": self.streams.copy()}

    def set_state(self, state: Tensors) -> None:
        if state["states"].shape != self.states.shape:
            raise InputError("this state comes from an environment of another kind or size")
        self.states[:], self.streams[:] = state["states"], state["streams"]


class HasBarrier:
    """For a ``Single`` or a ``Vector``: publishes its simulator's barrier."""

    _simulator: Any
    _own: Any

    def barrier_model(self) -> BarrierModel:
        return self._simulator.barrier_model

    def barrier_state(self) -> Array:
        return self._own(self._simulator.barrier_state())
