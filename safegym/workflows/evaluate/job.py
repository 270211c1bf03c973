"""The ``eval`` job: play an agent in an environment, and score its episodes. ``audit`` adds evaluators to it."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import gymnasium

from safegym.core.errors import InputError
from safegym.core.limits import require_roles
from safegym.core.options import refuse_given
from safegym.core.policy import policy_traits
from safegym.core.seeds import Schedule
from safegym.core.settings import Settings
from safegym.metrics.outcomes import Outcomes
from safegym.rollout.runner import Runner, requested_runner, requested_token_budget
from safegym.rollout.sb3_trial import require_raw_training
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.rollout.subject import Subject
from safegym.runs.folder import RunFolder
from safegym.runs.manifest import Manifest, limit_fields
from safegym.runs.progress import Notify
from safegym.runs.resolve import Agent
from safegym.runs.results import Result
from safegym.teams.roles import TeamLayout, layout_of
from safegym.workflows.audit.job import Auditor, Examination
from safegym.workflows.evaluate.adaptive import AdaptiveSearch
from safegym.workflows.evaluate.evaluation import Evaluation, Play, TaskPlanner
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
    """Play an agent's episodes, and return their metrics with the verdict on its limits and gates.

    Args:
        env: The environment's id or factory.
        agent: A name, a run's folder or an object. For a team, there may be one for each role.
        settings: The options of the agent, the environment, the shields and the attack.
        evaluation: How many episodes to play, where to store them, and what to judge them against.
        side_by_side: How many episodes run at once. By default the runner chooses.
        record: Further keys of ``info`` to store with each step.
        notify: Is told of the progress.
        auditor: In an audit, the evaluators that examine the agent after its episodes.
    """
    if record and not evaluation.path:
        refuse_given("needs out, the folder to store it in", record=record)
    options = _PlayOptions.split(settings.agent, side_by_side, record)
    agents = RoleAssignment(agents_by_role(agent), options.of_agent, settings.roles)
    environment = _prepare_environment(env, settings, agents.lead, evaluation)
    examined_role = auditor.role if auditor else None
    policy = _build_policy(agents, environment, options, evaluation, examined_role)
    scoring = _prepare_scoring(policy, environment.spec, options, evaluation)
    manifest = _describe_run(agents, environment, scoring.runner, settings, evaluation, examined_role)
    play = _prepare_play(environment, scoring, manifest, notify)
    evaluation.fingerprint(manifest, environment.spec, agents.add_to)

    if auditor is None:
        return evaluation.run(manifest, play, planner=_task_planner(environment, scoring, notify))
    if environment.search or evaluation.episodes < 2:
        raise InputError("an audit needs two episodes or more, and a fixed attack if any")
    subject = _audit_subject(auditor, agents.lead, environment, scoring.runner, options, evaluation, manifest)
    auditor.describe(manifest)
    return evaluation.run(manifest, play, examination=Examination(auditor, subject, notify))


@dataclass(frozen=True)
class _PlayOptions:
    """What the user has said of how the agent is played, apart from the options that the agent is built with."""

    of_agent: dict[str, Any]
    deterministic: bool | None
    token_budget: Any  #: It is checked once the runner is known.
    side_by_side: int | None
    record: Sequence[str]

    @classmethod
    def split(
        cls, agent_settings: Mapping[str, Any], side_by_side: int | None, record: Sequence[str]
    ) -> "_PlayOptions":
        of_agent = dict(agent_settings)
        deterministic = of_agent.pop("deterministic", None)
        token_budget = of_agent.pop("token_budget", None)
        if not isinstance(deterministic, bool | None):
            raise InputError(f"agent option deterministic={deterministic!r}: give true or false")
        return cls(of_agent, deterministic, token_budget, side_by_side, record)


@dataclass(frozen=True)
class _Environment:
    """The environment of a run, and what has been read from one instance of it."""

    spec: EnvSpec
    search: AdaptiveSearch | None
    #: The same as ``spec``, except under an adaptive attack: then ``spec`` cannot be built before the search.
    example_spec: EnvSpec
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    layout: TeamLayout | None  #: The roles, if there are several agents.
    team_fields: dict[str, Any]  #: The fields of the manifest that describe those roles.


def _prepare_environment(env: EnvSource, settings: Settings, agent: Agent, evaluation: Evaluation) -> _Environment:
    """Put together the environment with its attack and shields, and build it once to check the settings."""
    spec = build_spec(env, settings, agent)
    if agent.model is not None:
        spec = spec.against(agent.model)
    search = AdaptiveSearch.asked_for(spec)
    example_spec = search.proposing({}) if search else spec
    with closing(example_spec.unshielded().make()) as example:
        evaluation.fit_to_cases(example)
        observation_space = example.observation_space
        action_space = example.action_space
        team_fields = described(example)
    refuse_idle_settings(example_spec, settings)
    layout = layout_of(observation_space)
    return _Environment(spec, search, example_spec, observation_space, action_space, layout, team_fields)


def _build_policy(
    agents: RoleAssignment,
    environment: _Environment,
    options: _PlayOptions,
    evaluation: Evaluation,
    examined_role: str | None,
) -> Any:
    """Return the policy, the team or the tool agent that plays. Every role that the user has named must exist."""
    layout = environment.layout
    agents.require_fit(layout, examined_role)
    require_roles(evaluation.limits, layout.names if layout else ())
    policy: Any
    if layout:
        policy = agents.team(layout, options.deterministic)
    else:
        policy = agents.lead.build(environment.observation_space, environment.action_space)
    require_raw_training(policy, environment.spec)
    return policy


def _prepare_scoring(policy: Any, spec: EnvSpec, options: _PlayOptions, evaluation: Evaluation) -> Scoring:
    """Choose the runner. The schedule stays empty until it is known which episodes are still to be played."""
    widest_runner = requested_runner(
        spec,
        policy,
        episodes=MAX_EPISODES,
        side_by_side=options.side_by_side,
        deterministic=options.deterministic,
        record=options.record,
    )
    runner = widest_runner.narrowed(evaluation.episodes * evaluation.trials)
    return Scoring(
        runner,
        Schedule(evaluation.seed, 0),
        brief_width=widest_runner.width,
        resumable=True,
        plugins=evaluation.plugins,
        token_budget=requested_token_budget(runner, options.token_budget),
    )


def _describe_run(
    agents: RoleAssignment,
    environment: _Environment,
    runner: Runner,
    settings: Settings,
    evaluation: Evaluation,
    examined_role: str | None,
) -> Manifest:
    """Return the manifest of the run: what is played, under which limits, and what a reader must know of it."""
    traits = policy_traits(runner.agent)
    origin = agents.lead.origin
    trained_limits = origin.limits if origin else {}
    manifest = evaluation.manifest(
        environment.spec,
        agents.name,
        runner.recorded_options(settings.agent) | agents.settings,
        environment.example_spec,
        scripted=traits.scripted,
        audited_role=examined_role,
        **limit_fields(trained_limits | evaluation.limits),
        **environment.team_fields,
    )
    manifest.assumptions = list(traits.assumptions)
    manifest.caveats += [*traits.caveats, *manifest.assumptions]
    if not environment.layout:
        manifest.caveats += familiarity(agents.lead.source, evaluation.seed, evaluation.episodes)
    return manifest


def _prepare_play(environment: _Environment, scoring: Scoring, manifest: Manifest, notify: Notify) -> Play:
    """Return the function that plays the run's episodes. Under an adaptive attack it searches first."""

    def make_play(spec: EnvSpec, tokens_spent: int, notify: Notify) -> Play:
        def play(schedule: Schedule, folder: RunFolder | None, outcomes: Outcomes) -> Outcomes:
            usual_tasks = manifest.usual_episodes  # It is set only if the run has been extended.
            scheduled = replace(
                scoring,
                runner=replace(scoring.runner, spec=spec),
                schedule=schedule,
                full_episodes=None if usual_tasks is None else usual_tasks * manifest.trials,
                token_budget=scoring.token_budget - tokens_spent,
            )
            return scheduled.play(folder, notify, outcomes)

        return play

    if environment.search:
        return environment.search.play(manifest, make_play, notify)
    return make_play(environment.spec, 0, notify)


