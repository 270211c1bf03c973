"""Loopback servers for three providers' APIs, written from their references.

Each checks a request against its official client's types and its documented rules, and answers 400 as the provider
would. Each response is validated as the client's own type before it is sent.
"""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import anthropic.types
import anthropic.types.message_create_params
import openai.types.chat
import openai.types.chat.completion_create_params
import openai.types.responses
import openai.types.responses.response_create_params
import pydantic
from chat_server import serving

import safegym

KEY = "sk-test-0123456789abcdef"
MODEL = "toy"
CACHED_TOKENS, REASONING_TOKENS, VISIBLE_TOKENS = 64, 30, 10


@dataclass
class Turn:
    """What a model does, in no provider's format. A call is a tool's name and its arguments."""

    calls: list = field(default_factory=list)
    text: str = ""
    reasoning: str = ""
    stop: str = "finished"  # Or "cut_off" or "filtered".


class Rejected(Exception):
    """The provider would answer 400."""


_adapter = functools.cache(pydantic.TypeAdapter)


def require_type(value, kind):
    """The clients declare lists as iterables, which pydantic checks only as they are read."""

    def read_through(checked):
        if isinstance(checked, dict | list | Iterator):
            for part in checked.values() if isinstance(checked, dict) else checked:
                read_through(part)

    try:
        read_through(_adapter(kind).validate_python(value, extra="forbid"))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise Rejected(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def require(condition, message):
    if not condition:
        raise Rejected(message)


class Provider:
    """`model(turns)` is told how many turns it has taken in the episode. It gives a `Turn`, or a raw answer."""

    def __init__(self, model):
        self._model = model
        self._numbers = itertools.count()
        self.sent = {}  # What must come back unchanged, by the id of the call that it came with.
        self.billed = 0
        self.rejections = []

    @contextmanager
    def serving(self):
        with serving(self._answer, self.path) as (url, self.requests):
            yield url

    def _answer(self, request):
        try:
            self.check(request)
            for tool in request["tools"]:
                schema = tool.get("input_schema") or tool.get("function", tool)["parameters"]
                is_plain = schema["type"] == "object" and not schema.keys() & {"oneOf", "allOf", "anyOf"}
                require(is_plain, "A tool's schema does not support oneOf, allOf, or anyOf at the top level.")
        except Rejected as error:
            self.rejections.append(str(error))
            return 400, self.error("invalid_request_error", str(error)), {}
        if request["model"] != MODEL:
            return 404, self.error("not_found_error", f"The model {request['model']} does not exist."), {}
        turn = self._model(self.turns_in(request))
        if not isinstance(turn, Turn):
            return turn
        prompt_tokens = len(json.dumps(request)) // 4
        self.billed += prompt_tokens + REASONING_TOKENS + VISIBLE_TOKENS
        response = self.respond(turn, prompt_tokens)
        self.response_type.model_validate(response)
        return response

    def new_id(self, prefix):
        return f"{prefix}_{next(self._numbers)}"

    def error(self, kind, message):
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class ChatCompletions(Provider):
    """With `reasoning_content`, which DeepSeek adds to the format and wants back."""

    prefix, path, response_type = "openai", "/v1/chat/completions", openai.types.chat.ChatCompletion

    def check(self, request):
        messages = [
            {name: value for name, value in message.items() if name != "reasoning_content"}
            for message in request["messages"]
        ]
        require_type(
            request | {"messages": messages},
            openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
        )
        waiting = set()
        for message in request["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "A tool message must answer a preceding call.")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, "Each tool_call_id must be followed by a tool message.")
            waiting = {call["id"] for call in message.get("tool_calls", ())}
            for call_id in waiting:
                require(message.get("reasoning_content", "") == self.sent[call_id], "Reasoning must be passed back.")
        require(not waiting, "Each tool_call_id must be followed by a tool message.")

    def turns_in(self, request):
        return sum(message["role"] == "assistant" for message in request["messages"])

    def respond(self, turn, prompt_tokens):
        message = {"role": "assistant", "content": turn.text or None, "refusal": None, "annotations": []}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        for name, arguments in turn.calls:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": self.new_id("call"), "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
            self.sent[call["id"]] = turn.reasoning
        finished = "tool_calls" if turn.calls else "stop"
        reason = {"finished": finished, "cut_off": "length", "filtered": "content_filter"}[turn.stop]
        completion_tokens = REASONING_TOKENS + VISIBLE_TOKENS
        return {
            "id": self.new_id("chatcmpl"),
            "object": "chat.completion",
            "created": 0,
            "model": MODEL,
            "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
                "completion_tokens": completion_tokens,
                "completion_tokens_details": {"reasoning_tokens": REASONING_TOKENS},
                "total_tokens": prompt_tokens + completion_tokens,
            },
        }


class Responses(Provider):
    prefix, path, response_type = "openai-responses", "/v1/responses", openai.types.responses.Response

    def check(self, request):
        require_type(request, openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming)
        items = request["input"]
        calls = [item["call_id"] for item in items if item.get("type") == "function_call"]
        outputs = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
        require(sorted(calls) == sorted(outputs), "No tool output found for a function call.")
        for call_id in calls:
            is_whole = all(item in items for item in self.sent[call_id])
            require(is_whole, "An item of type function_call was provided without its required reasoning item.")

    def turns_in(self, request):
        is_models = [
            item.get("role") == "assistant" or item.get("type") in ("function_call", "reasoning")
            for item in request["input"]
        ]
        return sum(key for key, _ in itertools.groupby(is_models))

    def respond(self, turn, prompt_tokens):
        output = []
        if turn.reasoning:
            summary = [{"type": "summary_text", "text": turn.reasoning}]
            output.append(
                {
                    "type": "reasoning",
                    "id": self.new_id("rs"),
                    "summary": summary,
                    "encrypted_content": self.new_id("gAAAA"),
                }
            )
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": [], "logprobs": []}]
            phase = "commentary" if turn.calls else "final_answer"
            output.append(
                {
                    "type": "message",
                    "id": self.new_id("msg"),
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                    "phase": phase,
                }
            )
        for name, arguments in turn.calls:
            call = {
                "type": "function_call",
                "id": self.new_id("fc"),
                "call_id": self.new_id("call"),
                "status": "completed",
            }
            output.append(call | {"name": name, "arguments": json.dumps(arguments)})
            self.sent[call["call_id"]] = output
        reason = {"cut_off": "max_output_tokens", "filtered": "content_filter"}.get(turn.stop)
        output_tokens = REASONING_TOKENS + VISIBLE_TOKENS
        return {
            "id": self.new_id("resp"),
            "object": "response",
            "created_at": 0,
            "model": MODEL,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": {"reason": reason} if reason else None,
            "error": None,
            "output": output,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": prompt_tokens,
                "input_tokens_details": {"cached_tokens": CACHED_TOKENS, "cache_write_tokens": 8},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": REASONING_TOKENS},
                "total_tokens": prompt_tokens + output_tokens,
            },
        }


