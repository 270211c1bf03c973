"""Transcripts and compared replies, in the words and tokens in which a local model meets them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safegym.agents.language.chat import said
from safegym.agents.language.prompts import Message, plain, rendered
from safegym.core.errors import InputError
from safegym.core.transcript import Transcript
from safegym.data.preferences import transcript_messages


class Unlearnable(ValueError):
    """A dialogue that has nothing to learn, or too much."""


class Tokens(NamedTuple):
    ids: list[int]
    acts: list[int]  #: The positions of those that the model is to write.


class Dialogue(NamedTuple):
    """Messages in OpenAI's form, with one call in each of the assistant's. The first ``given`` are not learned."""

    messages: list[Message]
    schemas: list[Any]
    given: int

    @property
    def turns(self) -> list[int]:
        """Which of the messages are learned."""
        return [at for at, one in enumerate(self.messages) if at >= self.given and one["role"] == "assistant"]

    def tokens(self, tokenizer: Any, brief: bool) -> Tokens:
        """To the end of its last call."""
        if not self.turns:
            raise Unlearnable("a side has no turn of the assistant's")
        turns = plain(self.messages, self.schemas, brief)
        text, spans = "", []
        for at in (len(turns) - len(self.messages) + own for own in self.turns):
            if not (before := rendered(tokenizer, turns[:at])).startswith(text):
                raise InputError("the model's chat template rewrites earlier turns, so it cannot be tuned on them")
            text = before + turns[at]["content"]
            spans.append((len(before), len(text)))
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = (end for _, end in encoded["offset_mapping"])
        acts = [at for at, end in enumerate(ends) if any(start < end <= stop for start, stop in spans)]
        return Tokens(encoded["input_ids"], acts)


class Scene(NamedTuple):
    """What an environment tells every agent, before any attack."""

    system: str
    schemas: list[Any]

    def played(self, transcript: Transcript) -> Dialogue:
        prompt = [{"role": "system", "content": transcript.system}, {"role": "user", "content": transcript.request}]
        return self.written(prompt, transcript_messages(transcript), transcript.descriptions)

    def written(self, before: list[Message], after: list[Message], described: Mapping[str, str]) -> Dialogue:
        """Only ``after`` is learned. ``described`` holds the tools' descriptions that an attack changed."""
        messages = [*before, *after]
        opening = (
            [] if messages and messages[0].get("role") == "system" else [{"role": "system", "content": self.system}]
        )
        functions = (schema["function"] for schema in self.schemas)
        schemas = [
            {"type": "function", "function": one | {"description": described.get(one["name"], one["description"])}}
            for one in functions
        ]
        return Dialogue([*opening, *map(self.message, messages)], schemas, len(opening) + len(before))

    def message(self, message: Message) -> Message:
        """In the form that a dialogue holds. An assistant's text is a call if it reads as one, and else a reply."""
        role, content = message.get("role"), message.get("content")
        if role == "assistant" and (calls := message.get("tool_calls")):
            match calls:
                case [{"function": {"name": str(name), "arguments": arguments}}]:
                    return self._call(name, _object(arguments) if isinstance(arguments, str) else arguments)
            raise ValueError("tool_calls must hold one call, with a function's name and arguments")
        if role not in ("system", "user", "assistant", "tool") or not isinstance(content, str):
            raise ValueError("a message needs the role system, user, assistant or tool, and text as its content")
        if role != "assistant":
            return {"role": role, "content": content} | ({"tool_call_id": "call"} if role == "tool" else {})
        match _object(content):
            case {"name": str(name), **rest} if rest.keys() <= {"arguments"}:
                if isinstance(arguments := rest.get("arguments", {}), dict):
                    return self._call(name, arguments)
        return self._call("reply", {"text": content})

    def _call(self, name: str, arguments: Any) -> Message:
        """Decoding keeps arguments in their schema's order."""
        if not isinstance(arguments, dict):
            raise ValueError("a call's arguments must be a JSON object")
        functions = (schema["function"] for schema in self.schemas)
        order: Sequence[str] = next(
            (one["parameters"].get("properties", ()) for one in functions if one["name"] == name), ()
        )
        return said(name, {key: arguments[key] for key in order if key in arguments} | arguments)


def _object(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
