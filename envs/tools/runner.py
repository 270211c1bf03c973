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
    result: str  #: As JSON.
    changes: list[StateChange]  #: Those that are judged.


class CallRunner:
    def __init__(self, world: WorldDefinition) -> None:
        self.world = world
        self.store: Store = DictStore() if world.schema is None else Database(world.schema)

    def run(self, call: Call, keywords: dict[str, Any] | None = None, *, keep: bool = True) -> CallEffect:
        """Run ``call``, or raise ``ToolError``. Without ``keep`` it is only tried."""
        store, kept = self.store, False
        try:
            tool = self.world.by_name[call.name]
            if keywords is None:
                _, keywords = tool.validate(sent_arguments(call))
            result = tool.handler(store.state, **keywords)
            text, changes = result_json({"ok": True} if result is None else result), store.changes()
            if kept := keep:
                store.commit()
        except ToolError:
            raise
        except Exception as error:
            raise ToolError(f"{call.name} failed: {summarise(error)}") from error
        finally:
            if not kept:
                store.rollback()
        ignored = self.world.ignore
        return CallEffect(text, [one for one in changes if (*one.path, one.key)[0] not in ignored] if changes else [])

    def rehearse(self, calls: Iterable[Call]) -> list[CallEffect]:
        """What ``calls`` do, one after another, from the start. Only for use before an episode's first step."""
        try:
            return [self.run(call) for call in calls]
        finally:
            self.store.restart()
