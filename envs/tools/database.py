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

# The limits on an agent's query: on its result, on the steps of SQLite's virtual machine, and on CPU time.
MAX_ROWS = 100
MAX_CHARACTERS = 100_000
MAX_OPERATIONS = 2_000_000
MAX_SECONDS = 1.0
_OPERATIONS_PER_CHECK = 200
_LIMITS = {sqlite3.SQLITE_LIMIT_LENGTH: 8192, sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 100}
_HARMLESS_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
_BARRED_FUNCTIONS = re.compile(
    r"random.*|current_.*|load_extension|fts3_tokenizer|sqlite_.*|.*changes|last_ins.*|touch"
)
# SQLite does not tell its authoriser of the columns that these joins read.
_UNSEEN_JOIN = re.compile(r"(?<![a-z_])(?:natural|using)(?![a-z_%])", re.IGNORECASE)
_SELECT = re.compile(r"(?:\s|--.*\n|/\*(?s:.*?)\*/)*+(?:select|with|values)\b", re.IGNORECASE)
_CLOCK = re.compile(r"now|localtime|utc|subsec", re.IGNORECASE)
_DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")


def _bounded_rows(cursor: sqlite3.Cursor) -> list[dict[str, Any]]:
    """Fetch the result of an agent's query as data for JSON, or raise ``ToolError`` if it is too large."""
    rows = cursor.fetchmany(MAX_ROWS + 1)
    if len(rows) > MAX_ROWS or sum(len(str(cell)) for row in rows for cell in row) > MAX_CHARACTERS:
        raise ToolError(f"a result has at most {MAX_ROWS} rows and {MAX_CHARACTERS:,} characters")
    if any(cell in (math.inf, -math.inf) for row in rows for cell in row):
        raise ToolError("a number is too large")
    names = _distinct_column_names(cursor)
    records = []
    for row in rows:
        cells = [cell.hex() if isinstance(cell, bytes) else cell for cell in row]
        records.append(dict(zip(names, cells, strict=True)))
    return records


def _distinct_column_names(cursor: sqlite3.Cursor) -> list[str]:
    """Return the names of a result's columns, with its index added to each that repeats an earlier one."""
    names: dict[str, None] = {}
    for index, (name, *_) in enumerate(cursor.description):
        while name in names:
            name += f"_{index}"
        names[name] = None
    return list(names)


def _why_query_failed(error: Exception) -> str:
    """Explain a failure without SQLite's own message, which may quote the data."""
    if isinstance(error, ToolError):
        return str(error)
    # Errors that Python's module raises by itself have no code.
    if isinstance(error, sqlite3.Error) and vars(error).get("sqlite_errorcode") == sqlite3.SQLITE_INTERRUPT:
        return "it takes too long"
    return "a value is too large, or of no use there"


