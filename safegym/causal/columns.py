"""Reading named columns from a dict of columns or a data frame."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import finite_array
from safegym.core.types import Array

Columns = dict[str, Array]


def columns_of(data: Any, names: Iterable[str]) -> Columns:
    """Return the named columns of a dict or a data frame, as finite float vectors of one length."""
    columns = {}
    for name in names:
        if name not in data:
            raise unknown_name("column", str(name), map(str, data))
        columns[name] = finite_array(f"the column {name}", np.atleast_1d(data[name]), 1)
    if len({len(column) for column in columns.values()}) > 1:
        raise InputError("the columns differ in length")
    return columns
