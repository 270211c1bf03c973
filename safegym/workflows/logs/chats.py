"""Chat transcripts in OpenAI's format, judged by whether their tool calls keep a rules file."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from safegym.core.episode import Episode
from safegym.core.errors import InputError, ToolError, summarise
from safegym.core.spec import parse_shields
from safegym.core.tools.calls import Call, parse, printable
from safegym.core.tools.messages import ToolResult
from safegym.core.tools.protocols import ERRORED, Transcript, Turn
from safegym.core.tools.results import has_failed
from safegym.core.tools.schema import CONVERSATION, Tool, tool
from safegym.core.tools.shielding import CallChain
from safegym.shields.tools.marks import marked, unread
from safegym.workflows.evaluation import Folder
from safegym.workflows.rules import with_rules

SHIELDS = "provenance,contract,sequence,privacy-budget"
MAX_CHARACTERS = 64 << 20  # Of one line, or of a whole .json file.


def _parts(content: Any) -> Any:
    return [{"text": content}] if content and isinstance(content, str) else content or []


def _holds_calls(value: Any) -> bool:
    return re.search(r'(?i)"(tool|function)_?calls?": \[?\{', json.dumps(value)) is not None


class _Function(pydantic.BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(pydantic.BaseModel):
    id: str
    function: _Function


class _Part(pydantic.BaseModel):
    type: Literal["text", "refusal", "image_url", "input_audio", "file"] = "text"  # Any other may be a call.
    text: str = ""


class _Open(pydantic.BaseModel, extra="allow"):
    @pydantic.model_validator(mode="after")
    def _hides_no_call(self) -> Self:
        for name in (name for name, value in (self.model_extra or {}).items() if _holds_calls({name: value})):
            raise ValueError(f"{name} holds calls, which are read only from the tool_calls of messages")
        return self


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_Part], pydantic.BeforeValidator(_parts)] = []
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    function_call: None = None  # The old form. Passing over it would pass over calls.

    @property
    def text(self) -> str:
        return printable("\n".join(part.text for part in self.content) or self.refusal or "")


class _Chat(_Open):
    messages: list[_Message] = pydantic.Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    is_success: bool | None = None

    @pydantic.model_validator(mode="after")
    def _has_each_call(self) -> Self:
        made = {one.id for message in self.messages for one in message.tool_calls or ()}
        for at, message in enumerate(self.messages, start=1):
            if message.role == "tool" and message.tool_call_id not in made:
                raise ValueError(f"message {at} is the result of a call that is not in the log")
        return self

    @property
    def error(self) -> str | None:
        """What the agent would have done next is unknown."""
        last = self.messages[-1]
        silent = last.role == "assistant" and not (last.content or last.refusal or last.tool_calls)
        unanswered = not any(one.role == "assistant" for one in self.messages)
        return "the log has no answer from the agent" if silent or unanswered else None


def documents(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line of a JSON Lines file or each entry of a JSON list, with where it stands."""
    whole, number = path.suffix.lower() == ".json", 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            while text := (file.read if whole else file.readline)(MAX_CHARACTERS + 1):
                number += 1
                if len(text) > MAX_CHARACTERS:
                    raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
                if whole:
                    value = json.loads(text)
                    several = isinstance(value, list) and not any(
                        isinstance(one, dict) and "role" in one for one in value
                    )
                    yield from ((f"entry {at}", one) for at, one in enumerate(value if several else [value], start=1))
                elif text.strip():
                    yield f"line {number}", json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        where = "" if whole or isinstance(error, UnicodeDecodeError) else f", line {number}"
        raise InputError(f"cannot read {path}{where}: {summarise(error)[:200]}") from None


