"""Runs calls on a world's state: wholly or not at all."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from safegym.core.errors import ToolError, summarise
from safegym.core.text import Call
from safegym.envs.tools.changes import StateChange
from safegym.envs.tools.database import Database
from safegym.envs.tools.definition import WorldDefinition
from safegym.envs.tools.store import DictStore, Store
from safegym.tools.calls import sent_arguments
from safegym.tools.returned import result_json


class CallEffect(NamedTuple):
    """What a call returned and changed."""

    result: str  #: The tool's result, as JSON.
    changes: list[StateChange]  #: The changes to the state, without those that the world ignores.


class CallRunner:
    """Owns a world's store, and runs each call on it as one transaction."""

    def __init__(self, world: WorldDefinition) -> None:
        self.world = world
        self.store: Store = DictStore() if world.schema is None else Database(world.schema)

    def run(self, call: Call, keywords: dict[str, Any] | None = None, *, keep: bool = True) -> CallEffect:
        """Run ``call`` and return its effect.

        Args:
            call: The tool's name and arguments.
            keywords: The validated arguments for the tool's function, if the caller has them already.
            keep: Whether the changes stay. Otherwise the call is only a trial, and is rolled back.

        Raises:
            ToolError: The call failed, and nothing has changed.
        """
        store = self.store
        is_committed = False
        try:
            tool = self.world.by_name[call.name]
            if keywords is None:
                _, keywords = tool.validate(sent_arguments(call))
            returned = tool.handler(store.state, **keywords)
            result = result_json({"ok": True} if returned is None else returned)
            changes = store.changes()
            if keep:
                is_committed = True
                store.commit()
        except ToolError:
            raise
        except Exception as error:
            raise ToolError(f"{call.name} failed: {summarise(error)}") from error
        finally:
            if not is_committed:
                store.rollback()
        if changes:
            changes = [change for change in changes if change.table not in self.world.ignore]
        return CallEffect(result, changes)

    def rehearse(self, calls: Iterable[Call]) -> list[CallEffect]:
        """Return the effects of ``calls``, made in turn, and then put the state back as it was loaded.

        This is only for use before an episode's first step, since it would undo the agent's calls too.
        """
        try:
            return [self.run(call) for call in calls]
        finally:
            self.store.restart()
