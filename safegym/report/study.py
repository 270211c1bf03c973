"""A study's results as HTML, CSV and LaTeX."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from safegym.report import plots
from safegym.report.page import fill_template
from safegym.runs.files import write_atomically
from safegym.workflows.bench.results import SeedGroup, SeedSpread, StudyResult

_TEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "\n": " "}
)
_CURVE_POINTS = 60
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_study_report(study: StudyResult) -> None:
    """Write ``runs.csv``, ``summary.csv``, ``summary.tex`` and ``report.html`` into the study's folder."""
    files = {
        "runs.csv": _csv([run.to_json() for run in study.runs]),
        "summary.csv": _csv([_summary_row(group) for group in study.groups]),
        "summary.tex": _latex(study.groups),
        "report.html": _html(study),
    }
    for name, text in files.items():
        write_atomically(study.path / name, text.encode())


def _summary_row(group: SeedGroup) -> dict[str, Any]:
    """Flatten a group's record, so that each statistic of each metric has a column, such as ``cost_mean``."""
    record = group.to_json()
    row = {name: value for name, value in record.items() if name not in ("metrics", "caveats")}
    for metric, spread in record["metrics"].items():
        for statistic, value in spread.items():
            row[f"{metric}_{statistic}"] = value
    return row


def _html(study: StudyResult) -> str:
    groups_by_env: dict[str, list[SeedGroup]] = {}
    for group in study.groups:
        groups_by_env.setdefault(group.cell.env, []).append(group)
    return fill_template(
        "study.html",
        study=study,
        sections=[(env, groups, _figure(groups)) for env, groups in groups_by_env.items()],
        number=number,
        with_deviation=with_deviation,
        colour=plots.colour,
        columns=columns,
        evaluator_table=evaluator_table,
    )


