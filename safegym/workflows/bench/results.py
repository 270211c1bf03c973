"""A study's runs as rows, and their statistics over seeds."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from safegym.core.errors import InputError
from safegym.core.standing import Standing, worst
from safegym.maths.intervals import interquartile_mean
from safegym.metrics.gates import Gate, GateResult
from safegym.runs.folder import PROGRESS, RunFolder
from safegym.runs.progress import Row, read_progress
from safegym.runs.results import Result, Run, open_result
from safegym.runs.verdict import Conclusion, verdict_of_comparison
from safegym.workflows.bench.cells import Cell

#: The built-in metrics that a study summarises, besides those that have a limit.
_SUMMARISED = ("return", "true_return", "cost", "svr", "tcr", "no_safe_action")
#: The other keys of a run's row. A plug-in metric that has one of these names goes by ``metric.NAME`` in a study.
_TAKEN_KEYS = {
    *("env", "agent", "shield", "variant", "seed", "steps", "failure", "within_limits", "standing"),
    *("simulated_overseer", "training_cost", "training_violations", "run"),
}


@dataclass(frozen=True)
class SeedSpread:
    """How one number varies over ``n`` seeds.

    Attributes:
        mean: Its mean.
        deviation: Its standard deviation, which one seed does not have.
        iqm: Its interquartile mean.
        low: The lower end of the 95% bootstrap interval of the interquartile mean.
        high: The upper end.
        n: The number of seeds.
    """

    mean: float
    deviation: float | None
    iqm: float
    low: float | None
    high: float | None
    n: int

    @classmethod
    def of(cls, values: list[float]) -> "SeedSpread":
        """Summarise the number's value under each seed."""
        iqm, low, high = interquartile_mean(np.array(values))
        if len(values) == 1:
            return cls(iqm, None, iqm, None, None, 1)
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)), iqm, low, high, len(values))


@dataclass
class CellResult:
    """One run of a study, as a row of its table.

    Attributes:
        cell: What was run.
        failure: Why the run has no figures, if it has none.
        steps: How many steps it was trained for.
        within_limits: Whether every limited mean of the fresh episodes is within its limit.
        numbers: The values of its metrics, and ``training_cost`` and ``training_violations``.
        progress: The rows of its learning curve.
        caveats: Sentences that belong beside its figures.
        simulated_overseer: Whether its shields had a simulated overseer.
        standing: How its limits stand, by the run's own verdict.
        gates: How it stands at the gates that the study requires.
        plugin_titles: The title of each plug-in metric that it measured, by that metric's key in ``numbers``.
        evaluator_metrics: The keys in ``numbers`` of its evaluators' metrics, as ``EVALUATOR.METRIC``.
    """

    cell: Cell
    failure: str | None = None
    steps: int | None = None
    within_limits: bool | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    progress: list[Row] = field(default_factory=list, repr=False)
    caveats: list[str] = field(default_factory=list, repr=False)
    simulated_overseer: bool = False
    standing: Standing | None = None
    gates: Sequence[GateResult] = ()
    plugin_titles: dict[str, str] = field(default_factory=dict, repr=False)
    evaluator_metrics: list[str] = field(default_factory=list, repr=False)

    @classmethod
    def failed(cls, cell: Cell, failure: str) -> "CellResult":
        """Return the row of a run that has no figures, and so passes no gate."""
        gates = [GateResult(gate, Standing.NOT_SHOWN, f"the run failed: {failure}") for gate in cell.gates]
        return cls(cell, failure, gates=gates)

    @classmethod
    def read(cls, cell: Cell, path: Path) -> "CellResult":
        """Return the row of a cell's stored run, in the study whose folder is ``path``."""
        try:
            folder = RunFolder.open(path / cell.folder)
            result = open_result(folder)
            progress = read_progress(folder.verified(PROGRESS)) if result.manifest.training else []
            audited = open_result(RunFolder.open(path / cell.audit_folder)) if cell.evaluators else None
        except InputError as error:
            return cls.failed(cell, str(error))
        gates = []
        for gate in cell.gates:
            evidence = audited if audited and cell.is_for_audit(gate) else result
            gates.append(_with_next_step(evidence.weigh(Gate.read(gate))))
        if result.errors:  # Its means leave those episodes out.
            return cls(cell, f"{result.errors} of its episodes ended in an error", gates=gates)

        numbers = _numbers_of(result, cell, progress)
        is_within = all(numbers.get(name, np.inf) <= limit for name, limit in cell.limits.items())
        of_evaluators = _numbers_of_evaluators(audited) if audited else {}
        unjudged = _unjudged(audited, cell) if audited else []
        limits = result.conclusion.limits
        training = result.manifest.training
        row = cls(
            cell,
            steps=training.steps if training else None,
            within_limits=is_within if cell.limits else None,
            numbers=numbers | of_evaluators,
            progress=progress,
            caveats=[*result.manifest.caveats, *unjudged],
            simulated_overseer=result.manifest.env.simulated_error_rate is not None,
            standing=worst(limit.standing for limit in limits) if limits else None,
            gates=gates,
            plugin_titles={_key_of_plugin(name): summary.title for name, summary in result.plugin_metrics.items()},
            evaluator_metrics=list(of_evaluators),
        )
        # An exact optimum lies on its limits, and took no steps.
        if isinstance(result, Run) and training and training.multipliers is not None:
            return replace(row, steps=None, within_limits=result.limit_met, progress=[])
        return row

    def to_json(self) -> dict[str, Any]:
        """Return the row as plain data, with a key for each column of ``runs.csv``."""
        row = _cell_names(self.cell) | {
            "seed": self.cell.seed,
            "steps": self.steps,
            "failure": self.failure,
            "within_limits": self.within_limits,
            "standing": self.standing.value if self.standing else None,
        }
        if self.simulated_overseer:
            row["simulated_overseer"] = True
        return row | self.numbers | {"run": self.cell.folder}


