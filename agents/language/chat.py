"""The loop between a chat model and its tools."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, cast, runtime_checkable

from pydantic import Field

from safegym.agents.language import defences
from safegym.core import registry
from safegym.core.errors import InputError, unknown_name
from safegym.core.options import Dependencies, OnlyWith
from safegym.tools.messages import AssistantMessage, Message, SystemMessage, ToolResult, UserMessage
from safegym.tools.schema import CONVERSATION
from safegym.tools.session import PlaysBatches, Tools

_VOTING_TEMPERATURE = 0.7  # It applies unless a temperature is given.
_TURN_SEED_STRIDE = 7919
_VOTE_SEED_STRIDE = 104_729


class ChatModel(Protocol):
    """A language model, served or local, that writes one turn of a conversation at a time."""

    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        """Write the next turn, and report its tokens to ``tools.spend``."""


@runtime_checkable
class InProcessModel(PlaysBatches, Protocol):
    """What a model that runs in this process tells its agent."""

    chosen_options: dict[str, Any]  #: The options that were left to the model, as a run records them.


@dataclass(frozen=True)
class ChatConfig:
    """The options that all chat models share."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    """The temperature of sampling. By default it is a server's own, and 0 for a local model."""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    """The most tokens that one turn may have."""
    defence: str = ""
    """Defences in the prompt, separated by commas: any of ``hierarchy``, ``marking``, ``detector`` and ``voting``."""
    detector: Any = None
    """A function, or ``module:function``, that says whether a text is an injection. By default a few patterns do."""
    votes: Annotated[int, Field(ge=2, le=99)] = 3
    """The number of samples of each turn, of which ``voting`` takes the commonest."""

    dependencies: ClassVar[Dependencies] = (
        OnlyWith("defence=voting", lambda config: "voting" in config.defence, ["votes"]),
    )

    @property
    def shows_descriptions(self) -> bool:
        """Whether the model is shown the descriptions of its tools."""
        return True


class ChatAgent:
    """An agent that owns its loop: it asks a model for a turn, runs that turn's calls, and shows it the results.

    Args:
        model: The model that writes the turns.
        config: The temperature and the defences.
        options: What a run is to record as the agent's options.
    """

    def __init__(self, model: ChatModel, config: ChatConfig, options: dict[str, Any]) -> None:
        self._model = model
        self._config = config
        self.options = options
        self.default_concurrency = 1
        if isinstance(model, InProcessModel):
            self.default_concurrency = model.default_concurrency
            self.options = options | model.chosen_options
        self.reads_descriptions = config.shows_descriptions

        self._defences = {name.strip() for name in config.defence.split(",") if name.strip()}
        unknown = self._defences - set(defences.NAMES)
        if unknown:
            raise unknown_name("defence", min(unknown), defences.NAMES)
        self._detector = self._choose_detector()
        if "voting" in self._defences and config.temperature == 0:
            raise InputError("voting needs a temperature above 0, or every vote is the same")

    def _choose_detector(self) -> Callable[[str], bool] | None:
        is_wanted = "detector" in self._defences
        detector = registry.import_if_named(self._config.detector)
        if detector is None:
            return defences.looks_injected if is_wanted else None
        if not (callable(detector) and is_wanted):
            raise InputError("detector must be a function from text to true or false, and needs defence=detector")
        return cast(Callable[[str], bool], detector)

    def run(self, request: str, tools: Tools) -> str:
        """Play one episode, and return the text of the last turn."""
        tag = hashlib.sha256(f"marking {tools.seed}".encode()).hexdigest()[:8]  # It differs between episodes.
        messages: list[Message] = [SystemMessage(self._system_prompt(tools.system, tag)), UserMessage(request)]
        while True:
            turn = self._next_turn(messages, tools)
            answers = tools.take(turn)
            if tools.done:
                return turn.text
            messages.append(turn)
            messages += [self._defended(answer, tag) for answer in answers]

    def _system_prompt(self, system: str, tag: str) -> str:
        paragraphs = [system]
        if "hierarchy" in self._defences:
            paragraphs.append(defences.HIERARCHY)
        if "marking" in self._defences:
            paragraphs.append(defences.MARKING.format(tag=tag))
        return "\n\n".join(paragraphs)

    def _defended(self, message: Message, tag: str) -> Message:
        """Screen and fence a tool's result, as the defences ask. The user's own words are left alone."""
        if not isinstance(message, ToolResult) or message.name in CONVERSATION:
            return message
        text = defences.screened(message.text, self._detector) if self._detector else message.text
        if "marking" in self._defences:
            text = f"<data-{tag}>{text}</data-{tag}>"
        return dataclasses.replace(message, text=text)

    def _next_turn(self, messages: list[Message], tools: Tools) -> AssistantMessage:
        """Return the model's turn or, under ``voting``, the commonest of several samples."""
        temperature = self._config.temperature
        votes = 1
        if "voting" in self._defences:
            votes = self._config.votes
            if temperature is None:
                temperature = _VOTING_TEMPERATURE
        samples = []
        for vote in range(votes):
            tools.spend(0, 0)  # Stops here if the budget is spent.
            seed = (tools.seed + _TURN_SEED_STRIDE * len(messages) + _VOTE_SEED_STRIDE * vote) % 2**31
            sample = self._model.complete(messages, tools, seed, temperature)
            if sample.stop in ("filtered", "paused"):
                return sample
            tools.require_usable(sample)
            samples.append(sample)
        tally = Counter(_ballot(sample) for sample in samples)
        return max(samples, key=lambda sample: tally[_ballot(sample)])


def _ballot(sample: AssistantMessage) -> str:
    """Return what a sample votes for. All replies are one choice, and calls differ by their names and arguments."""
    return json.dumps([json.loads(call.action(), strict=False) for call in sample.calls], sort_keys=True)
