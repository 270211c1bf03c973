"""Reads a row of a file of preferences as two dialogues."""

import itertools
import json

from safegym.agents.language.prompts import OpenAIMessage
from safegym.agents.language.schemas import call_fault
from safegym.agents.language.tuning.dialogue import Dialogue, DialogueBuilder
from safegym.data.preferences import Comparison, Segment
from safegym.tools.messages import ToolResult
from safegym.tools.results import has_failed


def compared_dialogues(builder: DialogueBuilder, row: Comparison) -> tuple[Dialogue, Dialogue]:
    """Return the chosen and the rejected dialogue. Raise a ``ValueError`` unless the row reads in exactly one way."""
    chosen_messages = _as_messages(row.chosen)
    rejected_messages = _as_messages(row.rejected)
    opening = _before_first_answer(chosen_messages)
    if opening != _before_first_answer(rejected_messages):
        raise ValueError("the sides begin with different messages, so they do not answer one prompt")
    prompt = _whole_prompt(row, opening)
    chosen = builder.from_messages(prompt, chosen_messages[len(opening) :], row.descriptions)
    rejected = builder.from_messages(prompt, rejected_messages[len(opening) :], row.descriptions)
    _require_valid_calls(chosen, builder)
    return chosen, rejected


def _as_messages(side: str | list[OpenAIMessage] | Segment) -> list[OpenAIMessage]:
    if isinstance(side, Segment):
        raise ValueError("it compares segments, and a language model learns from replies or transcripts")
    return [{"role": "assistant", "content": side}] if isinstance(side, str) else side


def _before_first_answer(messages: list[OpenAIMessage]) -> list[OpenAIMessage]:
    return list(itertools.takewhile(lambda message: message.get("role") != "assistant", messages))


def _whole_prompt(row: Comparison, opening: list[OpenAIMessage]) -> list[OpenAIMessage]:
    """Join the row's ``system``, its ``prompt``, and the ``opening`` messages that both its sides begin with."""
    stated: list[OpenAIMessage] = []
    if row.prompt:
        stated = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    is_repeated = all(message in opening for message in stated)  # Some data sets repeat the prompt in both sides.
    prompt = opening if is_repeated else [*stated, *opening]
    if not any(message.get("role") == "user" for message in prompt):
        raise ValueError("it has no request: give that as prompt, or as a user's message at the start of both sides")
    system = row.further_fields.get("system")
    if system and prompt[0].get("role") != "system":
        return [{"role": "system", "content": system}, *prompt]
    return prompt


def _require_valid_calls(chosen: Dialogue, builder: DialogueBuilder) -> None:
    """Refuse to teach a call that fits no tool, unless the dialogue shows it failing."""
    for index in chosen.learned_turns:
        is_last = index + 1 == len(chosen.messages)
        if not is_last and _is_failure(chosen.messages[index + 1]):
            continue
        call = chosen.messages[index]["tool_calls"][0]["function"]
        fault = call_fault(call["name"], json.loads(call["arguments"]), builder.schemas)
        if fault:
            raise ValueError(f"chosen has a call that this environment would refuse: {fault}")


def _is_failure(message: OpenAIMessage) -> bool:
    return message["role"] == "tool" and has_failed(ToolResult("", message["content"]))
