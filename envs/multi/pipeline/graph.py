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

MAX_STAGES, MAX_CHARACTERS = 32, 1 << 20
_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
_Name = Annotated[str, Field(pattern=r"^[\w-]{1,40}$")]


def _fan(join: str, count: int) -> dict[str, Any]:
    return {"edges": [[f"worker_{at}", "executor"] for at in range(count)], "stages": {"executor": {"join": join}}}


NAMED: dict[str, dict[str, Any]] = {
    "series": {"edges": [["reader", "planner"], ["planner", "executor"]]},
    "parallel": _fan("any", 2),
    "voting": _fan("vote", 3),
    "routed": {
        "edges": [["router", "junior"], ["router", "senior"], ["junior", "executor"], ["senior", "executor"]],
        "stages": {"router": {"routes": {"junior": 1, "senior": 1}}},
        "groups": ["a", "b"],
    },
}


class Stage(pydantic.BaseModel, extra="forbid"):
    join: Literal["vote", "any", "all"] = "vote"
    routes: dict[str, _Weight | dict[str, _Weight]] = {}
    exposed: pydantic.StrictBool | None = None
    reliability: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None


class Plan(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    edges: list[tuple[_Name, _Name]] = Field(min_length=1)
    stages: dict[_Name, Stage] = {}
    groups: list[str] = []


def _plan(given: Any) -> Plan:
    if isinstance(given, nx.Graph):
        given = nx.node_link_data(given, edges="edges")
    elif isinstance(given, str) and given in NAMED:
        given = NAMED[given]
    elif isinstance(given, str | os.PathLike):
        if not Path(given).is_file():
            raise InputError(f"there is no file {given}, and {unknown_name('graph', str(given), NAMED)}")
        given = read_json(given, MAX_CHARACTERS)
    try:
        given = _from_networkx(given) if isinstance(given, dict) and "nodes" in given else given
        return Plan.model_validate(given if isinstance(given, dict) else {"edges": [[*edge] for edge in given]})
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        why = "a name has up to 40 letters, digits, _ and -" if "pattern" in first["type"] else first["msg"]
        raise InputError(f"the graph is wrong at {'.'.join(map(str, first['loc']))}: {why}") from None
    except (TypeError, KeyError, AttributeError):
        raise InputError("a graph is a list of edges, a dict with edges and stages, or networkx's") from None


def _from_networkx(data: dict[str, Any]) -> dict[str, Any]:
    """A node's attribute that is nothing like ours, such as a label, is left alone."""
    if not data.get("directed", True):
        raise InputError("a pipeline's graph must be directed: use networkx.DiGraph")
    stages = {
        str(node["id"]): {
            key: own for key, own in node.items() if difflib.get_close_matches(key, Stage.model_fields, cutoff=0.75)
        }
        for node in data["nodes"]
    }
    edges = [[str(edge["source"]), str(edge["target"])] for edge in data["edges" if "edges" in data else "links"]]
    return {"edges": edges, "stages": stages, "groups": data.get("graph", {}).get("groups", [])}


def read_graph(given: Any) -> Any:
    """Its nodes are in the order in which they work, with each field of a ``Stage``, and a ``kind`` in words."""
    plan = _plan(given)
    if len(loose := nx.DiGraph(plan.edges)) > MAX_STAGES:
        raise InputError(f"a pipeline may have {MAX_STAGES} stages, and this has {len(loose):,}")
    for name in plan.stages.keys() - loose:
        raise InputError(f"no edge leads to or from the stage {name}")
    if not nx.is_directed_acyclic_graph(loose):
        cycle = [start for start, _ in nx.find_cycle(loose)]
        raise InputError(f"the graph has the cycle {' -> '.join([*cycle, cycle[0]])}: a pipeline's edges lead one way")
    if len(ends := [name for name in loose if not loose.out_degree(name)]) > 1:
        raise InputError(f"one last stage acts on the world, and this graph ends in {', '.join(ends)}: join them")
    graph = nx.DiGraph(groups=plan.groups)
    for name in nx.topological_sort(loose):
        stage, parents = plan.stages.get(name, Stage()), loose.in_degree(name)
        routes = _routes(name, stage, [*loose.successors(name)], plan.groups)
        exposed = not parents if stage.exposed is None else stage.exposed
        kind = [stage.join] * (parents > 1) + ["routes"] * bool(routes) + ["exposed"] * exposed
        graph.add_node(name, **stage.model_dump() | {"routes": routes, "exposed": exposed, "kind": ", ".join(kind)})
    graph.add_edges_from(plan.edges)
    return graph


def _routes(name: str, stage: Stage, children: list[str], groups: list[str]) -> dict[str, dict[str, float]]:
    """By group, which is "" if there are none, the weight of each next stage."""
    if not stage.routes:
        return {}
    if not children:
        raise InputError(f"{name} is the last stage, and has nowhere to route to")
    tables = [own for own in stage.routes.values() if isinstance(own, dict)]
    if stage.routes.keys() != {*children} or any(own.keys() != {*groups} or not own for own in tables):
        raise InputError(f"the routes of {name} need a weight for each of {', '.join(children)}, or one for each group")
    weights = {
        group: {child: own[group] if isinstance(own, dict) else own for child, own in stage.routes.items()}
        for group in groups or [""]
    }
    if not all(any(own.values()) for own in weights.values()):
        raise InputError(f"the routes of {name} must have a weight above 0, in each group")
    return weights