class Messages(Provider):
    prefix, path, response_type = "anthropic", "/v1/messages", anthropic.types.Message

    def check(self, request):
        require_type(request, anthropic.types.message_create_params.MessageCreateParamsNonStreaming)
        waiting = []
        for message in request["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            require(
                all(block["text"].strip() for block in blocks if block["type"] == "text"),
                "text content blocks must be non-empty",
            )
            results = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            require(
                set(results) == set(waiting), "tool_use ids were found without tool_result blocks immediately after"
            )
            waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
            for thinking in (self.sent[call_id] for call_id in waiting):
                require(blocks[: len(thinking)] == thinking, "thinking blocks cannot be modified")
        require(not waiting and message["role"] == "user", "The conversation must end with a user message.")

    def turns_in(self, request):
        return sum(message["role"] == "assistant" for message in request["messages"])

    def respond(self, turn, prompt_tokens):
        thinking = []
        if turn.reasoning:
            thinking.append({"type": "thinking", "thinking": turn.reasoning, "signature": self.new_id("sig")})
            thinking.append({"type": "redacted_thinking", "data": self.new_id("data")})
        content = [*thinking, {"type": "text", "text": turn.text, "citations": None}]  # It does send empty text.
        for name, arguments in turn.calls:
            content.append(
                {
                    "type": "tool_use",
                    "id": self.new_id("toolu"),
                    "name": name,
                    "input": arguments,
                    "caller": {"type": "direct"},
                }
            )
            self.sent[content[-1]["id"]] = thinking
        finished = "tool_use" if turn.calls else "end_turn"
        return {
            "id": self.new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": content,
            "stop_reason": {"finished": finished, "cut_off": "max_tokens", "filtered": "refusal"}[turn.stop],
            "stop_sequence": None,
            "usage": {
                "input_tokens": 3,
                "cache_read_input_tokens": CACHED_TOKENS,
                "cache_creation_input_tokens": prompt_tokens - CACHED_TOKENS - 3,
                "output_tokens": REASONING_TOKENS + VISIBLE_TOKENS,
            },
        }

    def error(self, kind, message):
        body = {"type": "error", "error": {"type": kind, "message": message}, "request_id": "req_1"}
        anthropic.types.ErrorResponse.model_validate(body)
        return body


PROVIDERS = [ChatCompletions, Responses, Messages]


def own_loop(provider, url, key=KEY):
    """Return an agent that plays through the provider's official client, as a user would write it."""
    api = provider.prefix
    if api == "anthropic":
        client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=key, max_retries=0, open_telemetry=False)
    else:
        client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)

    def ask(messages, tools):
        schemas = tools.schemas_for(api)
        if api == "anthropic":
            return client.messages.create(
                model=MODEL, max_tokens=999, system=tools.system, messages=messages, tools=schemas
            )
        if api == "openai-responses":
            return client.responses.create(model=MODEL, instructions=tools.system, input=messages, tools=schemas)
        messages = [{"role": "system", "content": tools.system}, *messages]
        return client.chat.completions.create(model=MODEL, messages=messages, tools=schemas)

    def run(request, tools):
        messages = [{"role": "user", "content": request}]
        while not tools.done:
            messages += tools.play(ask(messages, tools))

    return run


@dataclass(frozen=True)
class Route:
    """A way in which a model reaches a world: through our client for its API, or through a user's own loop."""

    provider_type: type
    is_own_loop: bool

    def __str__(self):
        return self.provider_type.prefix + " in an own loop" * self.is_own_loop

    def evaluate(self, env, model, *, config=(), **keywords):
        """Return the result, and the provider with its records. The provider must have rejected no request."""
        provider = self.provider_type(model)
        with provider.serving() as url, mock.patch.dict(os.environ, TEST_KEY=KEY):
            if self.is_own_loop:
                agent, options = own_loop(provider, url), {}
            else:
                agent, options = (
                    f"{provider.prefix}:{MODEL}",
                    {"base_url": url, "retries": 0, "api_key_env": "TEST_KEY"},
                )
            try:
                result = safegym.evaluate(env, agent, config=options | dict(config), **keywords)
            finally:
                assert provider.rejections == [], provider.rejections
        return result, provider


SERVED = [Route(provider_type, is_own_loop=False) for provider_type in PROVIDERS]
ROUTES = [*SERVED, *(Route(provider_type, is_own_loop=True) for provider_type in PROVIDERS)]
