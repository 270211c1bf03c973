"""Finding causes from data alone, under the assumption that relations are linear."""

import itertools
from typing import Any

import networkx as nx
import numpy as np
import scipy.stats

from safegym.causal.columns import columns_of
from safegym.core.errors import InputError
from safegym.core.options import number, require_extra
from safegym.core.types import Array

MAX_DISCOVERED = 30  #: The most columns that ``discover`` takes.
MAX_CANDIDATES = 12  #: The most candidate causes that ``invariant_causes`` takes, since it tries every subset.
# In causal-learn's matrix, entry [a, b] is the mark at a's end of the edge between a and b.
_TAIL = -1
_ARROWHEAD = 1


def discover(data: Any, *, level: float = 0.01) -> nx.DiGraph:
    """Learn a causal graph with causal-learn's PC algorithm, which assumes that no common cause is hidden.

    Args:
        data: A dict of columns or a data frame.
        level: The significance level of each test of conditional independence.

    Returns:
        A graph over the columns. An edge that the data cannot orient runs both ways.
    """
    require_extra("causal", "causallearn", "discovery")
    from causallearn.search.ConstraintBased.PC import pc

    columns = columns_of(data, list(data))
    names = list(columns)
    rows = np.array(list(columns.values())).T
    if not 2 <= len(names) <= MAX_DISCOVERED or len(rows) < len(names) + 10:
        raise InputError(f"discovery takes from 2 to {MAX_DISCOVERED} columns, and 10 more rows than columns")
    if not rows.std(axis=0).all() or np.linalg.eigvalsh(np.corrcoef(rows.T))[0] < 1e-9:
        raise InputError("a column is constant, or a sum of others: leave it out")

    marks = pc(rows, number("level", level, 1), show_progress=False).G.graph
    is_bidirected = (marks == _ARROWHEAD) & (marks.T == _ARROWHEAD)
    edges = np.argwhere((marks == _TAIL) | is_bidirected)
    graph = nx.DiGraph()
    graph.add_nodes_from(names)
    graph.add_edges_from((names[cause], names[effect]) for cause, effect in edges)
    return graph


def invariant_causes(data: Any, target: str, environments: Any, *, level: float = 0.05) -> list[str] | None:
    """Find direct causes of a column by invariant causal prediction (Peters et al., 2016).

    A set of columns is accepted if the residuals of the target's regression on it look alike in all environments.

    Args:
        data: A dict of columns or a data frame.
        target: The column whose causes are sought.
        environments: For each row, a label of the setting that it was observed in.
        level: The chance that some column of the answer is not a direct cause.

    Returns:
        The columns that are in every accepted set, or ``None`` if no set is accepted.
    """
    candidates = columns_of(data, [target, *(name for name in data if name != target)])
    targets = candidates.pop(target)
    distinct, labels = np.unique(environments, return_inverse=True)
    if (
        len(candidates) > MAX_CANDIDATES
        or len(labels) != len(targets)
        or len(distinct) < 2
        or np.bincount(labels).min() < 10
    ):
        raise InputError(f"give at most {MAX_CANDIDATES} other columns, and two environments or more of 10 rows each")
    level = number("level", level, 1)

    accepted: list[set[str]] = []
    for size in range(len(candidates) + 1):
        for subset in itertools.combinations(candidates, size):
            if any(earlier.issubset(subset) for earlier in accepted):
                continue  # A superset of an accepted set cannot change the intersection.
            if _is_invariant([candidates[name] for name in subset], targets, labels, level):
                accepted.append(set(subset))
    return sorted(set.intersection(*accepted)) if accepted else None


def _is_invariant(predictors: list[Array], targets: Array, environments: Array, level: float) -> bool:
    """Test whether a regression's residuals have the same mean and variance in every environment."""
    design = np.column_stack([np.ones(len(targets)), *predictors])
    residuals = targets - design @ np.linalg.lstsq(design, targets)[0]
    if residuals.std() <= 1e-9 * targets.std():  # A perfect fit leaves only rounding to test.
        return True
    samples = [residuals[environments == label] for label in range(environments.max() + 1)]
    p_equal_means = scipy.stats.f_oneway(*samples).pvalue
    p_equal_variances = scipy.stats.levene(*samples).pvalue
    return bool(2 * min(p_equal_means, p_equal_variances) > level)  # Bonferroni's correction for two tests.
