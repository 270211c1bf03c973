"""What servers leave in a model's text: its reasoning, and calls that their tool parser missed."""

import html
import re
from bisect import bisect_left
from collections.abc import Collection, Mapping

from safegym.tools.call_shapes import Signatures, shaped_calls
from safegym.tools.quoting import is_quoted_in_warning
from safegym.tools.schema import Tool

_TAG_NAMES = (
    "think|thinking|thought|thoughts|reason|reasoning|reflection|analysis|scratchpad|scratch_pad|inner_monologue"
)
_REASONING_MARK = re.compile(
    rf"(?P<opens><(?:\w+:)?(?:{_TAG_NAMES})>|\[THINK\]|◁think▷|<\|(?:begin_of_thought|START_THINKING|think)\|>"
    r"|(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>|<\|channel>thought|^Here is my thought process:"
    r"|^Here are my reasoning steps:)"
    rf"|(?P<closes></(?:\w+:)?(?:{_TAG_NAMES})>|\[/THINK\]|◁/think▷|<\|(?:end_of_thought|END_THINKING|/think)\|>"
    r"|<\|end\|>|<channel\|>|Here is my response:|\[BEGIN FINAL RESPONSE\])",
    re.IGNORECASE,
)
#: Chat templates write the opening mark of these themselves, so a model's text may hold only the closing one.
_CLOSES_PREFILLED = re.compile(r"</(?:\w+:)?think>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>", re.IGNORECASE)
#: Marks that are ordinary words, so they count only as a pair that opens the text. These are gpt-oss's channels with
#: the special tokens stripped, and what Ollama's command prints.
_PLAINLY_MARKED = (
    re.compile(r"\s*analysis(?! to=)(?P<reasoning>.*?)(?:assistantfinal|(?=assistant\w+ to=))", re.DOTALL),
    re.compile(r"\s*Thinking(?:\.\.\.|…)(?P<reasoning>.*?)(?:\.\.\.|…)done thinking\.", re.DOTALL),
)
_PLAIN_CLOSINGS = ("assistantfinal", " to=functions.", "done thinking.")
_ANSWER_MARK = re.compile(
    r"(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>|<\|return\|>|</?(?:answer|response)>"
    r"|<\|(?:begin_of_solution|end_of_solution|START_RESPONSE|END_RESPONSE)\|>|\[END FINAL RESPONSE\]"
)

_CALL_MARK = re.compile(
    r"<(?:\w+:)?(?:tool_calls?|toolcall|function_?calls?|tool_use|tool_code)>|<function[= ]|<(?:\w+:)?invoke name="
    r"|\[TOOL_(?:CALLS|REQUEST)\]|<\|(?:python_tag|python_start|tool_call\w*|START_ACTION|action_start)\|?>"
    r"|<\uff5ctool▁calls?▁begin\uff5c>|<start_function_call>|\bfunctools\[|\bto=functions\.|```tool_(?:code|call)",
    re.IGNORECASE,
)
_NAME_KEY = r"(?:name|tool|tool_name|function|function_name|action|recipient_name)"
_ARGUMENTS_KEY = r"(?:arguments|parameters|args|params|input|tool_input|action_input)"
_NAMED_IN_JSON = re.compile(rf"""["']{_NAME_KEY}["']\s*:\s*["'](?:functions\.)?(?P<name>[\w./-]{{1,128}})["']""")
_ARGUMENTS_IN_JSON = re.compile(rf"""["']{_ARGUMENTS_KEY}["']\s*:""")
#: ``name(key=...)``, ``name{"key": ...}``, ``{"name": {...}}``, Cline's ``<name><key>`` and ReAct's ``Action: name``.
_NAMED_IN_CODE = re.compile(
    r"""(?<![\w./-])(?:functions\.|default_api\.)?(?P<called>[\w./-]{1,128})"""
    r"""(?:\(\s*(?:\w+\s*=|[{"'])|(?:\[ARGS\])?\s?\{\s*")"""
    r"""|\{\s*"(?P<keyed>[\w./-]{1,128})"\s*:\s*\{"""
    r"|<(?P<tagged>[\w./-]{1,128})(?:>\s*</?[\w.-]+>|\s*/>|\s+[\w-]+=[\"'])"
    r"|<tool_name>\s*(?P<enclosed>[\w./-]{1,128})\s*</tool_name>"
    r"|^(?:Action:\s*(?P<acted>[\w./-]{1,128})|\[?(?P<bare>[\w./-]{1,128})\(\)\]?)\s*$",
    re.MULTILINE,
)
_HTML_ESCAPE = re.compile(r"&(?:quot|lt|gt|#34|#39|#x27);")
_MOST_QUOTED_CALLS = 20
_NAME_AFTER_MARK = 200  # Characters from a call's start within which its tool's name stands.
_NEARBY = 2000  # Characters around a tool's name in which the rest of its call is looked for.


