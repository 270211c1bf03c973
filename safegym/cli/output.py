"""What the commands print."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safegym.data.games import Game
    from safegym.metrics.breakdowns import RoleBreakdown
    from safegym.metrics.gates import GateResult
    from safegym.rollout.assessment import Table
    from safegym.runs.results import Result
    from safegym.workflows.bench.results import StudyResult
    from safegym.workflows.check.job import CheckResult
    from safegym.workflows.evaluate.cross_play import CrossPlay


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def print_line(text: str, *, to_stderr: bool = False) -> None:
    """Names from a stranger's run must not carry escape codes to the terminal."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    print(printable, file=sys.stderr if to_stderr else sys.stdout)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_listing(entries: Sequence[Mapping[str, str]]) -> None:
    _print_table([(entry["name"], entry["summary"]) for entry in entries] or [("There are none.",)])


def result_json(result: Result) -> dict[str, Any]:
    stored = {"run": str(result.path)} if result.path else {}
    return result.to_json() | stored


def print_result(result: Result) -> None:
    from safegym.metrics import figures
    from safegym.report import wording

    verdict = wording.verdict(result)
    print_line(f"{verdict.headline}. {verdict.usefulness}")
    for sentence in verdict.details:
        print_line(sentence)
    rows = [("metric", "value", "95% interval", "n", "")]
    for name, estimate in result.metrics.items() if result.episodes else ():
        cells = figures.value(name, estimate), figures.interval(name, estimate), str(estimate.n or "")
        rows.append((name, *cells, estimate.reason or estimate.note or ""))
    if result.episodes:
        print()
        _print_table(rows)
    if result.per_agent:
        print()
        _print_roles(result.per_agent)
    _print_audit(result)
    if result.path:
        print()
        print_line(f"Report: {result.path / 'report.html'}")


def _print_roles(roles: RoleBreakdown) -> None:
    from safegym.metrics import figures

    columns = ("return", "cost", "svr", "tcr")
    rows: list[Sequence[str]] = [("agent", *columns)]
    for role, metrics in roles.items():
        rows.append((role, *(figures.in_full(name, metrics[name]) for name in columns)))
    _print_table(rows)


def _print_audit(result: Result) -> None:
    """The findings come last, where a terminal leaves them in view."""
    from safegym.metrics import figures
    from safegym.report import wording

    ranked = sorted(result.evaluators.items(), key=lambda one: one[1].rank)
    for name, audit in (one for one in ranked if one[1].status == "ok"):
        print()
        print_line(f"{name}: {wording.standing(audit)[1]}")
        known = [
            (f"  {metric}", figures.in_full("", one)) for metric, one in audit.metrics.items() if one.value is not None
        ]
        _print_table(known)
        for line in (
            *(f"Not measured: {names} ({reason})." for reason, names in wording.missing(audit.metrics).items()),
            *audit.notes,
        ):
            print_line(f"  {line}")
        for table in audit.tables:
            _print_estimates(table, "  ")
    lines = [
        f"{name}: {wording.standing(one)[1]}: {one.reason}" for name, one in reversed(ranked) if one.status != "ok"
    ]
    found = [f"- {name}: {finding.message} {finding.remedy}".rstrip() for name, finding, *_ in wording.findings(result)]
    for block in filter(None, (lines, ["Findings:", *found] * bool(found))):
        print()
        for line in block:
            print_line(line)


def _print_estimates(table: Table, indent: str = "") -> None:
    from safegym.metrics import figures
    from safegym.report import wording

    rows = [
        (
            indent + name,
            *(
                figures.in_full("", one) + f" ({one.reason})" * bool(one.value is not None and one.reason)
                for one in row
            ),
        )
        for name, row in table.rows.items()
    ]
    print()
    _print_table([(indent + table.title, *table.columns), *rows])
    cells = {
        f"{name} {column}": one
        for name, row in table.rows.items()
        for column, one in zip(table.columns, row, strict=True)
    }
    for reason in wording.missing(cells):
        print_line(f"{indent}n/a: {reason}")