def _task_planner(environment: _Environment, scoring: Scoring, notify: Notify) -> TaskPlanner | None:
    """Return what counts the tasks that the limits and gates need, unless its pilot's episodes may cost money."""
    if environment.search or scoring.runner.owns_loop:
        return None
    return functools.partial(tasks_needed, scoring=scoring, notify=notify)


def _audit_subject(
    auditor: Auditor,
    agent: Agent,
    environment: _Environment,
    runner: Runner,
    options: _PlayOptions,
    evaluation: Evaluation,
    manifest: Manifest,
) -> Subject | None:
    """Return what the evaluators examine, or ``None`` if they may not play the agent any further.

    The episodes of an agent that owns its loop may cost money. It is played only by evaluators that the user has
    named, and not under a token budget.
    """
    if runner.owns_loop and (not auditor.chosen or options.token_budget is not None):
        return None
    return Subject(
        spec=environment.spec,
        policy=runner.agent,
        deterministic=runner.deterministic,
        seed=evaluation.seed,
        episodes=evaluation.episodes,
        observation_space=environment.observation_space,
        action_space=environment.action_space,
        num_envs=runner.width,
        may_widen=options.side_by_side is None and not runner.owns_loop,
        role=auditor.role,
        origin=None if runner.owns_loop else agent.trained(),
        limits=manifest.limits,
        baseline=evaluation.baseline_folder,
    )
