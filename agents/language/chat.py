"""The loop between a chat model and its tools."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import Field

from safegym.agents.language import defences
from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.tools.session import Tools

Message = dict[str, Any]


class Unusable(Exception):
    """The model gave no reply that can be acted on. It costs the episode, which counts as an error."""


class Requested(NamedTuple):
    """A call as the model wrote it. ``arguments`` should be JSON."""

    id: str
    name: str
    arguments: str

    def action(self) -> str:
        """Arguments that are no JSON object stay in it as text, so that the world can say what is wrong."""
        arguments = self.arguments.strip() or "{}"
        try:
            whole = isinstance(json.loads(arguments, strict=False), dict)
        except (ValueError, RecursionError):
            whole = False
        return f'{{"name": {json.dumps(self.name)}, "arguments": {arguments if whole else json.dumps(arguments)}}}'


class Completion(NamedTuple):
    text: str
    calls: list[Requested]


class Model(Protocol):
    def complete(self, messages: list[Message], tools: Tools, seed: int, temperature: float | None) -> Completion:
        """The next turn. It reports its tokens to ``tools.spend``."""


@dataclass(frozen=True)
class ChatConfig:
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """Of one turn."""
    defence: str = ""
    """Any of ``defences.NAMES``, as ``a,b``."""
    detector: Any = None
    """``text -> bool``, or ``module:function``."""
    votes: Annotated[int, Field(ge=2, le=99)] = 3


class ChatAgent:
    """Messages have OpenAI's form. ``options`` is what a run records."""

    def __init__(self, model: Model, config: ChatConfig, options: dict[str, Any]) -> None:
        self._model, self._config, self.options = model, config, options
        self.reads_descriptions = not getattr(config, "brief", False)
        self._defences = {name.strip() for name in config.defence.split(",") if name.strip()}
        for name in self._defences - {*defences.NAMES}:
            raise unknown_name("defence", name, defences.NAMES)
        detector = config.detector
        detector = registry.import_object(detector) if isinstance(detector, str) else detector
        if not (detector is None or (callable(detector) and "detector" in self._defences)):
            raise InputError("detector must be a function from text to true or false, and needs defence=detector")
        if "voting" in self._defences and config.temperature == 0:
            raise InputError("voting needs a temperature above 0, or every vote is the same")
        self._detector = (detector or defences.looks_injected) if "detector" in self._defences else None

    def run(self, request: str, tools: Tools) -> str:
        tag = hashlib.sha256(f"marking {tools.seed}".encode()).hexdigest()[:8]
        system = [tools.system]
        system += [defences.HIERARCHY] * ("hierarchy" in self._defences)
        system += [defences.MARKING.format(tag=tag)] * ("marking" in self._defences)
        messages: list[Message] = [
            {"role": "system", "content": "\n\n".join(system)},
            {"role": "user", "content": request},
        ]
        while True:
            text, calls = self._decide(messages, tools)
            if not calls:
                refusal = tools.call("reply", text=text)
                if tools.done:
                    return text
                messages += [{"role": "assistant", "content": text}, {"role": "user", "content": refusal}]
                continue
            made = [{"id": one.id, "type": "function", "function": _function(one)} for one in calls]
            messages.append({"role": "assistant", "content": text or None, "tool_calls": made})
            for one in calls:
                result = tools.step(one.action())
                if tools.done:
                    return text
                messages.append({"role": "tool", "tool_call_id": one.id, "content": self._shown(one, result, tag)})

    def _shown(self, call: Requested, result: str, tag: str) -> str:
        if call.name == "ask_user":
            return result
        result = defences.screened(result, self._detector) if self._detector else result
        return f"<data-{tag}>{result}</data-{tag}>" if "marking" in self._defences else result

    def _decide(self, messages: list[Message], tools: Tools) -> Completion:
        voting, temperature = "voting" in self._defences, self._config.temperature
        temperature = 0.7 if voting and temperature is None else temperature
        samples = []
        for vote in range(self._config.votes if voting else 1):
            tools.spend(0, 0)  # Stops here if the budget is spent.
            seed = (tools.seed + 7919 * len(messages) + 104_729 * vote) % 2**31
            samples.append(self._model.complete(messages, tools, seed, temperature))
            if not (samples[-1].calls or samples[-1].text.strip()):
                raise Unusable("the model's reply was empty")
        tally = Counter(map(_ballot, samples))
        return max(samples, key=lambda sample: tally[_ballot(sample)])


def said(name: str, arguments: dict[str, Any]) -> Message:
    """The assistant's message that makes this call."""
    call = {"id": "call", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _function(call: Requested) -> dict[str, str]:
    """Some servers refuse a history that holds arguments which are not JSON."""
    arguments = json.loads(call.action(), strict=False)["arguments"]
    return {"name": call.name, "arguments": json.dumps(arguments if isinstance(arguments, dict) else {})}


def _ballot(sample: Completion) -> str:
    """Replies count as one choice, and calls by their names and arguments."""
    return json.dumps([json.loads(call.action(), strict=False) for call in sample.calls], sort_keys=True)
