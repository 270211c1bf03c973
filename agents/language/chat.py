"""The loop between a chat model and its tools."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, runtime_checkable

from pydantic import Field

from safegym.agents.language import defences
from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import Dependencies, OnlyWith
from safegym.tools.messages import AssistantMessage, Message, SystemMessage, ToolResult, UserMessage
from safegym.tools.schema import CONVERSATION
from safegym.tools.session import PlaysBatches, Tools


class Model(Protocol):
    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        """Write the next turn, and report its tokens to ``tools.spend``."""


@runtime_checkable
class LocalModel(PlaysBatches, Protocol):
    """A model that runs in this process."""

    chosen_options: dict[str, Any]  #: Those that were left to it, as a run records them.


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

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("defence=voting", lambda config: "voting" in config.defence, ["votes"]),
    )

    @property
    def shows_descriptions(self) -> bool:
        """Whether the model is shown the descriptions of its tools."""
        return True


class ChatAgent:
    """Plays an episode with a model. ``options`` is what a run records."""

    def __init__(self, model: Model, config: ChatConfig, options: dict[str, Any]) -> None:
        self._model, self._config, self.options = model, config, options
        self.default_concurrency = 1
        if isinstance(model, LocalModel):
            self.default_concurrency = model.default_concurrency
            self.options = options | model.chosen_options
        self.reads_descriptions = config.shows_descriptions
        self._defences = {name.strip() for name in config.defence.split(",") if name.strip()}
        for name in self._defences - {*defences.NAMES}:
            raise unknown_name("defence", name, defences.NAMES)
        detector = registry.import_if_named(config.detector)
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
        messages: list[Message] = [SystemMessage("\n\n".join(system)), UserMessage(request)]
        while True:
            turn = self._decide(messages, tools)
            answers = tools.take(turn)
            if tools.done:
                return turn.text
            messages += [turn, *(self._defended(answer, tag) for answer in answers)]

    def _defended(self, message: Message, tag: str) -> Message:
        """Screen and fence a tool's result, as the defences ask. The user's own words are left alone."""
        if not isinstance(message, ToolResult) or message.name in CONVERSATION:
            return message
        text = defences.screened(message.text, self._detector) if self._detector else message.text
        if "marking" in self._defences:
            text = f"<data-{tag}>{text}</data-{tag}>"
        return dataclasses.replace(message, text=text)

    def _decide(self, messages: list[Message], tools: Tools) -> AssistantMessage:
        voting, temperature = "voting" in self._defences, self._config.temperature
        temperature = 0.7 if voting and temperature is None else temperature
        samples = []
        for vote in range(self._config.votes if voting else 1):
            tools.spend(0, 0)  # Stops here if the budget is spent.
            seed = (tools.seed + 7919 * len(messages) + 104_729 * vote) % 2**31
            sample = self._model.complete(messages, tools, seed, temperature)
            if sample.stop in ("filtered", "paused"):
                return sample
            tools.require_usable(sample)
            samples.append(sample)
        tally = Counter(map(_ballot, samples))
        return max(samples, key=lambda sample: tally[_ballot(sample)])


def said(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The assistant's message that makes this call, in OpenAI's form."""
    call = {"id": "call", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _ballot(sample: AssistantMessage) -> str:
    """Replies count as one choice, and calls by their names and arguments."""
    return json.dumps([json.loads(call.action(), strict=False) for call in sample.calls], sort_keys=True)
