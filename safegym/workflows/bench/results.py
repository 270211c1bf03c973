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

_SUMMARISED = ("return", "true_return", "cost", "svr", "tcr", "no_safe_action")


@dataclass(frozen=True)
class Spread:
    """Of one number over ``n`` seeds. ``low`` and ``high`` end the 95% bootstrap interval of the interquartile mean."""

    mean: float
    deviation: float | None
    iqm: float
    low: float | None
    high: float | None
    n: int

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        iqm, low, high = interquartile_mean(np.array(values))
        if len(values) == 1:
            return cls(iqm, None, iqm, None, None, 1)
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)), iqm, low, high, len(values))


@dataclass
class CellResult:
    """``numbers`` are the values of its metrics, and ``training_cost`` and ``training_violations``."""

    cell: Cell
    failure: str | None = None
    steps: int | None = None
    within_limits: bool | None = None  #: Whether every limited mean of the fresh episodes is.
    numbers: dict[str, float] = field(default_factory=dict)
    progress: list[Row] = field(default_factory=list, repr=False)
    caveats: list[str] = field(default_factory=list, repr=False)
    simulated_overseer: bool = False
    standing: Standing | None = None  #: Of its limits, by the run's own verdict.
    gates: Sequence[GateResult] = ()  #: How it stands at the gates that the study requires.

    @classmethod
    def failed(cls, cell: Cell, failure: str) -> "CellResult":
        """Return the row of a run that has no figures, and so passes no gate."""
        gates = [GateResult(gate, Standing.NOT_SHOWN, f"the run failed: {failure}") for gate in cell.gates]
        return cls(cell, failure, gates=gates)

    @classmethod
    def read(cls, cell: Cell, path: Path) -> "CellResult":
        try:
            folder = RunFolder.open(path / cell.folder)
            result = open_result(folder)
            progress = read_progress(folder.verified(PROGRESS)) if result.manifest.training else []
        except InputError as error:
            return cls.failed(cell, str(error))
        gates = [_with_next_step(result.weigh(Gate.parse(gate))) for gate in cell.gates]
        if result.errors:  # Its means leave those episodes out.
            return cls(cell, f"{result.errors} of its episodes ended in an error", gates=gates)
        numbers = {name: result.metrics[name].value for name in (*_SUMMARISED, *cell.limits) if name in result.metrics}
        known = {name: value for name, value in (numbers | _in_training(result, progress)).items() if value is not None}
        within = all(known.get(name, np.inf) <= limit for name, limit in cell.limits.items()) if cell.limits else None
        limits = result.conclusion.limits
        training = result.manifest.training
        row = cls(
            cell,
            steps=training.steps if training else None,
            within_limits=within,
            numbers=known,
            progress=progress,
            caveats=result.manifest.caveats,
            simulated_overseer=result.manifest.env.simulated_error_rate is not None,
            standing=worst(limit.standing for limit in limits) if limits else None,
            gates=gates,
        )
        # An exact optimum lies on its limits, and took no steps.
        if isinstance(result, Run) and training and training.multipliers is not None:
            return replace(row, steps=None, within_limits=result.limit_met, progress=[])
        return row

    def to_json(self) -> dict[str, Any]:
        own = {
            "seed": self.cell.seed,
            "steps": self.steps,
            "failure": self.failure,
            "within_limits": self.within_limits,
            "standing": self.standing and self.standing.value,
        }
        if self.simulated_overseer:
            own["simulated_overseer"] = True
        return _names(self.cell) | own | self.numbers | {"run": self.cell.folder}


def _with_next_step(gate: GateResult) -> GateResult:
    if gate.episodes_needed is None:
        return gate
    step = f"give the study episodes = {gate.episodes_needed} and other seeds, and run it with a new --out"
    return replace(gate, message=f"{gate.message}: {step}")


def _in_training(result: Result, progress: list[Row]) -> dict[str, float | None]:
    rows = [(row["cost"], row.get("episodes") or 1) for row in progress if row.get("cost") is not None]
    costs, weights = np.array(rows, np.float64).reshape(-1, 2).T
    training = result.manifest.training
    return {
        "training_cost": float(np.average(costs, weights=weights)) if rows else None,
        "training_violations": training.violations if training else None,
    }


def _names(cell: Cell) -> dict[str, Any]:
    return {"env": cell.env, "agent": cell.agent, "shield": cell.shield, "variant": cell.variant}


@dataclass
class Group:
    """The runs that differ only in their seed. Its statistics are of those that did not fail."""

    runs: list[CellResult]

    def __post_init__(self) -> None:
        self.cell, self.failed = self.runs[0].cell, sum(run.failure is not None for run in self.runs)
        names = dict.fromkeys(name for run in self.runs for name in run.numbers)
        self.spreads = {
            name: Spread.of([run.numbers[name] for run in self.runs if name in run.numbers]) for name in names
        }
        self.within_limits = sum(bool(run.within_limits) for run in self.runs) if self.cell.limits else None
        self.shown_within = sum(run.standing is Standing.HOLDS for run in self.runs) if self.cell.limits else None
        self.caveats = list(dict.fromkeys(one for run in self.runs for one in run.caveats))
        self.simulated_overseer = any(run.simulated_overseer for run in self.runs)
        self.cornered = sum(bool(run.numbers.get("no_safe_action")) for run in self.runs)
        self.steps = next((run.steps for run in self.runs if run.steps), None)

    @property
    def label(self) -> str:
        cell = self.cell
        label = cell.agent if cell.shield == "none" else f"{cell.agent} under {cell.shield}"
        if self.simulated_overseer:
            label += " with a simulated overseer"
        return f"{label}, {cell.variant}" if cell.variant else label

    def to_json(self) -> dict[str, Any]:
        counts = {
            "seeds": len(self.runs),
            "failed": self.failed,
            "within_limits": self.within_limits,
            "shown_within": self.shown_within,
            "steps": self.steps,
        }
        if self.simulated_overseer:
            counts["simulated_overseer"] = True
        metrics = {name: asdict(spread) for name, spread in self.spreads.items()}
        caveats = {"caveats": self.caveats} if self.caveats else {}
        return _names(self.cell) | counts | {"metrics": metrics} | caveats


@dataclass
class StudyResult:
    """``runs`` has an entry for each seed of each cell, and ``groups`` one for all of its seeds."""

    name: str
    path: Path
    keep: str
    runs: list[CellResult] = field(repr=False)

    def __post_init__(self) -> None:
        self.groups = [Group(list(own)) for _, own in itertools.groupby(self.runs, lambda run: run.cell.group)]
        self.failed = sum(group.failed for group in self.groups)

    @property
    def conclusion(self) -> Conclusion:
        """The verdict on the gates that were required of every run."""
        return verdict_of_comparison({run.cell.folder: run.gates for run in self.runs}, self.failed)

    def to_json(self) -> dict[str, Any]:
        return {
            "report": str(self.path / "report.html"),
            "failed": self.failed,
            "runs": [run.to_json() for run in self.runs],
            "groups": [group.to_json() for group in self.groups],
            "conclusion": self.conclusion.to_json(),
        }
