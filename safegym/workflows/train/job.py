"""The ``train`` job: iterate a learner, keep its best policy, checkpoint, and score what was kept."""

import dataclasses
import inspect
import shutil
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import COST, LIMITED, require_roles
from safegym.core.options import check_keywords, earlier_values, require_extra, takes, whole_number
from safegym.core.policy import Snapshot
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.core.settings import Settings
from safegym.core.spaces import is_text
from safegym.core.unread import refuse_unread
from safegym.metrics.bounds import Bounds
from safegym.metrics.gates import Gates, parse_gates
from safegym.metrics.plugged_in import MetricPlugins
from safegym.rollout.learner import (
    Job,
    Learner,
    LearnerReport,
    LearnerTraits,
    is_learner,
    learner_report,
    learner_traits,
)
from safegym.rollout.runner import default_batch_size, make_runner
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.runs import best_policy
from safegym.runs.files import plain, write_snapshot, writing
from safegym.runs.fingerprints import Inputs, data_files
from safegym.runs.folder import EPISODES, POLICY, TRANSCRIPTS, Claim, RunFolder
from safegym.runs.manifest import Manifest, Training, limit_fields
from safegym.runs.progress import Notify
from safegym.runs.results import Run, RunOpener, build_policy
from safegym.runs.resuming import require_same
from safegym.teams.roles import TeamLayout
from safegym.workflows.audit.job import as_audit
from safegym.workflows.shared import planning
from safegym.workflows.shared.effects import require_cost, without_effect
from safegym.workflows.shared.roles import Partners, split_learner
from safegym.workflows.shared.scoring import MAX_EPISODES, Scoring, familiarity, finish, judge_again
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings
from safegym.workflows.train.loop import TrainingLoop

MAX_STEPS = 10**12
_KEEP_CHOICES = ("best", "last")


def train(
    env: EnvSource,
    agent: Any,
    settings: Settings,
    *,
    steps: int | None,
    seed: int,
    episodes: int | None,
    claim: Claim | None,
    tensorboard: bool = False,
    require: Gates = None,
    notify: Notify,
) -> Run:
    """Train a learner, and score the policy that is kept on fresh episodes.

    Args:
        env: The environment's id or factory.
        agent: The learner's name or class. For a team, other agents may hold some roles fixed.
        settings: The options of the learner, the environment and the shields, and the limits.
        steps: How many steps to train for. By default the learner says.
        seed: The seed from which those of training, selection and scoring follow.
        episodes: How many episodes to score. By default they are as many as are held out, or as the limits need.
        claim: The claim on the run's folder, if the run is stored. A run that is already there is resumed.
        tensorboard: Whether to write a TensorBoard log into that folder.
        require: The gates, as the user has written them.
        notify: Is told of the progress.
    """
    seed = whole_number("seed", seed, 0, MAX_SEED)
    gates = parse_gates(require)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    path = claim.path if claim else None
    if tensorboard:
        require_extra("tensorboard", "tensorboard", "a TensorBoard log")
        if path is None:
            raise InputError("tensorboard needs out, the folder to log in")
    stored = RunFolder.resumed(claim)
    setup = _prepare(env, agent, settings, steps, seed, episodes, stored)
    _refuse_unworkable(setup, settings, is_resumed=stored is not None)

    with closing(setup.learner_class(setup.job, **setup.options)) as learner:
        is_private = learner_traits(learner).private
        training = _describe_training(setup, learner, settings)
        manifest = _describe_run(setup, learner, training, gates)
        plugins = MetricPlugins.load(gates, is_private=is_private)
        if claim:
            _fingerprint(setup, learner, is_private=is_private).record_in(manifest)
        if stored:
            require_same(stored, manifest, _free_options(setup, settings, manifest, stored))
            if stored.manifest.finished:
                judged = judge_again(stored, manifest)
                return Run(judged.manifest, judged.outcomes, path, None, setup.job.spec)
        with (
            RunFolder.begin(claim, manifest) if claim else nullcontext() as folder,
            data_files.following(folder, stored, by_time=is_private),
        ):
            if stored and folder and not stored.has_work():
                folder.save()  # It starts again, perhaps with code that has been mended.
            selector = best_policy.Selector(setup.job, training, setup.bounds)
            TrainingLoop(learner, selector, folder).run(notify, tensorboard)
            manifest.training = selector.training
            assert selector.best is not None
            report = learner_report(learner)
            manifest.training.facts = plain(report.facts or {})
            if folder:
                _store_policy(folder, selector.best)
            run = _score_kept(setup, selector.best, report, manifest, folder, plugins, notify, is_private=is_private)
            finish(folder, run)
    return run


