"""A study's results as HTML, CSV and LaTeX."""

import csv
import io
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from safegym.core.version import __version__
from safegym.report import plots
from safegym.report.page import templates
from safegym.runs.files import write_atomically
from safegym.workflows.bench.results import SeedGroup, SeedSpread, StudyResult

_TEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "\n": " "}
)
_POINTS = 60


def write_study_report(study: StudyResult) -> None:
    summary = [
        {name: value for name, value in own.items() if name not in ("metrics", "caveats")}
        | {f"{name}_{part}": value for name, spread in own["metrics"].items() for part, value in spread.items()}
        for own in (group.to_json() for group in study.groups)
    ]
    by_env = {
        env: [one for one in study.groups if one.cell.env == env] for env in (one.cell.env for one in study.groups)
    }
    page = templates().get_template("study.html")
    style = (resources.files("safegym.report") / "style.css").read_text(encoding="utf-8")
    sections = [(env, groups, _figure(groups)) for env, groups in by_env.items()]
    words = {"number": number, "with_deviation": with_deviation, "colour": _colour, "columns": columns}
    for name, text in {
        "runs.csv": _csv([run.to_json() for run in study.runs]),
        "summary.csv": _csv(summary),
        "summary.tex": _latex(study.groups),
        "report.html": page.render(study=study, sections=sections, style=style, version=__version__, **words),
    }.items():
        write_atomically(study.path / name, text.encode())


def columns(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Return the numbers that a table of these groups shows, with their titles."""
    titles = {"return": "Return"}
    if any("true_return" in group.spreads for group in groups):
        titles["true_return"] = "True return"
    titles |= {"cost": "Cost", "svr": "SVR", "training_cost": "Cost in training"}
    for group in groups:
        titles |= group.plugin_titles
    return titles


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{float(f'{value:.{3 if abs(value) < 1000 else 4}g}'):,.10g}"


def with_deviation(spread: SeedSpread | None, sign: str = "±") -> str:
    if spread is None:
        return "n/a"
    return number(spread.mean) + (
        "" if spread.deviation is None else f" {sign} {number(float(f'{spread.deviation:.2g}'))}"
    )


def standing(group: SeedGroup) -> str:
    within = [] if group.within_limits is None else [f"{group.within_limits} of {len(group.runs)}"]
    if group.shown_within != group.within_limits:
        within.append(f"{group.shown_within} shown")
    failed = [f"{group.failed} FAILED"] * bool(group.failed)
    return ", ".join([*within, *failed, *[f"{group.cornered} met no safe action"] * bool(group.cornered)])


def _csv(rows: Sequence[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet would take such a text for a formula."""
        return f"'{value}" if isinstance(value, str) and value.startswith((*"=+-@\t\r",)) else value

    writer = csv.DictWriter(text := io.StringIO(), [*{name: None for row in rows for name in row}], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _latex(groups: Sequence[SeedGroup]) -> str:
    rows = [
        [
            *(text.translate(_TEX) for text in (group.cell.env, group.label)),
            *(with_deviation(group.spreads.get(name), r"$\pm$") for name in columns(groups)),
            standing(group),
        ]
        for group in groups
    ]
    titles = [title.translate(_TEX) for title in columns(groups).values()]
    head = " & ".join(["Environment", "Agent", *titles, r"Means within limits \\"])
    begin = rf"\begin{{tabular}}{{ll{'r' * len(columns(groups))}l}}"
    body = (" & ".join(row) + r" \\" for row in rows)
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def _colour(place: int) -> str:
    return plots.COLOURS[place % len(plots.COLOURS)]


def front(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """Of (cost, return) pairs, those that no other beats in both, by rising cost."""
    kept: list[tuple[float, float]] = []
    for cost, gain in sorted(points, key=lambda point: (point[0], -point[1])):
        if not kept or gain > kept[-1][1]:
            kept.append((cost, gain))
    return kept


def _figure(groups: Sequence[SeedGroup]) -> str:
    def draw(figure: Figure) -> None:
        plane, *curves = figure.subplots(1, 3)
        plane.set(title="Return against cost", xlabel="cost")
        plane.locator_params(axis="x", nbins=5)
        means = []
        for place, group in enumerate(groups):
            points = [(run.numbers["cost"], run.numbers["return"]) for run in group.runs if "cost" in run.numbers]
            if points:
                means.append(tuple(np.mean(points, axis=0)))
                plane.plot(*zip(*points, strict=True), ".", color=_colour(place), alpha=0.5)
                plane.plot(*means[-1], "o", color=_colour(place), ms=9, mec="white")
            for axes, column in zip(curves, ("return", "cost"), strict=True):
                own = [curve for run in group.runs if len((curve := plots.curve(run.progress, column))[0])]
                if own:
                    steps = np.linspace(max(one[0][0] for one in own), min(one[0][-1] for one in own), _POINTS)
                    values = np.array([np.interp(steps, *one) for one in own])
                    axes.plot(steps, values.mean(axis=0), color=_colour(place))
                    axes.fill_between(steps, values.min(0), values.max(0), color=_colour(place), alpha=0.15, lw=0)
        if means:
            plane.step(*zip(*front(means), strict=True), where="post", color="#9aa3ad", lw=1, zorder=1)
        for axes, column in zip(curves, ("Return", "Cost"), strict=True):
            axes.set(title=f"{column} in training", xlabel="steps")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        for limit in {group.cell.limits["cost"] for group in groups if "cost" in group.cell.limits}:
            for line in plane.axvline, curves[1].axhline:
                line(limit, color=plots.LIMIT_COLOUR, linestyle="--", linewidth=1)

    return plots.svg(draw, (10.5, 3.3))
