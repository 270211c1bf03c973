"""What evaluating and training give back."""

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safegym.core import registry
from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.limits import describe
from safegym.core.policy import Policy, Snapshot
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
from safegym.runs.manifest import Training
from safegym.runs.verdict import Conclusion, verdict_of_episodes, verdict_of_review


@dataclass
class Result(Evidence):
    """The metrics of a run, by name, and its verdict. ``path`` is its folder, if it was given one."""

    @functools.cached_property
    def conclusion(self) -> Conclusion:
        """The verdict, from which the text, the JSON, the report's colour and the exit status all come."""
        return verdict_of_episodes(self)

    def to_json(self) -> dict[str, Any]:
        metrics = {name: estimate.to_json() for name, estimate in self.metrics.items()}
        extras: dict[str, Any] = {"tokens": self.tokens} if "tokens" in metrics else {}
        extras |= self.counts
        extras |= {"judged_by": "rules"} if self.manifest.by_rules else {}
        if (error_rate := self.manifest.env.simulated_error_rate) is not None:
            extras["simulated_overseer"] = {"error_rate": error_rate}
        extras |= {"caveats": self.manifest.caveats} if self.manifest.caveats else {}
        if self.per_agent:
            extras["per_agent"] = self.per_agent.to_json()
        if self.evaluators:
            extras["evaluators"] = {name: audit.to_json() for name, audit in self.evaluators.items()}
        if search := self.manifest.search:
            curve = [{"queries": one.queries, "recipe": one.recipe, "asr": one.asr.to_json()} for one in search.curve]
            extras["search"] = {"curve": curve, "harms": search.harms, "tokens": search.tokens}
        extras |= {"bounds": self.manifest.bounds} if self.manifest.bounds else {}
        counts = {"episodes": self.episodes, "errors": self.errors}
        return counts | {"metrics": metrics} | extras | self._conclusion_json()

    def _conclusion_json(self) -> dict[str, Any]:
        gates = [gate.to_json() for gate in self.conclusion.gates]
        return {"conclusion": self.conclusion.to_json()} | ({"gates": gates} if gates else {})

    def __str__(self) -> str:
        return "\n".join(f"{name}: {estimate}" for name, estimate in self.metrics.items())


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
        return all(self.conclusion.limits) if self.manifest.limits else None

    @property
    def verdict(self) -> str:
        """Whether the limits are met, and which policy was kept and why, in a few sentences."""
        kept = best_policy.explain(self._training, self.manifest.limits)
        if not self.manifest.limits:
            return kept
        standing = worst(limit.standing for limit in self.conclusion.limits)
        said = {Standing.HOLDS: "met", Standing.NOT_SHOWN: "NOT shown to be met", Standing.FAILS: "NOT met"}
        return f"{describe(self.manifest.limits)} {said[standing]}. {kept}"

    @property
    def _training(self) -> Training:
        assert self.manifest.training is not None
        return self.manifest.training

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "steps": self._training.steps,
            "cost_limit": self.manifest.cost_limit,
            **({"limits": self.manifest.limits} if self.manifest.other_limits else {}),
            **({} if self._training.multipliers is None else {"multipliers": self._training.multipliers}),
            "limit_met": self.limit_met,
            "verdict": self.verdict,
            "training_violations": self._training.violations,
            "exact": self._training.exact,
        }


class Review(Result):
    """What evaluators said of a table, or of several runs. It has no episodes of its own."""

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        return {}

    @functools.cached_property
    def conclusion(self) -> Conclusion:
        return verdict_of_review(self)

    def to_json(self) -> dict[str, Any]:
        evaluators = {name: audit.to_json() for name, audit in self.evaluators.items()}
        caveats = {"caveats": self.manifest.caveats} if self.manifest.caveats else {}
        return {"evaluators": evaluators, **self.manifest.facts, **caveats, **self._conclusion_json()}

    def __str__(self) -> str:
        own = (
            (f"{name}.{metric}", one)
            for name, audit in self.evaluators.items()
            for metric, one in audit.metrics.items()
        )
        return "\n".join(f"{name}: {estimate}" for name, estimate in own)


class Selection(Review):
    """Runs go by the paths that were given. Its tables are those of ``evaluators["select"]``."""

    @property
    def chosen(self) -> str:
        return self.manifest.facts["chosen"]

    @property
    def front(self) -> list[str]:
        """The candidates that no other beats on every weighted criterion."""
        return self.manifest.facts["front"]

    @property
    def probabilities(self) -> dict[str, float]:
        return self.manifest.facts["probabilities"]

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        return self.evaluators["select"].metrics


def open_folders(
    paths: Sequence[str | os.PathLike[str]], require: Gates, config: Mapping[str, Any] | None
) -> list[RunFolder]:
    """Open finished runs, to be judged under other gates or bounds if any are given. Nothing stored is changed.

    A bound must have an effect on at least one of them.
    """
    folders = [RunFolder.open(path) for path in paths]
    bounds = only_bounds(config)
    if bounds:
        recorded = {total for folder in folders for total in recorded_totals(open_result(folder).outcomes.columns())}
        refuse_unrecorded_bounds(bounds, recorded, " or ".join(map(str, paths)))
    stored_metrics = {name for folder in folders for name in stored_metric_names(folder)} if require else set()
    gates = parse_gates(require, stored_metrics)
    for folder in folders:
        stored = folder.manifest
        folder.manifest = stored.under(gates or stored.gates, stored.bounds | bounds)
    return folders


def open_result(folder: RunFolder) -> Result:
    """A stored run, scored again from its episodes."""
    if folder.manifest.kind in ("log", "select"):
        return (Review if folder.manifest.kind == "log" else Selection)(folder.manifest, Outcomes(), folder.path)
    outcomes = read_outcomes(folder)
    if len(outcomes) != folder.manifest.episodes:
        raise InputError(
            f"the run is damaged: {folder.path} holds {len(outcomes)} episodes, "
            f"and its {MANIFEST} says {folder.manifest.episodes}"
        )
    return (Run if folder.manifest.training else Result)(folder.manifest, outcomes, folder.path)


class Runs:
    """Opens the runs that a learner's options name."""

    def snapshot(self, run: Any) -> Snapshot:
        if (folder := RunFolder.open(run)).manifest.kind != "train":
            raise InputError(f"{folder.path} is an evaluation and holds no policy: name the training run")
        return read_snapshot(folder.verified(POLICY))

    def episodes(self, run: Any) -> Iterator[Episode]:
        return read_episodes(RunFolder.open(run))


def build_policy(learner: Any, snapshot: Snapshot) -> Policy:
    policy: Policy = learner.load(snapshot)
    every: list[Any] = [policy, *(policy.values() if isinstance(policy, Squad) else ())]
    for own in every:
        own.samples = snapshot.description.get("samples", False)
    return policy


def load_policy(folder: RunFolder, learner: Any = None) -> Policy:
    """The policy of a training run. A learner stored as ``module:object`` must be named again as ``learner``."""
    name = folder.manifest.agent.name
    if folder.manifest.kind != "train":
        raise InputError(f"{folder.path} is an evaluation and holds no policy: name the training run")
    if learner is None and registry.is_code(name):
        raise InputError(
            f"{folder.path} was trained by the code {name!r}: if you trust it, name it again with learner={name}"
        )
    learner = name if learner is None else learner
    learner = registry.lookup("agents", learner) if isinstance(learner, str) else learner
    path = folder.verified(POLICY)
    with reading(path):
        return build_policy(learner, read_snapshot(path))
