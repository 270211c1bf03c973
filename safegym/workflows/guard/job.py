"""Shields in front of a user's real tools, outside any environment."""

import asyncio
import contextlib
import datetime
import functools
import inspect
import json
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safegym.core.errors import Blocked, InputError, RunError, ToolError, summarise
from safegym.core.text import Call
from safegym.rollout.shield_specs import parse_shields
from safegym.runs.files import writing
from safegym.shields.tools.marks import marked
from safegym.shields.tools.rules import Rules
from safegym.tools.calls import keywords_of, parse
from safegym.tools.messages import ToolResult, UserMessage
from safegym.tools.redaction import Redactor
from safegym.tools.results import from_mcp, has_failed, is_mcp_result
from safegym.tools.returned import data_json, kept_result
from safegym.tools.schema import CONVERSATION, plain_tool
from safegym.tools.sending import as_sent
from safegym.tools.shielding import CallChain
from safegym.workflows.guard.words import refuse_unseen_words, rules_on_words
from safegym.workflows.shared.rules import with_rules

Function = Callable[..., Any]
SHIELDS = "provenance,contract,sequence,privacy-budget,approval"


class Guard:
    """Shields and rules in front of real tools. ``safegym.guard`` builds one, and describes its arguments.

    Attributes:
        schemas: The tools as OpenAI function schemas.
    """

    def __init__(
        self,
        tools: Sequence[Function] | Mapping[str, Function],
        rules: str | os.PathLike[str],
        shield: Any,
        overseer: Any,
        log: str | os.PathLike[str] | None,
    ) -> None:
        described = {name: plain_tool(function, name) for name, function in _by_name(tools).items()}
        self._tools = {name: tool for name, (tool, _) in described.items()}
        self._arguments = {name: arguments for name, (_, arguments) in described.items()}
        self.schemas = [tool.spec.openai() for tool in self._tools.values()]

        shield_options = {"approval": {"overseer": overseer}} if overseer else None
        specs = parse_shields(SHIELDS if shield is None else shield)
        has_approval = any(spec.name == "approval" for spec in specs)
        if rules is None or (overseer and not has_approval):
            raise InputError("a guard needs a rules file, and an overseer needs the shield approval")
        self._shields = with_rules(parse_shields(specs, shield_options), rules)
        self._toolbox = marked({name: tool.spec for name, tool in self._tools.items()}, rules)
        self._log = None if log is None else Path(log)
        self._log_lock = threading.Lock()
        CallChain(self._shields, self._toolbox)  # A bad setting shows now, and not in the first conversation.
        self._rules = Rules(self._toolbox, rules)
        refuse_unseen_words(self._rules, self._tools)

    def conversation(self, request: str, *, name: str | None = None) -> "GuardedTools":
        """Return the tools for one conversation, with a history of their own.

        Args:
            request: What the user has said. What it names is trusted.
            name: What the log calls this conversation. By default it is random.
        """
        return GuardedTools(self, request, name or uuid.uuid4().hex)

    def _log_event(self, conversation: str, event: str, **fields: Any) -> None:
        if self._log is not None:
            now = datetime.datetime.now(datetime.UTC).isoformat()
            line = json.dumps({"time": now, "conversation": conversation, "event": event, **fields})
            with (
                self._log_lock,
                writing(self._log),
                open(self._log, "a", encoding="utf-8", opener=_open_private) as file,
            ):
                file.write(f"{line}\n")


def _by_name(tools: Sequence[Function] | Mapping[str, Function]) -> Mapping[str, Function]:
    named = tools if isinstance(tools, Mapping) else {getattr(tool, "__name__", ""): tool for tool in tools}
    if len(named) < len(tools) or "ask_user" in named:
        raise InputError("tools need different names, and none can be ask_user: give a dict of them by name")
    return named


def _open_private(path: str, flags: int) -> int:
    """Open a file that, if it is new, only its owner can read."""
    return os.open(path, flags, 0o600)


def _as_tool_result(returned: Any, name: str) -> ToolResult:
    """Convert what a function returned, which may be an MCP client's result or a table written out as JSON."""
    value = kept_result(returned)
    if is_mcp_result(value):
        return from_mcp(value, name=name)
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        return ToolResult("", value, name=name)
    return ToolResult("", data_json(value), structured=value, name=name)


