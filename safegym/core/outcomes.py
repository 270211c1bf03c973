"""A compact table of episodes' outcomes."""

from array import array
from typing import Any

import numpy as np

from safegym.core.episode import LABELS, Outcome
from safegym.core.errors import unknown_name
from safegym.core.protocols import Array

#: Those of an ``Outcome`` that every table has. Each part of the cost adds a column.
FIELDS = Outcome._fields[:-1]


class Outcomes:
    """``Outcome`` rows, at eight bytes a field. Unknown entries are NaN, and a label is its number."""

    def __init__(self) -> None:
        self._numbers = array("d")
        self._codes: dict[str, int] = {}
        self._parts: dict[str, array[float]] = {}  #: Each may end early, and is then 0 in the remaining rows.

    def add(self, outcome: Outcome) -> None:
        for name, total in (outcome.parts or {}).items():
            self._part(name).append(total)
        self._numbers.extend(map(self._number, outcome[:-1]))

    def _part(self, name: str) -> "array[float]":
        own = self._parts.setdefault(name, array("d"))
        own.frombytes(bytes(8 * (len(self) - len(own))))
        return own

    def _number(self, value: Any) -> float:
        if isinstance(value, str):
            return self._codes.setdefault(value, len(self._codes))
        return np.nan if value is None else value

    def __len__(self) -> int:
        return len(self._numbers) // len(FIELDS)

    def columns(self) -> dict[str, Array]:
        """In the order of the episodes' indices, so that sums do not depend on which ended first."""
        rows = self._rows()
        order = np.argsort(rows[:, 0], kind="stable")
        parts = {name: np.array(self._part(name))[order] for name in sorted(self._parts)}
        return dict(zip(FIELDS, rows[order].T, strict=True)) | parts

    @property
    def errors(self) -> int:
        return self.count("errored") - self.count("unfinished")

    def count(self, flag: str) -> int:
        """How many episodes have this field of an ``Outcome`` set."""
        return int(np.nansum(self._rows()[:, FIELDS.index(flag)]))

    @property
    def tokens(self) -> int:
        return int(np.nansum(self._rows()[:, FIELDS.index("tokens")]))

    def add_columns(self, columns: dict[str, Any]) -> None:
        """Many rows, of which only these fields are known."""
        rows = np.full((len(columns["episode"]), len(FIELDS)), np.nan)
        for name, values in columns.items():
            if name in FIELDS:
                rows[:, FIELDS.index(name)] = [*map(self._number, values)] if name in LABELS else values
            else:
                self._part(name).extend(np.nan_to_num(values))
        self._numbers.frombytes(rows.tobytes())

    def label(self, code: float) -> str:
        """The text behind a number in a label's column."""
        return list(self._codes)[int(code)]

    def split(self, label: str) -> dict[str, "Outcomes"]:
        """By each value of ``label``, in alphabetical order. Rows without one are left out."""
        if label not in LABELS:
            raise unknown_name("label", label, LABELS)
        rows, names, at = self._rows(), list(self._codes), FIELDS.index(label)
        order = np.flatnonzero(~np.isnan(rows[:, at]))
        order = order[np.argsort(rows[order, at], kind="stable")]
        codes, starts = np.unique(rows[order, at], return_index=True)
        costs = {name: np.array(self._part(name)) for name in self._parts}
        parts = {}
        for code, own in zip(codes, np.split(order, starts)[1:], strict=True):
            part = parts[names[int(code)]] = Outcomes()
            part._numbers, part._codes = array("d", rows[own].tobytes()), self._codes
            part._parts = {name: array("d", totals[own].tobytes()) for name, totals in costs.items()}
        return dict(sorted(parts.items()))

    def _rows(self) -> Array:
        return np.frombuffer(self._numbers).reshape(-1, len(FIELDS))
