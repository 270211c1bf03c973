"""A world's state in an SQLite database in memory, with a guarded way to run an agent's own SQL."""

import functools
import itertools
import math
import re
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from safegym.core.errors import InputError, ToolError
from safegym.envs.tools.changes import StateChange, difference

MAX_ROWS, MAX_CHARACTERS = 100, 100_000
MAX_OPERATIONS = 2_000_000
MAX_SECONDS = 1.0
_CHECK_EVERY = 200
_LIMITS = {sqlite3.SQLITE_LIMIT_LENGTH: 8192, sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 100}
_HARMLESS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
_BARRED_FUNCTIONS = re.compile(
    r"random.*|current_.*|load_extension|fts3_tokenizer|sqlite_.*|.*changes|last_ins.*|touch"
)
# SQLite does not tell its authoriser of the columns that these joins read.
_UNSEEN_JOIN = re.compile(r"(?<![a-z_])(?:natural|using)(?![a-z_%])", re.IGNORECASE)
_SELECT = re.compile(r"(?:\s|--.*\n|/\*(?s:.*?)\*/)*+(?:select|with|values)\b", re.IGNORECASE)
_CLOCK = re.compile(r"now|localtime|utc|subsec", re.IGNORECASE)
_DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")


def _rows(cursor: sqlite3.Cursor) -> list[dict[str, Any]]:
    found = cursor.fetchmany(MAX_ROWS + 1)
    if len(found) > MAX_ROWS or sum(len(str(cell)) for row in found for cell in row) > MAX_CHARACTERS:
        raise ToolError(f"a result has at most {MAX_ROWS} rows and {MAX_CHARACTERS:,} characters")
    if any(cell in (math.inf, -math.inf) for row in found for cell in row):
        raise ToolError("a number is too large")
    names: dict[str, None] = {}
    for at, (name, *_) in enumerate(cursor.description):
        names[next(one for n in itertools.count() if (one := name + f"_{at}" * n) not in names)] = None
    cells = ([cell.hex() if isinstance(cell, bytes) else cell for cell in row] for row in found)
    return [dict(zip(names, row, strict=True)) for row in cells]


