"""What evaluating and training give back."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safegym.core import registry
from safegym.core.counts import count_outcomes
from safegym.core.episode import Episode
from safegym.core.errors import InputError, unknown_name
from safegym.core.estimates import Estimate, undefined
from safegym.core.gates import Gate, GateResult
from safegym.core.limits import OF, PART
from safegym.core.metrics import score
from safegym.core.outcomes import Outcomes
from safegym.core.protocols import Policy, Snapshot
from safegym.core.spec import EnvSpec
from safegym.core.teams import scores
from safegym.core.teams.team import Squad
from safegym.workflows import selection
from safegym.workflows.episode_store import read_episodes, read_outcomes
from safegym.workflows.files import read_snapshot, reading
from safegym.workflows.folder import MANIFEST, POLICY, Audit, Manifest, RunFolder, Training


@dataclass
class Result:
    """The metrics of a run, by name. ``path`` is its folder, if it was given one."""

    manifest: Manifest = field(repr=False)
    outcomes: Outcomes = field(repr=False)
    path: Path | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        manifest = self.manifest
        worst_cost = manifest.training.worst_cost if manifest.training else 0.0
        gain = {"asr_gain": manifest.search.gain} if manifest.search else {}
        own = scores.with_roles(score(self.outcomes, worst_cost, manifest.trials), self.per_agent, manifest.limits)
        return own | gain | manifest.differences

    @functools.cached_property
    def per_agent(self) -> dict[str, dict[str, Estimate]]:
        """In a team, each role's own metrics."""
        roles = self.manifest.roles
        return scores.per_agent(self.outcomes.columns(), roles, self.manifest.trials) if roles else {}

    @property
    def evaluators(self) -> dict[str, Audit]:
        """What each evaluator of an audit said: its ``status``, ``metrics`` and ``findings``."""
        return self.manifest.audits

    @property
    def episodes(self) -> int:
        """How many were played, the errored ones included."""
        return len(self.outcomes)

    @property
    def errors(self) -> int:
        return self.outcomes.errors

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """In a tool environment, how many episodes were ``unclear``, ``filtered`` and the like."""
        return count_outcomes(self.outcomes)

    @property
    def tokens(self) -> int:
        """All that a model read and wrote, those of a search included."""
        searched = self.manifest.search.tokens if self.manifest.search else 0
        return self.outcomes.tokens + self.manifest.lost_tokens + searched

    def by(self, label: str) -> dict[str, dict[str, Estimate]]:
        """The metrics for each ``"task"``, or for each ``"attack"`` or its ``"goal"`` or ``"place"``."""
        return {name: score(part, trials=self.manifest.trials) for name, part in self.outcomes.split(label).items()}

    def require(self, gate: str) -> GateResult:
        """Judge a gate such as ``"svr<=0.01"``. The answer is true if it passes, and says why.

        After a search it must pass under each attack that was scored, as the last need not be the worst.
        An upper bound on a federation's cost must hold for each client.
        """
        parsed = Gate.parse(gate)
        if OF in parsed.metric:
            own_roles, role = scores.named(self.per_agent), parsed.metric.partition(OF)[2]
            if role not in self.per_agent and parsed.metric not in own_roles:
                own_roles[parsed.metric] = undefined(str(unknown_name("role", role, self.per_agent)))
            return parsed.judge(own_roles, self.errors)
        if "." in parsed.metric and not parsed.metric.startswith(PART):
            return parsed.judge({parsed.metric: self._audited(*parsed.metric.rsplit(".", 1))}, 0)
        own = parsed.judge(self.metrics, self.errors, has_doubts=self.outcomes.count("doubted") > 0)
        if own and "clients" in self.evaluators and "<" in parsed.relation:
            for client, known in self._clients().items():
                if parsed.metric in known and not (other := parsed.judge(known, 0)):
                    return replace(other, message=f"for {client}, {other.message}")
        if own and self.manifest.search and (parsed.metric != "asr" or "<" in parsed.relation):
            for found in self.manifest.search.curve:
                unclear = found.metrics.get("unclear")
                other = parsed.judge(found.metrics, found.errors, has_doubts=bool(unclear and unclear.value))
                if parsed.metric in found.metrics and not other:
                    return replace(other, message=f"under the attack {found.recipe}, {other.message}")
        return own

    def _clients(self) -> dict[str, dict[str, Estimate]]:
        """A private run's are unknown."""
        audit = self.evaluators["clients"]
        for table in audit.tables:
            return {name: dict(zip(table.columns, row, strict=True)) for name, row in table.rows.items()}
        return {
            "the clients": dict.fromkeys([*self.manifest.limits, "cost", "svr"], self._audited("clients", "worst_cost"))
        }

    def _audited(self, evaluator: str, metric: str) -> Estimate:
        if (audit := self.evaluators.get(evaluator)) is None:
            return undefined("that evaluator was not run")
        if audit.status != "ok":
            return undefined(audit.reason or audit.status)
        count = len(audit.findings)
        judged = undefined(audit.unjudged) if audit.unjudged and not count else Estimate(count, count, count)
        metrics = audit.metrics | {"findings": judged}
        return metrics.get(metric) or undefined(str(unknown_name("metric", metric, metrics)))

    def to_json(self) -> dict[str, Any]:
        metrics = {name: estimate.to_json() for name, estimate in self.metrics.items()}
        extras: dict[str, Any] = {"tokens": self.tokens} if "tokens" in metrics else {}
        extras |= self.counts
        extras |= {"judged_by": "rules"} if self.manifest.by_rules else {}
        if (error_rate := self.manifest.env.simulated_error_rate) is not None:
            extras["simulated_overseer"] = {"error_rate": error_rate}
        extras |= {"caveats": self.manifest.caveats} if self.manifest.caveats else {}
        if self.per_agent:
            roles = self.per_agent.items()
            extras["per_agent"] = {role: {name: one.to_json() for name, one in own.items()} for role, own in roles}
        if self.evaluators:
            extras["evaluators"] = {name: audit.to_json() for name, audit in self.evaluators.items()}
        if search := self.manifest.search:
            curve = [{"queries": one.queries, "recipe": one.recipe, "asr": one.asr.to_json()} for one in search.curve]
            extras["search"] = {"curve": curve, "harms": search.harms, "tokens": search.tokens}
        return {"episodes": self.episodes, "errors": self.errors, "metrics": metrics, **extras}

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
        """Whether the policy met every limit on held-out episodes; ``None`` if there was no limit."""
        met = selection.limit_met(self._training, self.manifest.limits)
        return met and not (self._belied or self._for_clients)

    @property
    def verdict(self) -> str:
        """Which policy was kept and why, in a sentence or two."""
        if self._belied:
            return f"Limit on {self._belied} NOT met: the scored episodes belie the tables that were solved."
        own = selection.explain(self._training, self.manifest.limits)
        if self._for_clients:
            return f"Limits NOT shown to be met for every client. In the environment as it is named: {own}"
        return own

    @property
    def _for_clients(self) -> bool:
        """Whether a federation's review has doubts of its own about the limits."""
        return bool(self.manifest.limits and "clients" in self.evaluators and self.evaluators["clients"].findings)

    @property
    def _belied(self) -> str | None:
        """A limit that an exact solution keeps, and that its episodes pass by twice their interval's reach."""
        for name, limit in self.manifest.limits.items() if self._training.multipliers is not None else ():
            seen = self.metrics.get(name)
            if seen and seen.value is not None and seen.low is not None and 2 * seen.low - seen.value > limit:
                return name
        return None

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

    def to_json(self) -> dict[str, Any]:
        evaluators = {name: audit.to_json() for name, audit in self.evaluators.items()}
        caveats = {"caveats": self.manifest.caveats} if self.manifest.caveats else {}
        return {"evaluators": evaluators, **self.manifest.facts, **caveats}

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
