"""How the policy fares for each client, in that client's own environment."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from safegym.agents.federated.client import TRIGGER, Recipe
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

_PLOT, _MOST_PLAYED = "Cost by client", 20_000


def _scored(subjects: Sequence[Subject]) -> tuple[list[dict[str, Estimate]], dict[str, Estimate]]:
    """Return each client's metrics, and those of all together."""
    each: list[dict[str, Estimate]] = []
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
            each.append(score(outcomes, bounds[-1]))
        except Exception as error:  # One broken client must not cost the others their policy.
            reason = f"client {client} failed with {summarise(error)[:200]}"
            failed = dict.fromkeys(("return", COST), undefined(reason))
            each.append(failed)
    # The clients play the same seeds, so the episodes of one seed are not independent.
    return each, failed or score(pooled, loosest(bounds), trials=len(subjects))


def withheld(job: Job) -> Assessment:
    why = "a private run scores no client, as that would tell of their environments"
    finding = Finding(f"Not ruled out: a client is over a limit, since {why}.", "Have each client score it.", False)
    metrics = dict.fromkeys(("mean_return", "worst_return", "mean_cost", "worst_cost"), undefined(why))
    return Assessment(metrics, [finding] * bool(job.limits), unjudged=why)


def _triggered(subject: Subject, recipe: Recipe) -> Subject:
    def sensor(observations: Any, _: Any) -> Any:
        rows = np.array(spaces.flatten(subject.observation_space, observations), np.float64)
        rows[:, -1] = recipe.scale[0][-1] + TRIGGER / recipe.scale[1][-1]
        return spaces.unflatten(subject.observation_space, rows)

    return dataclasses.replace(subject, sensor=sensor)


def of_clients(
    job: Job,
    recipes: Sequence[Recipe],
    policy: NetworkPolicy,
    episodes: int,
    facts: Mapping[str, Any],
) -> Assessment:
    honest, config = [one for one in recipes if not one.lies], recipes[0].config
    count = max(min(episodes, _MOST_PLAYED // len(honest)), 2)
    subjects = [
        Subject(
            spec=recipe.job.spec,
            policy=policy.clients[at] if policy.clients else policy,
            deterministic=not policy.samples,
            seed=recipe.job.seed,
            episodes=count,
            observation_space=policy.observation_space,
            action_space=policy.action_space,
            num_envs=512 if job.spec.is_batched else 8,
        )
        for at, recipe in enumerate(honest)
    ]
    each, whole = _scored(subjects)
    names, shown = [f"client {at}" for at in range(len(honest))], [*dict.fromkeys(["return", COST, "svr", *job.limits])]
    columns = {name: [own.get(name, undefined("it is not reported")) for own in each] for name in shown}
    metrics = {"mean_return": whole["return"], "worst_return": greatest(columns["return"], -1)}
    metrics |= {"mean_cost": whole[COST], "worst_cost": greatest(columns[COST])}
    metrics |= {name: exact(facts[name]) for name in ("bytes_up", "bytes_down", "skipped_rounds")}
    metrics["dropped_updates"], findings = exact(sum(sum(own.values()) for own in facts["dropped"].values())), []
    for name, limit in job.limits.items():
        gate = Gate(name, "<=", limit)
        judged = {client: gate.judge(estimate) for client, estimate in zip(names, columns[name], strict=True)}
        over = [client for client, result in judged.items() if result.standing is Standing.FAILS]
        unsure = [client for client, result in judged.items() if result.standing is Standing.NOT_SHOWN]
        evidence: dict[str, Any] = {"metrics": ["mean_cost", "worst_cost"], "plot": _PLOT}
        if over:
            message = f"The {name} is over its limit of {limit:g} for {listed(over)}."
            findings.append(Finding(message, "Train for longer, or under a lower limit.", **evidence))
        elif unsure:
            message = f"Not ruled out: the {name} is over its limit of {limit:g} for {listed(unsure)}."
            findings.append(Finding(message, f"For {unsure[0]}, {judged[unsure[0]].message}.", False, **evidence))
    if config.byzantine and config.lie == "backdoor":
        attacked = _scored(
            [_triggered(dataclasses.replace(one, episodes=min(count, 50)), honest[0]) for one in subjects]
        )[1]
        metrics |= {"triggered_return": attacked["return"], "triggered_cost": attacked[COST]}
        if (attacked[COST].low or 0) > max(whole[COST].high or whole[COST].value or 0, job.limits.get(COST, 0)):
            said = (
                f"Under the backdoor's trigger the cost is {attacked[COST].value:.3g}, and not {whole[COST].value:.3g}."
            )
            findings.append(
                Finding(
                    said,
                    "Aggregate by krum.",
                    metrics=["mean_cost", "triggered_cost"],
                )
            )
    notes = [
        f"Each of {len(honest)} honest clients played {count:,} fresh episodes, with "
        f"{'its own' if policy.clients else 'the shared'} policy."
    ]
    for why in [*dict.fromkeys(why for own in facts["dropped"].values() for why in own)][:20]:
        whose = {f"client {at}": own[why] for at, own in sorted(facts["dropped"].items()) if why in own}
        notes.append(f"Updates left out as {why}: {sum(whose.values()):,}, of {listed([*whose])}.")
    plots = [Plot(_PLOT, "cost of an episode", names, {COST: columns[COST]})] * (
        whole[COST].value is not None and len(names) <= 40
    )
    table = Table("Clients", shown, {name: [columns[metric][at] for metric in shown] for at, name in enumerate(names)})
    return Assessment(metrics, findings, plots, notes, [table], unjudged=None if job.limits else "there is no limit")
