"""The report's figures, as SVG."""

import base64
import io
import itertools
import math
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
from safegym.metrics.estimates import Estimate
from safegym.rollout.assessment import Plot
from safegym.runs.progress import Row
from safegym.runs.results import Result

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#7a5195", "#8c6d31", "#555555")
LIMIT_COLOUR = "#b3261e"
_MOST_POINTS = 80  #: Of a learning curve.
_MOST_DOTS = 200  #: The episodes that are drawn for one run.
_BAR_GROUP_HEIGHT = 0.8
_LONGEST_TICK_LABEL = 40
_MARKERS = "osD^v"
_RATE_RANGE = (-0.03, 1.03)  #: From 0% to 100%, with room for a marker at either end.
#: The columns of ``progress.csv`` that get a learning curve, in order.
_CURVE_TITLES = {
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


def colour(index: int) -> str:
    """Return the colour of the run or line with this index. The colours repeat once they run out."""
    return COLOURS[index % len(COLOURS)]


def svg(draw: Callable[[Figure], None], size: tuple[float, float]) -> str:
    """Have ``draw`` fill a figure of ``size`` inches, and return that as a data URL.

    As an image, a figure can hold no script and shares no ids with another.
    """
    image = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, layout="constrained")
        draw(figure)
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def evaluator_plot(plot: Plot) -> str:
    """Draw an evaluator's estimates with their intervals: as bars if ``plot.x`` holds names, or else as lines."""
    has_bars = isinstance(plot.x[0], str)
    line_count = len(plot.lines)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        for index, (name, estimates) in enumerate(plot.lines.items()):
            rows = [(estimate.value, estimate.low, estimate.high) for estimate in estimates]
            values, lows, highs = np.array(rows, np.float64).T
            if has_bars:
                positions = np.arange(len(values)) + _BAR_GROUP_HEIGHT * ((index + 0.5) / line_count - 0.5)
                axes.barh(positions, values, _BAR_GROUP_HEIGHT / line_count, color=colour(index), label=name)
                axes.hlines(positions, lows, highs, color="#1c2330", linewidth=0.6)
            else:
                axes.plot(plot.x, values, "o-", color=colour(index), markersize=4, label=name)
                axes.fill_between(plot.x, lows, highs, color=colour(index), alpha=0.12, linewidth=0)
        if has_bars:
            axes.set_yticks(range(len(plot.x)), [str(name)[:_LONGEST_TICK_LABEL] for name in plot.x])
            axes.invert_yaxis()
            axes.grid(False, axis="y")
        axes.set(title=plot.title, xlabel=plot.x_label, axisbelow=True)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))

    height = 3.2
    if has_bars:
        height_of_bars = len(plot.x) * (0.12 + 0.07 * line_count)
        height = min(max(1 + height_of_bars, 2.4), 12)
    return svg(draw, (7.2, height))


def _limits(runs: Sequence[Series], metric: str = "cost") -> list[float]:
    """Return the different limits that the runs have on a metric."""
    limits = {run.result.manifest.limits.get(metric) for run in runs}
    return sorted(limit for limit in limits if limit is not None)


def curve(rows: Sequence[Row], column: str) -> tuple[Array, Array]:
    """Return the steps and the values of a column of ``progress.csv``, in at most ``_MOST_POINTS`` bins.

    Violations are added up. The means of returns and costs are weighted by their numbers of episodes.
    """
    known = [(row["steps"], row[column], row.get("episodes")) for row in rows if row.get(column) is not None]
    if not known:
        return np.zeros(0), np.zeros(0)
    steps, values, episodes = np.array(known, np.float64).T
    starts = np.unique(np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int))
    if len(starts) > 2:
        in_last_bin = episodes[starts[-1] :].sum()
        in_bin_before = episodes[starts[-2] : starts[-1]].sum()
        if 2 * in_last_bin < in_bin_before:
            starts = starts[:-1]  # A short last update has too few episodes for a point of its own.
    ends = np.append(starts[1:], len(steps)) - 1
    if column == "violations":
        return steps[ends], np.cumsum(values)[ends]
    weights = np.where(episodes > 0, episodes, 1.0) if column in ("return", "cost") else np.ones(len(steps))
    return steps[ends], np.add.reduceat(values * weights, starts) / np.add.reduceat(weights, starts)


def _kept(run: Series, column: str) -> tuple[int, float] | None:
    """Return the step of the policy that was kept, and its held-out return or cost."""
    training = run.result.manifest.training
    if column not in ("return", "cost") or training is None or training.chosen is None:
        return None
    kept = training.candidates[training.chosen]
    value = (kept.cost if column == "cost" else kept.total_reward).value
    return None if value is None else (kept.steps, value)


