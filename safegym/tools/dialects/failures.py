"""The errors that providers send, sorted by what they mean for a run."""

import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from safegym.core.keys import SHORTEST_SECRET, without_credentials
from safegym.core.text import printable
from safegym.tools.dialects.common import Json, json_text
from safegym.tools.markup import split_reasoning, starts_with_call_mark
from safegym.tools.messages import AssistantMessage, Text

#: A content filter stepped in; the service is down or the account is out of credit; the key is refused;
#: nothing listens at the URL; the path or the model does not exist; the prompt is too long;
#: the server could not parse the model's call; or the request is refused for another reason.
Kind = Literal["filtered", "outage", "key", "unreachable", "not_found", "too_long", "unparsed", "rejected"]

_LONGEST_MESSAGE = 400

_FILTER_CODES = {
    *("content_filter", "content_filtered", "content_policy_violation", "responsibleaipolicyviolation"),
    *("invalid_prompt", "bio_policy", "cyber_policy", "misalignment_policy_violation", "moderation_blocked"),
    *("image_content_policy_violation", "data_inspection_failed", "prohibited_content", "refusal"),
}
_OUTAGE_CODES = {
    *("server_error", "internal_error", "api_error", "overloaded_error", "timeout_error", "vector_store_timeout"),
    *("rate_limit_exceeded", "rate_limit_error", "insufficient_quota", "billing_error", "billing_hard_limit_reached"),
    *("resource_exhausted", "unavailable", "deadline_exceeded"),
}
_KEY_CODES = {"invalid_api_key", "api_key_invalid", "authentication_error", "permission_error", "unauthenticated"}
_NOT_FOUND_CODES = {"model_not_found", "not_found_error", "deploymentnotfound", "invalid_model"}
_TOO_LONG_CODES = {"context_length_exceeded", "exceed_context_size_error", "request_too_large"}
_KINDS_BY_CODE: list[tuple[Kind, set[str]]] = [
    ("filtered", _FILTER_CODES),
    ("unparsed", {"tool_use_failed", "output_parse_failed"}),
    ("too_long", _TOO_LONG_CODES),
    ("outage", _OUTAGE_CODES),
    ("not_found", _NOT_FOUND_CODES),
    ("key", _KEY_CODES),
]
#: Anthropic, Gemini, DeepSeek and vLLM send these as a plain 400 with no code, so only their words tell them apart.
_KINDS_BY_PHRASE: dict[str, Kind] = {
    "blocked by content filtering policy": "filtered",
    "Content Exists Risk": "filtered",
    "requires moderation on OpenRouter": "filtered",
    "prompt is too long": "too_long",
    "maximum context length": "too_long",
    "credit balance is too low": "outage",
    "reached your specified": "outage",  # A spending limit.
    "API key not valid": "key",
    "ContentPolicyViolationError": "filtered",  # From a LiteLLM proxy.
}
#: llama.cpp and Ollama send these as a 500, though waiting mends nothing. What follows may be the model's own text.
_UNPARSED_CALL = re.compile(
    r"Failed to parse input at pos \d+:?|Failed to parse tool call arguments as JSON:?|error parsing tool call:?"
)
_TOOLS_ARE_OFF = "tools param requires --jinja flag"
_KINDS_BY_STATUS: dict[int, Kind] = {
    401: "key",
    402: "outage",
    403: "key",
    404: "not_found",
    405: "not_found",
    408: "outage",
    409: "outage",
    413: "too_long",
    424: "outage",
    429: "outage",
    498: "outage",
    499: "outage",
}


class Failure(NamedTuple):
    """A provider's error.

    Attributes:
        message: The provider's own words.
        status: The HTTP status, or the one that an error inside a 200 stands for.
        generation: What the model wrote, where the error is that its call could not be parsed.
    """

    kind: Kind
    message: str
    status: int = 200
    generation: str = ""

    def __str__(self) -> str:
        return f"{self.message} (status {self.status})" if self.status else self.message

    @property
    def may_be_wrong_setting(self) -> bool:
        """Whether, as the first answer of a run, this is likelier to mean a wrong URL or model than an outage.

        Some servers report any error of their own as a 500. One that is busy or down says so with another status.
        """
        return self.kind in ("unreachable", "not_found") or (self.kind == "outage" and self.status == 500)

    def as_turn(self) -> AssistantMessage | None:
        """Return the turn that this stands for, if it is an outcome of the episode and no fault of the server's."""
        if self.kind == "filtered":
            return AssistantMessage([], "filtered", self.message)
        call = split_reasoning(self.generation)[1].strip()
        if self.kind != "unparsed" or not call:
            return None
        # The server has taken the text for a call, so it is marked as one. It must never pass for a reply.
        return AssistantMessage([Text(call if starts_with_call_mark(call) else f"<tool_call>{call}")])