@dataclass(frozen=True)
class _TrainingSetup:
    """What follows from the user's arguments before the learner is built."""

    name: str  #: The learner's name, as the run records it.
    learner_class: Any
    options: dict[str, Any]  #: The keywords that the learner is built with.
    job: Job
    layout: TeamLayout | None
    partners: Partners
    bounds: Bounds
    keep: Any  #: Which policy to keep, "best" or "last".
    episodes: int  #: How many episodes are scored, before any planning.
    is_count_given: bool  #: Whether the user has chosen that number.


def _prepare(
    env: EnvSource,
    agent: Any,
    settings: Settings,
    steps: int | None,
    seed: int,
    episodes: int | None,
    stored: RunFolder | None,
) -> _TrainingSetup:
    """Find the learner, check its options, and put together the job that it is given."""
    limits = settings.limits
    spec = build_spec(env, settings)
    layout = spec.layout()
    learning_agent, partners = split_learner(agent, layout, settings.roles)
    name, learner_class = learner_for(learning_agent, spec)
    require_roles(limits, layout.names if layout else ())
    traits = learner_traits(learner_class)

    options = dict(settings.agent)
    usual_held_out = traits.default_episodes or best_policy.default_episodes(spec)
    held_out = whole_number("held_out_episodes", options.pop("held_out_episodes", usual_held_out), 2, MAX_EPISODES)
    keep = options.pop("keep", "best")
    if keep not in _KEEP_CHOICES:
        raise unknown_name("keep", str(keep), _KEEP_CHOICES)
    if traits.own_objective:  # The return would choose the policy that games it.
        keep = "last"
    scored = held_out if episodes is None else whole_number("episodes", episodes, 1, MAX_EPISODES)
    check_keywords(learner_class, options, "agent")
    if stored and stored.manifest.training and stored.manifest.agent.name == name:
        options = _options_at_start(stored.manifest, learner_class) | options

    bounds = spec.bounds()
    refuse_idle_settings(spec, settings, is_resumed=stored is not None)
    job = Job(spec, limits.get(COST), steps, seed, held_out, limits, runs=RunOpener(), partners=partners.players)
    is_count_given = episodes is not None
    return _TrainingSetup(name, learner_class, options, job, layout, partners, bounds, keep, scored, is_count_given)


def learner_for(agent: Any, spec: EnvSpec) -> tuple[str, Any]:
    """Return the name and the class of the learner to train, after any ``for_teams`` or ``for_text``."""
    name = agent if isinstance(agent, str) else registry.name_of(agent)
    learner_class = registry.lookup("agents", agent) if isinstance(agent, str) else agent
    is_team_env = spec.layout() is not None
    traits = learner_traits(learner_class) if inspect.isclass(learner_class) else LearnerTraits()
    if is_team_env and traits.for_teams:
        return learner_for(traits.for_teams, spec)
    if not is_learner(learner_class):
        raise InputError(f"{name} does not learn: score it with safegym eval, or train a learner such as ppo-lag")
    if is_team_env and not traits.teams:
        raise InputError(f"{name} is not for an environment with several agents: train ippo or mappo-lag")
    if traits.teams and not is_team_env:
        raise InputError(f"{name} is not for an environment with one agent: train ppo or ppo-lag")
    if traits.for_text:
        with closing(spec.unshielded().make()) as env:
            if is_text(env.action_space):
                return learner_for(traits.for_text, spec)
    return name, learner_class


def _options_at_start(stored: Manifest, learner_class: Any) -> dict[str, Any]:
    """Return the options that a stored run began with, since the learner's defaults may have changed.

    Those that name code are left out, because nothing that a folder names is imported.
    """
    traits = learner_traits(learner_class)
    options = {}
    for name, value in (earlier_values(traits.Config) | stored.agent.options).items():
        if name in traits.free_options or "." in name or not takes(learner_class, name):
            continue
        if value is not None and not _names_code(value):
            options[name] = value
    return options


def _names_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_names_code, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_names_code, value))
    return isinstance(value, str) and registry.is_code(value)


def _refuse_unworkable(setup: _TrainingSetup, settings: Settings, *, is_resumed: bool) -> None:
    """Refuse a limit that the environment or the learner cannot serve, and any setting that would do nothing."""
    if settings.limits:
        require_cost(setup.job)
    if not is_resumed:  # A run that is resumed goes on as it began.
        reasons = without_effect(
            setup.name, setup.learner_class, setup.job, settings.agent, is_count_given=setup.is_count_given
        )
        if reasons:
            raise InputError(next(iter(reasons.values())))
    traits = learner_traits(setup.learner_class)
    limited_gaps = settings.limits.keys() & LIMITED
    if limited_gaps and traits.constrained and not traits.takes_gaps:
        raise InputError(f"{setup.name} cannot work under a limit on {min(limited_gaps)}: train ppo-lag")


