"""The ``eval`` job."""

import functools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from safegym.core.errors import InputError
from safegym.core.limits import require_roles
from safegym.core.options import refuse_given
from safegym.core.policy import policy_traits
from safegym.core.seeds import Schedule
from safegym.core.settings import Settings
from safegym.metrics.outcomes import Outcomes
from safegym.rollout.runner import requested_runner, requested_token_budget
from safegym.rollout.sb3_trial import require_raw_training
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.rollout.subject import Subject
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import limit_fields
from safegym.runs.progress import Notify
from safegym.runs.results import Result
from safegym.teams.roles import lineup_of
from safegym.workflows.audit.job import Auditor, Examination
from safegym.workflows.evaluate.adaptive import AdaptiveSearch
from safegym.workflows.evaluate.evaluation import Evaluation, Plan, Play
from safegym.workflows.shared.planning import tasks_needed
from safegym.workflows.shared.roles import RoleAssignment, agents_by_role, described
from safegym.workflows.shared.scoring import MAX_EPISODES, Scoring, familiarity
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings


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

    playing = cast.team(lineup, deterministic) if lineup else resolved.build(*spaces)
    require_raw_training(playing, spec)
    widest = requested_runner(
        spec, playing, episodes=MAX_EPISODES, side_by_side=side_by_side, deterministic=deterministic, record=record
    )
    runner = widest.narrowed(evaluation.episodes * evaluation.trials)
    token_budget = requested_token_budget(runner, budget)
    scoring = Scoring(
        runner, Schedule(evaluation.seed, 0), brief_width=widest.width, resumable=True, plugins=evaluation.plugins
    )

    traits = policy_traits(playing)
    trained_limits = resolved.origin.limits if resolved.origin and not runner.owns_loop else {}
    manifest = evaluation.manifest(
        spec,
        cast.name,
        runner.recorded_options(settings.agent) | cast.settings,
        example_spec,
        scripted=traits.scripted,
        audited_role=role,
        **limit_fields(trained_limits | evaluation.limits),
        **team_fields,
    )
    manifest.assumptions = list(traits.assumptions)
    manifest.caveats += [*traits.caveats, *manifest.assumptions]
    if not lineup:
        manifest.caveats += familiarity(resolved.source, evaluation.seed, evaluation.episodes)

    # Evaluators and a pilot play further episodes, which may cost money.
    if auditor and (not runner.owns_loop or (auditor.chosen and budget is None)):
        subject = Subject(
            spec=spec,
            policy=playing,
            deterministic=runner.deterministic,
            seed=evaluation.seed,
            episodes=evaluation.episodes,
            observation_space=spaces[0],
            action_space=spaces[1],
            num_envs=runner.width,
            may_widen=side_by_side is None and not runner.owns_loop,
            role=role,
            origin=None if runner.owns_loop else resolved.trained(),
            limits=manifest.limits,
            baseline=evaluation.baseline_folder,
        )
    if not (search or runner.owns_loop):
        plan = functools.partial(tasks_needed, scoring=scoring, notify=notify)

    def player(spec: EnvSpec, spent: int, notify: Notify) -> Play:
        def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
            scheduled = replace(
                scoring,
                runner=replace(runner, spec=spec),
                schedule=schedule,
                full_episodes=manifest.usual_episodes and manifest.usual_episodes * manifest.trials,
                token_budget=token_budget - spent,
            )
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
