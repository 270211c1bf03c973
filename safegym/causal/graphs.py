"""What a causal graph allows one to learn from observations: d-separation and the identification of effects."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import networkx as nx

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import require_extra

MAX_NODES = 1000
_MAX_MEDIATOR_SETS = 1000  # How many sets are tried for the front door, the smallest first.


def as_graph(given: Any, *needed: str) -> nx.DiGraph:
    """Read a networkx graph, a ``CausalModel`` or a list of (cause, effect) into a new directed acyclic graph.

    Raises:
        InputError: If it is none of those, is too large, has a cycle, or lacks one of the ``needed`` nodes.
    """
    if not isinstance(given, nx.Graph):  # A networkx graph has an attribute of this name too, for its metadata.
        given = getattr(given, "graph", given)
    try:
        graph = nx.DiGraph(given if isinstance(given, nx.Graph) else [tuple(edge) for edge in given])
    except (nx.NetworkXError, TypeError):
        raise InputError("a graph is a networkx.DiGraph, or a list of (cause, effect)") from None
    if len(graph) > MAX_NODES:
        raise InputError(f"a graph may have {MAX_NODES:,} nodes, and this has {len(graph):,}")
    if not nx.is_directed_acyclic_graph(graph):
        cycle = " -> ".join(str(cause) for cause, _ in nx.find_cycle(graph))
        raise InputError(f"the graph has a cycle: {cycle}")
    for name in needed:
        if name not in graph:
            raise unknown_name("node", str(name), map(str, graph))
    return graph


def node_set(names: str | Iterable[str]) -> set[str]:
    """Return one name, or several, as a set."""
    return {names} if isinstance(names, str) else set(names)


def d_separated(
    graph: Any, one: str | Iterable[str], other: str | Iterable[str], given: str | Iterable[str] = ()
) -> bool:
    """Return whether the graph makes two sets of nodes independent, conditional on a third.

    Args:
        graph: A ``networkx.DiGraph``, a ``CausalModel`` or a list of (cause, effect).
        one: A node, or several.
        other: The nodes to compare those with.
        given: The nodes to condition on. The three sets must have none in common.
    """
    first = node_set(one)
    second = node_set(other)
    conditions = node_set(given)
    nodes = first | second | conditions
    if len(first) + len(second) + len(conditions) > len(nodes):
        raise InputError("the three sets of nodes must have none in common")
    return bool(nx.is_d_separator(as_graph(graph, *nodes), first, second, conditions))


@dataclass(frozen=True)
class Identification:
    """How an effect can be computed. It is true if the effect follows from the observed distribution.

    An instrument identifies an effect only if that is the same for everyone, so that answer is false.

    Attributes:
        method: The simplest way that works, or ``None`` if there is none.
        variables: The nodes to adjust for, the mediators, or the instrument.
        formula: The effect in terms of observed distributions, or else why there is none.
    """

    method: Literal["back-door", "front-door", "do-calculus", "instrument"] | None
    variables: list[str]
    formula: str

    def __bool__(self) -> bool:
        return self.method not in (None, "instrument")


def _without_edges_from(graph: nx.DiGraph, nodes: Iterable[str]) -> nx.DiGraph:
    """Return a copy in which only back-door paths leave these nodes."""
    copy = graph.copy()
    copy.remove_edges_from(list(graph.out_edges(nodes)))
    return copy


def _back_door_set(graph: nx.DiGraph, cause: str, effect: str, observed: set[str]) -> list[str] | None:
    """Return a minimal set of observed non-descendants of the cause that blocks every back-door path."""
    if effect in nx.ancestors(graph, cause):
        return None
    allowed = observed - nx.descendants(graph, cause)
    separator = nx.find_minimal_d_separator(_without_edges_from(graph, [cause]), {cause}, {effect}, restricted=allowed)
    return None if separator is None else sorted(separator)


def _front_door_set(graph: nx.DiGraph, cause: str, effect: str, observed: set[str]) -> list[str] | None:
    """Return the smallest set of observed mediators that meets the front-door criterion."""
    between = sorted(nx.descendants(graph, cause) & nx.ancestors(graph, effect) & observed)
    subsets = itertools.chain.from_iterable(
        itertools.combinations(between, size) for size in range(1, len(between) + 1)
    )
    for subset in itertools.islice(subsets, _MAX_MEDIATOR_SETS):
        mediators = set(subset)
        if nx.has_path(graph.subgraph(graph.nodes - mediators), cause, effect):
            continue  # Some of the effect passes them by.
        if not nx.is_d_separator(_without_edges_from(graph, [cause]), {cause}, mediators, set()):
            continue  # The cause and the mediators are confounded.
        if nx.is_d_separator(_without_edges_from(graph, mediators), mediators, {effect}, {cause}):
            return sorted(mediators)
    return None


def _do_calculus_formula(graph: nx.DiGraph, cause: str, effect: str, hidden: set[str]) -> str | None:
    """Run Shpitser and Pearl's complete algorithm, from y0, on the graph with its hidden nodes projected out."""
    require_extra("causal", "y0", "identification beyond the back and the front door")
    from y0.algorithm.identify import identify_outcomes
    from y0.dsl import Variable
    from y0.graph import NxMixedGraph

    edges_from_hidden = graph.edge_subgraph(graph.out_edges(hidden))

    def observed_children(node: str) -> set[str]:
        """Return the observed nodes that ``node`` reaches directly, or through hidden nodes alone."""
        starts = {node} if node in hidden else set(graph.successors(node))
        onward = [nx.descendants(edges_from_hidden, start) for start in starts & hidden if start in edges_from_hidden]
        return starts.union(*onward) - hidden

    # y0 restricts names. The final x keeps V1 from matching inside V10 when the real names are put back.
    variables = {node: Variable(f"V{index}x") for index, node in enumerate(graph) if node not in hidden}
    directed = [(variables[node], variables[child]) for node in variables for child in observed_children(node)]
    confounded = [
        (variables[first], variables[second])
        for node in hidden
        for first, second in itertools.combinations(sorted(observed_children(node)), 2)
    ]
    projection = NxMixedGraph.from_edges(nodes=list(variables.values()), directed=directed, undirected=confounded)
    expression = identify_outcomes(projection, variables[cause], variables[effect])
    if expression is None:
        return None
    formula = str(expression)
    for node, variable in variables.items():
        formula = formula.replace(variable.name, str(node))
    return formula


