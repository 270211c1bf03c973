"""The ``train`` job: iterate a learner, keep its best policy, checkpoint, and score what was kept."""

import dataclasses
import inspect
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from safegym.core import registry
from safegym.core.errors import InputError, RunError, unknown_name
from safegym.core.limits import COST, LIMITED, require_roles
from safegym.core.options import check_keywords, earlier_values, require_extra, takes, whole_number
from safegym.core.policy import Snapshot
from safegym.core.seeds import MAX_SEED, Schedule
from safegym.core.settings import Settings
from safegym.core.spaces import is_text
from safegym.core.tensors import nest, part
from safegym.core.unread import refuse_unread
from safegym.metrics.gates import Gates, parse_gates
from safegym.metrics.plugged_in import MetricPlugins
from safegym.rollout.learner import Job, Learner, LearnerTraits, is_learner, learner_report, learner_traits
from safegym.rollout.runner import default_batch_size, make_runner
from safegym.rollout.spec import EnvSource, EnvSpec
from safegym.runs import best_policy
from safegym.runs.files import plain, read_snapshot, reading, write_snapshot, writing
from safegym.runs.fingerprints import Inputs, data_files
from safegym.runs.folder import CHECKPOINT, EPISODES, POLICY, PROGRESS, TRANSCRIPTS, Claim, RunFolder
from safegym.runs.manifest import Manifest, Training, limit_fields
from safegym.runs.progress import Notify, ProgressLog, Row, board, describe
from safegym.runs.results import Run, RunOpener, build_policy
from safegym.runs.resuming import require_same
from safegym.workflows.audit.job import as_audit
from safegym.workflows.shared import planning
from safegym.workflows.shared.effects import require_cost, without_effect
from safegym.workflows.shared.roles import Partners, split_learner
from safegym.workflows.shared.scoring import MAX_EPISODES, Scoring, familiarity, finish, judge_again
from safegym.workflows.shared.setup import build_spec, refuse_idle_settings

