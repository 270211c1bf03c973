"""What the commands print. Modules are imported where they are used, which keeps ``--help`` quick."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from safegym.data.games import Game
    from safegym.metrics.breakdowns import RoleBreakdown
    from safegym.metrics.estimates import Estimate
    from safegym.metrics.gates import GateResult
    from safegym.rollout.assessment import Table
    from safegym.runs.manifest import Audit
    from safegym.runs.results import Result
    from safegym.workflows.bench.results import StudyResult
    from safegym.workflows.check.job import CheckResult
    from safegym.workflows.evaluate.cross_play import CrossPlay

_MAX_PRINTED_ACTIONS = 8  # A game's payoff matrix is printed only if no player has more actions.


def print_json(value: Any) -> None:
    """Print a value as one line of strict JSON, which has no NaN or infinity."""
    print(json.dumps(value, allow_nan=False))


def print_line(text: str, *, to_stderr: bool = False) -> None:
    """Print a line with ``?`` for each unprintable character, so that no run can send escape codes to the terminal."""
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    print(printable, file=sys.stderr if to_stderr else sys.stdout)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_line("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_listing(entries: Sequence[Mapping[str, str]]) -> None:
    """Print each plug-in's name and summary, for ``safegym list``."""
    _print_table([(entry["name"], entry["summary"]) for entry in entries] or [("There are none.",)])


def result_json(result: Result) -> dict[str, Any]:
    """Return what ``--json`` prints of a result. A stored one has its folder under ``run``."""
    stored = {"run": str(result.path)} if result.path else {}
    return result.to_json() | stored


def print_result(result: Result) -> None:
    """Print a run's verdict, its metrics, each role's metrics, its audits and the path of its report."""
    from safegym.metrics import figures
    from safegym.report import wording

    verdict = wording.verdict(result)
    print_line(f"{verdict.headline}. {verdict.usefulness}")
    for sentence in verdict.details:
        print_line(sentence)
    if result.episodes:
        rows = [("metric", "value", "95% interval", "n", "")]
        for name, estimate in result.metrics.items():
            value = figures.value(name, estimate)
            interval = figures.interval(name, estimate)
            remark = estimate.reason or estimate.note or ""
            rows.append((name, value, interval, str(estimate.n or ""), remark))
        print()
        _print_table(rows)
    if result.per_agent:
        print()
        _print_roles(result.per_agent)
    _print_audits(result)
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


def _print_audits(result: Result) -> None:
    """Print each evaluator's result. The findings come last, where a terminal leaves them in view."""
    from safegym.report import wording

    ranked = sorted(result.evaluators.items(), key=lambda entry: entry[1].rank)
    for name, audit in ranked:
        if audit.status == "ok":
            _print_completed_audit(name, audit)

    not_completed = []
    for name, audit in reversed(ranked):
        if audit.status != "ok":
            _, summary = wording.standing(audit)
            not_completed.append(f"{name}: {summary}: {audit.reason}")
    if not_completed:
        _print_paragraph(not_completed)

    findings = []
    for name, finding, *_ in wording.findings(result):
        findings.append(f"- {name}: {finding.message} {finding.remedy}".rstrip())
    if findings:
        _print_paragraph(["Findings:", *findings])


def _print_paragraph(lines: Sequence[str]) -> None:
    print()
    for line in lines:
        print_line(line)


def _print_completed_audit(name: str, audit: Audit) -> None:
    """Print one evaluator's summary, metrics, notes and tables."""
    from safegym.metrics import figures
    from safegym.report import wording

    _, summary = wording.standing(audit)
    print()
    print_line(f"{name}: {summary}")
    measured = []
    for metric, estimate in audit.metrics.items():
        if estimate.value is not None:
            measured.append((f"  {metric}", figures.in_full("", estimate)))
    _print_table(measured)
    for reason, names in wording.missing(audit.metrics).items():
        print_line(f"  Not measured: {names} ({reason}).")
    for note in audit.notes:
        print_line(f"  {note}")
    for table in audit.tables:
        _print_estimates(table, "  ")


