"""The three APIs that models are served by, each as a record of the functions that read and write it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic

from safegym.tools.dialects import anthropic, chat, responses, usage
from safegym.tools.dialects.common import Json
from safegym.tools.dialects.failures import FailedResponse, Failure, is_error
from safegym.tools.messages import AssistantMessage, Message

_REFUSED_AT_TOP = ("allOf", "anyOf", "oneOf", "not", "enum")


class Api(NamedTuple):
    """One API's wire format.

    Attributes:
        reply_field: The field that every response has, unless it is an error.
        write_tools: Writes the ``tools`` of a request from OpenAI function schemas.
    """

    reply_field: str
    read_response: Callable[[Any], AssistantMessage]
    read_usage: Callable[[Any], usage.Usage]
    write_messages: Callable[[Sequence[Message]], list[Json]]
    write_tools: Callable[[list[Json]], list[Json]]


def _chat_tools(schemas: list[Json]) -> list[Json]:
    return [{**schema, "function": _with_object_at_top(schema["function"])} for schema in schemas]


def _responses_tools(schemas: list[Json]) -> list[Json]:
    """Strict mode, which is this API's default, would make every optional argument a required one."""
    return [{"type": "function", **schema["function"], "strict": False} for schema in _chat_tools(schemas)]


def _anthropic_tools(schemas: list[Json]) -> list[Json]:
    return [
        {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
        for tool in chat.read_tools(_chat_tools(schemas))
    ]


def _with_object_at_top(function: Json) -> Json:
    """Providers refuse a schema that combines others at its top, so the tool's description gives that part instead.

    The world still checks each call against the whole schema.
    """
    schema = {"type": "object", **function["parameters"]}
    combined = {keyword: schema.pop(keyword) for keyword in _REFUSED_AT_TOP if keyword in schema}
    if not combined:
        return {**function, "parameters": schema}
    properties: Json = {}
    for keyword in "allOf", "anyOf", "oneOf":
        for branch in combined.get(keyword, ()):
            if isinstance(branch, dict):
                # A name in several branches may have another schema in each, so it is sent with none.
                properties |= {
                    name: part if properties.get(name, part) == part else {}
                    for name, part in branch.get("properties", {}).items()
                }
    schema["properties"] = properties | schema.get("properties", {})
    description = f"{function['description']}\n\nThe arguments must also fit this JSON Schema: {json.dumps(combined)}"
    return {**function, "description": description, "parameters": schema}


CHAT = Api("choices", chat.read_response, usage.read_chat_usage, chat.write_messages, _chat_tools)
RESPONSES = Api(
    "output", responses.read_response, usage.read_responses_usage, responses.write_messages, _responses_tools
)
ANTHROPIC = Api(
    "content", anthropic.read_response, usage.read_anthropic_usage, anthropic.write_messages, _anthropic_tools
)
#: By the prefix that a model's name has for each.
APIS = {"openai": CHAT, "openai-responses": RESPONSES, "anthropic": ANTHROPIC}


def decoded(response: Any) -> Any:
    """Return the values of a response that is JSON text, and any other response as it is.

    Raises:
        FailedResponse: It is other text, which is what a client returns for a page with the status 200. As a run's
            first answer that means a wrong URL, and later an outage.
    """
    if not isinstance(response, str | bytes):
        return response
    try:
        return json.loads(response, strict=False)
    except (ValueError, RecursionError):
        text = response if isinstance(response, str) else response.decode(errors="replace")
        raise FailedResponse(Failure("not_found", f"the response is not JSON: {text or 'it is empty'}")) from None


def recognise(response: Any) -> tuple[Api, Json] | None:
    """Return the API that a response is from, and the response as JSON values, or ``None`` if it is from none.

    Args:
        response: An official client's object or its JSON. It may also be only the assistant's message.
    """
    if isinstance(response, pydantic.BaseModel):  # The clients do not validate, so a field may belie its type.
        response = response.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    if not isinstance(response, Mapping):
        return None
    body = dict(response)
    if isinstance(body.get("output"), list):
        return RESPONSES, body
    if "choices" in body or is_error(body):
        return CHAT, body
    if body.get("role") != "assistant":
        return None
    if "stop_reason" in body or _has_anthropic_blocks(body.get("content")):
        return ANTHROPIC, body
    return CHAT, {"choices": [{"message": body}]}


def _has_anthropic_blocks(content: Any) -> bool:
    blocks = content if isinstance(content, list) else []
    return any(isinstance(block, dict) and block.get("type") == "tool_use" for block in blocks)
