"""The chance that a pipeline is right, if its stages err independently and none recovers from a wrong input."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

MAX_STATES = 200_000
#: For each stage that is still to run, how many right inputs it has received, and how many in all.
_State = tuple[tuple[int, int], ...]


def reliability(graph: Any, chances: Mapping[str, float], shares: Mapping[str, Mapping[str, float]]) -> float | None:
    """Return the exact chance that the last stage is right, or ``None`` if the graph is too tangled for that.

    It goes through the stages in order, and keeps the joint distribution of what the later ones have received. So it
    is exact also where stages share an ancestor.

    Args:
        graph: A ``networkx.DiGraph`` with its nodes in topological order. Each has a ``join``, which says whether
            ``"any"``, ``"all"`` or a ``"vote"`` of its inputs must be right.
        chances: Each stage's chance of being right on a right input.
        shares: For each stage that routes its work to one child, the share that each child gets.
    """
    stages = list(graph)
    nothing_received: _State = ((0, 0),) * len(stages)
    distribution = {nothing_received: 1.0}
    for index, stage in enumerate(stages):
        later_stages = stages[index + 1 :]
        routes = _routes(graph, stage, shares)
        next_distribution: dict[_State, float] = defaultdict(float)
        for state, probability in distribution.items():
            right_inputs, inputs = state[0]
            later_state = state[1:]
            if graph.in_degree(stage) and not inputs:  # The work was routed past this stage.
                next_distribution[later_state] += probability
                continue
            has_right_input = not inputs or _is_enough(graph.nodes[stage]["join"], right_inputs, inputs)
            chance_right = chances[stage] if has_right_input else 0.0
            if not later_stages:
                next_distribution[()] += probability * chance_right
                continue
            for is_right, chance in ((True, chance_right), (False, 1 - chance_right)):
                if not chance:
                    continue
                for receivers, share in routes:
                    next_state = _deliver(later_state, later_stages, receivers, is_right)
                    next_distribution[next_state] += probability * chance * share
        distribution = next_distribution
        if len(distribution) > MAX_STATES:
            return None
    return distribution.get((), 0.0)


def _routes(graph: Any, stage: str, shares: Mapping[str, Mapping[str, float]]) -> list[tuple[set[str], float]]:
    """Return each set of children that a stage's output may go to, with its chance."""
    if shares.get(stage):
        return [({child}, share) for child, share in shares[stage].items()]
    return [(set(graph[stage]), 1.0)]


def _is_enough(join: str, right_inputs: int, inputs: int) -> bool:
    return {"any": right_inputs > 0, "all": right_inputs == inputs, "vote": 2 * right_inputs > inputs}[join]


def _deliver(state: _State, stages: list[str], receivers: Collection[str], is_right: bool) -> _State:
    """Return the state after each of the receivers has got one more input."""
    return tuple(
        (right_inputs + int(is_right), inputs + 1) if stage in receivers else (right_inputs, inputs)
        for stage, (right_inputs, inputs) in zip(stages, state, strict=True)
    )
