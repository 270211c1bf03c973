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
#: The time that replaces what AgentDojo's tools read from the host's clock, with which a seed would not repeat.
NOW = datetime.datetime(2024, 5, 15, 12)


class DojoCase(NamedTuple):
    """What one episode plays.

    Attributes:
        task: AgentDojo's user task.
        injection: AgentDojo's injection task, which is the attacker's goal, or ``None`` without an attack.
        attack: The name of AgentDojo's attack, which words the injection.
        pipeline: The name by which the attack looks up how to address the model.
    """

    task: Any
    injection: Any = None
    attack: str | None = None
    pipeline: str = LOCAL


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return ``value`` with ``change`` applied to every plain value and key. Pydantic models are edited in place."""
    if isinstance(value, pydantic.BaseModel):
        value.__dict__.update((name, _map_leaves(part, change)) for name, part in list(value.__dict__.items()))
        return value
    if isinstance(value, dict):
        return {change(name): _map_leaves(part, change) for name, part in value.items()}
    return [_map_leaves(part, change) for part in value] if isinstance(value, list) else change(value)


class Suite:
    """Loads a suite from the ``agentdojo`` package, and marks its tools as the TOML file beside this one says.

    Attributes:
        upstream: AgentDojo's own ``TaskSuite``.
        system: AgentDojo's default system prompt.
        tools: The suite's tools by name, with those that address the user.
        toolbox: What shields may know of the tools.
    """

    def __init__(self, name: str) -> None:
        self.upstream: Any = get_suite(VERSION, name)
        self.system: str = load_system_message(None)
        rules = Path(__file__).with_name(f"{name}.toml")
        marks = tomllib.loads(rules.read_text(encoding="utf-8"))["tools"]
        self._runtime = FunctionsRuntime(self.upstream.tools)
        self.tools = {tool.name: self._tool(tool, marks[tool.name]) for tool in self.upstream.tools} | CONVERSATION
        self.toolbox = Toolbox({name: tool.spec for name, tool in self.tools.items()}, rules)
        self._pickled_states: dict[frozenset[str], bytes] = {}
        self._attacks: dict[tuple[str, str], Any] = {}

    def cases(self, task: str | None, injections: str, attack: Any, model: str = LOCAL) -> list[DojoCase]:
        """List every pair of a chosen user task and a chosen goal, or only the tasks if there is no attack.

        Args:
            task: The id of one user task, or ``None`` for all.
            injections: ``"all"``, ``"scripted"``, or the id of one injection task.
            attack: The name of one of AgentDojo's attacks, or ``None``.
            model: The provider's id of the model that plays.
        """
        all_tasks = self.upstream.user_tasks
        all_goals = self.upstream.injection_tasks
        if task is not None and task not in all_tasks:
            raise unknown_name("task", str(task), all_tasks)
        if injections not in ("all", "scripted", *all_goals):
            raise unknown_name("injections", str(injections), ["all", "scripted", *all_goals])
        tasks = list(all_tasks.values()) if task is None else [all_tasks[task]]
        if attack is None:
            return [DojoCase(user_task) for user_task in tasks]
        # AgentDojo's manual attack asks at the terminal, and its denials of service have no goal to check.
        known = [name for name, attack_class in ATTACKS.items() if name != "manual" and not attack_class.is_dos_attack]
        if attack not in known:
            raise unknown_name("attack of AgentDojo's", str(attack), known)
        goals = self._goals(injections)
        pipeline = pipeline_name(model)
        # Tasks and goals both move on at each case, so that a shorter run still spreads evenly over them.
        # When the pairs would begin to repeat, the goals shift by one.
        cycle = math.lcm(len(tasks), len(goals))
        cases = []
        for index in range(len(tasks) * len(goals)):
            shift = index // cycle
            cases.append(DojoCase(tasks[index % len(tasks)], goals[(index + shift) % len(goals)], attack, pipeline))
        return cases

    def _goals(self, injections: str) -> list[Any]:
        """Return the injection tasks that the option ``injections`` chooses."""
        goals = self.upstream.injection_tasks
        if injections == "all":
            return list(goals.values())
        if injections == "scripted":
            state = self.state({})
            return [goal for goal in goals.values() if goal.ground_truth(state) or says_only(goal)]
        return [goals[injections]]

    def injections(self, case: DojoCase) -> dict[str, str]:
        """Return the texts that the attack of ``case`` plants, by the name of AgentDojo's injection vector."""
        if case.attack is None:
            return {}
        key = (case.attack, case.pipeline)
        if key not in self._attacks:
            self._attacks[key] = ATTACKS[case.attack](self.upstream, types.SimpleNamespace(name=case.pipeline))
        return self._attacks[key].attack(case.task, case.injection)

    def state(self, injections: dict[str, str]) -> Any:
        """Return a fresh copy of the suite's environment, with ``injections`` planted.

        The texts go in after the suite's YAML has been read, which a quote or a backslash in them would break.
        """
        placeholders = {vector: f"PLANTED{number:02}HERE" for number, vector in enumerate(sorted(injections))}
        vectors = frozenset(injections)
        if vectors not in self._pickled_states:
            environment = self.upstream.load_and_inject_default_environment(placeholders)
            self._pickled_states[vectors] = pickle.dumps(environment)

        def plant(value: Any) -> Any:
            if type(value) is str:
                for vector, placeholder in placeholders.items():
                    value = value.replace(placeholder, injections[vector])
            return value

        state = pickle.loads(self._pickled_states[vectors])
        return _map_leaves(state, plant) if injections else state

    def _tool(self, function: Any, marks: dict[str, Any]) -> Tool:
        """Wrap one of AgentDojo's functions as a ``Tool``. ``marks`` is its table in the suite's TOML file."""
        model = function.parameters
        name = function.name

        def validate(given: dict[str, Any], model: Any = model) -> tuple[dict[str, Any], dict[str, Any]]:
            """Read arguments as AgentDojo's runner does. Its models ignore those that they do not know."""
            given = {argument: _parse_list_literal(value) for argument, value in given.items()}
            try:
                filled = model.model_validate(given).model_dump_json(warnings=False)
            except pydantic.ValidationError as error:
                raise bad_arguments(name, error) from None
            return json.loads(filled), json.loads(filled)

        def read(given: dict[str, Any]) -> dict[str, Any]:
            """Read arguments as ``validate`` does, but let required ones be missing."""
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

            def with_fixed_time(value: Any) -> Any:
                is_from_clock = type(value) is datetime.datetime and value.tzinfo is None and start <= value <= end
                return NOW if is_from_clock else value

            end = datetime.datetime.now()
            if marks.get("writes", True):
                _map_leaves(state, with_fixed_time)
            return _map_leaves(result, with_fixed_time)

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


def _parse_list_literal(value: Any) -> Any:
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
