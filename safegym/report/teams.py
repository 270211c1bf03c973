"""The picture of a pipeline."""

import networkx as nx
from matplotlib.figure import Figure

from safegym.report import plots
from safegym.runs.manifest import Graph


def graph_plot(stored: Graph) -> str:
    graph = nx.DiGraph(stored.edges)
    layers = [sorted(layer) for layer in nx.topological_generations(graph)]
    places = {name: (x, (len(own) - 1) / 2 - y) for x, own in enumerate(layers) for y, name in enumerate(own)}
    height = max(map(len, layers))

    def draw(figure: Figure) -> None:
        axes, boxes = figure.subplots(), {}
        for name, place in places.items():
            kind, last = stored.kinds.get(name), name in layers[-1]
            notes = ", ".join(filter(None, [kind, "acts on the world" * last]))
            box = {"boxstyle": "round,pad=0.6", "fc": "#fdeee0" if "exposed" in notes else "#e8f1f8", "ec": "#9aa3ad"}
            boxes[name] = axes.text(*place, f"{name}\n{notes}".strip(), ha="center", va="center", bbox=box)
        for start, end in graph.edges:
            arrow = {"arrowstyle": "-|>", "color": "#555555", "shrinkA": 2, "shrinkB": 2}
            arrow |= {"patchA": boxes[start].get_bbox_patch(), "patchB": boxes[end].get_bbox_patch()}
            arrow["connectionstyle"] = f"arc3,rad={-0.2 * (places[end][0] - places[start][0] > 1)}"
            axes.annotate("", places[end], places[start], arrowprops=arrow, zorder=4)
        axes.set(xlim=(-0.5, len(layers) - 0.5), ylim=(-height / 2, height / 2))
        axes.set_axis_off()

    return plots.svg(draw, (max(10, 2 * len(layers)), 0.4 + 0.85 * height))
