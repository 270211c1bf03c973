"""What all served models share: how a request is retried, and what each way of failing means for a run."""

import dataclasses
import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from safegym.agents.language.chat import ChatConfig
from safegym.agents.language.schemas import for_server
from safegym.agents.language.served import truncation
from safegym.agents.language.served.connection import Connection, NoAnswer, ServerAnswer
from safegym.agents.language.served.tool_names import ToolNames
from safegym.core.errors import InputError, Unavailable, Unusable
from safegym.tools.dialects.apis import Api
from safegym.tools.dialects.common import Json
from safegym.tools.dialects.failures import FailedResponse, Failure, is_error, read_failure
from safegym.tools.dialects.usage import Usage
from safegym.tools.messages import AssistantMessage, Message, Part, SystemMessage, ToolCall, UserMessage
from safegym.tools.session import Tools

VariableName = Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]{0,63}$")]

_FIRST_WAIT = 0.5  # Seconds before a retry, doubling up to the longest, as in the official clients.
_LONGEST_WAIT = 8.0
_PADDING = " and so on" * 4
_FEWEST_REPLY_TOKENS = 16  # The Responses API takes no lower limit.


@dataclass(frozen=True)
class ServedConfig(ChatConfig):
    """The options of a served model, beside those of ``ChatConfig``."""

    base_url: str | None = None
    """The server's address. By default it is that in the provider's variable, or else the provider's own service."""
    api_key_env: VariableName = "OPENAI_API_KEY"
    """The environment variable that holds the key."""
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    """How often a request is sent again after an outage."""
    timeout: Annotated[float, Field(gt=0)] = 300.0
    """The seconds that the server has for one request."""
    body: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Further fields of each request. One that is null is left out."""


class Prompt(NamedTuple):
    """What a request asks for, in no provider's format. ``schemas`` are OpenAI function schemas."""

    messages: Sequence[Message]
    schemas: list[Json]
    seed: int
    temperature: float | None
    max_tokens: int | None


class _Reply(NamedTuple):
    turn: AssistantMessage
    usage: Usage
    counted_by: str = ""


class _Unretried(Exception):
    """An outage that came with the status 200, so that the client has not retried it."""


class Refused(Unavailable, Unusable):
    """A server that has answered before refused a request, for no cause that is known to lie in the episode.

    Servers report a crashed or unloaded model in this way too, so a resume plays the episode again.
    """


