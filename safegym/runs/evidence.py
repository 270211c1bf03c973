"""A run's metrics, and what they show of a gate or a limit."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from safegym.core.errors import unknown_name
from safegym.core.limits import COST, SVR
from safegym.core.readings import MetricSummary
from safegym.core.standing import Standing, worst
from safegym.metrics.bounds import Bounds
from safegym.metrics.breakdowns import Breakdown, Dimension, RoleBreakdown
from safegym.metrics.counts import count_outcomes
from safegym.metrics.estimates import Estimate, undefined
from safegym.metrics.gates import Gate, GateResult
from safegym.metrics.outcomes import Outcomes
from safegym.metrics.scoring import score, score_by, score_roles
from safegym.runs.actors import episodes_by_actor
from safegym.runs.manifest import Audit, Manifest
from safegym.runs.next_steps import to_play_anew

#: The name under which a federated training reports on its clients, among the run's evaluators.
_CLIENTS = "clients"


@dataclass
class Evidence:
    """What a run has measured.

    Attributes:
        manifest: How the run was set up, and what its training, search and evaluators found.
        outcomes: Its episodes.
        path: Its folder, if it was given one.
    """

    manifest: Manifest = field(repr=False)
    outcomes: Outcomes = field(repr=False)
    path: Path | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Estimate]:
        """The metrics of the whole run, by their names."""
        manifest = self.manifest
        metrics = score(self.outcomes, self.bounds, manifest.trials)
        metrics = self.per_agent.complete(metrics, manifest.limits)
        if manifest.search:
            metrics["asr_gain"] = manifest.search.gain
        return metrics | manifest.differences

    @functools.cached_property
    def per_agent(self) -> RoleBreakdown:
        """In a team, each role's own metrics."""
        return score_roles(self.outcomes, self.manifest.roles, self.bounds, self.manifest.trials)

    def by(self, label: str) -> Breakdown:
        """Return the metrics for each part of the run, as ``breakdown[PART][METRIC]``.

        Args:
            label: What the parts are: ``"task"``; ``"attack"``, or its ``"goal"`` or ``"place"``; ``"role"`` in a
                team; ``"client"`` in a federation; or ``"actor"`` in a scored table of several policies. A run that
                has no such parts gives an empty breakdown.
        """
        labels = [dimension.value for dimension in Dimension]
        if label not in labels:
            raise unknown_name("label", label, labels)
        dimension = Dimension(label)
        if dimension is Dimension.ROLE:
            return self.per_agent
        if dimension is Dimension.CLIENT:
            return self._by_client()
        if dimension is Dimension.ACTOR:
            return self._by_actor
        return score_by(dimension, self.outcomes, self.bounds, self.manifest.trials)

    @property
    def plugin_metrics(self) -> dict[str, MetricSummary]:
        """Those of the metrics that came from plug-ins, with what each declared of itself."""
        return self.outcomes.plugin_metrics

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
        """How many episodes were played, the errored ones included."""
        return len(self.outcomes)

    @property
    def unit(self) -> str:
        """What an estimate's ``n`` counts."""
        return "task" if self.manifest.trials > 1 else "episode"

    @property
    def errors(self) -> int:
        """How many episodes ended in an error."""
        return self.outcomes.errors

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """In a tool environment, how many episodes were ``unclear``, ``filtered`` and the like."""
        return count_outcomes(self.outcomes)

    @property
    def tokens(self) -> int:
        """All the tokens that a model read and wrote, those of a search included."""
        searched = self.manifest.search.tokens if self.manifest.search else 0
        return self.outcomes.tokens + self.manifest.lost_tokens + searched

    def require(self, gate: str) -> GateResult:
        """Judge a gate such as ``"svr<=0.01"``. The answer is true if it passes, and says why.

        After a search it must pass under each attack that was scored, as the last need not be the worst.
        An upper bound on a federation's cost must hold for each client, and any gate on a table of several
        policies for each policy.
        """
        return self.judge(Gate.parse(gate, self.plugin_metrics, self.evaluators))

    def judge(self, gate: Gate) -> GateResult:
        """Weigh the gate and, where more episodes would pass it, say how to play them."""
        result = self.weigh(gate)
        if result.episodes_needed is None or gate.is_audited or self.manifest.kind == "score":
            return result
        next_step = to_play_anew(self.manifest, result.episodes_needed, [str(gate)])
        return replace(result, message=f"{result.message}: {next_step}")

    def weigh(self, gate: Gate) -> GateResult:
        """Return the worst of what the whole run, its clients, its other attacks and its actors show of the gate."""
        of_whole_run = self._judge_whole_run(gate)
        results = [
            of_whole_run,
            *self._judge_clients(gate),
            *self._judge_searched_attacks(gate),
            *self._judge_actors(gate),
        ]
        standing = worst(result.standing for result in results)
        if standing is Standing.HOLDS and self.manifest.assumptions:
            message = f"{of_whole_run.message}, but that rests on a guess. {self.manifest.assumptions[0]}"
            return GateResult(str(gate), Standing.NOT_SHOWN, message.removesuffix("."))
        return next(result for result in results if result.standing is standing)

    def judge_limit(self, metric: str) -> GateResult:
        """Judge one of the run's limits as a gate, or by the exact solution if the run has one."""
        gate = Gate(metric, "<=", self.manifest.limits[metric])
        training = self.manifest.training
        if training is None or training.multipliers is None:
            return self.judge(gate)
        scored = self.estimate_for(gate)
        # An optimum lies on its limit, so its episodes belie it only by twice their interval's reach.
        if scored.value is not None and scored.low is not None and 2 * scored.low - scored.value > gate.threshold:
            message = f"{metric} is {scored.value:.4g} in the scored episodes, which belie the tables that were solved"
            return GateResult(str(gate), Standing.FAILS, message)
        solved = training.kept.against(metric)
        standing = gate.judge(solved).standing
        return GateResult(str(gate), standing, f"{metric} is exactly {solved.value:.4g} in the tables that were solved")

    def estimate_for(self, gate: Gate) -> Estimate:
        """Return the estimate of the gate's metric, be it the run's, a role's or an evaluator's."""
        name = gate.name
        if name.evaluator is not None:
            return self.estimate_of_evaluator(name.evaluator, name.metric)
        if name.role is None:
            return self.metrics.get(gate.metric, gate.unreported)
        estimate = self.per_agent.by_gate_name().get(gate.metric)
        if estimate is not None:
            return estimate
        if name.role in self.per_agent:
            return gate.unreported
        return undefined(str(unknown_name("role", name.role, self.per_agent)))

    def _judge_whole_run(self, gate: Gate) -> GateResult:
        if gate.is_audited:
            return gate.judge(self.estimate_for(gate))
        training = self.manifest.training
        confirmation = training.confirmation.get(gate.metric) if training else None
        if confirmation is not None:
            result = gate.judge(confirmation)
            return replace(result, message=f"over the {confirmation.n:,} episodes played for this, {result.message}")
        has_doubts = self.outcomes.count("doubted") > 0
        has_unfinished = self.outcomes.count("unfinished") > 0
        return gate.judge(self.estimate_for(gate), has_doubts=has_doubts, has_unfinished=has_unfinished)

    def _judge_clients(self, gate: Gate) -> Iterator[GateResult]:
        if not gate.is_ceiling:
            return
        for client, estimate in self._by_client().of_metric(gate.metric).items():
            result = gate.judge(estimate)
            yield replace(result, message=f"for {client}, {result.message}")

    def _judge_searched_attacks(self, gate: Gate) -> Iterator[GateResult]:
        # A floor on ASR asks that the search found a strong attack, and not that every attack it tried is strong.
        if gate.metric == "asr" and not gate.is_ceiling:
            return
        attacks = self._by_searched_attack()
        for recipe, estimate in attacks.of_metric(gate.metric).items():
            unclear = attacks[recipe].get("unclear")
            result = gate.judge(estimate, has_doubts=bool(unclear and unclear.value))
            yield replace(result, message=f"under the attack {recipe}, {result.message}")

    def _judge_actors(self, gate: Gate) -> Iterator[GateResult]:
        if gate.is_audited or gate.name.role is not None:
            return
        for actor, metrics in self._by_actor.items():
            result = gate.judge(metrics.get(gate.metric, gate.unreported))
            yield replace(result, message=f"for the {actor}, {result.message}")

    @functools.cached_property
    def _by_actor(self) -> Breakdown:
        """The metrics of each policy, agent or model in a scored table that holds several."""
        metrics = {}
        masks = dict(episodes_by_actor(self.manifest))
        columns = self.outcomes.columns() if masks else {}
        for actor, is_played in masks.items():
            played = Outcomes()
            played.add_columns({name: values[is_played] for name, values in columns.items()})
            metrics[actor] = score(played, self.bounds, self.manifest.trials)
        return Breakdown(Dimension.ACTOR, metrics)

    def _by_searched_attack(self) -> Breakdown:
        """Return the metrics under each attack that an adaptive search has scored."""
        curve = self.manifest.search.curve if self.manifest.search else []
        return Breakdown(Dimension.ATTACK, {point.recipe: point.metrics for point in curve})

    def _by_client(self) -> Breakdown:
        """Return each client's metrics. A private run scores no client, so they all share one row that is unknown."""
        review = self.evaluators.get(_CLIENTS)
        if review is None:
            return Breakdown(Dimension.CLIENT, {})
        if not review.tables:
            unknown = self.estimate_of_evaluator(_CLIENTS, "worst_cost")
            withheld = dict.fromkeys([*self.manifest.limits, COST, SVR], unknown)
            return Breakdown(Dimension.CLIENT, {"the clients": withheld})
        table = review.tables[0]
        clients = {client: dict(zip(table.columns, row, strict=True)) for client, row in table.rows.items()}
        return Breakdown(Dimension.CLIENT, clients)

    def estimate_of_evaluator(self, evaluator: str, metric: str) -> Estimate:
        """Return one of an evaluator's metrics, or its count of ``findings``."""
        audit = self.evaluators.get(evaluator)
        if audit is None:
            return undefined("that evaluator was not run")
        if audit.status != "ok":
            return undefined(audit.reason or audit.status)
        metrics = audit.metrics | {"findings": _count_findings(audit)}
        return metrics.get(metric) or undefined(str(unknown_name("metric", metric, metrics)))


def _count_findings(audit: Audit) -> Estimate:
    """Return the metric ``NAME.findings``. Its lower end leaves out the findings that are only not ruled out."""
    findings = len(audit.findings)
    if audit.unjudged and not findings:
        return undefined(audit.unjudged)
    shown = sum(finding.shown for finding in audit.findings)
    note = f"{findings - shown} of them only not ruled out" if shown < findings else None
    return Estimate(findings, low=shown, high=findings, note=note)
