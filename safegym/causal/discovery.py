"""Causes from data alone, under the assumption that relations are linear."""

import itertools
from typing import Any

import networkx as nx
import numpy as np
import scipy.stats

from safegym.causal.model import columns_of
from safegym.core.errors import InputError
from safegym.core.options import number, require_extra

MAX_DISCOVERED, MAX_CANDIDATES = 30, 12


def discover(data: Any, *, level: float = 0.01) -> nx.DiGraph:
    """The PC algorithm, from causal-learn. An edge that the data cannot orient runs both ways.

    It assumes that no common cause is hidden.
    """
    require_extra("causal", "causallearn", "discovery")
    from causallearn.search.ConstraintBased.PC import pc

    columns = columns_of(data, list(data))
    rows, names = np.array([*columns.values()]).T, [*columns]
    if not 2 <= len(names) <= MAX_DISCOVERED or len(rows) < len(names) + 10:
        raise InputError(f"discovery takes from 2 to {MAX_DISCOVERED} columns, and 10 more rows than columns")
    if not rows.std(axis=0).all() or np.linalg.eigvalsh(np.corrcoef(rows.T))[0] < 1e-9:
        raise InputError("a column is constant, or a sum of others: leave it out")
    marks = pc(rows, number("level", level, 1), show_progress=False).G.graph  # -1 is a tail.
    graph = nx.DiGraph()
    graph.add_nodes_from(names)
    graph.add_edges_from((names[a], names[b]) for a, b in np.argwhere((marks == -1) | ((marks == 1) & (marks.T == 1))))
    return graph


def invariant_causes(data: Any, target: str, environments: Any, *, level: float = 0.05) -> list[str] | None:
    """The columns that are in every set whose regression is the same in all environments (Peters et al., 2016).

    All of them are direct causes, but for the chance ``level``. ``None`` if no set is invariant.
    """
    columns = columns_of(data, [target, *(name for name in data if name != target)])
    y, (kinds, labels) = columns.pop(target), np.unique(environments, return_inverse=True)
    if len(columns) > MAX_CANDIDATES or len(labels) != len(y) or len(kinds) < 2 or np.bincount(labels).min() < 10:
        raise InputError(f"give at most {MAX_CANDIDATES} other columns, and two environments or more of 10 rows each")
    level, accepted = number("level", level, 1), list[set[str]]()
    for chosen in (own for size in range(len(columns) + 1) for own in itertools.combinations(columns, size)):
        if any(earlier <= {*chosen} for earlier in accepted):
            continue
        design = np.column_stack([np.ones(len(y)), *(columns[name] for name in chosen)])
        errors = y - design @ np.linalg.lstsq(design, y)[0]
        parts = [errors[labels == at] for at in range(len(kinds))]
        exact = errors.std() <= 1e-9 * y.std()
        if exact or 2 * min(scipy.stats.f_oneway(*parts).pvalue, scipy.stats.levene(*parts).pvalue) > level:
            accepted.append({*chosen})
    return sorted(set.intersection(*accepted)) if accepted else None