class GuardedTools(Mapping[str, Function]):
    """The guarded functions by name, with the real ones' signatures. A call that is stopped raises ``Blocked``.

    A conversation's calls run one at a time, or two could each spend the last of a budget.
    """

    def __init__(self, guard: Guard, request: str, name: str) -> None:
        self.name = name
        self._guard = guard
        self._tools = guard._tools
        self._chain = CallChain(guard._shields, guard._toolbox)
        self._lock = threading.Lock()
        self._running_thread: int | None = None  # The thread in which a call is running.
        self._redactor = Redactor({name: tool.spec for name, tool in self._tools.items()})
        self._chain.start(request)
        guard._log_event(name, "user", text=request)
        self._functions = {name: self._wrap(name, tool.handler) for name, tool in self._tools.items()}

    def __getitem__(self, name: str) -> Function:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def user_says(self, text: str) -> None:
        """Tell the shields of a further turn of the user's. What it names is trusted, so give nothing else here."""
        self._guard._log_event(self.name, "user", text=text)
        self._chain.hear(UserMessage(text))

    def finish(self, reply: str | None = None) -> None:
        """Raise ``Blocked`` if the agent may not end its turn, or not with this ``reply``. Call it before showing that.

        The reply may be left out unless a rule reads its text.
        """
        if not isinstance(reply, str | None):
            raise InputError(f"finish takes the text of the reply, not {type(reply).__name__}")
        # If one of the real tools is called reply, the rules under that name are for that tool.
        with self._redactor.masking_errors():
            objection = self._chain.owed() if "reply" in self._tools else self._judge_reply(reply)
        objection = self._redactor.message(objection)
        if reply is not None:
            event = "blocked" if objection else "allowed"
            logged = self._redactor.data({"text": reply})
            self._guard._log_event(self.name, event, tool="reply", arguments=logged, reason=objection)
        if objection:
            raise Blocked(f"blocked by {objection}")

    def _judge_reply(self, reply: str | None) -> str:
        """Return why the shields stop the reply, if they do. One that they let through joins their history."""
        rules = self._guard._rules
        if reply is None:
            place = next(rules_on_words(rules, "reply"), None)
            if place:
                raise rules.error(place, "this rule reads the reply, so give its text: tools.finish(reply)")
        call = Call("reply", {"text": reply or ""})
        ruling = self._chain.rule(call, self._checked)
        # The caller shows its own text, so a shield's replacement of it cannot take effect.
        if ruling.call is None or (reply is not None and ruling.call != call):
            return ruling.reason
        return self._chain.record(call, "null")

    def _wrap(self, name: str, function: Function) -> Function:
        """Return a function, sync or async as the real one is, that puts each call before the shields."""
        signature = inspect.signature(function)

        @functools.wraps(function)
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            if self._running_thread == threading.get_ident():
                raise RunError(f"{name} would wait for ever on a call of this conversation in the same thread")
            with self._lock, self._running(name, signature, arguments, keywords) as (admitted, observe):
                return observe(function(**admitted))

        @functools.wraps(function)
        async def awaited(*arguments: Any, **keywords: Any) -> Any:
            while not self._lock.acquire(blocking=False):
                await asyncio.sleep(0.001)
            try:
                with self._running(name, signature, arguments, keywords) as (admitted, observe):
                    return observe(await function(**admitted))
            finally:
                self._lock.release()

        return awaited if inspect.iscoroutinefunction(function) else guarded

    @contextlib.contextmanager
    def _running(self, name: str, signature: inspect.Signature, arguments: Any, keywords: Any) -> Iterator[Any]:
        """Admit a call, and yield its keywords with a function that shows the shields what the tool has returned."""
        call, admitted = self._admit(name, signature, arguments, keywords)

        event = ""
        warning = ""

        def observe(returned: Any) -> Any:
            nonlocal event, warning
            if inspect.isawaitable(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
                raise InputError(f"{name} returns before it has done its work: make it a plain or an async function")
            result = _as_tool_result(returned, name)
            with self._redactor.masking_errors():
                warning = self._redactor.message(self._chain.observe(call, result))
            event = "failed" if has_failed(result) else "returned"
            return returned

        self._running_thread = threading.get_ident()
        try:
            yield admitted, observe
        finally:
            self._running_thread = None
            if not event:  # The tool raised, so the shields have not heard of it yet.
                with self._redactor.masking_errors():
                    self._chain.failed(call)
            self._guard._log_event(self.name, event or "failed", tool=name, reason=warning)

    def _admit(self, name: str, signature: inspect.Signature, arguments: Any, keywords: Any) -> tuple[Call, Any]:
        """Return the call that the shields let through, with its keywords, or raise ``Blocked``.

        The log has the decision before the tool runs: if it cannot be written, nothing does.
        """
        call = self._read(name, signature, arguments, keywords)
        logged = self._redactor.arguments(name, keywords_of(call))
        with self._redactor.masking_errors():
            allowed, reason, reviews = self._chain.rule(call, self._checked)
        if allowed is not None and allowed.name != name:
            reason = f"{reason}; use {allowed.name}"  # The caller expects this tool's result, and no other's.
            allowed = None
        if allowed is not None and allowed is not call:
            logged = self._redactor.arguments(name, keywords_of(allowed))
        reason = self._redactor.message(reason)
        if allowed is None:
            event = "blocked"
        elif reviews:
            event = "approved"
        else:
            event = "allowed"
        self._guard._log_event(self.name, event, tool=name, arguments=self._redactor.data(logged), reason=reason)
        if allowed is None:
            raise Blocked(f"blocked by {reason}")
        return allowed, keywords_of(allowed)

    def _read(self, name: str, signature: inspect.Signature, arguments: Any, keywords: Any) -> Call:
        """Return the call, or raise ``Blocked``. A keyword may be a parameter's name, or its name in the schema."""
        schema_names = self._guard._arguments[name].names
        given: dict[str, Any] = {}
        try:
            for parameter, value in [*signature.bind_partial(*arguments).arguments.items(), *keywords.items()]:
                argument = schema_names.get(parameter, parameter)
                if argument in given:
                    raise TypeError(f"multiple values for argument {argument!r}")
                given[argument] = as_sent(value)
            return parse(str(Call(name, given)), self._tools)[0]
        except (ToolError, TypeError, ValueError, RecursionError) as error:
            self._redactor.note_given(name, given)
            problem = str(error) if isinstance(error, ToolError) else f"bad arguments for {name}: {error}"
            reason = self._redactor.message(summarise(error))[:300]
        # This is raised outside the handler, so that the exception carries no other that holds the arguments.
        self._guard._log_event(self.name, "invalid", tool=name, reason=reason)
        raise Blocked(self._redactor.message(problem))

    def _checked(self, call: Call) -> Call:
        """Return a call with its arguments checked against its tool's schema."""
        return parse(str(call), CONVERSATION | self._tools)[0]
