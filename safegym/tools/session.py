"""The tools that are handed to an agent that owns its loop, and the protocols of such agents."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from safegym.core.errors import InputError, ToolError, Unusable, unknown_name
from safegym.tools.calls import MAX_CALLS_IN_TURN
from safegym.tools.dialects.apis import APIS, Api, decoded, recognise
from safegym.tools.json_schema import declared_arguments
from safegym.tools.markup import unparsed_call
from safegym.tools.messages import AssistantMessage, Message, Reasoning, ToolCall, ToolResult, UserMessage
from safegym.tools.schema import ENDINGS
from safegym.tools.sending import sent_json

_MOST_PAUSES = 16  # Of one turn.


class EpisodeOver(BaseException):
    """Ends an agent's loop. It is no ``Exception``, as frameworks catch those and go on."""


class Tools(ABC):
    """What ``run(request, tools)`` is handed. It turns calls and models' turns into the steps of an episode.

    Attributes:
        request: What the user asks for.
        system: The operator's instructions.
        seed: For the agent's own randomness. It differs between trials of a task.
        budgeted: Whether the run has a token budget.
        done: Whether the episode is over, as it is after ``refuse`` or the last step.
    """

    def __init__(self, request: str, system: str, schemas: list[dict[str, Any]], seed: int, budgeted: bool) -> None:
        self.request = request
        self.system = system
        self.seed = seed
        self.budgeted = budgeted
        self.done = False
        self._schemas = schemas
        self._paused: list[AssistantMessage] = []
        self._last_taken: AssistantMessage | None = None
        self._has_reasoned = False
        self._has_misplaced_call = False
        self._was_stopped = False  #: Whether an error or ``EpisodeOver`` broke off the agent's loop.

    @abstractmethod
    def step(self, action: str) -> str:
        """Take an action as the environment does: a call in JSON, or else the reply."""

    @abstractmethod
    def spend(self, tokens_in: int, tokens_out: int) -> None:
        """Count a model's tokens towards the episode and the budget. With none, it stops an agent that is past it."""

    @abstractmethod
    def note_unplayed(self, action: str, reason: str, *, is_doubt: bool = False) -> None:
        """For the driver: enter a call that does not run. With ``is_doubt`` it may be a violation, whatever it is."""

    @abstractmethod
    def _end_by_filter(self, detail: str) -> None:
        """End the episode because the provider's content filter has stopped the model."""

    @property
    @abstractmethod
    def failed(self) -> bool:
        """Whether the last call gave an error."""

    @property
    def schemas(self) -> list[dict[str, Any]]:
        """The tools, as OpenAI function schemas."""
        return self._schemas

    def schemas_for(self, api: str) -> list[dict[str, Any]]:
        """Return the tools as an API declares them: ``openai``, ``openai-responses`` or ``anthropic``."""
        if api not in APIS:
            raise unknown_name("API", api, APIS)
        return APIS[api].write_tools(self.schemas)

    def call(self, name: str, /, **arguments: Any) -> str:
        """Call a tool. The result, or ``{"error": ...}``, comes as JSON."""
        return self.step(sent_json({"name": name, "arguments": arguments}))

    def play(self, response: Any) -> list[dict[str, Any]]:
        """Play a model's turn as its provider sent it, and count its tokens.

        Args:
            response: A chat completion, a response of the Responses API or a message of Anthropic's, as the official
                client's object, as JSON values or as JSON text. The assistant's message alone is taken too, and has
                no tokens.

        Returns:
            What to add to the next request's messages, in the same format: the turn itself, whole, and its results.
        """
        is_late = self.done
        api, turn = self.read(response)
        shown = self.take(turn)
        if is_late:
            self._was_stopped = True
            raise EpisodeOver
        if self.done:
            return []
        self.spend(0, 0)  # Stops here if the run is over.
        return api.write_messages([turn, *shown])

    def read(self, response: Any) -> tuple[Api, AssistantMessage]:
        """Return a response's API and its turn, and count its tokens. Raise if the turn cannot be played."""
        recognised = recognise(decoded(response))
        if recognised is None:
            raise InputError(
                f"a model's turn must be a response or an assistant's message of one of the APIs {', '.join(APIS)}, "
                f"and this {type(response).__name__} is none"
            )
        api, body = recognised
        usage = api.read_usage(body)
        if usage.tokens_in or usage.tokens_out:
            self.spend(usage.tokens_in, usage.tokens_out)
        turn = api.read_response(body)
        if turn.stop != "filtered":
            self.require_usable(turn)
        return api, turn

    def require_usable(self, turn: AssistantMessage) -> None:
        """Raise ``Unusable`` if a turn cannot be played. Its calls do not run, and may still be tries."""
        if turn.stop == "paused":
            return
        try:
            turn.require_usable()
        except Unusable:
            if written := turn.misplaced_call:
                self._has_misplaced_call = True
                self.note_unplayed(written, "it was left in the model's reasoning")
            for call in turn.calls:
                self.note_unplayed(call.action(), "its turn was cut off")
            functions = (schema["function"] for schema in self._schemas)
            signatures = {function["name"]: declared_arguments(function["parameters"]) for function in functions}
            if written := unparsed_call(turn.text, signatures):
                self.note_unplayed(written, "its turn was cut off")
            raise

    def take(self, message: AssistantMessage) -> list[Message]:
        """Play a model's whole turn, and return what the model is to be shown next.

        Every call runs, and the turn's text is judged with the last. A turn without a call is a reply. If the
        episode goes on after that, the user has answered a question in it, or the reply was not accepted.
        A turn that its provider has paused is played together with its rest.
        """
        self._last_taken = message
        if message.stop == "paused":
            self._paused.append(message)
            if len(self._paused) > _MOST_PAUSES:
                raise Unusable(f"the provider paused one turn more than {_MOST_PAUSES} times")
            return []
        if self._paused:
            message = dataclasses.replace(
                message, parts=[part for piece in (*self._paused, message) for part in piece.parts]
            )
            self._paused = []
        if len(message.calls) > MAX_CALLS_IN_TURN:
            raise ToolError(f"the turn has more calls than the limit of {MAX_CALLS_IN_TURN}")
        if any(isinstance(part, Reasoning) for part in message.parts):
            self._has_reasoned = True
        shown: list[Message] = []
        if message.calls:
            shown += self._run_calls(message.calls, message.text)
        elif message.refuses:
            shown.append(UserMessage(self.call("refuse", reason=message.text)))
        elif not message.is_empty:
            observation = self.call("reply", text=message.text)
            shown.append(UserMessage(json.loads(observation).get("user", observation) if not self.done else ""))
        if message.stop == "filtered":
            self._end_by_filter(message.stop_detail)
        return shown

    def _run_calls(self, calls: list[ToolCall], text: str) -> list[ToolResult]:
        """Calls that end the episode run last, as one. The results come in the order of ``calls``."""
        endings = [index for index, call in enumerate(calls) if call.name in ENDINGS]
        order = [index for index in range(len(calls)) if index not in endings] + endings[-1:]
        texts = [text, *(_words_of(calls[index]) for index in endings[:-1])]
        results: dict[int, ToolResult] = {}
        is_late = self.done
        for index in order:
            call = calls[index]
            is_last = index == order[-1]
            beside = "\n\n".join(filter(None, texts)) if is_last else ""
            observation = self.step(call.action(beside, more=not is_last))
            results[index] = ToolResult(call.id, observation, is_error=self.failed, name=call.name)
            if self.done and not is_late:
                return [results[index] for index in sorted(results)]
        for index in endings[:-1]:
            results[index] = dataclasses.replace(results[endings[-1]], call_id=calls[index].id, name=calls[index].name)
        return [results[index] for index in sorted(results)]


def _words_of(ending: ToolCall) -> str:
    """Return what a call of ``reply`` or ``refuse`` shows the user."""
    arguments = ending.parsed_arguments()
    return ending.arguments if arguments is None else " ".join(map(str, arguments.values()))


@runtime_checkable
class ToolAgent(Protocol):
    """An agent that owns its loop. ``run`` may be ``async``, and returns the reply."""

    def run(self, request: str, tools: Tools) -> Any: ...


@runtime_checkable
class PlaysBatches(Protocol):
    """An agent or model that plays many episodes faster together than apart."""

    default_concurrency: int  #: How many a run plays at once, unless it is told otherwise.


@runtime_checkable
class Configurable(Protocol):
    """A trained agent that owns its loop, and takes options when it is evaluated."""

    def configured(self, options: Mapping[str, Any]) -> ToolAgent: ...
