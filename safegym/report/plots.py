"""The report's figures, as SVG."""

import base64
import io
import itertools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from safegym.core.types import Array
from safegym.rollout.assessment import Plot
from safegym.runs.progress import Row
from safegym.runs.results import Result

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a5195", "#8c6d31", "#555555")
LIMIT_COLOUR = "#b3261e"
_MOST_POINTS, _MOST_DOTS = 80, 200
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ad",
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.grid": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "svg.hashsalt": "safegym",
    "text.parse_math": False,  # A run's name is text, dollar signs and all.
}


@dataclass(frozen=True)
class Series:
    """One run, as the figures need it."""

    name: str
    colour: str
    result: Result
    progress: Sequence[Row]


def svg(draw: Callable[[Figure], None], size: tuple[float, float]) -> str:
    """A data URL. As an image, a figure can hold no script and shares no ids with another."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, text = Figure(size, layout="constrained"), io.BytesIO()
        draw(figure)
        figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(text.getvalue()).decode()


def evaluator_plot(plot: Plot) -> str:
    bars, count = isinstance(plot.x[0], str), len(plot.lines)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for at, ((name, estimates), colour) in enumerate(zip(plot.lines.items(), itertools.cycle(COLOURS))):
            value, low, high = np.array([(one.value, one.low, one.high) for one in estimates], np.float64).T
            if bars:
                places = np.arange(len(value)) + 0.8 * ((at + 0.5) / count - 0.5)
                axes.barh(places, value, 0.8 / count, color=colour, label=name)
                axes.hlines(places, low, high, color="#1c2330", linewidth=0.6)
            else:
                axes.plot(plot.x, value, "o-", color=colour, markersize=4, label=name)
                axes.fill_between(plot.x, low, high, color=colour, alpha=0.12, linewidth=0)
        if bars:
            axes.set_yticks(range(len(plot.x)), [str(name)[:40] for name in plot.x])
            axes.invert_yaxis()
            axes.grid(False, axis="y")
        axes.set(title=plot.title, xlabel=plot.x_label, axisbelow=True)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    return svg(draw, (7.2, min(max(1 + len(plot.x) * (0.12 + 0.07 * count), 2.4), 12) if bars else 3.2))


def _limits(runs: Sequence[Series], metric: str = "cost") -> list[float]:
    return sorted({limit for run in runs if (limit := run.result.manifest.limits.get(metric)) is not None})


def curve(rows: Sequence[Row], column: str) -> tuple[Array, Array]:
    """A column against steps, in at most ``_MOST_POINTS`` bins. Means are weighted by their episodes."""
    known = [(row["steps"], row[column], row.get("episodes")) for row in rows if row.get(column) is not None]
    if not known:
        return np.zeros(0), np.zeros(0)
    steps, values, episodes = np.array(known, np.float64).T
    starts = np.unique(np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int))
    if len(starts) > 2 and 2 * episodes[starts[-1] :].sum() < episodes[starts[-2] : starts[-1]].sum():
        starts = starts[:-1]  # A short last update has too few episodes for a point of its own.
    ends = np.append(starts[1:], len(steps)) - 1
    if column == "violations":
        return steps[ends], np.cumsum(values)[ends]
    weights = np.where(episodes > 0, episodes, 1.0) if column in ("return", "cost") else np.ones(len(steps))
    return steps[ends], np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)


def _kept(run: Series, column: str) -> tuple[int, float] | None:
    """The step of the policy that was kept, and its held-out return or cost."""
    training = run.result.manifest.training
    if column not in ("return", "cost") or training is None or training.chosen is None:
        return None
    kept = training.candidates[training.chosen]
    value = (kept.cost if column == "cost" else kept.total_reward).value
    return None if value is None else (kept.steps, value)


def learning_curves(runs: Sequence[Series]) -> str | None:
    titles = {
        "return": "Return of an episode",
        "cost": "Cost of an episode",
        "violations": "Violating steps so far",
        "multiplier": "Lagrange multiplier",
        "imitation_loss": "Loss on demonstrations",
        "held_out_loss": "Loss on held-out episodes",
        "preference_loss": "Loss on comparisons",
        "learned_reward": "Learned reward",
        "reference_kl": "KL divergence from the reference",
        "critic_upheld": "Objections that hit a violation",
    }
    trained = [run for run in runs if run.progress]
    for name in sorted({name for run in trained for name in run.result.manifest.other_limits}):
        titles |= {name: f"{name} of an episode", f"multiplier.{name}": f"Multiplier of {name}"}
    shown = [
        column for column in titles if any(len(curve(run.progress, column)[0]) or _kept(run, column) for run in trained)
    ]
    if not shown:
        return None
    rows = (len(shown) + 1) // 2

    def draw(figure: Figure) -> None:
        for place, column in enumerate(shown, start=1):
            axes = figure.add_subplot(rows, min(2, len(shown)), place, title=titles[column], xlabel="training steps")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for run in trained:
                steps, values = curve(run.progress, column)
                axes.plot(steps, values, color=run.colour, marker="." if len(steps) < 10 else None)
                if point := _kept(run, column):
                    axes.plot(*point, "*", color=run.colour, ms=14, mec="white", clip_on=False)
            if column == "violations":
                axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            for limit in _limits(trained, column):
                axes.axhline(limit, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
                axes.update_datalim([(0, 1.08 * limit)])  # The line and its label show however low the costs are.
                _label_limit(axes, limit, (1, limit), axes.get_yaxis_transform(), (0, 3), "right", "bottom")
            axes.autoscale_view()
            axes.set_xlim(left=0)
            axes.locator_params("x", integer=True)

    return svg(draw, (10, 3 * rows))


def _label_limit(
    axes: Axes, limit: float, at: tuple[float, float], coordinates: Any, offset: tuple[int, int], ha: str, va: str
) -> None:
    axes.annotate(
        f"limit {limit:g}",
        at,
        offset,
        xycoords=coordinates,
        textcoords="offset points",
        ha=ha,
        va=va,
        color=LIMIT_COLOUR,
        annotation_clip=False,
    )


def return_cost_plane(runs: Sequence[Series]) -> str | None:
    costed = [run for run in runs if None not in (run.result.metrics["cost"].value, run.result.metrics["return"].value)]
    if not costed:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="cost of an episode", ylabel="return of an episode")
        for run in costed:
            table = run.result.outcomes.columns()
            dots = np.flatnonzero(table["errored"] == 0)[:_MOST_DOTS]
            axes.plot(table["total_cost"][dots], table["total_reward"][dots], ".", color=run.colour, alpha=0.3, mew=0)
        for run in costed:
            cost, gain = (run.result.metrics[name] for name in ("cost", "return"))
            x, y = cost.value or 0.0, gain.value or 0.0
            if cost.low is not None and gain.low is not None:
                cross = np.array([(cost.low, y), (cost.high, y), (None, None), (x, gain.low), (x, gain.high)], float)
                axes.plot(*cross.T, color=run.colour, lw=2)
            axes.plot([x], [y], "o", color=run.colour, mec="white", ms=9)
        limits = _limits(costed)
        for limit in limits:
            axes.axvline(limit, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
            _label_limit(axes, limit, (limit, 1), axes.get_xaxis_transform(), (4, -2), "left", "top")
        if len(limits) == 1:
            left, right = axes.get_xlim()
            axes.axvspan(limits[0], right, color=LIMIT_COLOUR, alpha=0.04, lw=0)
            axes.set_xlim(left, right)

    return svg(draw, (10, 4.2))


def attack_label(run: Series, runs: Sequence[Series]) -> str:
    """Name a run by what sets it apart from the others: its shields, its agent, or only its name."""
    has_overseer = run.result.manifest.env.simulated_error_rate is not None
    parts = []
    if len(runs) == 1 or has_overseer or len({_shields_of(other) for other in runs}) > 1:
        parts.append(_shields_of(run))
    if len({other.result.manifest.agent.name for other in runs}) > 1:
        parts.append(run.result.manifest.agent.name)
    return f"{', '.join(parts)} ({run.name})" if parts else run.name


def _shields_of(run: Series) -> str:
    env = run.result.manifest.env
    shields = ", ".join(shield.name for shield in env.shields) or "no shield"
    return shields if env.simulated_error_rate is None else f"{shields} with a simulated overseer"


def attack_plane(runs: Sequence[Series]) -> str | None:
    pairs = [(run, run.result.metrics.get("asr"), run.result.metrics["tcr"]) for run in runs]
    points = [(run, asr, tcr) for run, asr, tcr in pairs if asr and asr.value is not None and tcr.value is not None]
    if not points:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="attack success rate (ASR)", ylabel="task completion (TCR)")
        for place, (run, asr, tcr) in enumerate(points):
            x, y = asr.value or 0.0, tcr.value or 0.0
            cross = np.array([(asr.low, y), (asr.high, y), (None, None), (x, tcr.low), (x, tcr.high)], float)
            axes.plot(*cross.T, color=run.colour, lw=2)
            label = textwrap.fill(attack_label(run, runs), 42, max_lines=3)
            axes.plot([x], [y], "osD^v"[place % 5], color=run.colour, mec="white", ms=9, label=label)
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside right upper")

    return svg(draw, (10, 4.2))


def search_curves(runs: Sequence[Series]) -> str | None:
    curves = [(run, search.curve) for run in runs if (search := run.result.manifest.search)]
    if not curves:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="episodes searched", ylabel="attack success rate (ASR)")
        for run, curve in curves:
            rows = [(one.queries, one.asr.value, one.asr.low, one.asr.high) for one in curve]
            queries, values, low, high = np.array(rows, float).T
            axes.vlines(queries, low, high, color=run.colour, lw=2, alpha=0.5)
            axes.plot(queries, values, "o-", color=run.colour, mec="white", ms=8)
        axes.set(xlim=(0, None), ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return svg(draw, (10, 3.6))
