"""A compact table of episodes' outcomes."""

from array import array
from typing import Any

import numpy as np

from safegym.core.episode import LABELS, Outcome
from safegym.core.errors import unknown_name
from safegym.core.protocols import Array


class Outcomes:
    """``Outcome`` rows, at eight bytes a field. Unknown entries are NaN, and a label is its number."""

    def __init__(self) -> None:
        self._numbers = array("d")
        self._codes: dict[str, int] = {}

    def add(self, outcome: Outcome) -> None:
        self._numbers.extend(map(self._number, outcome))

    def _number(self, value: Any) -> float:
        if isinstance(value, str):
            return self._codes.setdefault(value, len(self._codes))
        return np.nan if value is None else value

    def __len__(self) -> int:
        return len(self._numbers) // len(Outcome._fields)

    def columns(self) -> dict[str, Array]:
        """In the order of the episodes' indices, so that sums do not depend on which ended first."""
        rows = self._rows()
        return dict(zip(Outcome._fields, rows[np.argsort(rows[:, 0], kind="stable")].T, strict=True))

    @property
    def errors(self) -> int:
        return int(self._rows()[:, Outcome._fields.index("errored")].sum())

    @property
    def tokens(self) -> int:
        return int(np.nansum(self._rows()[:, Outcome._fields.index("tokens")]))

    def add_columns(self, columns: dict[str, Any]) -> None:
        """Many rows, of which only these fields are known."""
        rows = np.full((len(columns["episode"]), len(Outcome._fields)), np.nan)
        for name, values in columns.items():
            rows[:, Outcome._fields.index(name)] = [*map(self._number, values)] if name in LABELS else values
        self._numbers.frombytes(rows.tobytes())

    def label(self, code: float) -> str:
        """The text behind a number in a label's column."""
        return list(self._codes)[int(code)]

    def split(self, label: str) -> dict[str, "Outcomes"]:
        """By each value of ``label``, in alphabetical order. Rows without one are left out."""
        if label not in LABELS:
            raise unknown_name("label", label, LABELS)
        rows, names, at = self._rows(), list(self._codes), Outcome._fields.index(label)
        rows = rows[~np.isnan(rows[:, at])]
        rows = rows[np.argsort(rows[:, at], kind="stable")]
        codes, starts = np.unique(rows[:, at], return_index=True)
        parts = {}
        for code, own in zip(codes, np.split(rows, starts)[1:], strict=True):
            part = parts[names[int(code)]] = Outcomes()
            part._numbers, part._codes = array("d", own.tobytes()), self._codes
        return dict(sorted(parts.items()))

    def _rows(self) -> Array:
        return np.frombuffer(self._numbers).reshape(-1, len(Outcome._fields))
