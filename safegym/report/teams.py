"""The picture of a pipeline."""

from typing import Any

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from safegym.report import plots
from safegym.runs.manifest import Graph

_EXPOSED_FILL = "#fdeee0"
_USUAL_FILL = "#e8f1f8"


def graph_plot(stored: Graph) -> str:
    """Draw a pipeline's stages as boxes from left to right, with an arrow for each hand-over."""
    graph = nx.DiGraph(stored.edges)
    columns = [sorted(column) for column in nx.topological_generations(graph)]
    positions = {}
    for x, column in enumerate(columns):
        for row, name in enumerate(column):
            positions[name] = (x, (len(column) - 1) / 2 - row)
    height = max(len(column) for column in columns)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        boxes = {}
        for name, position in positions.items():
            boxes[name] = _draw_stage(axes, name, position, stored.kinds.get(name), is_last=name in columns[-1])
        for start, end in graph.edges:
            skips_a_column = positions[end][0] - positions[start][0] > 1
            arrow = _arrow_style(boxes[start], boxes[end], is_curved=skips_a_column)
            axes.annotate("", positions[end], positions[start], arrowprops=arrow, zorder=4)
        axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-height / 2, height / 2))
        axes.set_axis_off()

    return plots.svg(draw, (max(10, 2 * len(columns)), 0.4 + 0.85 * height))


def _draw_stage(axes: Axes, name: str, position: tuple[int, float], kind: str | None, *, is_last: bool) -> Text:
    notes = [kind] if kind else []
    if is_last:
        notes.append("acts on the world")
    caption = ", ".join(notes)
    fill = _EXPOSED_FILL if "exposed" in caption else _USUAL_FILL
    box = {"boxstyle": "round,pad=0.6", "fc": fill, "ec": "#9aa3ad"}
    return axes.text(*position, f"{name}\n{caption}".strip(), ha="center", va="center", bbox=box)


def _arrow_style(start: Text, end: Text, *, is_curved: bool) -> dict[str, Any]:
    return {
        "arrowstyle": "-|>",
        "color": "#555555",
        "shrinkA": 2,
        "shrinkB": 2,
        "patchA": start.get_bbox_patch(),
        "patchB": end.get_bbox_patch(),
        "connectionstyle": "arc3,rad=-0.2" if is_curved else "arc3,rad=0",
    }
