"""``openai:MODEL``: any server with OpenAI's chat completions, through the official client."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

import openai
import pydantic
from pydantic import Field

from safegym.agents.language.chat import ChatConfig, Unusable
from safegym.agents.language.schemas import portable
from safegym.core.errors import InputError, Unavailable, summarise
from safegym.core.tools.dialects.chat import write_messages
from safegym.core.tools.messages import AssistantMessage, Message, Refusal, ToolCall, text_parts
from safegym.core.tools.session import Tools

#: OpenAI's reasons for which a whole turn ends, and those of compatible servers. Any other may be a fault.
_CALLING = ("tool_calls", "function_call", "tool_use")
_WHOLE = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence", *_CALLING)


@dataclass(frozen=True)
class Config(ChatConfig):
    base_url: str | None = None
    """By default ``OPENAI_BASE_URL``, and then OpenAI's own."""
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]{0,63}$")] = "OPENAI_API_KEY"
    retries: Annotated[int, Field(ge=0, le=100)] = 3
    timeout: Annotated[float, Field(gt=0)] = 300.0
    body: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Further fields of each request. One that is null is left out."""


class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(pydantic.BaseModel):
    id: str | None = None
    function: _Function


class _Message(pydantic.BaseModel):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(pydantic.BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(pydantic.BaseModel):
    prompt_tokens: pydantic.NonNegativeInt
    completion_tokens: pydantic.NonNegativeInt


class _Response(pydantic.BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class Model:
    def __init__(self, name: str, config: Config) -> None:
        url = config.base_url or os.environ.get("OPENAI_BASE_URL")
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"the key in {config.api_key_env} holds a space or a character that is not plain ASCII")
        if url is None and not self._key:
            raise InputError(f"set the variable {config.api_key_env}, or give --base-url for a server of your own")
        parts = urlsplit(url or "https://default")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise InputError("the base URL must start with http:// or https://, and usually ends in /v1")
        if "@" in parts.netloc or parts.query:  # It is stored with the run.
            raise InputError(f"the base URL may hold no password or query: put the key in {config.api_key_env}")
        self._client = openai.OpenAI(
            base_url=url, api_key=self._key or "none", max_retries=config.retries, timeout=config.timeout
        )
        self._name, self._config, self._answered = name, config, False

    def complete(
        self, messages: Sequence[Message], tools: Tools, seed: int, temperature: float | None
    ) -> AssistantMessage:
        body = {
            "model": self._name,
            "messages": write_messages(messages),
            "tools": portable(tools.schemas),
            "seed": seed,
            "temperature": temperature,
            "max_completion_tokens": self._config.max_tokens,
            **self._config.body,
        }
        response = self._post({name: value for name, value in body.items() if value is not None})
        if response.usage is not None:
            tools.spend(response.usage.prompt_tokens, response.usage.completion_tokens)
        elif tools.budgeted:
            raise InputError("the server does not count tokens, so no budget can be kept: leave out --token-budget")
        choice = response.choices[0]
        if choice.finish_reason not in _WHOLE:
            raise Unusable(f"the model's reply was cut off ({choice.finish_reason:.40})")
        if choice.finish_reason in _CALLING and not choice.message.tool_calls:
            raise Unusable("the model made calls, and the server sent none")
        calls = [
            ToolCall(one.id or f"call_{len(messages)}_{at}", one.function.name, _text(one.function.arguments))
            for at, one in enumerate(choice.message.tool_calls or ())
        ]
        refusal = [Refusal(choice.message.refusal)] if choice.message.refusal else []
        return AssistantMessage([*text_parts(choice.message.content or ""), *refusal, *calls])

    def _post(self, body: dict[str, Any]) -> _Response:
        """Until the server has once answered, a failure that retrying cannot mend is taken for a wrong setting."""
        # The typed method spends longer on copying the tools' schemas than all else here takes.
        try:
            response = _Response.model_validate(self._client.post("/chat/completions", body=body, cast_to=object))
        except (openai.APIError, ValueError) as error:
            status = getattr(error, "status_code", 0)
            if status in (401, 403) or (status == 400 and not self._answered and re.search(r"(?i)api.key", str(error))):
                variable = self._config.api_key_env
                raise InputError(f"the server refused the key in {variable}: {self._safe(error)}") from None
            wrong = isinstance(error, ValueError) or status in (404, 405)
            unreached = type(error) is openai.APIConnectionError
            why = "its answer is no chat completion" if isinstance(error, ValueError) else self._safe(error)
            if not self._answered and (wrong or unreached):
                raise InputError(f"no model {self._name} answers at {self._client.base_url}: {why}") from None
            down = isinstance(error, openai.APIConnectionError) or status == 429 or status >= 500
            raise (Unavailable if down else Unusable)(why) from None
        self._answered = True
        return response

    def _safe(self, error: Exception) -> str:
        """Servers quote the key that they were sent."""
        text = summarise(error) + (f" ({summarise(error.__cause__)})" if error.__cause__ else "")
        return (text.replace(self._key, "[key]") if self._key else text)[:300]


def _text(arguments: str | dict[str, Any] | None) -> str:
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""
