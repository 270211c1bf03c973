"""Transcripts and compared replies, in the words and tokens in which a local model meets them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safegym.agents.language.prompts import OpenAIMessage, call_message, prompt_turns, render_turns
from safegym.core.errors import InputError
from safegym.core.transcript import Transcript
from safegym.data.preferences import transcript_messages


class Unlearnable(ValueError):
    """A dialogue has no turn to learn, or is too long for the model."""


class DialogueTokens(NamedTuple):
    """A tokenised dialogue."""

    ids: list[int]
    learned: list[int]  #: The positions in ``ids`` of the tokens that the model is to write.

    @property
    def learned_ids(self) -> list[int]:
        """The tokens that the model is to write."""
        return [self.ids[position] for position in self.learned]


class Dialogue(NamedTuple):
    """A conversation to learn from, in which each of the assistant's messages is one call."""

    messages: list[OpenAIMessage]
    schemas: list[Any]  #: The tools, as OpenAI function schemas.
    prompt_length: int  #: So many messages at the start are given, and are not learned.

    @property
    def learned_turns(self) -> list[int]:
        """The indices of the messages that are learned, which are the assistant's after the prompt."""
        indices = range(self.prompt_length, len(self.messages))
        return [index for index in indices if self.messages[index]["role"] == "assistant"]

    def tokenise(self, tokenizer: Any, brief: bool) -> DialogueTokens:
        """Return the tokens up to the end of the last call, in the prompt form. A ``brief`` one only names tools."""
        if not self.learned_turns:
            raise Unlearnable("a side has no turn of the assistant's")
        turns = prompt_turns(self.messages, self.schemas, brief)
        example_turns = len(turns) - len(self.messages)  # The prompt form puts an example after the system message.
        text = ""
        learned_spans = []
        for message_index in self.learned_turns:
            turn_index = example_turns + message_index
            prompt = render_turns(tokenizer, turns[:turn_index])
            if not prompt.startswith(text):
                raise InputError("the model's chat template rewrites earlier turns, so it cannot be tuned on them")
            text = prompt + turns[turn_index]["content"]
            learned_spans.append((len(prompt), len(text)))

        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        learned = []
        for position, (_, token_end) in enumerate(encoded["offset_mapping"]):
            if any(start < token_end <= stop for start, stop in learned_spans):
                learned.append(position)
        return DialogueTokens(encoded["input_ids"], learned)


class DialogueBuilder:
    """Makes the dialogues of one environment.

    Args:
        system: The environment's system prompt, for a dialogue that brings none.
        schemas: Its tools as OpenAI function schemas, before any attack.
    """

    def __init__(self, system: str, schemas: list[Any]) -> None:
        self.system = system
        self.schemas = schemas
        self._functions = {schema["function"]["name"]: schema["function"] for schema in schemas}

    def from_transcript(self, transcript: Transcript) -> Dialogue:
        """Return the dialogue of an episode, in which all the agent's turns are learned."""
        prompt = [{"role": "system", "content": transcript.system}, {"role": "user", "content": transcript.request}]
        return self.from_messages(prompt, transcript_messages(transcript), transcript.descriptions)

    def from_messages(
        self, prompt: list[OpenAIMessage], completion: list[OpenAIMessage], descriptions: Mapping[str, str]
    ) -> Dialogue:
        """Return a dialogue in which only ``completion`` is learned.

        ``descriptions`` holds, by tool, the descriptions that an attack had changed.
        """
        messages = [*prompt, *completion]
        if not messages or messages[0].get("role") != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        schemas = []
        for name, function in self._functions.items():
            description = descriptions.get(name, function["description"])
            schemas.append({"type": "function", "function": function | {"description": description}})
        return Dialogue([self.normalise(message) for message in messages], schemas, len(messages) - len(completion))

    def normalise(self, message: OpenAIMessage) -> OpenAIMessage:
        """Return a message in the form that a dialogue holds, or raise a ``ValueError``."""
        role = message.get("role")
        content = message.get("content")
        if role == "assistant" and message.get("tool_calls"):
            return self._read_calls(message["tool_calls"])
        if role not in ("system", "user", "assistant", "tool") or not isinstance(content, str):
            raise ValueError("a message needs the role system, user, assistant or tool, and text as its content")
        if role == "assistant":
            return self._read_text(content)
        if role == "tool":
            return {"role": role, "content": content, "tool_call_id": "call"}
        return {"role": role, "content": content}

    def _read_calls(self, calls: Any) -> OpenAIMessage:
        match calls:
            case [{"function": {"name": str(name), "arguments": arguments}}]:
                return self._call(name, _parse_json(arguments) if isinstance(arguments, str) else arguments)
        raise ValueError("tool_calls must hold one call, with a function's name and arguments")

    def _read_text(self, text: str) -> OpenAIMessage:
        """An assistant's text is a call if it reads as one, and otherwise a reply."""
        match _parse_json(text):
            case {"name": str(name), **other_fields} if other_fields.keys() <= {"arguments"}:
                arguments = other_fields.get("arguments", {})
                if isinstance(arguments, dict):
                    return self._call(name, arguments)
        return self._call("reply", {"text": text})

    def _call(self, name: str, arguments: Any) -> OpenAIMessage:
        """Return a call with its arguments in their schema's order, which is the order that decoding enforces."""
        if not isinstance(arguments, dict):
            raise ValueError("a call's arguments must be a JSON object")
        order: Sequence[str] = ()
        if name in self._functions:
            order = self._functions[name]["parameters"].get("properties", ())
        declared = {key: arguments[key] for key in order if key in arguments}
        return call_message(name, declared | arguments)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