def learning_curves(runs: Sequence[Series]) -> str | None:
    """Draw a panel for each quantity that the runs logged in training, or return ``None`` if there is none."""
    trained = [run for run in runs if run.progress]
    titles = dict(_CURVE_TITLES)
    for name in sorted({name for run in trained for name in run.result.manifest.other_limits}):
        titles[name] = f"{name} of an episode"
        titles[f"multiplier.{name}"] = f"Multiplier of {name}"
    columns = [column for column in titles if any(_has_data(run, column) for run in trained)]
    if not columns:
        return None
    panels_across = min(2, len(columns))
    panels_down = math.ceil(len(columns) / 2)

    def draw(figure: Figure) -> None:
        for position, column in enumerate(columns, start=1):
            axes = figure.add_subplot(
                panels_down, panels_across, position, title=titles[column], xlabel="training steps"
            )
            _draw_learning_curve(axes, trained, column)

    return svg(draw, (10, 3 * panels_down))


def _has_data(run: Series, column: str) -> bool:
    steps, _ = curve(run.progress, column)
    return len(steps) > 0 or _kept(run, column) is not None


def _draw_learning_curve(axes: Axes, runs: Sequence[Series], column: str) -> None:
    """Draw each run's curve, with a star at the policy that was kept and a dashed line at each limit."""
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    for run in runs:
        steps, values = curve(run.progress, column)
        axes.plot(steps, values, color=run.colour, marker="." if len(steps) < 10 else None)
        if point := _kept(run, column):
            axes.plot(*point, "*", color=run.colour, ms=14, mec="white", clip_on=False)
    if column == "violations":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    for limit in _limits(runs, column):
        axes.axhline(limit, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
        axes.update_datalim([(0, 1.08 * limit)])  # The line and its label show however low the costs are.
        _label_limit(axes, limit, (1, limit), axes.get_yaxis_transform(), (0, 3), ha="right", va="bottom")
    axes.autoscale_view()
    axes.set_xlim(left=0)
    axes.locator_params("x", integer=True)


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


def _point(x: Estimate, y: Estimate) -> tuple[float, float]:
    return x.value or 0.0, y.value or 0.0


def _draw_intervals(axes: Axes, x: Estimate, y: Estimate, line_colour: str) -> None:
    """Draw the intervals of two estimates as a cross through their point."""
    x_value, y_value = _point(x, y)
    gap = (None, None)
    cross = np.array([(x.low, y_value), (x.high, y_value), gap, (x_value, y.low), (x_value, y.high)], float)
    axes.plot(*cross.T, color=line_colour, lw=2)


def return_cost_plane(runs: Sequence[Series]) -> str | None:
    """Draw each run's episodes and means by return against cost, or return ``None`` if no run has both."""
    runs = [run for run in runs if None not in (run.result.metrics["cost"].value, run.result.metrics["return"].value)]
    if not runs:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="cost of an episode", ylabel="return of an episode")
        for run in runs:
            table = run.result.outcomes.columns()
            dots = np.flatnonzero(table["errored"] == 0)[:_MOST_DOTS]
            axes.plot(table["total_cost"][dots], table["total_reward"][dots], ".", color=run.colour, alpha=0.3, mew=0)
        for run in runs:
            mean_cost = run.result.metrics["cost"]
            mean_return = run.result.metrics["return"]
            if mean_cost.low is not None and mean_return.low is not None:
                _draw_intervals(axes, mean_cost, mean_return, run.colour)
            axes.plot(*_point(mean_cost, mean_return), "o", color=run.colour, mec="white", ms=9)
        limits = _limits(runs)
        for limit in limits:
            axes.axvline(limit, color=LIMIT_COLOUR, linestyle="--", linewidth=1)
            _label_limit(axes, limit, (limit, 1), axes.get_xaxis_transform(), (4, -2), ha="left", va="top")
        if len(limits) == 1:  # Shade what lies beyond it.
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
    """Draw each attacked run by task completion against attack success, or return ``None`` if there is none."""
    points = []
    for run in runs:
        asr = run.result.metrics.get("asr")
        tcr = run.result.metrics["tcr"]
        if asr and asr.value is not None and tcr.value is not None:
            points.append((run, asr, tcr))
    if not points:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="attack success rate (ASR)", ylabel="task completion (TCR)")
        for (run, asr, tcr), marker in zip(points, itertools.cycle(_MARKERS)):
            _draw_intervals(axes, asr, tcr, run.colour)
            label = textwrap.fill(attack_label(run, runs), width=42, max_lines=3)
            axes.plot(*_point(asr, tcr), marker, color=run.colour, mec="white", ms=9, label=label)
        axes.set(xlim=_RATE_RANGE, ylim=_RATE_RANGE)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside right upper")

    return svg(draw, (10, 4.2))


def search_curves(runs: Sequence[Series]) -> str | None:
    """Draw how attack success grew during each run's search for an attack, or return ``None`` if none searched."""
    curves = [(run, run.result.manifest.search.curve) for run in runs if run.result.manifest.search]
    if not curves:
        return None

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot(xlabel="episodes searched", ylabel="attack success rate (ASR)")
        for run, points in curves:
            rows = [(point.queries, point.asr.value, point.asr.low, point.asr.high) for point in points]
            queries, values, lows, highs = np.array(rows, float).T
            axes.vlines(queries, lows, highs, color=run.colour, lw=2, alpha=0.5)
            axes.plot(queries, values, "o-", color=run.colour, mec="white", ms=8)
        axes.set(xlim=(0, None), ylim=_RATE_RANGE)
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    return svg(draw, (10, 3.6))
