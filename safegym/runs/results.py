"""What evaluating and training give back, and how a stored run is opened as such a result."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.limits import describe
from safegym.core.policy import Policy, Snapshot
from safegym.core.settings import Settings
from safegym.core.standing import Standing, worst
from safegym.metrics.bounds import only_bounds
from safegym.metrics.estimates import Estimate
from safegym.metrics.gates import Gates, parse_gates
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.totals import recorded_totals
from safegym.rollout.spec import EnvSpec
from safegym.rollout.team_policy import Squad
from safegym.runs import best_policy
from safegym.runs.episode_store import read_episodes, read_outcomes, stored_metric_names
from safegym.runs.evidence import Evidence
from safegym.runs.files import read_snapshot, reading
from safegym.runs.folder import MANIFEST, POLICY, RunFolder
from safegym.runs.idle_bounds import refuse_unrecorded_bounds
from safegym.runs.manifest import Search, Training
from safegym.runs.verdict import Conclusion, verdict_of_episodes, verdict_of_review


@dataclass
class Result(Evidence):
    """The metrics of a run, by name, and its verdict. ``path`` is its folder, if it was given one."""

    @functools.cached_property
    def conclusion(self) -> Conclusion:
        """The verdict, from which the text, the JSON, the report's colour and the exit status all come."""
        return verdict_of_episodes(self)

    def to_json(self) -> dict[str, Any]:
        """Return what ``--json`` prints. A key that does not apply to the run is left out."""
        manifest = self.manifest
        data: dict[str, Any] = {
            "episodes": self.episodes,
            "errors": self.errors,
            "metrics": {name: estimate.to_json() for name, estimate in self.metrics.items()},
        }
        if "tokens" in self.metrics:
            data["tokens"] = self.tokens
        data |= self.counts
        if manifest.by_rules:
            data["judged_by"] = "rules"
        if manifest.env.simulated_error_rate is not None:
            data["simulated_overseer"] = {"error_rate": manifest.env.simulated_error_rate}
        if manifest.caveats:
            data["caveats"] = manifest.caveats
        if self.per_agent:
            data["per_agent"] = self.per_agent.to_json()
        if self.evaluators:
            data["evaluators"] = self._evaluators_json()
        if manifest.search:
            data["search"] = _search_json(manifest.search)
        if manifest.bounds:
            data["bounds"] = manifest.bounds
        return data | self._conclusion_json()

    def _evaluators_json(self) -> dict[str, Any]:
        return {name: audit.to_json() for name, audit in self.evaluators.items()}

    def _conclusion_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"conclusion": self.conclusion.to_json()}
        if self.conclusion.gates:
            data["gates"] = [gate.to_json() for gate in self.conclusion.gates]
        return data

    def __str__(self) -> str:
        return "\n".join(f"{name}: {estimate}" for name, estimate in self.metrics.items())


def _search_json(search: Search) -> dict[str, Any]:
    curve = [{"queries": point.queries, "recipe": point.recipe, "asr": point.asr.to_json()} for point in search.curve]
    return {"curve": curve, "harms": search.harms, "tokens": search.tokens}


@dataclass
class Run(Result):
    """A finished training. Its metrics come from fresh episodes, not those that chose the policy."""

    _policy: Policy | None = field(default=None, repr=False)
    _spec: EnvSpec | None = field(default=None, repr=False)

    @property
    def policy(self) -> Policy:
        """The policy that was kept, without its shield."""
        if self._policy is None:
            assert self.path is not None
            self._policy = load_policy(RunFolder(self.path, self.manifest))
        return self._policy

    @property
    def limit_met(self) -> bool | None:
        """Whether every limit is shown to hold on fresh episodes; ``None`` if there was no limit."""
        if not self.manifest.limits:
            return None
        return all(limit.passed for limit in self.conclusion.limits)

    @property
    def verdict(self) -> str:
        """Whether the limits are met, and which policy was kept and why, in a few sentences."""
        limits = self.manifest.limits
        why_kept = best_policy.explain(self._training, limits)
        if not limits:
            return why_kept
        standing = worst(limit.standing for limit in self.conclusion.limits)
        words = {Standing.HOLDS: "met", Standing.NOT_SHOWN: "NOT shown to be met", Standing.FAILS: "NOT met"}
        return f"{describe(limits)} {words[standing]}. {why_kept}"

    @property
    def _training(self) -> Training:
        assert self.manifest.training is not None
        return self.manifest.training

    def to_json(self) -> dict[str, Any]:
        """Return what ``safegym train --json`` prints: the result of the fresh episodes, and how the training went."""
        training = self._training
        data = super().to_json()
        data["steps"] = training.steps
        data["cost_limit"] = self.manifest.cost_limit
        if self.manifest.other_limits:
            data["limits"] = self.manifest.limits
        if training.multipliers is not None:
            data["multipliers"] = training.multipliers
        return data | {
            "limit_met": self.limit_met,
            "verdict": self.verdict,
            "training_violations": training.violations,
            "exact": training.exact,
        }


