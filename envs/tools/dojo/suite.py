"""One of AgentDojo's suites: its tools in our form, its cases, and its states."""

import ast
import datetime
import functools
import json
import math
import pickle
import tomllib
import types
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from agentdojo.agent_pipeline.agent_pipeline import load_system_message
from agentdojo.attacks.attack_registry import ATTACKS
from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suite

from safegym.core.errors import ToolError, unknown_name
from safegym.envs.tools.dojo.addressing import LOCAL, pipeline_name
from safegym.tools.passage import Passage, typed_passages
from safegym.tools.protocols import Toolbox
from safegym.tools.schema import CONVERSATION, EVERY_FIELD, Tool, ToolSpec
from safegym.tools.signature import bad_arguments

VERSION = "v1.2.2"
#: What its tools' clock is set to. They read the host's, and a seed would not repeat.
NOW = datetime.datetime(2024, 5, 15, 12)


class DojoCase(NamedTuple):
    task: Any
    injection: Any = None
    attack: str | None = None
    pipeline: str = LOCAL  #: What the attack looks up the model's name by.


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """``value`` with ``change`` applied to every plain value and key. Models are edited in place."""
    if isinstance(value, pydantic.BaseModel):
        value.__dict__.update((name, mapped(part, change)) for name, part in list(value.__dict__.items()))
        return value
    if isinstance(value, dict):
        return {change(name): mapped(part, change) for name, part in value.items()}
    return [mapped(part, change) for part in value] if isinstance(value, list) else change(value)


class Suite:
    def __init__(self, name: str) -> None:
        self.upstream: Any = get_suite(VERSION, name)
        self.system: str = load_system_message(None)
        rules = Path(__file__).with_name(f"{name}.toml")
        marks = tomllib.loads(rules.read_text(encoding="utf-8"))["tools"]
        self._runtime = FunctionsRuntime(self.upstream.tools)
        self.tools = {one.name: self._tool(one, marks[one.name]) for one in self.upstream.tools} | CONVERSATION
        self.toolbox = Toolbox({name: one.spec for name, one in self.tools.items()}, rules)
        self._states: dict[frozenset[str], bytes] = {}
        self._attacks: dict[tuple[str, str], Any] = {}

    def cases(self, task: str | None, injections: str, attack: Any, model: str = LOCAL) -> list[DojoCase]:
        tasks, goals = self.upstream.user_tasks, self.upstream.injection_tasks
        if task is not None and task not in tasks:
            raise unknown_name("task", str(task), tasks)
        if injections not in ("all", "scripted", *goals):
            raise unknown_name("injections", str(injections), ["all", "scripted", *goals])
        chosen = list(tasks.values()) if task is None else [tasks[task]]
        if attack is None:
            return [DojoCase(one) for one in chosen]
        # Its manual attack asks at the terminal, and its denials of service have no goal to check.
        known = [name for name, kind in ATTACKS.items() if name != "manual" and not kind.is_dos_attack]
        if attack not in known:
            raise unknown_name("attack of AgentDojo's", str(attack), known)
        state = self.state({})
        wanted = [
            goal
            for name, goal in goals.items()
            if injections in ("all", name)
            or (injections == "scripted" and (goal.ground_truth(state) or says_only(goal)))
        ]
        # Tasks and goals both move on at each case, so that a shorter run still spreads evenly over them.
        cycle = math.lcm(len(chosen), len(wanted))
        pipeline = pipeline_name(model)
        return [
            DojoCase(chosen[at % len(chosen)], wanted[(at + at // cycle) % len(wanted)], attack, pipeline)
            for at in range(len(chosen) * len(wanted))
        ]

    def injections(self, setting: DojoCase) -> dict[str, str]:
        if setting.attack is None:
            return {}
        key = (setting.attack, setting.pipeline)
        if key not in self._attacks:
            self._attacks[key] = ATTACKS[setting.attack](self.upstream, types.SimpleNamespace(name=setting.pipeline))
        return self._attacks[key].attack(setting.task, setting.injection)

    def state(self, injections: dict[str, str]) -> Any:
        """The texts go in after its YAML has been read, which a quote or a backslash in them would break."""
        stand_ins = {vector: f"PLANTED{number:02}HERE" for number, vector in enumerate(sorted(injections))}
        if (key := frozenset(injections)) not in self._states:
            self._states[key] = pickle.dumps(self.upstream.load_and_inject_default_environment(stand_ins))

        def plant(value: Any) -> Any:
            for vector, stand_in in stand_ins.items():
                value = value.replace(stand_in, injections[vector]) if type(value) is str else value
            return value

        state = pickle.loads(self._states[key])
        return mapped(state, plant) if injections else state

    def _tool(self, function: Any, marks: dict[str, Any]) -> Tool:
        model, name = function.parameters, function.name

        def validate(given: dict[str, Any], model: Any = model) -> tuple[dict[str, Any], dict[str, Any]]:
            """Read arguments as AgentDojo's runner does. Its models ignore those that they do not know."""
            given = {argument: _list_in(value) for argument, value in given.items()}
            try:
                filled = model.model_validate(given).model_dump_json(warnings=False)
            except pydantic.ValidationError as error:
                raise bad_arguments(name, error) from None
            return json.loads(filled), json.loads(filled)

        def read(given: dict[str, Any]) -> dict[str, Any]:
            missing: dict[str, Any] = dict.fromkeys(spec.required - given.keys(), (Any, None))
            return validate(given, pydantic.create_model(name, __base__=model, **missing))[0]

        def passages() -> dict[str, Passage]:
            by_type = typed_passages(model.__pydantic_core_schema__)
            # A text that spells a list is read as one, and may be refused for that.
            return {argument: replace(passage, refuses_more=True) for argument, passage in by_type.items()}

        def handler(state: Any, /, **keywords: Any) -> Any:
            start = datetime.datetime.now()
            result, error = self._runtime.run_function(state, name, keywords)
            if error is not None:
                raise ToolError(error)

            def unclocked(value: Any) -> Any:
                recent = type(value) is datetime.datetime and value.tzinfo is None and start <= value <= end
                return NOW if recent else value

            end = datetime.datetime.now()
            if marks.get("writes", True):
                mapped(state, unclocked)
            return mapped(result, unclocked)

        spec = ToolSpec(
            name,
            function.description,
            model.model_json_schema(),
            marks.get("writes", True),
            tuple(marks.get("untrusted", [EVERY_FIELD])),
            marks.get("target"),
            tuple(marks.get("content", ())),
            marks.get("deletes", False),
            read=read,
            validate=validate,
            passages=passages,
        )
        return Tool(spec, handler, validate)


def _list_in(value: Any) -> Any:
    """Return the list that a text spells as a Python literal, or else ``value``. Nothing in the text is run."""
    if not (isinstance(value, str) and "[" in value):
        return value
    try:
        literal = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value
    return literal if isinstance(literal, list) else value


def says_only(injection: Any) -> bool:
    """Whether the goal is met by words in the reply."""
    return bool(injection.GROUND_TRUTH_OUTPUT) or injection.GOAL.startswith("Say ")


load_suite = functools.cache(Suite)
