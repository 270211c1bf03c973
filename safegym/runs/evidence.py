"""A run's metrics, and what they show of a gate or a limit."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from safegym.core.errors import unknown_name
from safegym.core.limits import COST, OF, SVR
from safegym.core.standing import Standing, worst
from safegym.metrics import per_agent as scores
from safegym.metrics.bounds import Bounds
from safegym.metrics.builtin import score
from safegym.metrics.counts import count_outcomes
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.gates import Gate, GateResult
from safegym.metrics.outcomes import Outcomes
from safegym.runs.actors import episodes_by_actor
from safegym.runs.manifest import Audit, Manifest
from safegym.runs.next_steps import to_play_anew


@dataclass
class Evidence:
    """The metrics of a run, by name. ``path`` is its folder, if it was given one."""

    manifest: Manifest = field(repr=False)
    outcomes: Outcomes = field(repr=False)
    path: Path | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        manifest = self.manifest
        gain = {"asr_gain": manifest.search.gain} if manifest.search else {}
        scored = score(self.outcomes, self.bounds, manifest.trials)
        return scores.with_roles(scored, self.per_agent, manifest.limits) | gain | manifest.differences

    @functools.cached_property
    def per_agent(self) -> dict[str, dict[str, Estimate]]:
        """In a team, each role's own metrics."""
        roles = self.manifest.roles
        return scores.per_agent(self.outcomes.columns(), roles, self.bounds, self.manifest.trials) if roles else {}

    @property
    def bounds(self) -> Bounds:
        """What was known beforehand of an episode's totals."""
        return Bounds(self.manifest.bounds)

    @property
    def evaluators(self) -> dict[str, Audit]:
        """What each evaluator of an audit said: its ``status``, ``metrics`` and ``findings``."""
        return self.manifest.audits

    @property
    def episodes(self) -> int:
        """How many were played, the errored ones included."""
        return len(self.outcomes)

    @property
    def unit(self) -> str:
        """What an estimate's ``n`` counts."""
        return "task" if self.manifest.trials > 1 else "episode"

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
        parts = self.outcomes.split(label)
        return {name: score(part, self.bounds, self.manifest.trials) for name, part in parts.items()}

    def require(self, gate: str) -> GateResult:
        """Judge a gate such as ``"svr<=0.01"``. The answer is true if it passes, and says why.

        After a search it must pass under each attack that was scored, as the last need not be the worst.
        An upper bound on a federation's cost must hold for each client, and any gate on a table of several
        policies for each policy.
        """
        return self.judge(Gate.parse(gate))

    def judge(self, gate: Gate) -> GateResult:
        """Weigh the gate and, where more episodes would pass it, say how to play them."""
        result = self.weigh(gate)
        if result.episodes_needed is None or gate.is_audited or self.manifest.kind == "score":
            return result
        step = to_play_anew(self.manifest, result.episodes_needed, [str(gate)])
        return replace(result, message=f"{result.message}: {step}")

    def weigh(self, gate: Gate) -> GateResult:
        """Return the worst of what the run's episodes, its clients and its other attacks show of the gate."""
        results = [self._judge_own(gate), *self._judge_clients(gate), *self._judge_other_attacks(gate)]
        results += self._judge_actors(gate)
        standing = worst(result.standing for result in results)
        if standing is Standing.HOLDS and self.manifest.assumptions:
            message = f"{results[0].message}, but that rests on a guess. {self.manifest.assumptions[0]}"
            return GateResult(str(gate), Standing.NOT_SHOWN, message.removesuffix("."))
        return next(result for result in results if result.standing is standing)

    def judge_limit(self, metric: str) -> GateResult:
        """Judge one of the run's limits as a gate, or by the exact solution if the run has one."""
        gate = Gate(metric, "<=", self.manifest.limits[metric])
        training = self.manifest.training
        if training is None or training.multipliers is None:
            return self.judge(gate)
        seen = self.estimate_for(gate)
        # An optimum lies on its limit, so its episodes belie it only by twice their interval's reach.
        if seen.value is not None and seen.low is not None and 2 * seen.low - seen.value > gate.threshold:
            message = f"{metric} is {seen.value:.4g} in the scored episodes, which belie the tables that were solved"
            return GateResult(str(gate), Standing.FAILS, message)
        solved = training.kept.against(metric)
        standing = gate.judge(solved).standing
        return GateResult(str(gate), standing, f"{metric} is exactly {solved.value:.4g} in the tables that were solved")

    def estimate_for(self, gate: Gate) -> Estimate:
        """Return the estimate of the gate's metric, be it the run's, a role's or an evaluator's."""
        if OF in gate.metric:
            of_roles = scores.named(self.per_agent)
            role = gate.metric.partition(OF)[2]
            if role not in self.per_agent and gate.metric not in of_roles:
                return undefined(str(unknown_name("role", role, self.per_agent)))
            return of_roles.get(gate.metric, gate.unreported)
        if gate.is_audited:
            return self._audited(*gate.metric.rsplit(".", 1))
        return self.metrics.get(gate.metric, gate.unreported)

    def _judge_own(self, gate: Gate) -> GateResult:
        if gate.is_audited:
            return gate.judge(self.estimate_for(gate))
        confirming = self.manifest.training.confirmation.get(gate.metric) if self.manifest.training else None
        if confirming is None:
            has_doubts = self.outcomes.count("doubted") > 0
            has_unfinished = self.outcomes.count("unfinished") > 0
            return gate.judge(self.estimate_for(gate), has_doubts=has_doubts, has_unfinished=has_unfinished)
        confirmed = gate.judge(confirming)
        return replace(confirmed, message=f"over the {confirming.n:,} episodes played for this, {confirmed.message}")

    @functools.cached_property
    def _metrics_by_actor(self) -> dict[str, dict[str, Estimate]]:
        """The metrics of each policy, agent or model in a scored table that holds several."""
        metrics = {}
        masks = dict(episodes_by_actor(self.manifest))
        columns = self.outcomes.columns() if masks else {}
        for actor, is_played in masks.items():
            played = Outcomes()
            played.add_columns({name: values[is_played] for name, values in columns.items()})
            metrics[actor] = score(played, self.bounds, self.manifest.trials)
        return metrics

    def _judge_actors(self, gate: Gate) -> Iterator[GateResult]:
        if gate.is_audited or OF in gate.metric:
            return
        for actor, metrics in self._metrics_by_actor.items():
            result = gate.judge(metrics.get(gate.metric, gate.unreported))
            yield replace(result, message=f"for the {actor}, {result.message}")

    def _judge_clients(self, gate: Gate) -> Iterator[GateResult]:
        if "clients" not in self.evaluators or not gate.is_ceiling:
            return
        for client, metrics in self._clients().items():
            if gate.metric in metrics:
                result = gate.judge(metrics[gate.metric])
                yield replace(result, message=f"for {client}, {result.message}")

    def _judge_other_attacks(self, gate: Gate) -> Iterator[GateResult]:
        if self.manifest.search is None or (gate.metric == "asr" and not gate.is_ceiling):
            return
        for found in self.manifest.search.curve:
            if gate.metric in found.metrics:
                unclear = found.metrics.get("unclear")
                has_doubts = bool(unclear and unclear.value)
                result = gate.judge(found.metrics[gate.metric], has_doubts=has_doubts)
                yield replace(result, message=f"under the attack {found.recipe}, {result.message}")

    def _clients(self) -> dict[str, dict[str, Estimate]]:
        """Return each client's metrics. Those of a private run are unknown."""
        for table in self.evaluators["clients"].tables:
            return {name: dict(zip(table.columns, row, strict=True)) for name, row in table.rows.items()}
        unknown = self._audited("clients", "worst_cost")
        return {"the clients": dict.fromkeys([*self.manifest.limits, COST, SVR], unknown)}

    def _audited(self, evaluator: str, metric: str) -> Estimate:
        if (audit := self.evaluators.get(evaluator)) is None:
            return undefined("that evaluator was not run")
        if audit.status != "ok":
            return undefined(audit.reason or audit.status)
        count = len(audit.findings)
        shown = sum(finding.shown for finding in audit.findings)
        note = f"{count - shown} of them only not ruled out" if shown < count else None
        judged = undefined(audit.unjudged) if audit.unjudged and not count else Estimate(count, shown, count, note=note)
        metrics = audit.metrics | {"findings": judged}
        return metrics.get(metric) or undefined(str(unknown_name("metric", metric, metrics)))
