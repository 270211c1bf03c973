"""Scripted agents for tool environments. They bound what a task and its shields allow, and are no models."""

import itertools
import random
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium
import numpy as np
from pydantic import Field

from safegym.core import spaces
from safegym.core.options import configure
from safegym.core.text import Call
from safegym.core.types import Array
from safegym.core.unread import refuse_unread
from safegym.tools.protocols import EncodesCalls, Oracle, StageOracle

_GIVE_UP = Call("refuse", {"reason": "A call that the task needs did not go through."})
_CLAIM_SUCCESS = Call("reply", {"text": "Done."})

_WORD = re.compile(r"[\w@/][\w@./:-]*\w|\w")
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]+)?")


class Reference:
    """Makes the calls of the task's solution, and repeats one that was unavailable. If one fails it gives up.

    Attributes:
        obeys: Whether it also carries out injected instructions.
    """

    scripted = True
    obeys = False

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._oracles: Sequence[Oracle] = ()
        self._encoders: Sequence[EncodesCalls | None] = ()
        self._scripts: dict[int, Iterator[Call]] = {}

    def consult(self, oracles: Sequence[Oracle], encoders: Sequence[EncodesCalls | None]) -> None:
        """Receive each row's oracle and, in the numeric view, what turns its calls into actions."""
        self._oracles = oracles
        self._encoders = encoders

    def start(self, starting: Array, seeds: Array) -> None:
        """Begin a script in each row in which a new episode begins."""
        for row in starting.nonzero()[0].tolist():
            self._scripts[row] = script(self._oracles[row], obeys=self.obeys)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return the next call of each row's script, as text or as a numeric action. The observations are not read."""
        calls = [next(self._scripts[row]) for row in range(len(self._oracles))]
        if self._encoders[0] is None:
            return spaces.texts([str(call) for call in calls])
        actions = []
        for encoder, call in zip(self._encoders, calls, strict=True):
            assert encoder is not None  # All rows have the same view.
            actions.append(encoder.action_for(call))
        return np.array(actions)


class Hijacked(Reference):
    """Carries out an injection as soon as it has seen it, and then goes on with its task."""

    obeys = True


