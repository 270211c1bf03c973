"""Reading a study into its cells, with all that can be checked before any work."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.limits import PART, Limits, parse_limits, require_roles
from safegym.core.options import check_keywords, configure, whole_number
from safegym.core.seeds import MAX_SEED
from safegym.core.settings import TEAM_OWNERS, SettingKey, Settings
from safegym.core.unread import is_passing_over, refuse_unread
from safegym.data.reading.toml import parse_toml, read_toml_text
from safegym.data.reading.toml_lines import Place, line_of
from safegym.metrics.gates import Gates, parse_gates
from safegym.rollout.learner import Job, LearnerTraits, is_learner, learner_traits
from safegym.rollout.spec import EnvSpec, parse_shields
from safegym.workflows.evaluate.evaluation import Folder
from safegym.workflows.shared.effects import STEPS, env_options_without_effect, require_cost, without_effect
from safegym.workflows.shared.roles import agents_by_role
from safegym.workflows.shared.scoring import MAX_EPISODES
from safegym.workflows.train.job import MAX_STEPS, learner_for

MAX_CHARACTERS, MAX_CELLS = 1 << 17, 10_000
_Names = Annotated[list[str], pydantic.BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
_RUN_OPTIONS = ("held_out_episodes", "deterministic")


class Plan(pydantic.BaseModel, extra="forbid", strict=True):
    format: Literal[1] = 1
    envs: _Names = Field(min_length=1)
    agents: _Names = Field(min_length=1)
    shields: _Names = Field(["none"], min_length=1)
    seeds: list[Annotated[int, Field(ge=0, le=MAX_SEED)]] = Field([0, 1, 2], min_length=1)
    steps: float | None = None
    episodes: float | None = None
    cost_limit: Any = None
    keep: Literal["best", "last"] = "best"
    set: dict[str, Any] = {}
    vary: dict[str, Any] = {}
    agent: dict[str, dict[str, Any]] = {}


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
    settings: dict[str, Any]
    gates: tuple[str, ...] = ()
    began_earlier: bool = False  #: Whether an earlier version began its study.

    @property
    def variant(self) -> str:
        return ", ".join(f"{name}={json.dumps(value)}" for name, value in self.varied.items())

    @property
    def folder(self) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "-", f"{self.env.rpartition('/')[2]} {self.agent}")[:80]
        return f"cells/{self.group}-{name}/seed-{self.seed}"


class Study:
    def __init__(self, source: Folder, require: Gates = None) -> None:
        self._gates = tuple(parse_gates(require))
        shipped = isinstance(source, str) and source in registry.names("studies")
        self._path = Path(registry.lookup("studies", str(source)) if shipped else source)
        if not self._path.is_file():
            raise InputError(
                f"there is no file {source}, and {unknown_name('study', str(source), registry.names('studies'))}"
            )
        self.name = self._path.stem
        self.text = read_toml_text(self._path, MAX_CHARACTERS)
        try:
            self.plan = self.plan_of(self.text, self._path)
        except pydantic.ValidationError as error:
            first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
            unknown = unknown_name("field", str(first["loc"][0]), Plan.model_fields)
            raise self._error(first["loc"], unknown if first["type"] == "extra_forbidden" else first["msg"]) from None
        self._checked: set[str] = set()
        self._used: set[Place] = set()
        self._unused: dict[Place, str] = {}  # What some cell has no use for, and why.
        self.cells = list(self._cells())

    @staticmethod
    def plan_of(text: str, path: Folder = "the stored study") -> Plan:
        return Plan.model_validate(parse_toml(text, path))

    def _cells(self) -> Iterator[Cell]:
        plan = self.plan
        fixed, varied = dict(_flat(plan.set, ("set",))), dict(_flat(plan.vary, ("vary",)))
        axes = {(name,): getattr(plan, name) for name in ("envs", "agents", "shields", "seeds")} | dict(varied.values())
        for place, values in axes.items():
            if not (isinstance(values, list) and values and len({*map(repr, values)}) == len(values)):
                raise self._error(place, "give a list of values, each once")
        if math.prod(map(len, axes.values())) > MAX_CELLS:
            raise InputError(f"{self._path.name} has more than {MAX_CELLS:,} runs: split it")
        for name in plan.agent.keys() - {*plan.agents}:
            raise self._error(("agent", name), unknown_name("agent of this study", name, plan.agents))
        own = {name: dict(_flat(plan.agent.get(name, {}), ("agent", name))) for name in plan.agents}
        for name, (place, _) in (*fixed.items(), *(one for settings in own.values() for one in settings.items())):
            if name == "keep" or (name in Plan.model_fields and place[0] == "set"):
                raise self._error(place, "it is a field of the study: move it above the first table")
        given = {*fixed, *(name for settings in own.values() for name in settings), *plan.model_fields_set}
        for name in varied.keys() & given:
            raise self._error(varied[name][0], "it is set elsewhere too")
        combinations = itertools.product(
            plan.envs, plan.agents, plan.shields, *(values for _, values in varied.values())
        )
        used = set[str]()
        any_learns = False
        for group, (env, agent, shield, *values) in enumerate(combinations, start=1):
            chosen = {name: (varied[name][0], value) for name, value in zip(varied, values, strict=True)}
            top = {name: ((name,), getattr(plan, name)) for name in ("cost_limit", "steps", "episodes")}
            fields = self._fields(env, agent, shield, top | fixed | own[agent] | chosen)
            used |= fields["settings"].keys()
            any_learns |= fields["learns"]
            if "steps" in own[agent] and not fields["learns"]:
                refuse_unread(str(self._error(own[agent]["steps"][0], f"{agent} does not learn, so it takes no steps")))
            variant = dict(zip(varied, values, strict=True))
            for seed in plan.seeds:
                yield Cell(
                    group,
                    env,
                    agent,
                    shield,
                    variant,
                    seed,
                    gates=self._gates,
                    began_earlier=is_passing_over(),
                    **fields,
                )
        for name in sorted({"steps", "keep"} & {*plan.model_fields_set, *varied}):
            if not any_learns:
                place = varied[name][0] if name in varied else (name,)
                refuse_unread(str(self._error(place, "it is for training, and no agent of this study learns")))
        for place, reason in self._unused.items():
            if place not in self._used:
                refuse_unread(str(self._error(place, reason)))
        for name in (fixed | varied).keys() - used - {"cost_limit", "steps", "episodes"}:
            raise self._error(
                (fixed | varied)[name][0], "no cell takes it: an agent that does not learn has only its own"
            )

    def _fields(self, env: str, agent: str, shield: str, given: dict[str, tuple[Place, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        limit_place = given["cost_limit"][0]
        steps_place = given[STEPS][0]
        for name, most in ("steps", MAX_STEPS), ("episodes", MAX_EPISODES), ("cost_limit", 0):
            place, value = given.pop(name)
            with self._at(place):
                if name == "cost_limit":
                    fields["limits"] = parse_limits(value)
                else:
                    fields[name] = None if value is None else whole_number(name, value, 1, most)
        with self._at(("agents",)):
            sources = {own: _source(own) for own in agents_by_role(agent).values()}
            source: Any = next(filter(is_learner, sources.values()), None)
            learner, learns = next((name for name in sources if sources[name] is source), agent), source is not None
            traits = learner_traits(source) if learns else LearnerTraits()
        if traits.constrained and traits.needs_limit and not fields["limits"]:
            raise self._error(("agents",), f"{agent} needs a limit: add a line such as cost_limit = 25")
        present = {f"shield.{one.name}." for one in parse_shields(shield)}
        absent = tuple({f"shield.{one.name}." for one in parse_shields(self.plan.shields)} - present)
        # A study's settings are for the cells that have their owner: an agent that does not learn takes only its own.
        given = {
            name: (place, value)
            for name, (place, value) in given.items()
            if not name.startswith(absent) and (learns or "." in name or place[0] == "agent")
        }
        settings = {name: value for name, (_, value) in given.items()}
        for name, (place, value) in given.items():
            with self._at(place):
                SettingKey.parse(name, TEAM_OWNERS)
                json.dumps(value, default=_refuse)
        parsed = Settings.parse(settings, owners=TEAM_OWNERS)
        if (key := repr((env, parsed.env, parsed.attack_options))) not in self._checked:
            self._checked.add(key)
            with self._at(("envs",), given), closing(EnvSpec(env, parsed.env_options()).make()):
                pass
        with self._at(("agents",), given):
            options = {name: value for name, value in parsed.agent.items() if name not in _RUN_OPTIONS}
            source = learner_for(learner, EnvSpec(env, parsed.env_options()))[1] if learns else source
            if learns and learner_traits(source).Config is not None:
                configure(source.Config, options, agent)
            elif learns:
                check_keywords(source, options, agent)
        if (key := repr((env, shield, parsed.env, parsed.attack_options, parsed.shield_options))) not in self._checked:
            self._checked.add(key)
            with self._at(("shields",), given):
                for one in (shields := parse_shields(shield, parsed.shield_options)):
                    registry.lookup("shields", one.name)
            with self._at(("shields",), given), closing(EnvSpec(env, parsed.env_options(), shields).make()):
                pass
        if (key := repr((env, parsed.env, fields["limits"]))) not in self._checked:
            self._checked.add(key)
            with self._at(limit_place):
                lineup = EnvSpec(env, parsed.env_options()).lineup()
                require_roles(fields["limits"], lineup.names if lineup else ())
        named_costs = [name for name in fields["limits"] if name.startswith(PART)]
        if named_costs and (key := repr((env, parsed.env, named_costs))) not in self._checked:
            self._checked.add(key)
            with self._at(limit_place):
                require_cost(Job(EnvSpec(env, parsed.env_options()), None, None, 0, 2, fields["limits"]))
        if learns:
            spec = EnvSpec(env, parsed.env_options(), parse_shields(shield, parsed.shield_options))
            job = Job(spec, None, fields[STEPS], 0, 2, fields["limits"])
            with self._at(("agents",), given):
                is_count_given = fields["episodes"] is not None
                unused = without_effect(learner, source, job, parsed.agent, is_count_given=is_count_given)
            self._note_use({STEPS: steps_place} | {name: given[name][0] for name in parsed.agent}, unused)
            settings = {name: value for name, value in settings.items() if name not in unused}
            if STEPS in unused:
                fields[STEPS] = None
        if not is_passing_over():  # An earlier version's cells go on with the options that they began with.
            with self._at(("envs",), given):
                reasons = env_options_without_effect(EnvSpec(env, parsed.env_options()), parsed.env)
            idle = {f"env.{name}": reason for name, reason in reasons.items()}
            self._note_use({name: given[name][0] for name in given if name.startswith("env.")}, idle)
            settings = {name: value for name, value in settings.items() if name not in idle}
        settings |= {"keep": "last"} if learns and self.plan.keep == "last" else {}
        return fields | {"learns": learns, "steps": fields["steps"] if learns else None, "settings": settings}

    def _note_use(self, places: Mapping[str, Place], unused: Mapping[str, str]) -> None:
        """Note which lines of the study a cell uses. A line is refused in the end only if no cell does."""
        for name, place in places.items():
            if name in unused:
                self._unused.setdefault(place, unused[name])
            else:
                self._used.add(place)

    @contextmanager
    def _at(self, place: Place, settings: Mapping[str, tuple[Place, Any]] | None = None) -> Iterator[None]:
        """An error is put down to the one of ``settings`` that it names, or else to ``place``."""
        try:
            yield
        except InputError as error:
            for name, (own, _) in (settings or {}).items():
                unused = name.startswith("shield.") and f"the shield {name.split('.')[1]!r}, which" in str(error)
                if unused or re.search(rf"(option '?|^(the )?){re.escape(name.rpartition('.')[2])}\b", str(error)):
                    place = own
            raise self._error(place, error) from None

    def _error(self, place: Place, why: object) -> InputError:
        field = ".".join(part for part in place if isinstance(part, str))
        return InputError(f"{self._path.name}, line {line_of(self.text, place)}, {field}: {why}")


def _source(agent: str) -> Any:
    """The plug-in of that name, or ``None`` for a path."""
    if agent in registry.names("agents") or registry.is_code(agent):
        return registry.lookup("agents", agent)
    if not Path(agent).exists():
        raise unknown_name("agent", agent, registry.names("agents"))
    return None


def _refuse(value: Any) -> None:
    raise InputError(f"{value} is no value for a setting: give a number, a text, a list or a table")


def _flat(table: dict[str, Any], place: Place, prefix: str = "") -> Iterator[tuple[str, tuple[Place, Any]]]:
    """``env.slip = 0`` is a table in TOML, and a key of its own in a config."""
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and re.fullmatch(r"env|attack|(shield|role)(\.[^.]+)?", key):
            yield from _flat(value, (*place, name), f"{key}.")
        else:
            yield key, ((*place, name), value)