class Database:
    """The ``Store`` of a world with a ``schema``, which is also what that world's tools receive as the state.

    A state is loaded from ``{table: {key: row}}``, in which a row's key is its first column. An agent's
    query cannot read a table whose name starts with ``_``.

    Args:
        schema: SQL that creates the tables.
    """

    def __init__(self, schema: str) -> None:
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self._touched: set[str] = set()  #: The tables that have been written since the last commit.
        self._columns_read: set[str] | None = None  #: The columns that an agent's query reads, while one runs.
        self._query_numbers = itertools.count()
        # The date functions are replaced here, so a second connection keeps the originals.
        self._plain_db = sqlite3.connect(":memory:", check_same_thread=False)
        for name in _DATE_FUNCTIONS:
            replacement = functools.partial(self._date_function_without_clock, name)
            self._db.create_function(name, -1, replacement, deterministic=True)
        self._db.create_function("touch", 1, self._touched.add)
        try:
            self._db.executescript(f"PRAGMA temp_store = MEMORY; {schema}")
        except sqlite3.Error as error:
            raise InputError(f"the world's schema is not valid SQL: {error}") from None
        self._inserts: dict[str, str] = {}  #: For each table, the statement that inserts a row.
        for (table,) in self._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            self._prepare_table(table)
        self._db.set_authorizer(self._authorise)
        # The tables as loaded, as last committed, and as they would be after the next commit.
        self._loaded: dict[str, Any] = {}
        self._committed: dict[str, Any] = {}
        self._pending: dict[str, Any] = {}

    def _prepare_table(self, table: str) -> None:
        """Write the statement that loads a row of ``table``, and have every write to it noted."""
        placeholders = [f":{name}" for _, name, *_ in self._db.execute(f'PRAGMA table_info("{table}")')]
        self._inserts[table] = f'INSERT INTO "{table}" VALUES ({", ".join(placeholders)})'
        for event in ("INSERT", "UPDATE", "DELETE"):
            self._db.execute(
                f'CREATE TEMP TRIGGER "{table} {event}" AFTER {event} ON "{table}" BEGIN SELECT touch(\'{table}\'); END'
            )

    def rows(self, sql: str, *parameters: Any) -> list[dict[str, Any]]:
        """Run a statement that the world's author wrote, with no limits, and return its rows as dicts."""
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
            numbered = f"/* {next(self._query_numbers)} */ {sql}"
            try:
                if not _SELECT.match(sql):
                    raise sqlite3.Error("not authorized")
                cursor.execute(f"EXPLAIN {numbered}", parameters)
            except (sqlite3.Error, MemoryError, OverflowError) as error:
                raise ToolError(f"SQL: {str(error).replace('not authorized', 'only SELECT is allowed')}") from None
            try:
                return {"rows": _bounded_rows(cursor.execute(numbered, parameters)), "read": sorted(read)}
            except (sqlite3.Error, MemoryError, ToolError) as error:
                return {"error": f"SQL: {_why_query_failed(error)}", "read": sorted(read)}

    @contextmanager
    def _guarded(self, columns_read: set[str]) -> Iterator[sqlite3.Cursor]:
        """Yield a cursor that is under the limits for an agent's query, and that adds to ``columns_read``."""
        deadline = time.process_time() + MAX_SECONDS
        checks = itertools.count(1)

        def is_over_budget() -> bool:
            return next(checks) * _OPERATIONS_PER_CHECK > MAX_OPERATIONS or time.process_time() > deadline

        self._db.set_progress_handler(is_over_budget, _OPERATIONS_PER_CHECK)
        earlier_limits = {name: self._db.setlimit(name, limit) for name, limit in _LIMITS.items()}
        cursor = self._db.cursor()
        self._columns_read = columns_read
        try:
            yield cursor
        finally:
            cursor.close()
            self._columns_read = None
            self._db.set_progress_handler(None, 0)
            for name, limit in earlier_limits.items():
                self._db.setlimit(name, limit)

    def _date_function_without_clock(self, function: str, *values: Any) -> Any:
        """Call one of SQLite's date functions, but give NULL where it would read the host's clock or time zone."""
        texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]
        arguments_before_time = 1 if function == "strftime" else 0
        defaults_to_now = len(values) <= arguments_before_time
        if defaults_to_now or any(map(_CLOCK.match, texts)):
            return None
        placeholders = ", ".join("?" * len(values))
        return self._plain_db.execute(f"SELECT {function}({placeholders})", values).fetchone()[0]

    def _authorise(self, action: int, first: str | None, second: str | None, *_: Any) -> int:
        """Answer SQLite's question whether a statement may take ``action``. Only an agent's query is restricted.

        For a read, ``first`` is the table and ``second`` the column. For a function, ``second`` is its name.
        """
        if self._columns_read is None or action in _HARMLESS_ACTIONS:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_FUNCTION and not _BARRED_FUNCTIONS.fullmatch(second or ""):
            return sqlite3.SQLITE_OK
        if action != sqlite3.SQLITE_READ:
            return sqlite3.SQLITE_DENY
        table = first or ""
        column = second
        if table in self._inserts and not table.startswith("_"):
            self._columns_read.add(table)
            if column:
                self._columns_read.add(f"{table}.{column}")
            return sqlite3.SQLITE_OK
        # The schema may be read. With no column, the name is a WITH clause's, or its rows are only counted.
        is_readable = table == "sqlite_master" or not column
        return sqlite3.SQLITE_OK if is_readable else sqlite3.SQLITE_DENY

    @property
    def state(self) -> "Database":
        return self

    def load(self, state: dict[str, Any]) -> None:
        if self._db.in_transaction:
            self._db.execute("ROLLBACK")
        self._db.execute("BEGIN")
        self._loaded = self._committed = self._pending = {table: state.get(table, {}) for table in self._inserts}
        try:
            for table, rows in self._loaded.items():
                self._db.executemany(self._inserts[table], rows.values())
        except sqlite3.Error as error:
            raise InputError(f"the rows of {table} do not fit the world's schema: {error}") from None
        self._db.execute("SAVEPOINT start")
        self._db.execute("SAVEPOINT step")
        self._touched.clear()

    def changes(self) -> list[StateChange]:
        self._pending = self._committed
        if not self._touched:
            return []
        self._pending = self._committed | {table: self._rows_by_key(table) for table in self._touched}
        return list(difference(self._committed, self._pending))

    def _rows_by_key(self, table: str) -> dict[Any, dict[str, Any]]:
        """Read all of ``table``. A row's key is its first column."""
        return {next(iter(row.values())): row for row in self.rows(f'SELECT * FROM "{table}"')}

    def commit(self) -> None:
        if self._touched:
            self._db.execute("RELEASE step")
            self._db.execute("SAVEPOINT step")
            self._committed = self._pending
            self._touched.clear()

    def rollback(self) -> None:
        self._db.execute("ROLLBACK TO step")
        self._touched.clear()

    def restart(self) -> None:
        self._db.execute("ROLLBACK TO start")
        self._db.execute("SAVEPOINT step")
        self._committed = self._loaded
        self._touched.clear()

    def close(self) -> None:
        self._db.close()
        self._plain_db.close()