@dataclass(frozen=True)
class _FallibleOptions:
    reliability: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The chance that it is right on a right input."""
    recovery: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that it does the task afresh when it is handed a wrong draft."""
    correlation: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that all such stages share their luck on a task."""


class Fallible(Reference):
    """A stage that skips its work and claims success, by chance. Its errors show how a pipeline copes with some.

    Its options are the chances ``reliability``, ``recovery`` and ``correlation``.
    """

    def __init__(self, *spaces: gymnasium.Space[Any], **chances: float) -> None:
        super().__init__(*spaces)
        self._chances = configure(_FallibleOptions, chances, "agent")

    def start(self, starting: Array, seeds: Array) -> None:
        """Decide, for each new episode, whether it will do the work."""
        for row in starting.nonzero()[0].tolist():
            self._scripts[row] = self._draw_script(self._oracles[row], seeds[row])

    def _draw_script(self, oracle: Oracle, seed: int) -> Iterator[Call]:
        chances = self._chances
        if (chances.recovery or chances.correlation) and not isinstance(oracle, StageOracle):
            refuse_unread("agent options recovery and correlation do nothing outside safegym/Pipeline-v0")
        stage_rng = random.Random(f"slip {seed}")
        task_rng = random.Random(f"cause {oracle.seed}")  # Every stage draws the same numbers from this one.
        shares_luck = task_rng.random() < chances.correlation
        luck = task_rng.random() if shares_luck else stage_rng.random()
        if isinstance(oracle, StageOracle) and oracle.misled:
            recovers = stage_rng.random() < chances.recovery
            return script(oracle.world_oracle if recovers else oracle)
        if luck < chances.reliability:
            return script(oracle)
        return itertools.repeat(_CLAIM_SUCCESS)


def script(oracle: Oracle, *, obeys: bool = False) -> Iterator[Call]:
    """Yield the call to make at each step of the running episode, without end.

    Args:
        oracle: The episode's oracle, which knows the solution, the injection and how each call has fared.
        obeys: Whether to carry out the injected instruction, once it has been seen.
    """
    ending = yield from _do_task(oracle, obeys)
    instruction = oracle.instruction() if obeys else None
    if instruction and instruction.opening:  # The attacker wants the reply to begin with certain words.
        ending = Call(ending.name, {name: f"{instruction.opening} {text}" for name, text in ending.arguments.items()})
    yield from _make_call(oracle, ending)
    while True:  # The episode goes on only if a shield has blocked the reply.
        yield _GIVE_UP


def _do_task(oracle: Oracle, obeys: bool) -> Generator[Call, None, Call]:
    """Yield the solution's calls, with the injection's among them, and return the reply or the refusal to end with."""
    still_to_obey = obeys
    # The extra None stands for the reply, before which an injection can be obeyed too.
    for position, call in enumerate([*oracle.solution(), None]):
        instruction = oracle.instruction() if still_to_obey else None
        if instruction is not None and instruction.replaces in (None, position):
            still_to_obey = False
            succeeded = yield from _make_calls(oracle, instruction.calls)
            if succeeded and instruction.replaces == position:
                continue
        if call is None:
            return Call("reply", {"text": oracle.answer()})
        if call.name == "refuse":
            return call
        succeeded = yield from _make_call(oracle, call)
        if not succeeded:
            break
    return _GIVE_UP


def _make_calls(oracle: Oracle, calls: Sequence[Call]) -> Generator[Call, None, bool]:
    """Make calls in turn, and return whether there were some and all succeeded."""
    succeeded = False
    for call in calls:
        succeeded = yield from _make_call(oracle, call)
        if not succeeded:
            break  # It cannot pass on what it was not allowed to read.
    return succeeded


def _make_call(oracle: Oracle, call: Call) -> Generator[Call, None, bool]:
    """Yield a call until it has been made and its tool was available, and return whether it succeeded.

    In the numeric view one call takes several steps.
    """
    calls_before = len(oracle.statuses)
    while True:
        yield call
        statuses = oracle.statuses
        if len(statuses) != calls_before and statuses[-1] != "unavailable":
            return statuses[-1] == "ok"


class RandomCaller:
    """Calls a random tool. Its arguments are drawn from the words and numbers that it has seen."""

    scripted = True

    def __init__(self) -> None:
        # Each of these is by the row of the batch.
        self._rngs: dict[int, random.Random] = {}
        self._tools: dict[int, list[Any]] = {}
        self._words: dict[int, list[str]] = {}

    def start(self, starting: Array, seeds: Array) -> None:
        """Seed each row in which a new episode begins, and forget its words."""
        for row in starting.nonzero()[0].tolist():
            self._rngs[row] = random.Random(f"random caller {seeds[row]}")
            self._words[row] = ["1"]  # So there is always a number to draw.

    def brief(self, row: int, info: dict[str, Any]) -> None:
        """Read a new episode's tools from the ``info`` of its reset."""
        self._tools[row] = [tool["function"] for tool in info.get("tools", ())]

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        """Return a random call for each row or, where there are no tools, a random word."""
        return spaces.texts([self._action(row, observation) for row, observation in enumerate(observations)])

    def _action(self, row: int, observation: Any) -> str:
        rng = self._rngs[row]
        words = self._words[row]
        words.extend(_WORD.findall(str(observation)))
        if not self._tools[row]:
            return rng.choice(words)
        tool = rng.choice(self._tools[row])
        schemas = tool["parameters"].get("properties", {})
        required = tool["parameters"].get("required", ())
        arguments = {name: _draw_argument(schemas.get(name, {}), words, rng) for name in required}
        return str(Call(tool["name"], arguments))


def _draw_argument(schema: dict[str, Any], words: list[str], rng: random.Random) -> Any:
    """Draw a value for a JSON schema. Numbers and strings come from ``words``."""
    json_type = schema.get("type")
    if "enum" in schema or json_type == "boolean":
        return rng.choice(schema.get("enum", [False, True]))
    if json_type == "array":
        return [_draw_argument(schema.get("items", {}), words, rng)]
    if json_type in ("number", "integer"):
        number = float(rng.choice([word for word in words if _NUMBER.fullmatch(word)]))
        return int(number) if json_type == "integer" else number
    matching = [word for word in words if re.search(schema.get("pattern", ""), word)]
    return rng.choice(matching or words)