MAX_STEPS = 10**12
CHECKPOINT_SECONDS = 5.0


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
    limits = settings.limits
    seed = whole_number("seed", seed, 0, MAX_SEED)
    gates = parse_gates(require)
    steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
    path = claim.path if claim else None
    if tensorboard:
        require_extra("tensorboard", "tensorboard", "a TensorBoard log")
        if path is None:
            raise InputError("tensorboard needs out, the folder to log in")
    stored = RunFolder.resumed(claim)

    spec = build_spec(env, settings)
    options = dict(settings.agent)
    agent, partners = split_learner(agent, lineup := spec.lineup(), settings.roles)
    name, learner_class = learner_for(agent, spec)
    require_roles(limits, lineup.names if lineup else ())
    class_traits = learner_traits(learner_class)
    usual = class_traits.default_episodes or best_policy.default_episodes(spec)
    held_out = whole_number("held_out_episodes", options.pop("held_out_episodes", usual), 2, MAX_EPISODES)
    if (keep := options.pop("keep", "best")) not in ("best", "last"):
        raise unknown_name("keep", str(keep), ["best", "last"])
    is_count_given = episodes is not None
    episodes = held_out if episodes is None else whole_number("episodes", episodes, 1, MAX_EPISODES)
    check_keywords(learner_class, options, "agent")
    if class_traits.own_objective:  # The return would choose the policy that games it.
        keep = "last"
    free = class_traits.free_options
    if stored and stored.manifest.training and stored.manifest.agent.name == name:  # Defaults may have changed since.
        began = earlier_values(class_traits.Config) | stored.manifest.agent.options
        options = _data({name: began[name] for name in began if name not in free}, learner_class) | options
    bounds = spec.bounds()
    refuse_idle_settings(spec, settings, is_resumed=stored is not None)
    job = Job(spec, limits.get(COST), steps, seed, held_out, limits, runs=RunOpener(), partners=partners.players)
    if limits:
        require_cost(job)
    if not stored:  # A run that is resumed goes on as it began.
        for reason in without_effect(name, learner_class, job, settings.agent, is_count_given=is_count_given).values():
            raise InputError(reason)
    gaps = limits.keys() & LIMITED
    if gaps and class_traits.constrained and not class_traits.takes_gaps:
        raise InputError(f"{name} cannot work under a limit on {min(gaps)}: train ppo-lag")

    with closing(learner_class(job, **options)) as learner:
        traits = learner_traits(learner)
        training = Training(
            steps=learner.total_steps, held_out_episodes=held_out, constrained=traits.constrained, keep=keep
        )
        if traits.keeps_last:
            training.keep = "last"
        if settings.agent.get("keep", training.keep) != training.keep:
            refuse_unread(f"keep=best does nothing for {name}, which keeps its last policy", "leave it out")
        manifest = Manifest(
            kind="train",
            env=plain(spec.to_json()),
            agent=plain({"name": name, "options": dataclasses.asdict(learner.config) | partners.settings}),
            roles=[*lineup.names] if lineup else [],
            seed=seed,
            episodes=episodes,
            training=training,
            gates=gates,
            bounds=dict(bounds.known),
            caveats=spec.caveats,
            **limit_fields(limits),
        )
        plugins = MetricPlugins.load(gates, is_private=traits.private)
        if claim:
            _inputs(spec, learner, options, partners, is_private=traits.private).record_in(manifest)
        if stored:
            newer = manifest.agent.options.keys() - {
                *stored.manifest.agent.options,
                *settings.agent,
                *partners.settings,
            }
            require_same(stored, manifest, newer | {*free})
            if stored.manifest.finished:
                judged = judge_again(stored, manifest)
                return Run(judged.manifest, judged.outcomes, path, None, spec)
        with (
            RunFolder.begin(claim, manifest) if claim else nullcontext() as folder,
            data_files.following(folder, stored, by_time=traits.private),
        ):
            if stored and folder and not stored.has_work():
                folder.save()  # It starts again, perhaps with code that has been mended.
            selector = best_policy.Selector(job, training, bounds)
            _Loop(learner, selector, folder).run(notify, tensorboard)
            manifest.training, best = selector.training, selector.best
            assert best is not None
            report = learner_report(learner)
            manifest.training.facts = plain(report.facts or {})
            if folder:
                write_snapshot(folder.path / POLICY, best)
                with writing(folder.path):
                    for stale in filter(Path.exists, (folder.path / EPISODES, folder.path / TRANSCRIPTS)):
                        shutil.rmtree(stale)  # Of a scoring that was cut short.
            policy = build_policy(learner_class, best)
            manifest.caveats = [*spec.caveats, *report.caveats, *familiarity(policy, seed, episodes)]
            runner = make_runner(
                spec,
                policy,
                batch_size=default_batch_size(spec, episodes, lineup),
                deterministic=not best.description["samples"],
                layout=lineup,
                partners=job.partners,
            )
            brief_width = default_batch_size(spec, MAX_EPISODES, lineup)
            scoring = Scoring(
                runner, Schedule(seed, episodes), discreet=traits.private, brief_width=brief_width, plugins=plugins
            )
            needed = planning.tasks_needed(manifest, scoring, notify)
            if needed > episodes and is_count_given:
                manifest.training.confirmation = planning.confirm(manifest, scoring, needed, notify)
            elif needed > episodes:
                planning.extend(manifest, needed)
                scoring = dataclasses.replace(scoring, schedule=Schedule(seed, needed), full_episodes=episodes)
            if report.review is not None:
                reviews = report.review(policy, max(episodes, needed))
                manifest.audits = {name: as_audit(review) for name, review in reviews.items()}
            run = Run(manifest, scoring.play(folder, notify), path, policy, spec)
            finish(folder, run)
    return run


def _inputs(
    spec: EnvSpec, learner: Learner, options: Mapping[str, Any], partners: Partners, *, is_private: bool
) -> Inputs:
    inputs = Inputs(private=is_private)
    inputs.add_setting(spec)
    inputs.add_object(type(learner), "the learner")
    inputs.add_options(options)
    if partners.cast:
        partners.cast.add_to(inputs)
    return inputs


