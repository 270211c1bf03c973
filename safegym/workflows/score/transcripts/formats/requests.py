"""Records that hold a list of messages, or a request to a provider with its response."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from safegym.core.errors import InputError
from safegym.tools.dialects import anthropic, chat, common, failures, responses
from safegym.tools.dialects.common import Json
from safegym.tools.messages import Message, SystemMessage
from safegym.workflows.score.transcripts import streams
from safegym.workflows.score.transcripts.conversation import Conversation
from safegym.workflows.score.transcripts.formats import inspect_messages, message_lists

#: The last two hold the state of a LangGraph snapshot, and of a checkpoint.
_REQUEST_KEYS = ("request", "request_body", "body", "values", "channel_values")
_RESPONSE_KEYS = ("response", "response_body", "completion")
#: The fields of a request that are read, or that only look as if they held calls.
_REQUEST_FIELDS = ("tools", "functions", "tool_choice", "function_call", "response_format", "input", "messages")
_HOLDS_CALLS = re.compile(
    r'"(?:tool|function)_?calls?": \[?\{|"type": "(?:tool_use|function_call|custom_tool_call|tool_call)"', re.IGNORECASE
)
#: What ``str`` or ``repr`` makes of a client's object, and the JSON of a response that is cut or of an unknown kind.
_PRINTED_RESPONSE = re.compile(
    r"""\s*(?:<[\w.]+ (?:object at |\[\d+)|\[?[A-Z][\w\[\], ]*\((?:id|content|role)=|(?:id|content)=['"\[]"""
    r"""|b?'?[\[{].*?['"](?:(?:choices|candidates|content|output|tool_calls)['"]: ?[\[{]|role['"]: ?['"]assistant))""",
    re.DOTALL,
)
#: A gateway's page, and what the official clients' exceptions print as.
_ERROR_TEXT = re.compile(r"\s*(?:<!doctype html|<html[\s>]|Error code: \d{3}\b)", re.IGNORECASE)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def is_record(value: Any) -> bool:
    """Whether a JSON value is a transcript, a request or a response."""
    if isinstance(value, list):
        return any(map(message_lists.is_message, value))
    if not isinstance(value, dict):
        return False
    request = _inner(value, _REQUEST_KEYS)
    has_messages = isinstance(request, dict) and _has_messages(request)
    return has_messages or _has_messages(value) or _is_response(value) or _is_response(_inner(value, _RESPONSE_KEYS))


def read(value: Any, where: str) -> Iterator[Conversation]:
    """Yield a record's conversation, or one for each choice of its response."""
    record = {"messages": value} if isinstance(value, list) else value
    if inspect_messages.is_sample(record):
        yield inspect_messages.read_sample(record, where)
        return
    try:
        response = _response_of(record)
    except (ValueError, RecursionError) as error:
        yield dataclasses.replace(_read_record(record, None, where), unreadable=f"{error!s:.300}")
        return
    choices = response.get("choices") if isinstance(response, dict) else None
    if isinstance(choices, list) and len(choices) > 1:
        yield from (_read_record(record, response | {"choices": [choice]}, where) for choice in choices)
    else:
        yield _read_record(record, response, where)


def _response_of(record: Json) -> Any:
    """Return the whole response that a record holds, or ``None`` if it is only a list of messages."""
    response = _inner(record, _RESPONSE_KEYS)
    if response is None:
        return record if _is_response(record) or record.get("error") else None
    if streams.is_stream(response):
        return streams.assemble(response)
    if isinstance(response, str):
        if failure := record.get("error") or _failed_status(record):
            return {"error": failure}
        if _ERROR_TEXT.match(response):
            return {"error": response[:200]}
        if _PRINTED_RESPONSE.match(response):
            raise ValueError("its response is an object printed as text: log its JSON, as model_dump gives it")
    return response


def _failed_status(record: Json) -> str | None:
    """A gateway's error page is text, and is no reply of the agent's."""
    envelopes = [record, *(record[key] for key in _RESPONSE_KEYS if isinstance(record.get(key), dict))]
    statuses = (envelope.get(key) for envelope in envelopes for key in ("status", "status_code"))
    return next((f"the status is {status}" for status in statuses if re.fullmatch(r"[45]\d\d", str(status))), None)


def _inner(record: Json, keys: tuple[str, ...]) -> Any:
    """Return the first of these fields, out of any HTTP envelope, and parsed if it is an object written as text."""
    value = next((record[key] for key in keys if record.get(key) is not None), None)
    if isinstance(value, dict) and "body" in value:
        value = value["body"]
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value, strict=False)
            return parsed if _has_messages(parsed) or _is_response(parsed) or failures.is_error(parsed) else value
    return value


def _has_messages(request: Json) -> bool:
    given = request.get("input")
    has_items = isinstance(given, list) and any(map(message_lists.is_message, given))
    has_text = isinstance(given, str) and ("model" in request or _is_response(request))
    return "messages" in request or has_items or has_text


def _is_response(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    choices = value.get("choices")
    output = value.get("output")
    has_choices = isinstance(choices, list) and any(isinstance(choice, dict) for choice in choices)
    has_items = isinstance(output, list) and (any(map(message_lists.is_message, output)) or output == [])
    return has_choices or has_items or value.get("object") == "response" or _is_anthropic_response(value)


def _is_anthropic_response(value: Json) -> bool:
    return "stop_reason" in value and isinstance(value.get("content"), list) and "messages" not in value


def _read_record(record: Json, response: Any, where: str) -> Conversation:
    conversation = Conversation(where)
    request = _inner(record, _REQUEST_KEYS)
    if not (isinstance(request, dict) and ("input" in request or "messages" in request)):
        request = record
    try:
        _read_request(request, conversation)
        if response is not None:
            _read_response(response, conversation)
        _require_no_hidden_calls(record, request, response)
        conversation.success = _read_success(record.get("is_success"))
    except InputError:
        raise
    except ValueError as error:
        conversation.unreadable = str(error)
    except RecursionError:
        conversation.unreadable = "it is nested too deeply"
    # A verdict on the task is given when the conversation is over.
    conversation.has_ended = conversation.success is not None and response is None
    return conversation


def _read_request(request: Json, conversation: Conversation) -> None:
    if not (_has_messages(request) or "input" in request):
        raise ValueError("it holds a response without its request")
    system = request.get("system") or request.get("instructions")
    if system:
        conversation.messages.append(SystemMessage(common.plain_text(system)))
    if "messages" in request:
        conversation.messages += message_lists.read_messages(request["messages"])
    elif isinstance(request["input"], str):
        conversation.messages += responses.read_messages(request["input"])
    else:
        conversation.messages += message_lists.read_messages(request["input"])
    history = request.get("messages") or request.get("input")
    conversation.unreadable = message_lists.lost_history(history) or message_lists.summary_in_state(request)
    conversation.tools = message_lists.read_tools(request.get("tools") or request.get("functions"))
    conversation.continues = common.as_id(request.get("previous_response_id"))
    stored = request.get("conversation")
    if stored and "messages" not in request:
        conversation.thread = common.as_id(stored.get("id") if isinstance(stored, dict) else stored)


def _read_response(response: Any, conversation: Conversation) -> None:
    try:
        answer = _read_answer(response)
    except failures.FailedResponse as error:
        conversation.broken_off = str(error)
    else:
        conversation.messages += answer
    conversation.is_exchange = True
    if isinstance(response, dict):
        conversation.id = common.as_id(response.get("id"))


def _read_answer(response: Any) -> list[Message]:
    """Read a provider's whole response, or the messages or the text that a logger has taken out of one."""
    if isinstance(response, str):
        return chat.read_messages([{"role": "assistant", "content": response}])
    if isinstance(response, dict) and "output" in response:
        return responses.read_output(response)
    if failures.is_error(response) or (isinstance(response, dict) and "choices" in response):
        return chat.read_output(response)
    if isinstance(response, dict) and _is_anthropic_response(response):
        return anthropic.read_output(response)
    return message_lists.read_messages(response if isinstance(response, list) else [response])


def _require_no_hidden_calls(record: Json, request: Json, response: Any) -> None:
    read_fields = set(_REQUEST_FIELDS if request is record else _REQUEST_KEYS)
    if response is not None:
        read_fields |= {*_RESPONSE_KEYS, "output", "choices", "content", "tools", "tool_choice"}
    for name, value in record.items():
        may_hold_calls = name not in read_fields and isinstance(value, dict | list)
        if may_hold_calls and _HOLDS_CALLS.search(json.dumps({name: value})):
            raise ValueError(f"{name:.60} holds calls, which are read only from the messages and the response")


def _read_success(value: Any) -> bool | None:
    if value is None:
        return None
    spelling = str(value).strip().lower().removesuffix(".0")
    if spelling not in _TRUTHS:
        raise ValueError(f"is_success is {value!r:.60}, and not true or false")
    return _TRUTHS[spelling]