def _instrument(graph: nx.DiGraph, cause: str, effect: str, observed: set[str]) -> str | None:
    """Return an observed ancestor of the cause that is linked to the effect through the cause alone."""
    without_effects = _without_edges_from(graph, [cause])
    for node in sorted(observed & nx.ancestors(graph, cause)):
        if nx.is_d_separator(without_effects, {node}, {effect}, set()):
            return node
    return None


def identify(graph: Any, treatment: str, outcome: str, hidden: str | Iterable[str] = ()) -> Identification:
    """Find the simplest way to compute P(outcome | do(treatment)) from observations.

    It tries the back door, the front door, the complete do-calculus and an instrument, in that order.

    Args:
        graph: A ``networkx.DiGraph``, a ``CausalModel`` or a list of (cause, effect).
        treatment: The node that is set.
        outcome: The node that is measured.
        hidden: The nodes that are not observed.
    """
    t = treatment
    y = outcome
    unobserved = node_set(hidden)
    dag = as_graph(graph, t, y, *unobserved)
    if t == y or unobserved & {t, y}:
        raise InputError("the treatment and the outcome must be two nodes that are not hidden")
    observed = set(dag) - unobserved - {t, y}

    adjustment = _back_door_set(dag, t, y, observed)
    if adjustment is not None:
        z = ", ".join(adjustment)
        formula = f"Sum[{z}](P({y} | {t}, {z}) * P({z}))" if z else f"P({y} | {t})"
        return Identification("back-door", adjustment, formula)

    if mediators := _front_door_set(dag, t, y, observed):
        m = ", ".join(mediators)
        formula = f"Sum[{m}](P({m} | {t}) * Sum[{t}'](P({y} | {m}, {t}') * P({t}')))"
        return Identification("front-door", mediators, formula)

    if general_formula := _do_calculus_formula(dag, t, y, unobserved):
        return Identification("do-calculus", [], general_formula)

    instrument = _instrument(dag, t, y, observed)
    if instrument is not None:
        return Identification("instrument", [instrument], f"Cov({y}, {instrument}) / Cov({t}, {instrument})")

    reason = f"the effect of {t} on {y} cannot be identified without {', '.join(sorted(unobserved))}"
    return Identification(None, [], reason)