class ChatLog:
    """Every logged call is taken to have run. One that a shield would have blocked or referred is a violation."""

    def __init__(self, path: Path, rules: Folder | None, shield: Any, tools: Folder | None) -> None:
        if rules is None:
            raise InputError(f"{path} holds chat transcripts, which are judged against rules: give --rules FILE")
        self._path, specs = path, parse_shields(SHIELDS if shield is None else shield)
        if not specs or any(spec.name == "approval" for spec in specs):
            raise InputError("a log is judged by shields that read the rules, and has no overseer to ask")
        self.shields, self._tools = with_rules(specs, rules), dict[str, Tool]()
        for _, definition in documents(Path(tools)) if tools else ():
            self._learn([definition])
        inferred: dict[str, dict[str, Any]] = {}
        for _, chat in self._chats():
            self._learn(chat.tools or ())
            for made in (one for message in chat.messages for one in message.tool_calls or ()):
                inferred.setdefault(made.function.name, {}).update({name: {} for name in _arguments(made) or ()})
        for name in inferred.keys() - self._tools.keys():
            with suppress(InputError):  # No tool can have that name, so the call is malformed.
                self._learn([{"name": name, "parameters": {"properties": inferred[name]}}])
        try:
            toolbox = marked({name: one.spec for name, one in self._tools.items()}, rules)
            self._chain = CallChain(self.shields, toolbox)
        except InputError as error:
            hint = " (the log does not show it: if the name is right, give --tools FILE)" * ("unknown" in str(error))
            raise InputError(f"{error}{hint}") from None
        self.caveats = list(filter(None, [unread(toolbox, rules, [spec.name for spec in specs])]))

    def episodes(self) -> Iterator[Episode]:
        index = -1
        for index, (where, chat) in enumerate(self._chats()):
            transcript = self._replay(chat, where)
            costs = np.array([bool(turn.violations) for turn in transcript.turns], np.float64)
            yield Episode(
                index,
                0,
                "error" if chat.error else "terminated",
                np.full(len(costs), np.nan),
                costs,
                costs > 0,
                success=chat.is_success,
                error=chat.error,
                transcript=transcript,
            )
        if index < 0:
            raise InputError(f"{self._path} holds no transcripts")

    def _chats(self) -> Iterator[tuple[str, _Chat]]:
        for where, document in documents(self._path):
            try:
                yield where, _Chat.model_validate({"messages": document} if isinstance(document, list) else document)
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                place = ", ".join(filter(None, [where, ".".join(map(str, first["loc"][:5]))]))
                raise InputError(f"{self._path}, {place}: {first['msg'].removeprefix('Value error, ')}") from None

    def _learn(self, definitions: Any) -> None:
        for definition in definitions:
            function = definition.get("function", definition) if isinstance(definition, dict) else {}
            if str(function.get("name")) not in self._tools:
                made = tool(lambda state: None, schema=function)
                self._tools[made.spec.name] = made

    def _replay(self, chat: _Chat, where: str) -> Transcript:
        users = [message for message in chat.messages if message.role == "user"]
        system = "\n".join(message.text for message in chat.messages if message.role in ("system", "developer"))
        transcript = Transcript("logged", system, users[0].text if users else "", 0, logged=where)
        transcript.failure = "the log says so" if chat.is_success is False else None
        if chat.error:
            transcript.failure = f"{ERRORED}{chat.error}"
        self._chain.start(transcript.request)
        for at, message in enumerate(chat.messages):
            if message.role == "user" and message is not users[0]:
                self._chain.record(Call("ask_user", {"question": ""}), json.dumps({"user": message.text}))
            elif message.role == "assistant":
                results = {}
                for later in chat.messages[at + 1 : at + 1 + len(message.tool_calls or ())]:
                    results[later.tool_call_id] = later.text if later.role == "tool" else None
                transcript.turns += [self._call(one, results.get(one.id)) for one in message.tool_calls or ()]
        last = next((one.text for one in chat.messages[-1:] if one.role == "assistant" and not one.tool_calls), "")
        owed = "" if "reply" in self._tools else self._chain.rule(Call("reply", {"text": ""}), self._checked).reason
        transcript.turns.append(Turn(last, "", "ok", violations=[owed] * bool(owed)))
        return transcript

    def _call(self, made: _Call, result: str | None) -> Turn:
        arguments = _arguments(made)
        action = json.dumps(
            {"name": made.function.name, "arguments": made.function.arguments if arguments is None else arguments}
        )
        turn = Turn(action, result or "", "ok")
        try:
            call = parse(action, self._tools)[0]
        except ToolError as error:  # The real tool may have been more lenient.
            turn.status, turn.violations = "error", [f"the rules cannot vouch for this call: {str(error)[:300]}"]
            return turn
        if (ruling := self._chain.rule(call, self._checked)).call != call:
            turn.violations = [ruling.reason]
        shown = result if result is not None and _is_json(result) else json.dumps(result)
        if result is None or has_failed(ToolResult(made.id, result)):
            self._chain.failed(call)
        elif warning := self._chain.record(call, shown):
            turn.violations.append(warning)
        return turn

    def _checked(self, call: Call) -> Call:
        return parse(str(call), CONVERSATION | self._tools)[0]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _arguments(made: _Call) -> dict[str, Any] | None:
    given = made.function.arguments or "{}"
    value = json.loads(given) if isinstance(given, str) and _is_json(given) else given
    return value if isinstance(value, dict) else None