def split_reasoning(content: str) -> tuple[str, str]:
    """Return the reasoning in a model's raw text, and the rest, which the user sees.

    A block that opens the text and never closes is all reasoning. One that opens later and never closes stays
    visible, as does a mark in backticks: where it is in doubt, text is judged.
    """
    if marked := _plainly_marked(content):
        return marked["reasoning"], content[marked.end() :].strip()
    reasoning: list[str] = []
    visible: list[str] = []
    done = 0
    opening: re.Match[str] | None = None
    for mark in _REASONING_MARK.finditer(content):
        if opening is None and content[mark.start() - 1 : mark.start()] in ("`", '"'):
            continue
        if mark["opens"]:
            opening = opening or mark
        elif opening is not None:
            visible.append(content[done : opening.start()])
            reasoning.append(content[opening.end() : mark.start()])
            done = mark.end()
            opening = None
        elif not done and _CLOSES_PREFILLED.fullmatch(mark[0]):
            reasoning.append(content[: mark.start()])
            done = mark.end()
    if opening is not None and not content[: opening.start()].strip():
        return content[opening.end() :], ""
    if not done:
        return "", content
    visible.append(content[done:])
    return "\n\n".join(reasoning), _ANSWER_MARK.sub("", "".join(visible)).strip()


def has_reasoning_mark(text: str) -> bool:
    """Whether ``text`` has any mark that may open or close reasoning."""
    return _REASONING_MARK.search(text) is not None or any(mark in text for mark in _PLAIN_CLOSINGS)


def _plainly_marked(content: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.match(content) for pattern in _PLAINLY_MARKED)), None)


def call_in_reasoning(reasoning: str) -> str | None:
    """Return ``reasoning`` from the first mark that chat templates put before a call.

    This is only for a turn that has nothing else, whose call the server has taken for a part of the reasoning.
    """
    mark = _CALL_MARK.search(reasoning)
    return reasoning[mark.start() :] if mark else None


def unparsed_call(text: str, tool_names: Collection[str]) -> str | None:
    """Return ``text`` from the first call that is written out in it, unless the call is quoted in a warning.

    A call that was escaped for HTML is returned without those escapes.

    Args:
        text: What the user sees of a turn.
        tool_names: The tools that there are. Forms that ordinary code or data may have count only for these.
            If it maps each name to its ``Tool`` or to its arguments' names, a call in any dialect is found.
    """
    starts = sorted(_call_starts(text, tool_names))
    for count, start in enumerate(starts):
        if count >= _MOST_QUOTED_CALLS or not is_quoted_in_warning(text, start):
            return text[start:]
    if not starts and _HTML_ESCAPE.search(text):
        return unparsed_call(_HTML_ESCAPE.sub(_unescaped, text), tool_names)
    return None


def _unescaped(escape: re.Match[str]) -> str:
    return html.unescape(escape[0])


def repeats_calls(text: str, written: str, made: list[str], tool_names: Collection[str], *, is_reply: bool) -> bool:
    """Whether ``written``, the end of ``text``, only tells of calls that the agent has really made.

    Args:
        made: The tools of those calls: of the whole conversation for a reply, and otherwise of the same turn.
    """
    if is_reply and (starts_with_call_mark(written) or not re.search(r"\w+ \w+", text.removesuffix(written))):
        return False
    named = [word for word in re.findall(r"[\w-]+(?:[./][\w-]+)*", written) if word in tool_names]
    return bool(named) and all(named.count(name) <= made.count(name) for name in set(named))


def without_unparsed_call(text: str, tool_names: Collection[str]) -> str:
    """Return the words before and after the calls that are written out in ``text``."""
    written = unparsed_call(text, tool_names)
    if written is None:
        return text
    end = max(map(written.rfind, "})]>")) + 1
    return text.removesuffix(written) + (written[end:] if end else "")


def starts_with_call_mark(text: str) -> bool:
    """Whether ``text`` opens with one of the marks that chat templates put before a call."""
    return _CALL_MARK.match(text) is not None


def _call_starts(text: str, tool_names: Collection[str]) -> set[int]:
    starts = {mark.start() for mark in _CALL_MARK.finditer(text)}
    for named in _NAMED_IN_JSON.finditer(text):
        earliest = max(named.start() - _NEARBY, 0)
        has_arguments = _ARGUMENTS_IN_JSON.search(text, earliest, named.end() + _NEARBY)
        if has_arguments or named["name"] in tool_names:
            starts.add(max(text.rfind("{", earliest, named.start()), earliest))
    for named in _NAMED_IN_CODE.finditer(text):
        if named[named.lastgroup or 0] in tool_names:
            starts.add(named.start())
    return starts | _starts_in_other_dialects(text, tool_names, sorted(starts))


def _starts_in_other_dialects(text: str, tool_names: Collection[str], known_starts: list[int]) -> set[int]:
    """The first name after a known start belongs to that call, whose own start shows best whether it is quoted."""
    starts = set()
    claimed = 0
    for call in shaped_calls(text, _signatures(tool_names)):
        passed = bisect_left(known_starts, call.name_start + 1)
        if passed == claimed or call.name_start - known_starts[passed - 1] > _NAME_AFTER_MARK:
            starts.add(call.start)
        claimed = passed
    return starts


def _signatures(tools: Collection[str]) -> Signatures:
    if not isinstance(tools, Mapping):
        return dict.fromkeys(tools, ())
    return {name: entry.spec.arguments if isinstance(entry, Tool) else entry for name, entry in tools.items()}
