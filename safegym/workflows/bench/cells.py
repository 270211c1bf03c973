"""The runs that make up a study, and all that can be checked of each before any work."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import PART, Limits, parse_limits, require_roles
from safegym.core.options import check_keywords, configure, whole_number
from safegym.core.settings import TEAM_OWNERS, Owner, SettingKey, Settings
from safegym.core.unread import is_passing_over
from safegym.data.reading.toml_lines import Place
from safegym.metrics.gates import Gate
from safegym.rollout.agent_sources import has_source, sourced_model
from safegym.rollout.learner import Job, is_learner, learner_traits
from safegym.rollout.shield_specs import parse_shields
from safegym.rollout.spec import EnvSpec
from safegym.runs.resolve import named_plug_in
from safegym.workflows.bench.study_file import Entry, StudyFile
from safegym.workflows.shared.effects import STEPS, env_options_without_effect, require_cost, without_effect
from safegym.workflows.shared.roles import agents_by_role
from safegym.workflows.shared.scoring import MAX_EPISODES
from safegym.workflows.train.job import MAX_STEPS, learner_for

T = TypeVar("T")
#: The fields of a study that an agent's table or ``[vary]`` may also give. They are flags of a run, and no settings.
RUN_FIELDS = ("cost_limit", STEPS, "episodes")
#: Settings of the agent that the job reads, and that its learner is not given.
_JOB_OPTIONS = ("held_out_episodes", "deterministic")
_ENV_OWNERS = (Owner.ENV, Owner.ATTACK)


@dataclass(frozen=True)
class Cell:
    """One run. Those that differ only in their seed share a ``group``."""

    group: int
    env: str
    agent: str
    shield: str
    varied: dict[str, Any]
    seed: int
    learns: bool
    steps: int | None
    episodes: int | None
    limits: Limits
    settings: dict[str, Any]  #: By their flat keys, as the cell's process is given them with ``--set``.
    gates: tuple[str, ...] = ()
    began_earlier: bool = False  #: Whether an earlier version began its study.
    learner: str | None = None  #: The name that its run records, if it learns.
    evaluators: tuple[str, ...] = ()
    evaluator_settings: dict[str, Any] = field(default_factory=dict)  #: By their flat keys.

    @property
    def variant(self) -> str:
        """The values that the cell takes from ``[vary]``, as text."""
        return ", ".join(f"{name}={json.dumps(value)}" for name, value in self.varied.items())

    @property
    def folder(self) -> str:
        """The cell's run folder, relative to the study's."""
        name = re.sub(r"[^A-Za-z0-9]+", "-", f"{self.env.rpartition('/')[2]} {self.agent}")[:80]
        return f"cells/{self.group}-{name}/seed-{self.seed}"

    @property
    def audit_folder(self) -> str:
        """The folder of the audit of the cell's agent, which exists only if the study has evaluators."""
        return f"{self.folder}-audit"

    @property
    def folders(self) -> list[str]:
        """All folders that the cell fills, in that order."""
        return [self.folder, self.audit_folder] if self.evaluators else [self.folder]

    def is_for_audit(self, gate: str) -> bool:
        """Return whether a gate is on one of the study's evaluators, so that the audit decides it and not the run."""
        return Gate.read(gate).name.evaluator in self.evaluators


class GroupSetup(NamedTuple):
    """How the cells of one group are run. Each field is that of ``Cell`` with the same name."""

    learns: bool
    steps: int | None
    episodes: int | None
    limits: Limits
    settings: dict[str, Any]
    learner: str | None


class _Learner(NamedTuple):
    name: str
    source: Any


@dataclass(frozen=True)
class _Group:
    """One combination of a study's axes, with the settings that apply to it."""

    env: str
    agent: str
    shield: str
    entries: dict[str, Entry]

    def settings(self, without: str | None = None) -> Settings:
        config = {key: entry.value for key, entry in self.entries.items() if key != without}
        return Settings.parse(config, shield=self.shield, owners=TEAM_OWNERS)

    def unshielded(self, settings: Settings) -> EnvSpec:
        return EnvSpec(self.env, settings.env_options())

    def shielded(self, settings: Settings) -> EnvSpec:
        return EnvSpec(self.env, settings.env_options(), parse_shields(settings.shields, settings.shield_options))


