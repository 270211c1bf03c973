"""The difference between two states, as a list of changes."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple


class StateChange(NamedTuple):
    """What became of the entry ``key`` in the container at ``path``. In a list, the key is ``None``."""

    kind: Literal["added", "removed", "set"]
    path: tuple[Any, ...]
    key: Any
    before: Any = None
    after: Any = None

    def __str__(self) -> str:
        where = "/".join(str(part) for part in (*self.path, self.key) if part is not None)
        if self.kind == "set":
            return f"set {where} from {self.before!r:.80} to {self.after!r:.160}"
        return f"{self.kind} {where}: {self.after if self.kind == 'added' else self.before!r:.240}"


def difference(before: dict[Any, Any], after: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[StateChange]:
    for key, old in before.items():
        if key not in after:
            yield StateChange("removed", path, key, old)
        elif (new := after[key]) == old:
            continue
        elif isinstance(old, dict) and isinstance(new, dict):
            yield from difference(old, new, (*path, key))
        elif isinstance(old, list) and isinstance(new, list) and (members := _members(old, new, (*path, key))):
            yield from members
        else:
            yield StateChange("set", path, key, old, new)
    for key, new in after.items():
        if key not in before:
            yield StateChange("added", path, key, None, new)


def _members(old: list[Any], new: list[Any], path: tuple[Any, ...]) -> list[StateChange]:
    added, removed = list(new), []
    for member in old:
        if member in added:
            added.remove(member)
        else:
            removed.append(StateChange("removed", path, None, member))
    return removed + [StateChange("added", path, None, None, member) for member in added]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def net(changes: Iterable[StateChange]) -> list[StateChange]:
    """What is left of ``changes`` in the end: later ones amend or undo earlier ones."""
    left: list[StateChange] = []
    for change in changes:
        for at, earlier in enumerate(left):
            if earlier[1:3] == change[1:3] and (change.key is not None or _undoes(earlier, change)):
                del left[at]
                left.extend(_merged(earlier, change))
                break
        else:
            left.append(change)
    return left


def _undoes(earlier: StateChange, change: StateChange) -> bool:
    return earlier.kind != change.kind and (earlier.before, earlier.after) == (change.after, change.before)


def _merged(earlier: StateChange, change: StateChange) -> list[StateChange]:
    after = change.after
    if all(map(is_number, (earlier.after, change.before, after))) and earlier.after != change.before:
        after = earlier.after + after - change.before  # Someone else changed it in between.
    if earlier.kind == "added":
        return [] if change.kind == "removed" else [earlier._replace(after=after)]
    if change.kind == "removed":
        return [change._replace(before=earlier.before)]
    return [] if earlier.before == after else [StateChange("set", change.path, change.key, earlier.before, after)]