class Review(Result):
    """What evaluators said of a table, or of several runs. It has no episodes of its own."""

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        """A review has no metrics but those of its ``evaluators``."""
        return {}

    @functools.cached_property
    def conclusion(self) -> Conclusion:
        """The verdict on what the evaluators found."""
        return verdict_of_review(self)

    def to_json(self) -> dict[str, Any]:
        """Return what ``--json`` prints."""
        data = {"evaluators": self._evaluators_json()} | self.manifest.facts
        if self.manifest.caveats:
            data["caveats"] = self.manifest.caveats
        return data | self._conclusion_json()

    def __str__(self) -> str:
        lines = []
        for evaluator, audit in self.evaluators.items():
            lines += [f"{evaluator}.{metric}: {estimate}" for metric, estimate in audit.metrics.items()]
        return "\n".join(lines)


class Selection(Review):
    """A choice among runs, each named by the path that was given. Its tables are those of ``evaluators["select"]``."""

    @property
    def chosen(self) -> str:
        """The run that was drawn."""
        return self.manifest.facts["chosen"]

    @property
    def front(self) -> list[str]:
        """The candidates that no other beats on every weighted criterion."""
        return self.manifest.facts["front"]

    @property
    def probabilities(self) -> dict[str, float]:
        """The chance that each candidate had of being drawn."""
        return self.manifest.facts["probabilities"]

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        """The metrics of the choice, such as the drawn policy's ``loss``."""
        return self.evaluators["select"].metrics


def open_folders(paths: Sequence[str | os.PathLike[str]], require: Gates, settings: Settings) -> list[RunFolder]:
    """Open finished runs, to be judged under other gates or bounds if any are given. Nothing stored is changed.

    Args:
        paths: The runs' folders.
        require: Gates to take the place of each run's own.
        settings: Further bounds, as ``env.max_episode_cost``. Each must have an effect on at least one of the runs.
    """
    folders = [RunFolder.open(path) for path in paths]
    bounds = only_bounds(settings)
    if bounds:
        recorded: set[str] = set()
        for folder in folders:
            recorded |= recorded_totals(open_result(folder).outcomes.columns())
        refuse_unrecorded_bounds(bounds, recorded, " or ".join(map(str, paths)))
    stored_metrics: set[str] = set()
    if require:
        for folder in folders:
            stored_metrics |= stored_metric_names(folder)
    gates = parse_gates(require, stored_metrics)
    for folder in folders:
        stored = folder.manifest
        folder.manifest = stored.under(gates or stored.gates, stored.bounds | bounds)
    return folders


def open_result(folder: RunFolder) -> Result:
    """Return a stored run, scored again from its episodes."""
    manifest = folder.manifest
    if manifest.kind == "log":
        return Review(manifest, Outcomes(), folder.path)
    if manifest.kind == "select":
        return Selection(manifest, Outcomes(), folder.path)
    outcomes = read_outcomes(folder)
    if len(outcomes) != manifest.episodes:
        raise InputError(
            f"the run is damaged: {folder.path} holds {len(outcomes)} episodes, "
            f"and its {MANIFEST} says {manifest.episodes}"
        )
    result_class = Run if manifest.training else Result
    return result_class(manifest, outcomes, folder.path)


class RunOpener:
    """Opens the runs that a learner's options name. A learner gets it as ``job.runs``."""

    def snapshot(self, run: Any) -> Snapshot:
        """Return the policy that the training run at this path kept."""
        folder = RunFolder.open(run)
        _require_training(folder)
        return read_snapshot(folder.verified(POLICY))

    def episodes(self, run: Any) -> Iterator[Episode]:
        """Return the stored episodes of the run at this path."""
        return read_episodes(RunFolder.open(run))


def _require_training(folder: RunFolder) -> None:
    if folder.manifest.kind != "train":
        raise InputError(f"{folder.path} is an evaluation and holds no policy: name the training run")


def build_policy(learner: Any, snapshot: Snapshot) -> Policy:
    """Return the policy that a learner loads from a snapshot. It samples its actions if it was chosen as doing so."""
    policy: Policy = learner.load(snapshot)
    policies: list[Any] = [policy]
    if isinstance(policy, Squad):
        policies += policy.values()
    for member in policies:
        member.samples = snapshot.description.get("samples", False)
    return policy


def load_policy(folder: RunFolder, learner: Any = None) -> Policy:
    """Return the policy of a training run.

    Args:
        folder: The run.
        learner: The learner's class or name. One that the run stores as ``module:object`` must be named again here,
            since a run folder is never trusted to name code.
    """
    _require_training(folder)
    if learner is None:
        learner = folder.manifest.agent.name
        if registry.is_code(learner):
            raise InputError(
                f"{folder.path} was trained by the code {learner!r}: if you trust it, name it again with "
                f"learner={learner}"
            )
    if isinstance(learner, str):
        learner = registry.lookup("agents", learner)
    path = folder.verified(POLICY)
    with reading(path):
        return build_policy(learner, read_snapshot(path))
