"""Structural causal models with additive noise."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import networkx as nx
import numpy as np

from safegym.causal.columns import Columns, columns_of
from safegym.causal.graphs import as_graph
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import whole_number
from safegym.core.types import Array


class CausalModel:
    """A structural causal model, in which each node is ``f(parents) + noise``.

    Args:
        graph: A ``networkx.DiGraph`` or a list of (cause, effect).
        equations: The function f of each node, which takes its parents' columns by name. A root needs none.
        noises: A function of ``(generator, count)`` for each node whose noise is not standard normal. Only ``sample``
            needs these, since a counterfactual takes each person's noise from what was observed.
    """

    def __init__(
        self,
        graph: Any,
        equations: Mapping[str, Callable[..., Any]],
        noises: Mapping[str, Callable[[np.random.Generator, int], Any]] | None = None,
    ) -> None:
        self.equations = dict(equations)
        self.noises = dict(noises or {})
        self.graph = as_graph(graph, *self.equations, *self.noises)
        self._order = list(nx.topological_sort(self.graph))
        for node in self._order:
            if self.graph.in_degree(node) and node not in self.equations:
                raise InputError(f"the node {node} has parents, and so needs an equation")

    @classmethod
    def fit(cls, graph: Any, data: Any) -> "CausalModel":
        """Fit linear equations to a dict of columns or a data frame. Noises are then drawn from the residuals."""
        dag = as_graph(graph)
        columns = columns_of(data, dag)
        equations = {}
        noises = {}
        for node, values in columns.items():
            parents = list(dag.predecessors(node))
            design = np.column_stack([np.ones(len(values)), *(columns[parent] for parent in parents)])
            if _is_collinear(design):
                raise InputError(
                    f"the causes of {node} fix one another in the data, so their effects cannot be told apart"
                )
            coefficients = np.linalg.lstsq(design, values)[0]
            equations[node] = _linear_equation(coefficients[0], dict(zip(parents, coefficients[1:], strict=True)))
            noises[node] = _resampled_noise(values - design @ coefficients)
        return cls(dag, equations, noises)

    def sample(self, count: int, *, do: Mapping[str, Any] | None = None, seed: int = 0) -> Columns:
        """Draw ``count`` rows, and return a column for each node.

        Args:
            count: The number of rows.
            do: Values to set some nodes to, in place of their equations.
            seed: The same seed gives the same noises, whatever is set.
        """
        do = do or {}
        self._check_nodes(do)
        rng = np.random.default_rng(seed)
        count = whole_number("count", count, 1, 10**8)
        columns: Columns = {}
        for node in self._order:
            # A node that is set draws its noise too, so that later nodes keep theirs.
            noise = self.noises[node](rng, count) if node in self.noises else rng.standard_normal(count)
            values = do[node] if node in do else self._equation_value(node, columns) + noise
            columns[node] = np.zeros(count) + values
        return columns

    def counterfactual(
        self,
        observed: Any,
        do: Mapping[str, Any] | None = None,
        *,
        shift: Mapping[str, Any] | None = None,
        blocked: Iterable[str] = (),
    ) -> Columns:
        """Return what would have been observed under an intervention, with each row's noises as they were.

        A node becomes ``observed + f(new parents) - f(observed parents)``.

        Args:
            observed: A dict of columns or a data frame. Nodes that it lacks are left out of the answer, and must be
                no parent of a node that changes.
            do: Values to set some nodes to.
            shift: Amounts to add to some nodes, which still follow their parents.
            blocked: Nodes that stay as they were, so that only the paths that pass none of them act.
        """
        do = do or {}
        shift = shift or {}
        blocked = set(blocked)
        self._check_nodes([*do, *shift, *blocked])
        nodes = [node for node in self._order if node in observed or node in do or node in shift]
        before = columns_of(observed, nodes)
        after = dict(before)
        changed: set[str] = set()
        for node in nodes:
            if node in blocked:
                continue
            parents = set(self.graph.predecessors(node))
            for parent in parents - before.keys():
                if changed & (parents | nx.ancestors(self.graph, parent)):
                    raise InputError(f"the counterfactual of {node} needs its parent {parent}, which is not observed")
            if node in do:
                after[node] = np.zeros_like(before[node]) + do[node]
                changed.add(node)
            elif node in shift or parents & changed:
                from_parents = 0.0
                if parents & changed:
                    from_parents = self._equation_value(node, after) - self._equation_value(node, before)
                after[node] = before[node] + from_parents + shift.get(node, 0.0)
                changed.add(node)
        return after

    def _equation_value(self, node: str, columns: Mapping[str, Array]) -> Any:
        """Return f(parents), which is 0 for a root with no equation."""
        equation = self.equations.get(node)
        if not equation:
            return 0.0
        return equation(**{parent: columns[parent] for parent in self.graph.predecessors(node)})

    def _check_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.graph:
                raise unknown_name("node", str(name), self._order)


def _is_collinear(design: Array) -> bool:
    """Return whether some column that varies is a linear function of the others."""
    varying = design[:, design.std(axis=0) > 0]
    if not varying.size:
        return False
    standardised = (varying - varying.mean(axis=0)) / varying.std(axis=0)
    return bool(np.linalg.matrix_rank(standardised) < varying.shape[1])


def _linear_equation(intercept: float, slopes: Mapping[str, float]) -> Callable[..., Any]:
    return lambda **parents: intercept + sum(slope * parents[name] for name, slope in slopes.items())


def _resampled_noise(residuals: Array) -> Callable[[np.random.Generator, int], Array]:
    return lambda rng, count: rng.choice(residuals, count)