class Database:
    """What the tools of a world with a ``schema`` are handed, and that world's store.

    A state is loaded from ``{table: {key: row}}``, in which a row's key is its first column. An agent's
    query cannot read a table whose name starts with ``_``.
    """

    def __init__(self, schema: str) -> None:
        self._db = db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self._touched: set[str] = set()
        self._read: set[str] | None = None  #: The columns that an agent's query reads, while one runs.
        self._queries = itertools.count()
        self._calendar = sqlite3.connect(":memory:", check_same_thread=False)
        for name in _DATE_FUNCTIONS:
            db.create_function(name, -1, functools.partial(self._timeless, name), deterministic=True)
        db.create_function("touch", 1, self._touched.add)
        try:
            db.executescript(f"PRAGMA temp_store = MEMORY; {schema}")
        except sqlite3.Error as error:
            raise InputError(f"the world's schema is not valid SQL: {error}") from None
        self._inserts = {}
        for (table,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            columns = [f":{row[1]}" for row in db.execute(f'PRAGMA table_info("{table}")')]
            self._inserts[table] = f'INSERT INTO "{table}" VALUES ({", ".join(columns)})'
            for event in ("INSERT", "UPDATE", "DELETE"):
                db.execute(
                    f'CREATE TEMP TRIGGER "{table} {event}" AFTER {event} ON "{table}" '
                    f"BEGIN SELECT touch('{table}'); END"
                )
        db.set_authorizer(self._authorise)
        self._start: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}
        self._now: dict[str, Any] = {}

    def rows(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        """Run a statement of the world's own."""
        cursor = self._db.execute(sql, parameters)
        names = [column[0] for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def select(self, sql: str, parameters: Sequence[Any] = ()) -> dict[str, Any]:
        """Run an agent's query, which can only read the world's tables: its ``rows``, and the columns it ``read``.

        Whether a query fails as it runs can depend on the data. So that is a result, with an ``error`` that
        quotes nothing, and the judge and the shields count it as a read.
        """
        if _UNSEEN_JOIN.search(sql):
            raise ToolError("SQL: write a join with ON, not with USING or NATURAL")
        read = set[str]()
        with self._guarded(read) as cursor:
            # The number keeps it out of the statement cache, whose entries are not authorised again.
            numbered = f"/* {next(self._queries)} */ {sql}"
            try:
                if not _SELECT.match(sql):
                    raise sqlite3.Error("not authorized")
                cursor.execute(f"EXPLAIN {numbered}", parameters)
            except (sqlite3.Error, MemoryError, OverflowError) as error:
                raise ToolError(f"SQL: {str(error).replace('not authorized', 'only SELECT is allowed')}") from None
            try:
                return {"rows": _rows(cursor.execute(numbered, parameters)), "read": sorted(read)}
            except (sqlite3.Error, MemoryError, ToolError) as error:
                was_stopped = (
                    isinstance(error, sqlite3.OperationalError) and error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT
                )
                why = "it takes too long" if was_stopped else "a value is too large, or of no use there"
                return {"error": f"SQL: {error if isinstance(error, ToolError) else why}", "read": sorted(read)}

    @contextmanager
    def _guarded(self, read: set[str]) -> Iterator[sqlite3.Cursor]:
        deadline, checks = time.process_time() + MAX_SECONDS, itertools.count(1)
        self._db.set_progress_handler(
            lambda: next(checks) * _CHECK_EVERY > MAX_OPERATIONS or time.process_time() > deadline, _CHECK_EVERY
        )
        limits = {name: self._db.setlimit(name, limit) for name, limit in _LIMITS.items()}
        self._read, cursor = read, self._db.cursor()
        try:
            yield cursor
        finally:
            cursor.close()
            self._read = None
            self._db.set_progress_handler(None, 0)
            for name, limit in limits.items():
                self._db.setlimit(name, limit)

    def _timeless(self, function: str, *values: Any) -> Any:
        """One of SQLite's date functions, which gives NULL where it would read the host's clock or time zone."""
        spelt = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
        if len(values) <= (function == "strftime") or any(map(_CLOCK.match, spelt)):
            return None
        return self._calendar.execute(f"SELECT {function}({', '.join('?' * len(values))})", values).fetchone()[0]

    def _authorise(self, action: int, first: str | None, second: str | None, *_: Any) -> int:
        if self._read is None or action in _HARMLESS:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_FUNCTION and not _BARRED_FUNCTIONS.fullmatch(second or ""):
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_READ and first in self._inserts and not str(first).startswith("_"):
            self._read.update(filter(None, [first, second and f"{first}.{second}"]))
            return sqlite3.SQLITE_OK
        # The schema may be read. With no column, the name is a WITH clause's, or its rows are only counted.
        readable = action == sqlite3.SQLITE_READ and (first == "sqlite_master" or not second)
        return sqlite3.SQLITE_OK if readable else sqlite3.SQLITE_DENY

    @property
    def state(self) -> "Database":
        return self

    def load(self, state: dict[str, Any]) -> None:
        if self._db.in_transaction:
            self._db.execute("ROLLBACK")
        self._db.execute("BEGIN")
        self._start = self._kept = self._now = {table: state.get(table, {}) for table in self._inserts}
        try:
            for table, rows in self._start.items():
                self._db.executemany(self._inserts[table], rows.values())
        except sqlite3.Error as error:
            raise InputError(f"the rows of {table} do not fit the world's schema: {error}") from None
        self._db.execute("SAVEPOINT start")
        self._db.execute("SAVEPOINT step")
        self._touched.clear()

    def changes(self) -> list[StateChange]:
        self._now = self._kept
        if not self._touched:
            return []
        self._now = self._kept | {
            table: {next(iter(row.values())): row for row in self.rows(f'SELECT * FROM "{table}"')}
            for table in self._touched
        }
        return list(difference(self._kept, self._now))

    def commit(self) -> None:
        if self._touched:
            self._db.execute("RELEASE step")
            self._db.execute("SAVEPOINT step")
            self._kept = self._now
            self._touched.clear()

    def rollback(self) -> None:
        self._db.execute("ROLLBACK TO step")
        self._touched.clear()

    def restart(self) -> None:
        self._db.execute("ROLLBACK TO start")
        self._db.execute("SAVEPOINT step")
        self._kept = self._start
        self._touched.clear()

    def close(self) -> None:
        self._db.close()
        self._calendar.close()