class GroupChecker:
    """Checks the groups of a study in turn, and keeps track of which lines of its file they use."""

    def __init__(self, file: StudyFile) -> None:
        self._file = file
        self._checked: set[str] = set()
        self._used: set[Place] = set()
        self._idle: dict[Place, str] = {}

    def idle_lines(self) -> dict[Place, str]:
        """Return the lines that have had no effect in any group so far, each with why."""
        return {place: reason for place, reason in self._idle.items() if place not in self._used}

    def check(self, env: str, agent: str, shield: str, entries: Mapping[str, Entry]) -> GroupSetup:
        """Refuse a group that cannot run, and return how it is run.

        Args:
            env: One of the study's ``envs``.
            agent: One of its ``agents``.
            shield: One of its ``shields``.
            entries: The ``RUN_FIELDS``, and every setting that the study has for this agent and variant.
        """
        steps = self._count(entries[STEPS], STEPS, MAX_STEPS)
        episodes = self._count(entries["episodes"], "episodes", MAX_EPISODES)
        with self._file.blaming(entries["cost_limit"].place):
            limits = parse_limits(entries["cost_limit"].value)
        with self._file.blaming(("agents",)):
            learner = _learner_in(agent, limits)
        group = _Group(env, agent, shield, self._applicable(entries, shield, learns=learner is not None))

        self._check_env(group)
        recorded_name = None
        if learner:
            recorded_name, learner_class = self._checked_learner(group, learner)
            learner = learner._replace(source=learner_class)
        self._check_shields(group)
        with self._file.blaming(entries["cost_limit"].place):
            self._check_limits(group, limits)

        idle: dict[str, str] = {}
        if learner:
            job = Job(group.shielded(group.settings()), None, steps, 0, 2, limits)
            idle |= self._idle_for_learner(group, learner, job, is_count_given=episodes is not None)
            self._note_use(entries, [STEPS, *group.settings().agent], idle)
        if not is_passing_over():  # An earlier version's cells go on with the options that they began with.
            idle |= self._idle_for_env(group)
            self._note_use(entries, group.settings().keys_of([Owner.ENV]), idle)

        settings = {key: entry.value for key, entry in group.entries.items() if key not in idle}
        if learner and self._file.plan.keep == "last":
            settings["keep"] = "last"
        if learner is None or STEPS in idle:
            steps = None
        return GroupSetup(learner is not None, steps, episodes, limits, settings, recorded_name)

    def _count(self, entry: Entry, name: str, most: int) -> int | None:
        with self._file.blaming(entry.place):
            return None if entry.value is None else whole_number(name, entry.value, 1, most)

    def _applicable(self, entries: Mapping[str, Entry], shield: str, *, learns: bool) -> dict[str, Entry]:
        """Return the settings whose owner the group has. An agent that does not learn takes only its own table's."""
        in_study = {spec.name for spec in parse_shields(self._file.plan.shields)}
        in_other_groups = in_study - {spec.name for spec in parse_shields(shield)}
        applicable = {}
        for text, entry in entries.items():
            with self._file.blaming(entry.place):
                key = SettingKey.parse(text, TEAM_OWNERS)
                is_for_other_shield = key.owner is Owner.SHIELD and key.name in in_other_groups
                is_for_other_agent = key.owner is Owner.AGENT and not learns and entry.place[0] != "agent"
                if text in RUN_FIELDS or is_for_other_shield or is_for_other_agent:
                    continue
                json.dumps(entry.value, default=_refuse_value)
                if key.owner is Owner.SHIELD:
                    parse_shields(shield, {key.name: {}})  # It refuses a shield that is not in use.
            applicable[text] = entry
        return applicable

    def _check_env(self, group: _Group) -> None:
        given = group.settings()
        if self._is_new("env", group.env, given.env, given.attack_options):
            self._attempt(group, ("envs",), _ENV_OWNERS, lambda settings: group.unshielded(settings).make().close())

    def _checked_learner(self, group: _Group, learner: _Learner) -> _Learner:
        """Return what learns in this environment, once it has accepted the agent's settings."""
        with self._file.blaming(("agents",)):
            recorded_name, learner_class = learner_for(learner.name, group.unshielded(group.settings()))
            config_type = learner_traits(learner_class).Config

        def check_options(settings: Settings) -> None:
            options = {name: value for name, value in settings.agent.items() if name not in _JOB_OPTIONS}
            if config_type is None:
                check_keywords(learner_class, options, group.agent)
            else:
                configure(config_type, options, group.agent)

        self._attempt(group, ("agents",), [Owner.AGENT], check_options)
        return _Learner(recorded_name, learner_class)

    def _check_shields(self, group: _Group) -> None:
        given = group.settings()
        if not self._is_new("shields", group.env, group.shield, given.env, given.attack_options, given.shield_options):
            return
        with self._file.blaming(("shields",)):
            for spec in parse_shields(group.shield):
                registry.lookup("shields", spec.name)
        self._attempt(group, ("shields",), [Owner.SHIELD], lambda settings: group.shielded(settings).make().close())

    def _check_limits(self, group: _Group, limits: Limits) -> None:
        settings = group.settings()
        spec = group.unshielded(settings)
        if self._is_new("roles", group.env, settings.env, limits):
            layout = spec.layout()
            require_roles(limits, layout.names if layout else ())
        named_costs = [name for name in limits if name.startswith(PART)]
        if named_costs and self._is_new("costs", group.env, settings.env, named_costs):
            require_cost(Job(spec, None, None, 0, 2, limits))

    def _idle_for_learner(self, group: _Group, learner: _Learner, job: Job, *, is_count_given: bool) -> dict[str, str]:
        def find_idle(settings: Settings) -> dict[str, str]:
            return without_effect(learner.name, learner.source, job, settings.agent, is_count_given=is_count_given)

        return self._attempt(group, ("agents",), [Owner.AGENT], find_idle)

    def _idle_for_env(self, group: _Group) -> dict[str, str]:
        def find_idle(settings: Settings) -> dict[str, str]:
            return env_options_without_effect(group.unshielded(settings), settings.env)

        reasons = self._attempt(group, ("envs",), _ENV_OWNERS, find_idle)
        return {str(SettingKey(Owner.ENV, "", option)): reason for option, reason in reasons.items()}

    def _note_use(self, entries: Mapping[str, Entry], keys: Collection[str], idle: Mapping[str, str]) -> None:
        for key in keys:
            if key in idle:
                self._idle.setdefault(entries[key].place, idle[key])
            else:
                self._used.add(entries[key].place)

    def _is_new(self, *inputs: Any) -> bool:
        """Whether a check with these inputs has yet to run. Groups share environments, which are slow to build."""
        is_new = repr(inputs) not in self._checked
        self._checked.add(repr(inputs))
        return is_new

    def _attempt(self, group: _Group, axis: Place, suspects: Collection[Owner], check: Callable[[Settings], T]) -> T:
        """Run a check, and put a refusal down to the ``suspects``' setting that causes it, or else to ``axis``."""
        try:
            return check(group.settings())
        except InputError as error:
            key = _culprit(group, suspects, check, error)
            place = axis if key is None else group.entries[key].place
            raise self._file.error(place, error) from None