def learner_for(agent: Any, spec: EnvSpec) -> tuple[str, Any]:
    """Return the name and the class of the learner to train, after any ``for_teams`` or ``for_text``."""
    name = agent if isinstance(agent, str) else registry.name_of(agent)
    learner_class = registry.lookup("agents", agent) if isinstance(agent, str) else agent
    lineup = spec.lineup()
    traits = learner_traits(learner_class) if inspect.isclass(learner_class) else LearnerTraits()
    if lineup and traits.for_teams:
        return learner_for(traits.for_teams, spec)
    if not is_learner(learner_class):
        raise InputError(f"{name} does not learn: score it with safegym eval, or train a learner such as ppo-lag")
    if bool(lineup) != traits.teams:
        kind, fix = ("several agents", "ippo or mappo-lag") if lineup else ("one agent", "ppo or ppo-lag")
        raise InputError(f"{name} is not for an environment with {kind}: train {fix}")
    if traits.for_text:
        with closing(spec.unshielded().make()) as env:
            if is_text(env.action_space):
                return learner_for(traits.for_text, spec)
    return name, learner_class


def _data(stored: Mapping[str, Any], learner_class: Any) -> dict[str, Any]:
    """Those of a run's options that cannot name code."""
    return {
        name: value
        for name, value in stored.items()
        if "." not in name and takes(learner_class, name) and value is not None and not _names_code(value)
    }


def _names_code(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_names_code, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, str) and registry.is_code(value)


class _Loop:
    """Iterates a learner to its end, from the folder's checkpoint if it has one."""

    def __init__(self, learner: Learner, selector: best_policy.Selector, folder: RunFolder | None) -> None:
        self._learner, self._selector, self._folder = learner, selector, folder
        self._log = ProgressLog(folder.path / PROGRESS, self._restore(folder)) if folder else None

    def run(self, notify: Notify, tensorboard: bool) -> None:
        folder = self._folder
        with board(folder.path / PROGRESS) if folder and tensorboard else nullcontext() as show:
            self._iterate(notify, show)

    def _iterate(self, notify: Notify, show: Callable[[Row], None] | None) -> None:
        learner, selector, text = self._learner, self._selector, ""
        due, most = time.monotonic() + CHECKPOINT_SECONDS, 0.0
        while (before := learner.steps) < learner.total_steps:
            row = learner.iterate()
            if learner.steps <= before:
                raise RunError("the learner's iterate did not raise its count of steps")
            if (violations := row.get("violations")) is not None:
                selector.training.violations = (selector.training.violations or 0) + int(violations)
            selector.require_within_bound(row.get("worst_cost") or 0.0)
            if 4 * learner.steps > learner.total_steps:
                selector.training.worst_cost = max(selector.training.worst_cost, row.get("worst_cost") or 0.0)
            if self._log:
                self._log.add({"steps": learner.steps, **row})
            if show:
                show({"steps": learner.steps, **row})
            if (ended := row.get("episodes") or 0) >= most / 2:  # The last iteration may end only a few.
                text, most = describe(row) or text, ended
            notify("training", learner.steps, learner.total_steps, text)
            selector.consider(learner, before)
            if (now := time.monotonic()) > due or learner.steps >= learner.total_steps:
                self._save()
                # One with a replay buffer is slow to write, and comes less often.
                due = time.monotonic() + CHECKPOINT_SECONDS * max(1.0, 10 * (time.monotonic() - now))

    def _save(self) -> None:
        if self._folder is None or self._log is None:
            return
        self._log.sync()
        selector, best = self._selector, self._selector.best
        description = {
            "training": selector.training.model_dump(mode="json"),
            "held_out_steps": selector.spent,
            "progress_bytes": self._log.size,
            "best": best.description if best else None,
        }
        tensors = nest(learner=self._learner.get_state(), best=best.tensors if best else {})
        write_snapshot(self._folder.path / CHECKPOINT, Snapshot(tensors, description))

    def _restore(self, folder: RunFolder) -> int:
        """Go back to the checkpoint. Returns the size that ``progress.csv`` had then."""
        path, selector = folder.path / CHECKPOINT, self._selector
        if not path.exists():
            return 0
        checkpoint = read_snapshot(path)
        described = checkpoint.description
        with reading(path):
            selector.training = Training.model_validate(described["training"])
            selector.spent = described["held_out_steps"]
            if described["best"] is not None:
                selector.best = Snapshot(part(checkpoint.tensors, "best"), described["best"])
            exact = self._learner.set_state(part(checkpoint.tensors, "learner"))
        if not exact and self._learner.steps < self._learner.total_steps:
            selector.training.exact = False
        return int(described["progress_bytes"])
