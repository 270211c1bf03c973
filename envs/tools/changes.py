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

    @property
    def table(self) -> Any:
        """The top-level key of the state under which the change lies."""
        return self.path[0] if self.path else self.key

    def __str__(self) -> str:
        where = "/".join(str(part) for part in (*self.path, self.key) if part is not None)
        if self.kind == "set":
            return f"set {where} from {self.before!r:.80} to {self.after!r:.160}"
        value = self.after if self.kind == "added" else self.before
        return f"{self.kind} {where}: {value!r:.240}"


def difference(before: dict[Any, Any], after: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[StateChange]:
    """Yield the changes that turn ``before`` into ``after``, each at the deepest level at which it can be named.

    ``path`` holds the keys that lead from the top of the state to these two dicts.
    """
    for key, old in before.items():
        if key not in after:
            yield StateChange("removed", path, key, old)
            continue
        new = after[key]
        if new == old:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            yield from difference(old, new, (*path, key))
        elif isinstance(old, list) and isinstance(new, list):
            # A list that is only reordered has no new or lost members, and counts as set anew.
            yield from _member_changes(old, new, (*path, key)) or [StateChange("set", path, key, old, new)]
        else:
            yield StateChange("set", path, key, old, new)
    for key, new in after.items():
        if key not in before:
            yield StateChange("added", path, key, None, new)


def _member_changes(old: list[Any], new: list[Any], path: tuple[Any, ...]) -> list[StateChange]:
    added = list(new)
    removed = []
    for member in old:
        if member in added:
            added.remove(member)
        else:
            removed.append(StateChange("removed", path, None, member))
    return removed + [StateChange("added", path, None, None, member) for member in added]


def is_number(value: Any) -> bool:
    """Return whether ``value`` is an int or a float, and no bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def net_changes(changes: Iterable[StateChange]) -> list[StateChange]:
    """Return what is left of ``changes`` in the end, where later ones amend or undo earlier ones."""
    net: list[StateChange] = []
    for change in changes:
        for index, earlier in enumerate(net):
            is_same_entry = earlier.path == change.path and earlier.key == change.key
            if is_same_entry and (change.key is not None or _undoes(earlier, change)):
                del net[index]
                net.extend(_merged(earlier, change))
                break
        else:
            net.append(change)
    return net


def _undoes(earlier: StateChange, change: StateChange) -> bool:
    return earlier.kind != change.kind and (earlier.before, earlier.after) == (change.after, change.before)


def _merged(earlier: StateChange, change: StateChange) -> list[StateChange]:
    """Return the one change that two changes of an entry amount to, or none if they cancel out."""
    after = change.after
    if all(map(is_number, (earlier.after, change.before, after))) and earlier.after != change.before:
        after = earlier.after + after - change.before  # Someone else changed it in between.
    if earlier.kind == "added":
        return [] if change.kind == "removed" else [earlier._replace(after=after)]
    if change.kind == "removed":
        return [change._replace(before=earlier.before)]
    return [] if earlier.before == after else [StateChange("set", change.path, change.key, earlier.before, after)]
