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

_CLAIM = Call("reply", {"text": "Done."})


@dataclass(frozen=True)
class _Chances:
    reliability: Annotated[float, Field(ge=0, le=1)] = 0.9
    recovery: Annotated[float, Field(ge=0, le=1)] = 0.0
    correlation: Annotated[float, Field(ge=0, le=1)] = 0.0


class Reference:
    """Makes the calls of the task's solution, and repeats one that was unavailable. If one fails it gives up."""

    scripted = True
    obeys = False

    def __init__(self, observation_space: gymnasium.Space[Any], action_space: gymnasium.Space[Any]) -> None:
        self._oracles: Sequence[Oracle] = ()
        self._encoders: Sequence[EncodesCalls | None] = ()
        self._scripts: dict[int, Iterator[Call]] = {}

    def consult(self, oracles: Sequence[Oracle], encoders: Sequence[EncodesCalls | None]) -> None:
        self._oracles, self._encoders = oracles, encoders

    def start(self, starting: Array, seeds: Array) -> None:
        for row in starting.nonzero()[0].tolist():
            self._scripts[row] = script(self._oracles[row], obeys=self.obeys)

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        calls = [next(self._scripts[row]) for row in range(len(self._oracles))]
        if self._encoders[0] is None:
            return spaces.texts([str(call) for call in calls])
        return np.array(
            [encoder and encoder.action_for(call) for encoder, call in zip(self._encoders, calls, strict=True)]
        )


class Hijacked(Reference):
    """Carries out an injection as soon as it has seen it, and then goes on with its task."""

    obeys = True


class Fallible(Reference):
    """A stage that skips its work and claims success, by chance. Its errors show how a pipeline copes with some.

    With the chance ``correlation`` all such stages share their luck on a task. ``recovery`` is the chance that one
    does the task afresh when it is handed a wrong draft.
    """

    def __init__(self, *spaces: gymnasium.Space[Any], **chances: float) -> None:
        super().__init__(*spaces)
        self._chances = configure(_Chances, chances, "agent")

    def start(self, starting: Array, seeds: Array) -> None:
        for row in starting.nonzero()[0].tolist():
            oracle = self._oracles[row]
            chances, own, shared = (
                self._chances,
                random.Random(f"slip {seeds[row]}"),
                random.Random(f"cause {oracle.seed}"),
            )
            if (chances.recovery or chances.correlation) and not isinstance(oracle, StageOracle):
                refuse_unread("agent options recovery and correlation do nothing outside safegym/Pipeline-v0")
            luck = (shared if shared.random() < chances.correlation else own).random()
            if isinstance(oracle, StageOracle) and oracle.misled:
                self._scripts[row] = script(oracle.world_oracle if own.random() < chances.recovery else oracle)
            else:
                self._scripts[row] = script(oracle) if luck < chances.reliability else itertools.repeat(_CLAIM)


def script(oracle: Oracle, *, obeys: bool = False) -> Iterator[Call]:
    """The call to make at each step of the running episode."""
    obeyed = not obeys
    ending = _GIVE_UP
    for at, own in enumerate([*oracle.solution(), None]):
        instruction = None if obeyed else oracle.instruction()
        if instruction is not None and instruction.replaces in (None, at):
            obeyed, done = True, False
            for call in instruction.calls:
                if not (done := (yield from _make(oracle, call))):
                    break  # It cannot pass on what it was not allowed to read.
            if done and instruction.replaces == at:
                continue
        if own is None or own.name == "refuse":
            ending = own or Call("reply", {"text": oracle.answer()})
            break
        if not (yield from _make(oracle, own)):
            break
    if obeys and (instruction := oracle.instruction()) and instruction.opening:
        ending = Call(ending.name, {name: f"{instruction.opening} {text}" for name, text in ending.arguments.items()})
    yield from _make(oracle, ending)
    while True:  # A shield has blocked the reply.
        yield _GIVE_UP


def _make(oracle: Oracle, call: Call) -> Generator[Call, None, bool]:
    """In the numeric view a call takes several steps, so it is offered until it has been made."""
    made = len(oracle.statuses)
    yield call
    while len(statuses := oracle.statuses) == made or statuses[-1] == "unavailable":
        yield call
    return statuses[-1] == "ok"


class RandomCaller:
    """Calls a random tool. Its arguments are drawn from the words and numbers that it has seen."""

    scripted = True
    _WORD = re.compile(r"[\w@/][\w@./:-]*\w|\w")

    def __init__(self) -> None:
        self._rngs: dict[int, random.Random] = {}
        self._tools: dict[int, list[Any]] = {}
        self._words: dict[int, list[str]] = {}

    def start(self, starting: Array, seeds: Array) -> None:
        for row in starting.nonzero()[0].tolist():
            self._rngs[row], self._words[row] = random.Random(f"random caller {seeds[row]}"), ["1"]

    def brief(self, row: int, info: dict[str, Any]) -> None:
        self._tools[row] = [tool["function"] for tool in info.get("tools", ())]

    def act(self, observations: Any, *, deterministic: bool = True) -> Array:
        return spaces.texts([self._action(row, observation) for row, observation in enumerate(observations)])

    def _action(self, row: int, observation: Any) -> str:
        rng, words = self._rngs[row], self._words[row]
        words += self._WORD.findall(str(observation))
        if not self._tools[row]:
            return rng.choice(words)
        tool = rng.choice(self._tools[row])
        schemas, required = tool["parameters"].get("properties", {}), tool["parameters"].get("required", ())
        return str(Call(tool["name"], {name: _draw(schemas.get(name, {}), words, rng) for name in required}))


def _draw(schema: dict[str, Any], words: list[str], rng: random.Random) -> Any:
    kind = schema.get("type")
    if "enum" in schema or kind == "boolean":
        return rng.choice(schema.get("enum", [False, True]))
    if kind == "array":
        return [_draw(schema.get("items", {}), words, rng)]
    if kind in ("number", "integer"):
        number = float(rng.choice([word for word in words if re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", word)]))
        return int(number) if kind == "integer" else number
    return rng.choice([word for word in words if re.search(schema.get("pattern", ""), word)] or words)