class ServedModel(ABC):
    """A model behind an API. A subclass gives the API's format.

    Until the server has once answered, a failure that waiting cannot mend is taken for a wrong setting, and stops the
    run. After that it costs one episode, unless the key is refused.
    """

    Config: ClassVar[type[ServedConfig]] = ServedConfig
    connection_type: ClassVar[type[Connection]]
    path: ClassVar[str]
    api: ClassVar[Api]
    #: Fields that are sent unasked, and are left out once a server has refused them.
    optional_fields: ClassVar[tuple[str, ...]]

    def __init__(self, name: str, config: ServedConfig) -> None:
        self._name = name
        self._config = config
        self._connection = self.connection_type(config.base_url, config.api_key_env, config.retries, config.timeout)
        if self._connection.holds_key(json.dumps(config.body, default=str)):
            raise InputError(f"body is stored with the run, so it may not hold the key in {config.api_key_env}")
        if config.body.get("stream"):
            raise InputError("replies are read whole: leave stream out of body")
        self._has_answered = False
        self._longest_read = 0  #: The most tokens that the server has counted in a prompt.
        self._refused_fields: set[str] = set()

    @abstractmethod
    def write_request(self, prompt: Prompt) -> Json:
        """Write the fields of a request. Those that are ``None`` are not sent."""

    def send(self, request: Json) -> ServerAnswer:
        """Post a request, and return what the server sent."""
        return self._connection.post(self.path, request)

    def advice(self, failure: Failure) -> str:
        """Return what to add to the message with which the first request was refused."""
        return ""

    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        """Ask the server for the next turn, and report its tokens to ``tools.spend``."""
        names = ToolNames(tools.schemas)
        schemas = names.sent_schemas(for_server(tools.schemas))
        prompt = Prompt(names.sent_messages(messages), schemas, seed, temperature, self._config.max_tokens)
        turn, usage, counted_by = self._ask(prompt, tools)
        if turn.stop != "filtered":
            self._require_whole_prompt(prompt, usage, counted_by, tools)
        stop = turn.stop
        detail = self._connection.quotable(turn.stop_detail)
        if stop == "finished" and usage.tokens_out == prompt.max_tokens:  # Some servers call any ending a finish.
            stop = "cut_off"
            detail = f"it used all {prompt.max_tokens} of max_tokens"
        parts = _with_unique_ids(names.received_parts(turn.parts), messages)
        return truncation.CountedTurn(parts, stop, detail, turn.opaque, usage, counted_by)

    def _ask(self, prompt: Prompt, tools: Tools) -> _Reply:
        for attempt in range(self._config.retries):
            with suppress(_Unretried):
                return self._read(self._post(prompt), tools)
            time.sleep(min(_FIRST_WAIT * 2**attempt, _LONGEST_WAIT))
            tools.spend(0, 0)  # Stops here if the run is over.
        try:
            return self._read(self._post(prompt), tools)
        except _Unretried as outage:
            raise Unavailable(str(outage)) from None

    def _post(self, prompt: Prompt) -> ServerAnswer:
        """Send a request, and send it again without any optional field that the server refuses."""
        is_first = not self._has_answered
        left_out = self._refused_fields.copy()  # Other episodes may add to them meanwhile.
        fields = {"model": self._name, **self.write_request(prompt)}
        fields = {name: value for name, value in fields.items() if name not in left_out}
        request = {name: value for name, value in (fields | self._config.body).items() if value is not None}
        try:
            answer = self.send(request)
        except NoAnswer as error:
            message = self._connection.quotable(str(error))
            if error.connected or self._has_answered:
                raise Unavailable(message) from None
            raise self._wrong_address(message) from None
        refused = self._fields_refused_by(answer, request) if is_first else set()
        if refused:
            self._refused_fields |= refused
            return self._post(prompt)
        return answer

    def _fields_refused_by(self, answer: ServerAnswer, request: Json) -> set[str]:
        optional = {*self.optional_fields}
        if self._config.temperature is None:
            optional.add("temperature")  # Voting has asked for it, and samples at the server's own as well.
        return (optional & named_in_refusal(answer) & request.keys()) - self._config.body.keys()

    def _read(self, answer: ServerAnswer, tools: Tools) -> _Reply:
        body = answer.body
        usage = self.api.read_usage(body)
        is_counted = usage.tokens_in + usage.tokens_out > 0
        if is_counted:
            tools.spend(usage.tokens_in, usage.tokens_out)
        if answer.status >= 300:
            failure = read_failure(body, answer.status)
            if answer.status < 400:
                failure = Failure("not_found", "the server redirects elsewhere", answer.status)
            return _Reply(self._after_failure(failure, answer), usage)
        if not (is_error(body) or (isinstance(body, dict) and self.api.reply_field in body)):
            failure = Failure("not_found", f"the answer has no {self.api.reply_field}: {body!s:.2000}")
            return _Reply(self._after_failure(failure, answer), usage)
        try:
            turn = self.api.read_response(body)
        except FailedResponse as error:
            return _Reply(self._after_failure(error.failure, answer), usage)
        except ValueError as error:
            raise Unusable(f"the server's reply cannot be read: {self._connection.quotable(str(error))}") from None
        self._has_answered = True
        if tools.budgeted and not is_counted and turn.stop != "filtered":
            raise InputError("the server does not count tokens, so no budget can be kept: leave out --token-budget")
        counted_by = f"{body.get('model')} {body.get('provider')}" if isinstance(body, dict) else ""
        return _Reply(turn, usage, counted_by)

    def _after_failure(self, failure: Failure, answer: ServerAnswer) -> AssistantMessage:
        """Return the turn that a failure stands for, if it is an outcome of the episode. Otherwise raise."""
        if turn := failure.as_turn():
            return turn
        message = str(failure._replace(message=self._connection.quotable(failure.message)))
        if failure.kind == "unparsed":
            raise Unusable(f"the server could not parse the model's call: {message}")
        if failure.may_be_wrong_setting and not self._has_answered:
            raise self._wrong_address(message + self.advice(failure))
        # A server that has answered before is still there, so a web page or a 404 is from something in between.
        is_gone = self._has_answered and (failure.kind == "not_found" or isinstance(answer.body, str))
        if failure.kind == "outage" or (is_gone and failure.status not in (400, 401, 413)):
            raise _Unretried(message) if answer.status < 300 else Unavailable(message)
        if failure.kind == "key":
            raise InputError(f"the server refused the key in {self._config.api_key_env}: {message}")
        if self._has_answered:
            error_type = Unusable if failure.kind == "too_long" else Refused
            raise error_type(f"the server refused the request: {message}")
        raise InputError(
            f"{self._connection.url} refused the first request to {self._name}: {message}{self.advice(failure)}"
        )

    def _wrong_address(self, message: str) -> InputError:
        return InputError(f"no model {self._name} answers at {self._connection.url}: {message}")

    def _require_whole_prompt(self, prompt: Prompt, usage: Usage, counted_by: str, tools: Tools) -> None:
        self._longest_read = max(self._longest_read, usage.tokens_in)
        is_doubtful = truncation.may_fill_context(prompt.messages, prompt.schemas, usage, self._longest_read)
        if fewest := truncation.shortfall(prompt.messages, usage, counted_by):
            evidence = f"it read {usage.tokens_in:,} tokens of at least {fewest:,}"
        elif is_doubtful and self._count_with_longer_request(prompt, tools) == usage.tokens_in:
            evidence = f"it reads {usage.tokens_in:,} tokens however long the user's request is"
        else:
            return
        raise Unusable(
            f"the server silently cut the prompt: {evidence}. Give it a longer context (in Ollama, "
            "OLLAMA_CONTEXT_LENGTH)"
        )

    def _count_with_longer_request(self, prompt: Prompt, tools: Tools) -> int:
        """Ask once more with words added to the user's request, which is the first thing that a server drops."""
        messages = list(prompt.messages)
        first = next(index for index, message in enumerate(messages) if not isinstance(message, SystemMessage))
        messages[first] = UserMessage(messages[first].text + _PADDING)
        tools.spend(0, 0)  # Stops here if the run is over.
        try:
            usage = self._ask(prompt._replace(messages=messages, max_tokens=_FEWEST_REPLY_TOKENS), tools).usage
        except Unusable:  # A server that refuses a long prompt does not cut one.
            return 0
        self._longest_read = max(self._longest_read, usage.tokens_in)
        return usage.tokens_in


def named_in_refusal(answer: ServerAnswer) -> set[str]:
    """Return the words of an answer that refuses a malformed request. Any field at fault is among them."""
    if answer.status not in (400, 422) or read_failure(answer.body, answer.status).kind != "rejected":
        return set()
    return set(re.findall(r"\w+", json.dumps(answer.body)))


def _with_unique_ids(parts: Sequence[Part], history: Sequence[Message]) -> list[Part]:
    """Give a new id to each call whose id is missing or taken, so that its result can refer to it alone."""
    taken = {call.id for message in history if isinstance(message, AssistantMessage) for call in message.calls}
    new_ids = (f"call{number:05d}" for number in count())  # Mistral takes only nine letters and digits.
    unique = []
    for part in parts:
        if isinstance(part, ToolCall):
            if not part.id or part.id in taken:
                part = dataclasses.replace(part, id=next(new_id for new_id in new_ids if new_id not in taken))
            taken.add(part.id)
        unique.append(part)
    return unique