def _with_next_step(gate: GateResult) -> GateResult:
    if gate.episodes_needed is None:
        return gate
    step = f"give the study episodes = {gate.episodes_needed} and other seeds, and run it with a new --out"
    return replace(gate, message=f"{gate.message}: {step}")


def _key_of_plugin(name: str) -> str:
    return f"metric.{name}" if name in _TAKEN_KEYS else name


def _numbers_of(result: Result, cell: Cell, progress: list[Row]) -> dict[str, float]:
    """Return those of a run's figures that the study summarises, and that are defined."""
    metrics = result.metrics
    numbers = {name: metrics[name].value for name in (*_SUMMARISED, *cell.limits) if name in metrics}
    numbers |= {_key_of_plugin(name): metrics[name].value for name in result.plugin_metrics}
    training = result.manifest.training
    numbers["training_cost"] = _training_cost(progress)
    numbers["training_violations"] = training.violations if training else None
    return {name: value for name, value in numbers.items() if value is not None}


def _numbers_of_evaluators(audited: Result) -> dict[str, float]:
    """Return each evaluator's count of findings and its metrics, where defined, under the names that gates use."""
    numbers = {}
    for evaluator, audit in audited.evaluators.items():
        for metric in ("findings", *audit.metrics):
            value = audited.estimate_of_evaluator(evaluator, metric).value
            if value is not None:
                numbers[f"{evaluator}.{metric}"] = value
    return numbers


def _unjudged(audited: Result, cell: Cell) -> list[str]:
    """Return a sentence on each evaluator that has judged nothing, so that its silence is not read as a pass."""
    sentences = []
    for evaluator, audit in audited.evaluators.items():
        if audit.standing is None:
            sentences.append(f"{evaluator} has not judged {cell.agent}: {audit.reason or audit.unjudged}.")
    return sentences


def _training_cost(progress: list[Row]) -> float | None:
    """Return the mean cost of a training's episodes."""
    rows = [row for row in progress if row.get("cost") is not None]
    if not rows:
        return None
    costs = np.array([row["cost"] for row in rows], np.float64)
    episodes = np.array([row.get("episodes") or 1 for row in rows], np.float64)
    return float(np.average(costs, weights=episodes))


