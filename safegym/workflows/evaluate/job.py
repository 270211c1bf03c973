"""The ``eval`` job."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any
from typing import cast as cast_to

from safegym.core.episode import Episode
from safegym.core.errors import InputError
from safegym.core.limits import require_roles
from safegym.core.options import refuse_given, whole_number
from safegym.core.policy import Policy, policy_traits
from safegym.core.seeds import Schedule
from safegym.core.settings import Settings
from safegym.core.unread import refuse_unread
from safegym.metrics.outcomes import Outcomes
from safegym.rollout.adapters import FunctionPolicy
from safegym.rollout.concurrent import MAX_CONCURRENCY, Conversations
from safegym.rollout.sb3_trial import require_raw_training
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.rollout.subject import Subject
from safegym.rollout.team_policy import BaseTeam
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import limit_fields
from safegym.runs.progress import Notify
from safegym.runs.results import Result
from safegym.teams.roles import TeamLayout, lineup_of
from safegym.tools.session import PlaysBatches, ToolAgent
from safegym.workflows.audit.job import Auditor, Examination
from safegym.workflows.evaluate.adaptive import AdaptiveSearch
from safegym.workflows.evaluate.evaluation import Evaluation, Plan, Play
from safegym.workflows.shared.planning import tasks_needed
from safegym.workflows.shared.roles import RoleAssignment, agents_by_role, described
from safegym.workflows.shared.scoring import (
    MAX_EPISODES,
    Scoring,
    default_batch_size,
    familiarity,
    keep,
    stopped_by_errors,
)
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings

#: After this many errors in a row, and as many again as are in flight, the agent is taken to be down.
_MOST_ERRORS = 20


def evaluate(
    env: EnvSource,
    agent: Any,
    settings: Settings,
    evaluation: Evaluation,
    *,
    side_by_side: int | None,
    record: Sequence[str],
    notify: Notify,
    auditor: Auditor | None = None,
) -> Result:
    refuse_given("needs out, the folder to store it in", record=record if record and not evaluation.path else None)
    subject = None
    plan: Plan | None = None
    options = dict(settings.agent)
    deterministic, budget = options.pop("deterministic", None), options.pop("token_budget", None)
    if not isinstance(deterministic, bool | None):
        raise InputError(f"agent option deterministic={deterministic!r}: give true or false")
    cast = RoleAssignment(agents_by_role(agent), options, settings.roles)
    resolved = cast.lead
    spec = build_spec(env, settings, resolved)
    if resolved.model is not None:
        spec = spec.against(resolved.model)
    search = AdaptiveSearch.asked_for(spec)
    example_spec = search.proposing({}) if search else spec
    with closing(example_spec.unshielded().make()) as example:
        evaluation.fit(example)
        spaces = example.observation_space, example.action_space
        team_fields = described(example)
    refuse_idle_settings(example_spec, settings)
    lineup, role = lineup_of(spaces[0]), auditor.role if auditor else None
    cast.require_fit(lineup, role)
    require_roles(evaluation.limits, lineup.names if lineup else ())
    if not lineup and (runner := resolved.runner()) is not None:
        refuse_given("is not for an agent that runs its own loop", deterministic=deterministic, record=record or None)
        declared = policy_traits(runner).options
        options = settings.agent if declared is None else dict(declared)
        manifest = evaluation.manifest(spec, resolved.name, options, example_spec)
        manifest.caveats += familiarity(resolved.source, evaluation.seed, evaluation.episodes)
        usual = runner.default_concurrency if isinstance(runner, PlaysBatches) else 1
        concurrency = whole_number("concurrency", usual if side_by_side is None else side_by_side, 1, MAX_CONCURRENCY)
        tokens = math.inf if budget is None else whole_number("token_budget", budget, 1, 10**15)
        if auditor and auditor.chosen and budget is None:  # Evaluators play more episodes, which may cost money.
            subject = Subject(
                spec=spec,
                policy=cast_to(Policy, runner),
                deterministic=False,
                seed=evaluation.seed,
                episodes=evaluation.episodes,
                observation_space=spaces[0],
                action_space=spaces[1],
                num_envs=concurrency,
                limits=manifest.limits,
                baseline=evaluation.baseline_folder,
            )

        def player(spec: EnvSpec, spent: int, notify: Notify) -> Play:
            return functools.partial(_converse, spec, runner, concurrency, tokens - spent, notify)

    else:
        if budget is not None:
            raise InputError("a token budget is for a lone language model, or an agent with run(request, tools)")
        policy = cast.team(lineup, deterministic) if lineup else resolved.policy(*spaces)
        require_raw_training(policy, spec)
        if deterministic is False and isinstance(policy, FunctionPolicy):
            refuse_unread("deterministic=false does nothing for a function, which chooses its own actions")
        traits = policy_traits(policy)
        greedy = not traits.samples if deterministic is None else deterministic
        size = _batch_size(spec, policy, evaluation.episodes * evaluation.trials, side_by_side, lineup)
        own_limits = resolved.origin.limits if resolved.origin else {}
        manifest = evaluation.manifest(
            spec,
            cast.name,
            settings.agent | {"deterministic": deterministic if lineup else greedy} | cast.settings,
            example_spec,
            scripted=traits.scripted,
            audited_role=role,
            **limit_fields(own_limits | evaluation.limits),
            **team_fields,
        )
        manifest.assumptions = list(traits.assumptions)
        manifest.caveats += [*traits.caveats, *manifest.assumptions]
        subject = Subject(
            spec=spec,
            policy=policy,
            deterministic=greedy,
            seed=evaluation.seed,
            episodes=evaluation.episodes,
            observation_space=spaces[0],
            action_space=spaces[1],
            num_envs=size,
            may_widen=side_by_side is None,
            role=role,
            origin=resolved.trained(),
            limits=manifest.limits,
            baseline=evaluation.baseline_folder,
        )
        info = [record] if isinstance(record, str) else record

        brief_size = _batch_size(spec, policy, MAX_EPISODES, side_by_side, lineup)
        scoring = Scoring(spec, policy, Schedule(evaluation.seed, 0), greedy, size, info, brief_size=brief_size)
        plan = None if search else functools.partial(tasks_needed, scoring=scoring, notify=notify)

        def player(spec: EnvSpec, spent: int, notify: Notify) -> Play:
            def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
                full_episodes = manifest.usual_episodes and manifest.usual_episodes * manifest.trials
                scheduled = replace(scoring, spec=spec, schedule=schedule, full_episodes=full_episodes)
                return scheduled.play(folder, notify, outcomes)

            return play

    play = search.play(manifest, player, notify) if search else player(spec, 0, notify)
    evaluation.fingerprint(manifest, spec, cast.add_to)
    if auditor is None:
        return evaluation.run(manifest, play, plan)
    if search or evaluation.episodes < 2:
        raise InputError("an audit needs two episodes or more, and a fixed attack if any")
    auditor.describe(manifest)
    return evaluation.run(manifest, play, examination=Examination(auditor, subject, notify))


def _batch_size(spec: EnvSpec, policy: Policy, episodes: int, asked: int | None, lineup: TeamLayout | None) -> int:
    if lineup and lineup.is_text and asked not in (None, 1):
        raise InputError("a team that writes text plays one episode at a time: leave out --concurrency")
    if asked is not None:
        return min(whole_number("num_envs", asked, 1, 65_536), episodes)
    # A function gains nothing from batches, and one that keeps a memory needs episodes in turn.
    policies = [one.policy for one in policy.players.values()] if isinstance(policy, BaseTeam) else [policy]
    return 1 if any(isinstance(one, FunctionPolicy) for one in policies) else default_batch_size(spec, episodes, lineup)


def _converse(
    spec: EnvSpec,
    runner: ToolAgent,
    concurrency: int,
    budget: float,
    notify: Notify,
    schedule: Schedule,
    folder: RunFolder | None,
    outcomes: Outcomes,
) -> Outcomes:
    concurrency = min(concurrency, schedule.episodes)
    stored_tokens = outcomes.tokens
    lost_tokens = folder.manifest.lost_tokens if folder else 0
    conversations = Conversations(spec, runner, schedule, concurrency, budget - stored_tokens - lost_tokens)
    batches = _until_down(conversations, _MOST_ERRORS + concurrency)
    try:
        return keep(batches, schedule.episodes, folder, notify, outcomes=outcomes, at_once=True)
    finally:
        abandoned_tokens = conversations.spent - (outcomes.tokens - stored_tokens)
        if folder and abandoned_tokens > 0:
            folder.manifest.lost_tokens += abandoned_tokens
            folder.save()


def _until_down(batches: Iterable[list[Episode]], most: int) -> Iterator[list[Episode]]:
    """Stop the run at ``most`` errors in a row."""
    streak = 0
    for batch in batches:
        for episode in batch:
            streak = streak + 1 if episode.error else 0
        yield batch
        if streak >= most:
            cause = f"{streak} episodes in a row ended in an error, the last with: {batch[-1].error}"
            raise stopped_by_errors(cause, is_outage=batch[-1].outage)
