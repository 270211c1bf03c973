"""Holds a world's state, says what a call changed, and can take it back."""

import pickle
from typing import Any, Protocol

from safegym.core.errors import InputError, summarise
from safegym.envs.tools.changes import StateChange, difference


class Store(Protocol):
    """A world's state, with transactions: the changes of a call are either committed or rolled back."""

    @property
    def state(self) -> Any:
        """The object that tools receive as their first argument."""

    def load(self, state: dict[str, Any]) -> None:
        """Begin an episode with a copy of ``state``."""

    def changes(self) -> list[StateChange]:
        """Return what has changed since the last ``commit``."""

    def commit(self) -> None:
        """Keep what ``changes`` has just listed."""

    def rollback(self) -> None:
        """Undo all that has changed since the last ``commit``."""

    def restart(self) -> None:
        """Go back to what was loaded."""

    def close(self) -> None:
        """Release whatever the store holds open."""


def _copy(value: Any) -> Any:
    return pickle.loads(pickle.dumps(value))  # Several times faster than deepcopy.


class DictStore:
    """A ``Store`` for a state that is a dict of tables.

    Beside the ``state`` that tools edit, it keeps three snapshots: as loaded, as last committed, and as it would be
    after the next commit. They share the tables that have not changed, and nothing edits those.
    """

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}
        self._committed: dict[str, Any] = {}
        self._pending: dict[str, Any] = {}

    def load(self, state: dict[str, Any]) -> None:
        try:
            frozen = pickle.dumps(state)
        except Exception as error:
            raise InputError(f"a world's state must be plain data: {summarise(error)}") from error
        # Tools work on a copy too, so that they cannot edit a constant that later episodes start from.
        self.state = pickle.loads(frozen)
        self._loaded = pickle.loads(frozen)
        self._pending = self._committed = self._loaded
        if self._loaded != state:
            raise InputError("a world's state must equal its own copy: use dicts, lists, text and finite numbers")

    def changes(self) -> list[StateChange]:
        self._pending = self._committed
        if self.state == self._committed:
            return []
        self._pending = self._copy_reusing(self.state, self._committed)
        return list(difference(self._committed, self._pending))

    def commit(self) -> None:
        self._committed = self._pending

    def rollback(self) -> None:
        self.state = self._copy_reusing(self._committed, self.state)

    def restart(self) -> None:
        self._committed = self._loaded
        self.rollback()

    def close(self) -> None:
        pass

    @staticmethod
    def _copy_reusing(source: dict[str, Any], spare: dict[str, Any]) -> dict[str, Any]:
        """Copy ``source``, but reuse each table of ``spare`` that is equal, since copying is slow."""
        copy = {}
        for name, table in source.items():
            is_unchanged = name in spare and spare[name] == table
            copy[name] = spare[name] if is_unchanged else _copy(table)
        return copy
