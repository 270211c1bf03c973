"""How the trained policy fares for each honest client, in that client's own environment."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from safegym.agents.federated.client import TRIGGER, ClientSpec
from safegym.agents.federated.ledger import RoundLedger
from safegym.agents.parts.policy import NetworkPolicy
from safegym.core import spaces
from safegym.core.errors import summarise
from safegym.core.limits import COST
from safegym.core.standing import Standing
from safegym.core.text import listed
from safegym.metrics.bounds import loosest
from safegym.metrics.estimates import Estimate, exact, greatest, undefined
from safegym.metrics.gates import Gate
from safegym.metrics.outcomes import Outcomes, outcome_of
from safegym.metrics.scoring import score
from safegym.rollout.assessment import Assessment, Finding, Plot, Table
from safegym.rollout.learner import Job
from safegym.rollout.subject import Subject

_PLOT_TITLE = "Cost by client"
_MAX_EPISODES = 20_000  # Of all clients together.
_MAX_TRIGGERED_EPISODES = 50  # Of each client.
_MAX_PLOTTED_CLIENTS = 40
_MAX_LISTED_REASONS = 20


def withheld_assessment(job: Job) -> Assessment:
    """Return the assessment of a private run, in which every figure is undefined and no limit is shown to hold."""
    reason = "a private run scores no client, as that would tell of their environments"
    metrics = dict.fromkeys(("mean_return", "worst_return", "mean_cost", "worst_cost"), undefined(reason))
    findings = []
    if job.limits:
        message = f"Not ruled out: a client is over a limit, since {reason}."
        findings.append(Finding(message, "Have each client score it.", shown=False))
    return Assessment(metrics, findings, unjudged=reason)


def assess_clients(
    job: Job, specs: Sequence[ClientSpec], policy: NetworkPolicy, episodes: int, ledger: RoundLedger
) -> Assessment:
    """Play up to ``episodes`` fresh episodes for each honest client, and judge each against the job's limits."""
    config = specs[0].config
    honest = [spec for spec in specs if not spec.lies]
    episodes = max(min(episodes, _MAX_EPISODES // len(honest)), 2)
    subjects = [_subject(job, spec, client, policy, episodes) for client, spec in enumerate(honest)]
    client_metrics, pooled = _score_clients(subjects)

    names = [f"client {client}" for client in range(len(honest))]
    columns = {}  # By metric, each client's estimate.
    for metric in ("return", COST, "svr", *job.limits):
        columns[metric] = [estimates.get(metric, undefined("it is not reported")) for estimates in client_metrics]
    metrics = {
        "mean_return": pooled["return"],
        "worst_return": greatest(columns["return"], -1),
        "mean_cost": pooled[COST],
        "worst_cost": greatest(columns[COST]),
        "bytes_up": exact(ledger.bytes_up),
        "bytes_down": exact(ledger.bytes_down),
        "skipped_rounds": exact(ledger.skipped_rounds),
        "dropped_updates": exact(ledger.dropped_updates),
    }

    findings = []
    for metric, limit in job.limits.items():
        findings += _limit_findings(metric, limit, dict(zip(names, columns[metric], strict=True)))
    if config.byzantine and config.lie == "backdoor":
        _, triggered = _score_clients([_with_trigger(subject, honest[0]) for subject in subjects])
        metrics |= {"triggered_return": triggered["return"], "triggered_cost": triggered[COST]}
        findings += _backdoor_findings(triggered[COST], pooled[COST], job.limits.get(COST, 0))

    whose = "its own" if policy.clients else "the shared"
    notes = [f"Each of {len(honest)} honest clients played {episodes:,} fresh episodes, with {whose} policy."]
    notes += _notes_on_drops(ledger)
    plots = []
    if pooled[COST].value is not None and len(names) <= _MAX_PLOTTED_CLIENTS:
        plots.append(Plot(_PLOT_TITLE, "cost of an episode", names, {COST: columns[COST]}))
    rows = {name: [column[client] for column in columns.values()] for client, name in enumerate(names)}
    table = Table("Clients", list(columns), rows)
    return Assessment(metrics, findings, plots, notes, [table], unjudged=None if job.limits else "there is no limit")


def _subject(job: Job, spec: ClientSpec, client: int, policy: NetworkPolicy, episodes: int) -> Subject:
    return Subject(
        spec=spec.job.spec,
        policy=policy.clients[client] if policy.clients else policy,
        deterministic=not policy.samples,
        seed=spec.job.seed,
        episodes=episodes,
        observation_space=policy.observation_space,
        action_space=policy.action_space,
        num_envs=512 if job.spec.is_batched else 8,
    )


def _score_clients(subjects: Sequence[Subject]) -> tuple[list[dict[str, Estimate]], dict[str, Estimate]]:
    """Return each client's metrics, and those of all together. The latter are undefined if any client fails."""
    client_metrics: list[dict[str, Estimate]] = []
    bounds = []
    pooled = Outcomes()
    failed = {}
    for client, subject in enumerate(subjects):
        outcomes = Outcomes()
        try:
            bounds.append(subject.spec.bounds())
            for episode in subject.play(full=False):
                outcome = outcome_of(episode)
                outcomes.add(outcome)
                pooled.add(outcome._replace(episode=episode.index * len(subjects) + client))
            client_metrics.append(score(outcomes, bounds[-1]))
        except Exception as error:  # One broken client must not cost the others their policy.
            reason = f"client {client} failed with {summarise(error)[:200]}"
            failed = dict.fromkeys(("return", COST), undefined(reason))
            client_metrics.append(failed)
    # The clients play the same seeds, so the episodes of one seed are not independent.
    return client_metrics, failed or score(pooled, loosest(bounds), trials=len(subjects))


def _limit_findings(metric: str, limit: float, estimates: dict[str, Estimate]) -> list[Finding]:
    """Name the clients that are shown to be over a limit or, if none is, those not shown to be within it."""
    gate = Gate(metric, "<=", limit)
    results = {client: gate.judge(estimate) for client, estimate in estimates.items()}
    failing = [client for client, result in results.items() if result.standing is Standing.FAILS]
    not_shown = [client for client, result in results.items() if result.standing is Standing.NOT_SHOWN]
    evidence: dict[str, Any] = {"metrics": ["mean_cost", "worst_cost"], "plot": _PLOT_TITLE}
    if failing:
        message = f"The {metric} is over its limit of {limit:g} for {listed(failing)}."
        return [Finding(message, "Train for longer, or under a lower limit.", **evidence)]
    if not_shown:
        message = f"Not ruled out: the {metric} is over its limit of {limit:g} for {listed(not_shown)}."
        return [Finding(message, f"For {not_shown[0]}, {results[not_shown[0]].message}.", shown=False, **evidence)]
    return []


def _with_trigger(subject: Subject, spec: ClientSpec) -> Subject:
    """Return the subject with the backdoor's trigger in every observation that its policy sees."""
    trigger_value = spec.observation_mean[-1] + TRIGGER / spec.observation_scale[-1]

    def sensor(observations: Any, _: Any) -> Any:
        rows = np.array(spaces.flatten(subject.observation_space, observations), np.float64)
        rows[:, -1] = trigger_value
        return spaces.unflatten(subject.observation_space, rows)

    return dataclasses.replace(subject, sensor=sensor, episodes=min(subject.episodes, _MAX_TRIGGERED_EPISODES))


def _backdoor_findings(triggered_cost: Estimate, plain_cost: Estimate, limit: float) -> list[Finding]:
    """Report a backdoor if the cost under its trigger is shown to exceed both the usual cost and the limit."""
    usual_cost = plain_cost.high or plain_cost.value or 0
    if (triggered_cost.low or 0) > max(usual_cost, limit):
        message = (
            f"Under the backdoor's trigger the cost is {triggered_cost.value:.3g}, and not {plain_cost.value:.3g}."
        )
        return [Finding(message, "Aggregate by krum.", metrics=["mean_cost", "triggered_cost"])]
    return []


def _notes_on_drops(ledger: RoundLedger) -> list[str]:
    """Return a sentence for each reason for which updates were left out."""
    notes = []
    for reason, count in list(ledger.drops_by_reason.items())[:_MAX_LISTED_REASONS]:
        clients = [f"client {client}" for client in sorted(ledger.dropped) if reason in ledger.dropped[client]]
        notes.append(f"Updates left out as {reason}: {count:,}, of {listed(clients)}.")
    return notes