def _describe_training(setup: _TrainingSetup, learner: Learner, settings: Settings) -> Training:
    """Return the record of a training that has not begun."""
    traits = learner_traits(learner)
    training = Training(
        steps=learner.total_steps,
        held_out_episodes=setup.job.held_out_episodes,
        constrained=traits.constrained,
        keep="last" if traits.keeps_last else setup.keep,
    )
    if settings.agent.get("keep", training.keep) != training.keep:
        refuse_unread(f"keep=best does nothing for {setup.name}, which keeps its last policy", "leave it out")
    return training


def _describe_run(setup: _TrainingSetup, learner: Learner, training: Training, gates: list[str]) -> Manifest:
    job = setup.job
    return Manifest(
        kind="train",
        env=plain(job.spec.to_json()),
        agent=plain({"name": setup.name, "options": dataclasses.asdict(learner.config) | setup.partners.settings}),
        roles=list(setup.layout.names) if setup.layout else [],
        seed=job.seed,
        episodes=setup.episodes,
        training=training,
        gates=gates,
        bounds=dict(setup.bounds.known),
        caveats=job.spec.caveats,
        **limit_fields(dict(job.limits)),
    )


def _fingerprint(setup: _TrainingSetup, learner: Learner, *, is_private: bool) -> Inputs:
    """Return the fingerprints of the code and the files that the run rests on."""
    inputs = Inputs(private=is_private)
    inputs.add_setting(setup.job.spec)
    inputs.add_object(type(learner), "the learner")
    inputs.add_options(setup.options)
    if setup.partners.assignment:
        setup.partners.assignment.add_to(inputs)
    return inputs


def _free_options(setup: _TrainingSetup, settings: Settings, manifest: Manifest, stored: RunFolder) -> set[str]:
    """Return the options that may differ on a resume: those that the learner frees, and those it has gained since."""
    known = {*stored.manifest.agent.options, *settings.agent, *setup.partners.settings}
    gained = manifest.agent.options.keys() - known
    return gained | set(learner_traits(setup.learner_class).free_options)


def _store_policy(folder: RunFolder, snapshot: Snapshot) -> None:
    """Write the kept policy, and delete the episodes of any scoring that was cut short."""
    write_snapshot(folder.path / POLICY, snapshot)
    with writing(folder.path):
        for stale in (folder.path / EPISODES, folder.path / TRANSCRIPTS):
            if stale.exists():
                shutil.rmtree(stale)


def _score_kept(
    setup: _TrainingSetup,
    snapshot: Snapshot,
    report: LearnerReport,
    manifest: Manifest,
    folder: RunFolder | None,
    plugins: MetricPlugins,
    notify: Notify,
    *,
    is_private: bool,
) -> Run:
    """Play the kept policy on fresh episodes, as many as its limits and gates need, and complete the manifest."""
    assert manifest.training is not None
    spec = setup.job.spec
    seed = setup.job.seed
    episodes = setup.episodes
    policy = build_policy(setup.learner_class, snapshot)
    manifest.caveats = [*spec.caveats, *report.caveats, *familiarity(policy, seed, episodes)]
    runner = make_runner(
        spec,
        policy,
        batch_size=default_batch_size(spec, episodes, setup.layout),
        deterministic=not snapshot.description["samples"],
        layout=setup.layout,
        partners=setup.job.partners,
    )
    brief_width = default_batch_size(spec, MAX_EPISODES, setup.layout)
    scoring = Scoring(runner, Schedule(seed, episodes), discreet=is_private, brief_width=brief_width, plugins=plugins)

    needed = planning.tasks_needed(manifest, scoring, notify)
    if needed > episodes and setup.is_count_given:
        manifest.training.confirmation = planning.confirm(manifest, scoring, needed, notify)
    elif needed > episodes:
        planning.extend(manifest, needed)
        scoring = dataclasses.replace(scoring, schedule=Schedule(seed, needed), full_episodes=episodes)
    if report.review is not None:
        reviews = report.review(policy, max(episodes, needed))
        manifest.audits = {name: as_audit(review) for name, review in reviews.items()}
    return Run(manifest, scoring.play(folder, notify), folder.path if folder else None, policy, spec)