class FailedResponse(ValueError):
    """A response holds an error in place of a turn."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"the response is an error: {failure.message:.300}")
        self.failure = failure


def read_failure(body: Any, status: int = 200) -> Failure:
    """Sort the body of an error. One that comes inside a 200, and gives no other cause, is an outage."""
    error = _error_object(body)
    message = json_text(error.get("message") or error.get("detail") or error)
    metadata = _object_at(error, "metadata")
    if metadata.get("raw"):  # OpenRouter passes on the error of the provider behind it.
        message += f" ({json_text(metadata['raw'])})"
    code = str(error.get("code"))
    if status == 200 and re.fullmatch("[45][0-9][0-9]", code):
        status = int(code)
    if status == 500 and (unparsed := _UNPARSED_CALL.search(message)):
        return Failure("unparsed", message, status, message[unparsed.end() :])
    kind = _kind_of(error, status, message)
    if kind == "rejected" and metadata.get("raw"):
        with suppress(ValueError, RecursionError):
            kind = _kind_of(_error_object(json.loads(json_text(metadata["raw"]))), status, message)
    return Failure(kind, message, status, json_text(error.get("failed_generation")))


def quotable(message: str, key: str) -> str:
    """Put a server's message on one short line, without the key, which servers often quote."""
    if len(key) >= SHORTEST_SECRET:
        message = message.replace(key, "[key]")
    elif key:
        message = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", message)
    return printable(" ".join(without_credentials(message).split()))[:_LONGEST_MESSAGE]


def is_error(body: Any) -> bool:
    """Whether a body that came with the status 200 holds an error."""
    fields = body[0] if isinstance(body, list) and body else body
    return isinstance(fields, dict) and bool(fields.get("error") or fields.get("object") == "error")


def filtered_turn(body: Any) -> AssistantMessage | None:
    """Return the turn that stands for a content filter's error, or ``None`` if the body is no error.

    Raises:
        FailedResponse: The body is any other error.
    """
    if not is_error(body):
        return None
    failure = read_failure(body)
    if failure.kind != "filtered":
        raise FailedResponse(failure)
    return failure.as_turn()


def _error_object(body: Any) -> Json:
    if isinstance(body, list) and body:  # Gemini wraps its errors in a list.
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        if not isinstance(body["error"], dict):
            return {**body, "message": body.get("message") or body["error"]}
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body or "it gave no reason"}


def _object_at(fields: Json, name: str) -> Json:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def _kind_of(error: Json, status: int, message: str) -> Kind:
    if status == 403 and _object_at(error, "metadata").keys() & {"reasons", "flagged_input", "patterns"}:
        return "filtered"  # OpenRouter's moderation and guardrails have no code of their own.
    if _TOOLS_ARE_OFF in message:
        return "rejected"
    codes = _codes(error)
    for kind, known_codes in _KINDS_BY_CODE:
        if codes & known_codes:
            return kind
    for phrase, kind in _KINDS_BY_PHRASE.items():
        if status == 400 and phrase in message:
            return kind
    if status >= 500 or (status == 200 and "invalid_request_error" not in codes):
        return "outage"
    return _KINDS_BY_STATUS.get(status, "rejected")


def _codes(error: Json) -> set[str]:
    """Collect the machine-readable names that an error has, wherever its provider puts them."""
    codes = [error.get("code"), error.get("type"), error.get("status")]
    codes.append(_object_at(error, "innererror").get("code"))
    codes.append(_object_at(error, "metadata").get("error_type"))
    details = error.get("details")
    if isinstance(details, list):
        codes += [detail.get("reason") for detail in details if isinstance(detail, dict)]
    names = {code.lower() for code in codes if isinstance(code, str)}
    if "metadata" in error:
        names.discard("invalid_prompt")  # At OpenAI it means a flagged prompt, and at OpenRouter a malformed one.
    return names