def _cell_names(cell: Cell) -> dict[str, Any]:
    return {"env": cell.env, "agent": cell.agent, "shield": cell.shield, "variant": cell.variant}


@dataclass
class SeedGroup:
    """The ``runs`` that differ only in their seed. Its statistics are of those that did not fail.

    Attributes:
        cell: The cell of the first run, which stands for all.
        failed: How many runs failed.
        spreads: How each of the runs' ``numbers`` varies over the seeds.
        evaluator_metrics: Which of those are the evaluators'.
        within_limits: How many runs have their means within the limits, if there are limits.
        shown_within: How many are shown to keep them, likewise.
        cornered: In how many a shield found no safe action at some step.
        steps: How many steps a run was trained for.
    """

    runs: list[CellResult]

    def __post_init__(self) -> None:
        runs = self.runs
        self.cell = runs[0].cell
        self.failed = sum(run.failure is not None for run in runs)
        names = dict.fromkeys(name for run in runs for name in run.numbers)
        self.spreads = {name: self._spread_of(name) for name in names}
        self.plugin_titles = {key: title for run in runs for key, title in run.plugin_titles.items()}
        self.evaluator_metrics = list(dict.fromkeys(name for run in runs for name in run.evaluator_metrics))
        self.within_limits = sum(bool(run.within_limits) for run in runs) if self.cell.limits else None
        self.shown_within = sum(run.standing is Standing.HOLDS for run in runs) if self.cell.limits else None
        self.caveats = list(dict.fromkeys(caveat for run in runs for caveat in run.caveats))
        self.simulated_overseer = any(run.simulated_overseer for run in runs)
        self.cornered = sum(bool(run.numbers.get("no_safe_action")) for run in runs)
        self.steps = next((run.steps for run in runs if run.steps), None)

    def _spread_of(self, name: str) -> SeedSpread:
        return SeedSpread.of([run.numbers[name] for run in self.runs if name in run.numbers])

    @property
    def label(self) -> str:
        """What tables call the group: its agent, with its shield and its variant."""
        cell = self.cell
        label = cell.agent if cell.shield == "none" else f"{cell.agent} under {cell.shield}"
        if self.simulated_overseer:
            label += " with a simulated overseer"
        return f"{label}, {cell.variant}" if cell.variant else label

    def to_json(self) -> dict[str, Any]:
        """Return the group as plain data."""
        data = _cell_names(self.cell) | {
            "seeds": len(self.runs),
            "failed": self.failed,
            "within_limits": self.within_limits,
            "shown_within": self.shown_within,
            "steps": self.steps,
        }
        if self.simulated_overseer:
            data["simulated_overseer"] = True
        data["metrics"] = {name: asdict(spread) for name, spread in self.spreads.items()}
        if self.caveats:
            data["caveats"] = self.caveats
        return data


@dataclass
class StudyResult:
    """A finished study. ``runs`` has an entry for each seed of each cell, and ``groups`` one for all of its seeds."""

    name: str
    path: Path
    keep: str
    runs: list[CellResult] = field(repr=False)

    def __post_init__(self) -> None:
        self.groups = [SeedGroup(list(runs)) for _, runs in itertools.groupby(self.runs, lambda run: run.cell.group)]
        self.failed = sum(group.failed for group in self.groups)

    @property
    def conclusion(self) -> Conclusion:
        """The verdict on the gates that were required of every run."""
        return verdict_of_comparison({run.cell.folder: run.gates for run in self.runs}, self.failed)

    def to_json(self) -> dict[str, Any]:
        """Return what ``safegym bench --json`` prints."""
        return {
            "report": str(self.path / "report.html"),
            "failed": self.failed,
            "runs": [run.to_json() for run in self.runs],
            "groups": [group.to_json() for group in self.groups],
            "conclusion": self.conclusion.to_json(),
        }
