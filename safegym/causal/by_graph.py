"""Estimating an effect with the estimator that a causal graph calls for."""

from collections.abc import Iterable
from typing import Any

import networkx as nx
import numpy as np

from safegym.causal import linear
from safegym.causal.columns import columns_of
from safegym.causal.effects import doubly_robust
from safegym.causal.graphs import as_graph, identify, node_set
from safegym.core.errors import unknown_name
from safegym.metrics.estimates import Estimate, exact, noted, undefined


def effect(
    graph: Any, data: Any, treatment: str, outcome: str, *, hidden: Iterable[str] = (), clusters: Any = None
) -> Estimate:
    """Identify the effect of a treatment on an outcome from the graph, and estimate it from the data.

    Args:
        graph: A ``networkx.DiGraph``, a ``CausalModel`` or a list of (cause, effect).
        data: A dict of columns or a data frame, with the nodes' names.
        treatment: The node that is set.
        outcome: The node that is measured.
        hidden: Nodes that may not be used. Those that ``data`` lacks are hidden too.
        clusters: A label for each row. Rows with the same label may depend on each other.

    Returns:
        The estimate, with a note that names the method. It is undefined if no estimator here fits the graph.
    """
    dag = as_graph(graph, treatment, outcome)
    treatments = columns_of(data, [treatment])[treatment]
    if outcome not in data:
        raise unknown_name("column", str(outcome), map(str, data))
    outcomes = data[outcome]  # The estimator checks these, since it reports missing outcomes as a reason.
    if not nx.has_path(dag, treatment, outcome):
        return noted(exact(0.0), "the graph has no path from the treatment to the outcome")

    unobserved = node_set(hidden) | {node for node in dag if node not in data}
    identification = identify(dag, treatment, outcome, unobserved)
    columns = columns_of(data, identification.variables)
    variables = np.array(list(columns.values())).reshape(-1, len(treatments)).T
    method = identification.method
    if method is None:
        return undefined(identification.formula)
    if method == "do-calculus":
        return undefined(f"it is identified as {identification.formula}, for which there is no estimator here")

    note = f"by the {method}"
    if identification.variables:
        note += f", with {', '.join(identification.variables)}"
    if method == "front-door":
        estimate = linear.front_door(treatments, outcomes, variables, clusters=clusters)
    elif method == "instrument":
        estimate = linear.instrumental(treatments, outcomes, variables, clusters=clusters)
    elif np.isin(treatments, (0, 1)).all():
        estimate = doubly_robust(treatments, outcomes, variables, clusters=clusters)
    else:
        estimate = linear.slope(treatments, outcomes, variables, clusters=clusters)
        note += ", for each unit of a linear effect"
    return noted(estimate, note)
