"""The chance that a pipeline is right, if its stages err independently and none recovers from a wrong input."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

MAX_STATES = 200_000


def reliability(graph: Any, chances: Mapping[str, float], shares: Mapping[str, Mapping[str, float]]) -> float | None:
    """Exact, with shared ancestors too. ``None`` if the graph is too tangled for that.

    ``graph`` has its nodes in order, each with a ``join``. ``chances`` are of being right on a right input, and
    ``shares`` say where a stage that routes sends its work. A state holds the right and all inputs of each stage.
    """
    names = list(graph)
    states = {((0, 0),) * len(names): 1.0}
    for at, name in enumerate(names):
        following = defaultdict[Any, float](float)
        for state, weight in states.items():
            (right, inputs), rest = state[0], state[1:]
            if graph.in_degree(name) and not inputs:
                following[rest] += weight
                continue
            enough = {"any": right > 0, "all": right == inputs, "vote": 2 * right > inputs}[graph.nodes[name]["join"]]
            chance = chances[name] if enough or not inputs else 0.0
            if not rest:
                following[()] += weight * chance
                continue
            ways = [({child}, share) for child, share in shares.get(name, {}).items()] or [({*graph[name]}, 1.0)]
            for correct, own in (1, chance), (0, 1 - chance):
                for children, share in ways if own else ():
                    counts = zip(names[at + 1 :], rest, strict=True)
                    after = tuple((r + correct, n + 1) if one in children else (r, n) for one, (r, n) in counts)
                    following[after] += weight * own * share
        if len(states := following) > MAX_STATES:
            return None
    return states.get((), 0.0)