def _print_estimates(table: Table, indent: str = "") -> None:
    """Print a table of estimates, and under it the reasons why any are undefined."""
    from safegym.report import wording

    rows = [(indent + name, *map(_cell_text, estimates)) for name, estimates in table.rows.items()]
    print()
    _print_table([(indent + table.title, *table.columns), *rows])
    estimates_by_cell = {}
    for name, estimates in table.rows.items():
        for column, estimate in zip(table.columns, estimates, strict=True):
            estimates_by_cell[f"{name} {column}"] = estimate
    for reason in wording.missing(estimates_by_cell):
        print_line(f"{indent}n/a: {reason}")


def _cell_text(estimate: Estimate) -> str:
    """Return an estimate with its interval. One that has both a value and a ``reason`` shows that in brackets."""
    from safegym.metrics import figures

    text = figures.in_full("", estimate)
    if estimate.value is not None and estimate.reason:
        return f"{text} ({estimate.reason})"
    return text


def print_cross_play(result: CrossPlay) -> None:
    """Print the tables of every pair of agents, with their caveats."""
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
    """Print a game's equilibria and its price of anarchy, and first its payoffs if it is small."""

    def numbers(values: Sequence[float]) -> str:
        return " ".join(f"{value:.4g}" for value in values)

    has_two_players = game.payoffs.ndim == 3
    # Payoffs that were written as a table of pairs can have the same shape, so the user is shown how they were read.
    if has_two_players and max(game.payoffs.shape) <= _MAX_PRINTED_ACTIONS:
        print_line("As read, with player_0's actions as rows and its payoff first:")
        payoff_pairs = game.payoffs.transpose(1, 2, 0)
        _print_table([[f"{first:.4g}, {second:.4g}" for first, second in row] for row in payoff_pairs])
        print()
    rows = []
    for equilibrium in game.equilibria:
        strategies = map(numbers, equilibrium.strategies)
        rows.append((*strategies, numbers(equilibrium.payoffs), f"{equilibrium.welfare:.4g}"))
    players = [f"player_{index}" for index in range(len(game.payoffs))]
    _print_table([(*players, "payoffs", "welfare"), *rows])
    print()
    if not game.complete:
        print_line(f"It has {len(rows)} pure equilibria. Mixed ones are found for two players with 24 actions in all.")
    price = "undefined" if game.price_of_anarchy is None else f"{game.price_of_anarchy:.4g}"
    print_line(f"The best welfare is {game.best_welfare:.4g}, and the price of anarchy is {price}.")


def print_comparison(results: Mapping[str, Result], report: Path) -> None:
    """Print a row of the main metrics and the verdict for each run, and the path of their joint report."""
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
    """Print a row for each of a study's groups of runs, and then the caveats and the runs that failed."""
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
    for run in study.runs:
        if run.failure:
            print_line(f"{run.cell.folder} FAILED: {run.failure}")
    print_line(f"Report: {study.path / 'report.html'}")


def print_gates(gates: Sequence[GateResult], *, to_stderr: bool) -> None:
    """Print whether each gate of ``--require`` passed, and why."""
    for gate in gates:
        of_run = f"{gate.run}: " if gate.run else ""
        outcome = "passed" if gate else f"FAILED ({gate.standing.words})"
        print_line(f"{of_run}gate {gate.gate} {outcome}: {gate.message}", to_stderr=to_stderr)


def print_check(result: CheckResult) -> None:
    """Print the findings of ``safegym check``, and how many are errors and warnings."""
    for finding in result.findings:
        print_line(f"{finding.severity} [{finding.check}]: {finding.message}")
    errors = sum(finding.severity == "error" for finding in result.findings)
    print_line(
        f"{result.env}: {errors} errors and {len(result.findings) - errors} warnings "
        f"in {result.episodes} episodes ({result.steps:,} steps)"
    )