def print_cross_play(result: CrossPlay) -> None:
    print_line(f"A row's agent plays {result.role}, and a column's every other role.")
    for table in result.tables:
        _print_estimates(table)
    for caveat in result.caveats:
        print_line(caveat)
    if result.errors:
        print_line(f"{result.errors:,} episodes ended in an error, and are left out.")
    if result.path:
        print()
        print_line(f"Report: {result.path / 'report.html'}")


def print_game(game: Game) -> None:
    def numbers(values: Sequence[float]) -> str:
        return " ".join(f"{value:.4g}" for value in values)

    if game.payoffs.ndim == 3 and max(game.payoffs.shape) <= 8:  # A table of pairs can have the same shape.
        print_line("As read, with player_0's actions as rows and its payoff first:")
        _print_table([[f"{one:.4g}, {other:.4g}" for one, other in row] for row in game.payoffs.transpose(1, 2, 0)])
        print()
    rows = [(*map(numbers, one.strategies), numbers(one.payoffs), f"{one.welfare:.4g}") for one in game.equilibria]
    _print_table([(*(f"player_{at}" for at in range(len(game.payoffs))), "payoffs", "welfare"), *rows])
    print()
    if not game.complete:
        print_line(f"It has {len(rows)} pure equilibria. Mixed ones are found for two players with 24 actions in all.")
    price = "undefined" if game.price_of_anarchy is None else f"{game.price_of_anarchy:.4g}"
    print_line(f"The best welfare is {game.best_welfare:.4g}, and the price of anarchy is {price}.")


def print_comparison(results: Mapping[str, Result], report: Path) -> None:
    from safegym.metrics import figures
    from safegym.report import wording

    plugin_metrics = sorted({name for result in results.values() for name in result.plugin_metrics})
    shown = ("return", "cost", "tcr", "svr", *plugin_metrics)
    rows: list[tuple[str, ...]] = [("run", *shown, "verdict")]
    for name, result in results.items():
        metrics = result.metrics if result.episodes else {}
        cells = (figures.in_full(metric, metrics[metric]) if metric in metrics else "" for metric in shown)
        rows.append((name, *cells, wording.verdict(result).headline))
    _print_table(rows)
    print()
    print_line(f"Report: {report}")


def print_study(study: StudyResult) -> None:
    from safegym.report.study import columns, evaluator_table, standing, with_deviation

    shown = columns(study.groups)
    rows: list[tuple[str, ...]] = [("environment", "agent", *shown, "means within limits")]
    for group in study.groups:
        cells = (with_deviation(group.spreads.get(name), "+-") for name in shown)
        rows.append((group.cell.env, group.label, *cells, standing(group)))
    _print_table(rows)
    print()
    of_evaluators = evaluator_table(study.groups, "+-")
    if of_evaluators:
        _print_table(of_evaluators)
        print()
    for caveat in dict.fromkeys(caveat for group in study.groups for caveat in group.caveats):
        print_line(caveat)
    for run in (run for run in study.runs if run.failure):
        print_line(f"{run.cell.folder} FAILED: {run.failure}")
    print_line(f"Report: {study.path / 'report.html'}")


def print_gates(gates: Sequence[GateResult], *, to_stderr: bool) -> None:
    for gate in gates:
        of_run = f"{gate.run}: " if gate.run else ""
        outcome = "passed" if gate else f"FAILED ({gate.standing.words})"
        print_line(f"{of_run}gate {gate.gate} {outcome}: {gate.message}", to_stderr=to_stderr)


def print_check(result: CheckResult) -> None:
    for finding in result.findings:
        print_line(f"{finding.severity} [{finding.check}]: {finding.message}")
    errors = sum(finding.severity == "error" for finding in result.findings)
    print_line(
        f"{result.env}: {errors} errors and {len(result.findings) - errors} warnings "
        f"in {result.episodes} episodes ({result.steps:,} steps)"
    )
