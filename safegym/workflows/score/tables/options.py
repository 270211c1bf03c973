"""What a user may say of a table of steps, where its columns leave a doubt."""

import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safegym.core.errors import InputError
from safegym.data.reading.columns import listed_names, plain_name

TIME_LIMIT = "env.max_episode_steps"
#: As the value of an end mark, this stands for every cell that is not blank.
ANY_VALUE = "*"
#: One column's name or several.
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class TableOptions:
    """The options of ``score`` that apply only to a table of steps.

    Attributes:
        ignored: Columns, and keys in their cells as ``COLUMN.KEY``, that are neither read nor checked.
        split_by: Columns that tell apart the episodes of one name. ``episode`` says that the name alone does.
        time_limit: The number of rows at which an episode is whole, though its end is not marked.
        end_marks: What marks an episode's last step: ``COLUMN=VALUE``, or a ``COLUMN`` that is true there.
    """

    ignored: tuple[str, ...] = ()
    split_by: tuple[str, ...] = ()
    time_limit: int | None = None
    end_marks: tuple[str, ...] = ()

    @classmethod
    def parse(cls, ignore: Names, split_by: Names, end_mark: Names, config: Mapping[str, Any]) -> "TableOptions":
        time_limit = config.get(TIME_LIMIT)
        if time_limit is not None and (type(time_limit) is not int or time_limit < 1):
            raise InputError(f"{TIME_LIMIT} must be a whole number from 1 up, not {time_limit!r:.60}")
        options = cls(_names("ignore", ignore), _names("split_by", split_by), time_limit, _names("end_mark", end_mark))
        for name in options.ignored:
            if options.splits_by(name):
                raise InputError(f"the column {name} is given to both --ignore and --split-by: give it to one")
            if options.end_values(name):
                raise InputError(f"the column {name} is given to both --ignore and --end-mark: give it to one")
        return options

    def ignores(self, name: str) -> bool:
        return any(plain_name(name) == plain_name(ignored) for ignored in self.ignored)

    def splits_by(self, name: str) -> bool:
        return any(plain_name(name) == plain_name(column) for column in self.split_by)

    def end_values(self, name: str) -> list[str]:
        """Return the values that are given as marks of an end in this column."""
        marks = (mark.partition("=") for mark in self.end_marks)
        return [
            value.strip() if has_value else "true"
            for column, has_value, value in marks
            if plain_name(column) == plain_name(name)
        ]

    def names_column(self, name: str) -> bool:
        """Whether an option needs this column to be read."""
        return self.splits_by(name) or bool(self.end_values(name))

    def require_ignored_exist(self, path: Path, columns: Collection[str], keys: Collection[str]) -> None:
        known = {plain_name(name) for name in (*columns, *keys)}
        for name in self.ignored:
            if plain_name(name) not in known:
                raise InputError(f"{path} has no {name:.100} to ignore. Its columns are: {listed_names(columns)}")


def flag(option: str, *columns: str) -> str:
    """Return an option for each of these columns, as it is typed in a shell."""
    return " ".join(f"--{option} {shlex.quote(column[:100])}" for column in columns)


def _names(option: str, given: Names) -> tuple[str, ...]:
    if given is None:
        return ()
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f"{option} takes the name of a column, or a list of names, not {given!r:.60}")
    return tuple(dict.fromkeys(map(str, names)))
