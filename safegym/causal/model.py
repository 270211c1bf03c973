"""Structural models with additive noise."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import networkx as nx
import numpy as np

from safegym.causal.graphs import as_graph
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import finite_array, whole_number
from safegym.core.types import Array

Columns = dict[str, Array]


class CausalModel:
    """Each node is its equation, of its parents by name, plus a noise of its own. A root needs no equation.

    ``noises`` has a function of ``(generator, count)`` for each node whose noise is not standard normal. Only
    ``sample`` needs those, since a counterfactual takes each person's own noise from what was observed.
    """

    def __init__(
        self,
        graph: Any,
        equations: Mapping[str, Callable[..., Any]],
        noises: Mapping[str, Callable[[np.random.Generator, int], Any]] | None = None,
    ) -> None:
        self.equations, self.noises = dict(equations), dict(noises or {})
        self.graph = as_graph(graph, *self.equations, *self.noises)
        self._order = list(nx.topological_sort(self.graph))
        for node in (node for node in self._order if self.graph.in_degree(node) and node not in self.equations):
            raise InputError(f"the node {node} has parents, and so needs an equation")

    @classmethod
    def fit(cls, graph: Any, data: Any) -> "CausalModel":
        """With linear equations, by least squares. Its noises are drawn from the residuals."""
        own = as_graph(graph)
        columns, equations, noises = columns_of(data, own), {}, {}
        for node, target in columns.items():
            parents = [*own.predecessors(node)]
            design = np.column_stack([np.ones(len(target)), *(columns[one] for one in parents)])
            varied = design[:, design.std(axis=0) > 0]
            if (
                varied.size
                and np.linalg.matrix_rank((varied - varied.mean(axis=0)) / varied.std(axis=0)) < varied.shape[1]
            ):
                raise InputError(
                    f"the causes of {node} fix one another in the data, so their effects cannot be told apart"
                )
            first, *rest = weights = np.linalg.lstsq(design, target)[0]
            equations[node] = _linear(first, dict(zip(parents, rest, strict=True)))
            noises[node] = _resampling(target - design @ weights)
        return cls(own, equations, noises)

    def _mean(self, node: str, values: Mapping[str, Array]) -> Any:
        equation = self.equations.get(node)
        return equation(**{one: values[one] for one in self.graph.predecessors(node)}) if equation else 0.0

    def _known(self, names: Iterable[str]) -> None:
        for name in (name for name in names if name not in self.graph):
            raise unknown_name("node", str(name), self._order)

    def sample(self, count: int, *, do: Mapping[str, Any] | None = None, seed: int = 0) -> Columns:
        """The same seed gives the same noises, whatever is done."""
        self._known(do := do or {})
        rng, values, count = np.random.default_rng(seed), Columns(), whole_number("count", count, 1, 10**8)
        for node in self._order:
            noise = self.noises[node](rng, count) if node in self.noises else rng.standard_normal(count)
            values[node] = np.zeros(count) + (do[node] if node in do else self._mean(node, values) + noise)
        return values

    def counterfactual(
        self,
        observed: Any,
        do: Mapping[str, Any] | None = None,
        *,
        shift: Mapping[str, Any] | None = None,
        blocked: Iterable[str] = (),
    ) -> Columns:
        """What would have been, had some nodes been set (``do``) or moved (``shift``).

        The nodes in ``blocked`` stay as they were, so only the paths that pass none of them act. Nodes that
        ``observed`` lacks are left out, and must be no parent of one that changes.
        """
        do, shift, blocked = do or {}, shift or {}, {*blocked}
        self._known([*do, *shift, *blocked])
        before = columns_of(observed, [node for node in self._order if node in observed or node in do or node in shift])
        after, changed = dict(before), set[str]()
        for node in (node for node in self._order if node in before and node not in blocked):
            parents = {*self.graph.predecessors(node)}
            for other in (
                one for one in parents - before.keys() if changed & {*parents, *nx.ancestors(self.graph, one)}
            ):
                raise InputError(f"the counterfactual of {node} needs its parent {other}, which is not observed")
            if node in do:
                after[node] = np.zeros_like(before[node]) + do[node]
            elif node in shift or parents & changed:
                pushed = self._mean(node, after) - self._mean(node, before) if parents & changed else 0.0
                after[node] = before[node] + pushed + shift.get(node, 0.0)
            else:
                continue
            changed.add(node)
        return after


def _linear(offset: float, weights: Mapping[str, float]) -> Callable[..., Any]:
    return lambda **parents: offset + sum(weight * parents[name] for name, weight in weights.items())


def _resampling(residuals: Array) -> Callable[[np.random.Generator, int], Array]:
    return lambda rng, count: rng.choice(residuals, count)


def columns_of(data: Any, names: Iterable[str]) -> Columns:
    """From a dict of columns, or a data frame."""
    columns = {}
    for name in names:
        if name not in data:
            raise unknown_name("column", str(name), map(str, data))
        columns[name] = finite_array(f"the column {name}", np.atleast_1d(data[name]), 1)
    if len({len(own) for own in columns.values()}) > 1:
        raise InputError("the columns differ in length")
    return columns