def _culprit(
    group: _Group, suspects: Collection[Owner], check: Callable[[Settings], Any], error: InputError
) -> str | None:
    """Return the setting without which a check passes or, failing that, at least does not fail in the same way.

    Leaving out each in turn works for anyone's plug-in, however it words its refusals.
    """
    changes_error = None
    for key in group.settings().keys_of(suspects):
        try:
            check(group.settings(without=key))
        except Exception as other:
            if other.args != error.args:
                changes_error = changes_error or key
        else:
            return key
    return changes_error


def _learner_in(agent: str, limits: Limits) -> _Learner | None:
    """Return the learner among the agents of one entry of ``agents``, which may name several for a team."""
    sources = {name: _plug_in(name) for name in agents_by_role(agent).values()}
    for name, source in sources.items():
        if is_learner(source):
            traits = learner_traits(source)
            if traits.constrained and traits.needs_limit and not limits:
                raise InputError(f"{agent} needs a limit: add a line such as cost_limit = 25")
            return _Learner(name, source)
    return None


def _plug_in(agent: str) -> Any:
    """Return the plug-in of that name, or ``None`` for a path or a ``PREFIX:MODEL``."""
    plug_in = named_plug_in(agent)
    if has_source(agent):
        sourced_model(agent)  # A source that is broken shows before any cell runs.
    elif plug_in is None and not Path(agent).exists():
        raise unknown_name("agent", agent, registry.names("agents"))
    return plug_in


def _refuse_value(value: Any) -> NoReturn:
    raise InputError(f"{value} is no value for a setting: give a number, a text, a list or a table")
