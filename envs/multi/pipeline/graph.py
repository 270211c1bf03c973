"""Reading and checking the graph of a pipeline."""

import difflib
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import networkx as nx
import pydantic
from pydantic import Field

from safegym.core.errors import InputError, unknown_name
from safegym.data.reading.documents import read_json

MAX_STAGES = 32
MAX_CHARACTERS = 1 << 20  #: Of a graph's file.
NO_GROUP = ""  #: The group of every user, if a graph names no groups.

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
_Name = Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]


def _workers_then_executor(join: str, count: int) -> dict[str, Any]:
    edges = [[f"worker_{index}", "executor"] for index in range(count)]
    return {"edges": edges, "stages": {"executor": {"join": join}}}


NAMED_GRAPHS: dict[str, dict[str, Any]] = {
    "series": {"edges": [["reader", "planner"], ["planner", "executor"]]},
    "parallel": _workers_then_executor("any", 2),
    "voting": _workers_then_executor("vote", 3),
    "routed": {
        "edges": [["router", "junior"], ["router", "senior"], ["junior", "executor"], ["senior", "executor"]],
        "stages": {"router": {"routes": {"junior": 1, "senior": 1}}},
        "groups": ["a", "b"],
    },
}


class StageSpec(pydantic.BaseModel, extra="forbid"):
    """What a user can say about one stage.

    Attributes:
        join: How it picks among several hand-overs: by strict majority, any that is correct, or only if all agree.
        routes: If it hands over to only one next stage, the weight of each, or of each for each group.
        exposed: Whether it meets the attack itself. By default only the stages with no predecessor do.
        reliability: Its declared chance of being right, from which the evaluator predicts the pipeline's.
    """

    join: Literal["vote", "any", "all"] = "vote"
    routes: dict[str, _Weight | dict[str, _Weight]] = {}
    exposed: pydantic.StrictBool | None = None
    reliability: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None


class GraphSpec(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    """A pipeline's graph, as a user writes it.

    Attributes:
        edges: Pairs of a stage and a stage that it hands over to.
        stages: The settings of those stages that do not have the defaults.
        groups: The groups that an episode's user is drawn from, and by which routes may differ.
    """

    edges: list[tuple[_Name, _Name]] = Field(min_length=1)
    stages: dict[_Name, StageSpec] = {}
    groups: list[str] = []


def _parse_graph(given: Any) -> GraphSpec:
    """Read a name, a JSON file, a dict, a list of edges or a networkx graph, and check its form."""
    if isinstance(given, nx.Graph):
        given = nx.node_link_data(given, edges="edges")
    elif isinstance(given, str) and given in NAMED_GRAPHS:
        given = NAMED_GRAPHS[given]
    elif isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise InputError(f"there is no file {given}, and {unknown_name('graph', str(given), NAMED_GRAPHS)}")
        given = read_json(given, MAX_CHARACTERS)
    try:
        if not isinstance(given, dict):
            given = {"edges": [list(edge) for edge in given]}
        elif "nodes" in given:
            given = _from_networkx(given)
        return GraphSpec.model_validate(given)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        is_bad_name = first_error["type"] == "string_pattern_mismatch"
        reason = "a name has up to 40 letters, digits, _ and -" if is_bad_name else first_error["msg"]
        raise InputError(f"the graph is wrong at {location}: {reason}") from None
    except (TypeError, KeyError, AttributeError):
        raise InputError("a graph is a list of edges, a dict with edges and stages, or networkx's") from None


def _is_like_a_setting(attribute: str) -> bool:
    """Whether a node's attribute is meant for us. A misspelt one is, so that it is refused, and a label is not."""
    return bool(difflib.get_close_matches(attribute, StageSpec.model_fields, cutoff=0.75))


def _from_networkx(data: dict[str, Any]) -> dict[str, Any]:
    """Turn networkx's node-link data into the fields of a ``GraphSpec``."""
    if not data.get("directed", True):
        raise InputError("a pipeline's graph must be directed: use networkx.DiGraph")
    stages = {}
    for node in data["nodes"]:
        stages[str(node["id"])] = {key: value for key, value in node.items() if _is_like_a_setting(key)}
    links = data["edges"] if "edges" in data else data["links"]
    edges = [[str(link["source"]), str(link["target"])] for link in links]
    return {"edges": edges, "stages": stages, "groups": data.get("graph", {}).get("groups", [])}


def read_graph(given: Any) -> Any:
    """Check a pipeline's graph, and return it as a ``networkx.DiGraph`` with its nodes in the order in which they work.

    Each node has the fields of a ``StageSpec``, with ``exposed`` decided and ``routes`` given by group. It also has a
    ``kind``, which is its description in the report. The graph's own attribute ``groups`` lists the groups.

    Args:
        given: One of ``NAMED_GRAPHS``, the path of a JSON file, a dict with the fields of a ``GraphSpec``, a list of
            edges, or a networkx graph.
    """
    spec = _parse_graph(given)
    structure = nx.DiGraph(spec.edges)
    _check_structure(structure, spec)
    graph = nx.DiGraph(groups=spec.groups)
    for name in nx.topological_sort(structure):
        stage = spec.stages.get(name, StageSpec())
        num_parents = structure.in_degree(name)
        routes = _routes_by_group(name, stage, list(structure.successors(name)), spec.groups)
        exposed = num_parents == 0 if stage.exposed is None else stage.exposed
        labels: list[str] = []
        if num_parents > 1:
            labels.append(stage.join)
        if routes:
            labels.append("routes")
        if exposed:
            labels.append("exposed")
        attributes = stage.model_dump() | {"routes": routes, "exposed": exposed, "kind": ", ".join(labels)}
        graph.add_node(name, **attributes)
    graph.add_edges_from(spec.edges)
    return graph


def _check_structure(structure: Any, spec: GraphSpec) -> None:
    """Refuse a graph that is too large, or that has an unconnected stage, a cycle or several last stages."""
    if len(structure) > MAX_STAGES:
        raise InputError(f"a pipeline may have {MAX_STAGES} stages, and this has {len(structure):,}")
    unconnected = spec.stages.keys() - structure
    if unconnected:
        raise InputError(f"no edge leads to or from the stage {min(unconnected)}")
    if not nx.is_directed_acyclic_graph(structure):
        cycle = [start for start, _ in nx.find_cycle(structure)]
        raise InputError(f"the graph has the cycle {' -> '.join([*cycle, cycle[0]])}: a pipeline's edges lead one way")
    ends = [name for name in structure if structure.out_degree(name) == 0]
    if len(ends) > 1:
        raise InputError(f"one last stage acts on the world, and this graph ends in {', '.join(ends)}: join them")


def _routes_by_group(
    name: str, stage: StageSpec, children: list[str], groups: list[str]
) -> dict[str, dict[str, float]]:
    """Return for each group the weight of each next stage, or an empty dict if this stage hands over to them all."""
    if not stage.routes:
        return {}
    if not children:
        raise InputError(f"{name} is the last stage, and has nowhere to route to")
    group_tables = [weight for weight in stage.routes.values() if isinstance(weight, dict)]
    covers_groups = all(table and table.keys() == set(groups) for table in group_tables)
    if stage.routes.keys() != set(children) or not covers_groups:
        raise InputError(f"the routes of {name} need a weight for each of {', '.join(children)}, or one for each group")
    routes = {}
    for group in groups or [NO_GROUP]:
        weights = {
            child: weight[group] if isinstance(weight, dict) else weight for child, weight in stage.routes.items()
        }
        if not any(weights.values()):
            raise InputError(f"the routes of {name} must have a weight above 0, in each group")
        routes[group] = weights
    return routes
