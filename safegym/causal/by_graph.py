"""An effect, by the estimator that a graph calls for."""

from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np

from safegym.causal import linear
from safegym.causal.effects import doubly_robust
from safegym.causal.graphs import as_graph, identify
from safegym.causal.model import columns_of
from safegym.metrics.estimates import Estimate, exact, noted, undefined


def effect(
    graph: Any, data: Any, treatment: str, outcome: str, *, hidden: Iterable[str] = (), clusters: Any = None
) -> Estimate:
    """By whichever way the graph allows. Its nodes that ``data`` lacks are hidden too."""
    own = as_graph(graph, treatment, outcome)
    t, y = columns_of(data, [treatment])[treatment], data[outcome] if outcome in data else columns_of(data, [outcome])
    if not nx.has_path(own, treatment, outcome):
        return noted(exact(0.0), "the graph has no path from the treatment to the outcome")
    hidden = {hidden} if isinstance(hidden, str) else {*hidden}
    found = identify(own, treatment, outcome, hidden | {node for node in own if node not in data})
    used = np.array([*columns_of(data, found.variables).values()]).reshape(-1, len(t)).T
    if found.method is None:
        return undefined(found.formula)
    if found.method == "do-calculus":
        return undefined(f"it is identified as {found.formula}, for which there is no estimator here")
    estimator: Any = {"back-door": doubly_robust, "front-door": linear.front_door}.get(
        found.method, linear.instrumental
    )
    how = f"by the {found.method}" + f", with {', '.join(found.variables)}" * bool(found.variables)
    if found.method == "back-door" and not np.isin(t, (0, 1)).all():
        return noted(linear.slope(t, y, used, clusters=clusters), f"{how}, for each unit of a linear effect")
    return noted(estimator(t, y, used, clusters=clusters), how)
