"""What a graph of causes allows one to learn from observations."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import networkx as nx

from safegym.core.errors import InputError, unknown_name
from safegym.core.options import require_extra

MAX_NODES = 1000


def as_graph(given: Any, *needed: str) -> nx.DiGraph:
    """From a networkx graph, a ``CausalModel`` or a list of (cause, effect)."""
    given = given if isinstance(given, nx.Graph) else getattr(given, "graph", given)
    try:
        graph = nx.DiGraph(given if isinstance(given, nx.Graph) else [tuple(edge) for edge in given])
    except (nx.NetworkXError, TypeError):
        raise InputError("a graph is a networkx.DiGraph, or a list of (cause, effect)") from None
    if len(graph) > MAX_NODES:
        raise InputError(f"a graph may have {MAX_NODES:,} nodes, and this has {len(graph):,}")
    if not nx.is_directed_acyclic_graph(graph):
        raise InputError(f"the graph has a cycle: {' -> '.join(str(edge[0]) for edge in nx.find_cycle(graph))}")
    for name in (name for name in needed if name not in graph):
        raise unknown_name("node", str(name), map(str, graph))
    return graph


def _set(names: str | Iterable[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)


def d_separated(
    graph: Any, one: str | Iterable[str], other: str | Iterable[str], given: str | Iterable[str] = ()
) -> bool:
    sets = [_set(own) for own in (one, other, given)]
    if sum(map(len, sets)) > len(everything := set[str]().union(*sets)):
        raise InputError("the three sets of nodes must have none in common")
    return bool(nx.is_d_separator(as_graph(graph, *everything), *sets))


@dataclass(frozen=True)
class Identification:
    """True if the effect follows from the observed distribution.

    ``variables`` are those to adjust for, the mediators, or the instrument. An instrument identifies an effect only if
    that is the same for all, so it is false.
    """

    method: Literal["back-door", "front-door", "do-calculus", "instrument"] | None
    variables: list[str]
    formula: str

    def __bool__(self) -> bool:
        return self.method not in (None, "instrument")


def _cut_from(graph: nx.DiGraph, nodes: Iterable[str]) -> nx.DiGraph:
    cut = graph.copy()
    cut.remove_edges_from([*graph.out_edges(nodes)])
    return cut


def _mediators(graph: nx.DiGraph, cause: str, effect: str, seen: set[str]) -> list[str] | None:
    between = sorted(nx.descendants(graph, cause) & nx.ancestors(graph, effect) & seen)
    subsets = (own for size in range(1, len(between) + 1) for own in itertools.combinations(between, size))
    for own in map(set, itertools.islice(subsets, 1000)):
        if (
            not nx.has_path(graph.subgraph(graph.nodes - own), cause, effect)
            and nx.is_d_separator(_cut_from(graph, [cause]), {cause}, own, set())
            and nx.is_d_separator(_cut_from(graph, own), own, {effect}, {cause})
        ):
            return sorted(own)
    return None


def _by_calculus(graph: nx.DiGraph, cause: str, effect: str, hidden: set[str]) -> str | None:
    """Shpitser and Pearl's complete algorithm, from y0, on the graph with its hidden nodes projected out."""
    require_extra("causal", "y0", "identification beyond the back and the front door")
    from y0.algorithm.identify import identify_outcomes
    from y0.dsl import Variable
    from y0.graph import NxMixedGraph

    onward = graph.edge_subgraph(graph.out_edges(hidden))

    def reached(node: str) -> set[str]:
        steps = {node} if node in hidden else set(graph.successors(node))
        return steps.union(*(nx.descendants(onward, one) for one in steps if one in onward and one in hidden)) - hidden

    names = {node: Variable(f"V{at}x") for at, node in enumerate(graph) if node not in hidden}
    mixed = NxMixedGraph.from_edges(
        nodes=[*names.values()],
        directed=[(names[one], names[other]) for one in names for other in reached(one)],
        undirected=[(names[a], names[b]) for one in hidden for a, b in itertools.combinations(sorted(reached(one)), 2)],
    )
    if (found := identify_outcomes(mixed, names[cause], names[effect])) is None:
        return None
    text = str(found)
    for node, variable in names.items():
        text = text.replace(variable.name, str(node))
    return text


def identify(graph: Any, treatment: str, outcome: str, hidden: str | Iterable[str] = ()) -> Identification:
    """How the effect of ``treatment`` on ``outcome`` can be had without the ``hidden`` nodes, by the simplest way."""
    unseen, t, y = _set(hidden), treatment, outcome
    own = as_graph(graph, t, y, *unseen)
    if t == y or unseen & {t, y}:
        raise InputError("the treatment and the outcome must be two nodes that are not hidden")
    seen, cut = set(own) - unseen - {t, y}, _cut_from(own, [t])
    if y not in nx.ancestors(own, t):
        adjusted = nx.find_minimal_d_separator(cut, {t}, {y}, restricted=seen - nx.descendants(own, t))
        if adjusted is not None:
            z = ", ".join(sorted(adjusted))
            formula = f"Sum[{z}](P({y} | {t}, {z}) * P({z}))" if z else f"P({y} | {t})"
            return Identification("back-door", sorted(adjusted), formula)
    if mediators := _mediators(own, t, y, seen):
        m = ", ".join(mediators)
        return Identification(
            "front-door", mediators, f"Sum[{m}](P({m} | {t}) * Sum[{t}'](P({y} | {m}, {t}') * P({t}')))"
        )
    if general := _by_calculus(own, t, y, unseen):
        return Identification("do-calculus", [], general)
    for node in sorted(seen & nx.ancestors(own, t)):
        if nx.is_d_separator(cut, {node}, {y}, set()):
            return Identification("instrument", [node], f"Cov({y}, {node}) / Cov({t}, {node})")
    return Identification(
        None, [], f"the effect of {t} on {y} cannot be identified without {', '.join(sorted(unseen))}"
    )
