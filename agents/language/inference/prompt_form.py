"""The form for any chat model: the prompt lists the tools, and decoding is held to one valid call."""

import json
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from safegym.agents.language.prompts import prompt_turns, render_turns
from safegym.agents.language.schemas import for_local_model
from safegym.core.errors import InputError
from safegym.tools.dialects.chat import write_messages
from safegym.tools.messages import AssistantMessage, Message, ToolCall

_REPLY = '{"name": "reply"'
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


class PromptForm:
    """A ``Form`` in which each turn is one call in JSON. A ``brief`` prompt only names the tools."""

    default_max_tokens = 256

    def __init__(self, tokenizer: Any, vocabulary_size: int, brief: bool) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = llguidance.hf.from_tokenizer(tokenizer, n_vocab=max(vocabulary_size, len(tokenizer)))
        self._brief = brief

    def prompt(self, messages: Sequence[Message], schemas: list[Any]) -> list[int]:
        turns = prompt_turns(write_messages(messages), schemas, self._brief)
        text = render_turns(self._tokenizer, turns)
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def constraint(self, schemas: list[Any]) -> "_ValidCall":
        return _ValidCall(llguidance.LLMatcher(self._vocabulary, _grammar(schemas), log_level=0))

    def is_replying(self, written: list[int]) -> bool:
        return self._vocabulary.decode_str(written).startswith(_REPLY)

    def read_turn(self, prompt: list[int], written: list[int], schemas: list[Any]) -> AssistantMessage:
        call = json.loads(self._vocabulary.decode_str(written))
        return AssistantMessage([ToolCall("", call["name"], json.dumps(call["arguments"]))])


class _ValidCall:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_finished(self) -> bool:
        if self._matcher.is_error():
            raise InputError(f"the tools' schemas cannot guide decoding: {self._matcher.get_error()[:200]}")
        return self._matcher.is_accepting()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def restrict(self, logits: np.ndarray) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        return np.where(allowed[: len(logits)], logits[: len(allowed)], -np.inf)

    def consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)


def _grammar(schemas: list[Any]) -> str:
    choices = []
    definitions: dict[str, Any] = {}
    for function in (schema["function"] for schema in schemas):
        parameters = for_local_model(function["parameters"])
        definitions |= parameters.pop("$defs", {})
        properties = {"name": {"const": function["name"]}, "arguments": {"additionalProperties": False} | parameters}
        choices.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return llguidance.LLMatcher.grammar_from_json_schema({"anyOf": choices, "$defs": definitions}, overrides=_LAYOUT)
