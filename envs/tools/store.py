"""Holds a world's state, says what a call changed, and can take it back."""

import pickle
from typing import Any, Protocol

from safegym.core.errors import InputError, summarise
from safegym.envs.tools.changes import StateChange, difference


class Store(Protocol):
    @property
    def state(self) -> Any:
        """What tools are handed."""

    def load(self, state: dict[str, Any]) -> None: ...

    def changes(self) -> list[StateChange]:
        """Since the last ``commit``."""

    def commit(self) -> None:
        """Keep what ``changes`` has just listed."""

    def rollback(self) -> None: ...

    def restart(self) -> None:
        """Go back to what was loaded."""

    def close(self) -> None: ...


def _copy(value: Any) -> Any:
    return pickle.loads(pickle.dumps(value))  # Several times faster than deepcopy.


class DictStore:
    """``_start`` and ``_kept`` share the tables that have not changed, and nothing edits those."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._start: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        self._now: dict[str, Any] = {}

    def load(self, state: dict[str, Any]) -> None:
        try:
            frozen = pickle.dumps(state)
        except Exception as error:
            raise InputError(f"a world's state must be plain data: {summarise(error)}") from error
        # Tools work on a copy too, so that they cannot edit a constant that later episodes start from.
        self.state, self._start = pickle.loads(frozen), pickle.loads(frozen)
        self._now = self._kept = self._start
        if self._start != state:
            raise InputError("a world's state must equal its own copy: use dicts, lists, text and finite numbers")

    def changes(self) -> list[StateChange]:
        self._now = self._kept
        if self.state == self._kept:
            return []
        self._now = self._like(self.state, self._kept)
        return list(difference(self._kept, self._now))

    def commit(self) -> None:
        self._kept = self._now

    def rollback(self) -> None:
        self.state = self._like(self._kept, self.state)

    def restart(self) -> None:
        self._kept = self._start
        self.rollback()

    def close(self) -> None:
        pass

    @staticmethod
    def _like(source: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """A copy of ``source``, made of the tables of ``own`` where those are equal."""
        return {name: own[name] if name in own and own[name] == one else _copy(one) for name, one in source.items()}