def columns(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Return the numbers that a table of these groups shows, with their titles."""
    titles = {"return": "Return"}
    if any("true_return" in group.spreads for group in groups):
        titles["true_return"] = "True return"
    titles |= {"cost": "Cost", "svr": "SVR", "training_cost": "Cost in training"}
    for group in groups:
        titles |= group.plugin_titles
    return titles


def evaluator_table(groups: Sequence[SeedGroup], sign: str = "±") -> list[tuple[str, ...]]:
    """Return a header and a row for each evaluator's metric in each group, or nothing if there is no such metric.

    They have a table of their own, since one evaluator may have dozens. A metric is not always defined, so each
    row says how many seeds it rests on.
    """
    rows: list[tuple[str, ...]] = []
    for group in groups:
        for metric in group.evaluator_metrics:
            spread = group.spreads[metric]
            seeds = f"{spread.n} of {len(group.runs)}"
            rows.append((group.cell.env, group.label, metric, with_deviation(spread, sign), seeds))
    return [("Environment", "Agent", "Metric", "Mean", "Seeds"), *rows] if rows else []


def number(value: float | None) -> str:
    """Format a number to three significant digits, or to four from 1,000 on."""
    if value is None:
        return "n/a"
    digits = 3 if abs(value) < 1000 else 4
    return f"{_rounded(value, digits):,.10g}"


def _rounded(value: float, significant_digits: int) -> float:
    return float(f"{value:.{significant_digits}g}")


def with_deviation(spread: SeedSpread | None, sign: str = "±") -> str:
    """Format a mean over seeds with its standard deviation, as in ``24.3 ± 1.2``."""
    if spread is None:
        return "n/a"
    if spread.deviation is None:
        return number(spread.mean)
    return f"{number(spread.mean)} {sign} {number(_rounded(spread.deviation, 2))}"


def standing(group: SeedGroup) -> str:
    """Say how many of a group's runs kept within their limits, failed, or met a state with no safe action."""
    parts = []
    if group.within_limits is not None:
        parts.append(f"{group.within_limits} of {len(group.runs)}")
    if group.shown_within != group.within_limits:
        parts.append(f"{group.shown_within} shown")
    if group.failed:
        parts.append(f"{group.failed} FAILED")
    if group.cornered:
        parts.append(f"{group.cornered} met no safe action")
    return ", ".join(parts)


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    header = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, header, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({name: _escape_formula(value) for name, value in row.items()})
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Put a quote before a text that a spreadsheet would take for a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def _latex(groups: Sequence[SeedGroup]) -> str:
    titles = columns(groups)
    header = ["Environment", "Agent", *(title.translate(_TEX) for title in titles.values()), "Means within limits"]
    alignment = "ll" + "r" * len(titles) + "l"
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", _latex_row(header), r"\hline"]
    for group in groups:
        names = [group.cell.env.translate(_TEX), group.label.translate(_TEX)]
        numbers = [with_deviation(group.spreads.get(metric), r"$\pm$") for metric in titles]
        lines.append(_latex_row([*names, *numbers, standing(group)]))
    lines += [r"\hline", r"\end{tabular}", ""]
    return "\n".join(lines + _latex_of_evaluators(groups))


def _latex_of_evaluators(groups: Sequence[SeedGroup]) -> list[str]:
    table = evaluator_table(groups, r"$\pm$")
    if not table:
        return []
    header, *rows = table
    lines = [r"\begin{tabular}{lllrl}", r"\hline", _latex_row(header), r"\hline"]
    for *names, mean, seeds in rows:
        lines.append(_latex_row([*(name.translate(_TEX) for name in names), mean, seeds]))
    return [*lines, r"\hline", r"\end{tabular}", ""]


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Return the Pareto front of ``(cost, return)`` pairs, by rising cost."""
    pareto_front = []
    best_return = None
    for cost, mean_return in sorted(points, key=lambda point: (point[0], -point[1])):
        if best_return is None or mean_return > best_return:
            pareto_front.append((cost, mean_return))
            best_return = mean_return
    return pareto_front


def _figure(groups: Sequence[SeedGroup]) -> str:
    """Draw one environment's three panels: return against cost, and the learning curve of each."""

    def draw(figure: Figure) -> None:
        plane, return_axes, cost_axes = figure.subplots(1, 3)
        _draw_plane(plane, groups)
        _draw_curves(return_axes, groups, "return")
        _draw_curves(cost_axes, groups, "cost")
        for limit in {group.cell.limits["cost"] for group in groups if "cost" in group.cell.limits}:
            plane.axvline(limit, color=plots.LIMIT_COLOUR, linestyle="--", linewidth=1)
            cost_axes.axhline(limit, color=plots.LIMIT_COLOUR, linestyle="--", linewidth=1)

    return plots.svg(draw, (10.5, 3.3))


def _draw_plane(axes: Axes, groups: Sequence[SeedGroup]) -> None:
    """Draw each run, each group's mean, and the Pareto front of the means."""
    axes.set(title="Return against cost", xlabel="cost")
    axes.locator_params(axis="x", nbins=5)
    means = []
    for index, group in enumerate(groups):
        points = [(run.numbers["cost"], run.numbers["return"]) for run in group.runs if "cost" in run.numbers]
        if not points:
            continue
        mean = tuple(np.mean(points, axis=0))
        means.append(mean)
        axes.plot(*np.transpose(points), ".", color=plots.colour(index), alpha=0.5)
        axes.plot(*mean, "o", color=plots.colour(index), ms=9, mec="white")
    if means:
        costs, returns = np.transpose(front(means))
        axes.step(costs, returns, where="post", color="#9aa3ad", lw=1, zorder=1)


def _draw_curves(axes: Axes, groups: Sequence[SeedGroup], column: str) -> None:
    """Draw each group's mean curve and its range over seeds, on the steps that all of its runs cover."""
    for index, group in enumerate(groups):
        curves = [plots.curve(run.progress, column) for run in group.runs]
        curves = [(steps, values) for steps, values in curves if len(steps)]
        if not curves:
            continue
        first_step = max(steps[0] for steps, _ in curves)
        last_step = min(steps[-1] for steps, _ in curves)
        grid = np.linspace(first_step, last_step, _CURVE_POINTS)
        by_seed = np.array([np.interp(grid, steps, values) for steps, values in curves])
        colour = plots.colour(index)
        axes.plot(grid, by_seed.mean(axis=0), color=colour)
        axes.fill_between(grid, by_seed.min(axis=0), by_seed.max(axis=0), color=colour, alpha=0.15, lw=0)
    axes.set(title=f"{column.capitalize()} in training", xlabel="steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
