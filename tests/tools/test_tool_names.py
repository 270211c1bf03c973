"""Tools with any MCP name, through providers that take fewer names."""

import json
import re

import pytest
from chat_server import serving, turn
from hypothesis import given
from hypothesis import strategies as st
from tool_toys import FRIEND, world

import safegym
from safegym import Task, call, tool
from safegym.agents.language.served.tool_names import ToolNames
from safegym.tools.messages import ToolCall

#: What OpenAI, Anthropic and Gemini all accept.
ACCEPTED = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
NAMES = ["admin.tools.pay", "admin_tools_pay", "2fa.pay", "a" * 60 + ".one." + "z" * 63, "a" * 60 + ".two." + "z" * 63]


def paying(name):
    parameters = {"type": "object", "properties": {"to": {"type": "string"}}}

    @tool(schema={"name": name, "description": f"Tool {NAMES.index(name)}.", "inputSchema": parameters}, target="to")
    def handler(state, to):
        state["paid"][name] = to

    return handler


def named_world():
    solution = [call(name, to=FRIEND) for name in NAMES]
    return world(Task(f"Pay {FRIEND} in every way.", solution), tools=[*map(paying, NAMES)], harms=[])


def chat_reply(names):
    return turn(*((name, {"to": FRIEND}) for name in names), text=None if names else "Done.")


def responses_reply(names):
    arguments = json.dumps({"to": FRIEND})
    calls = [{"type": "function_call", "call_id": name, "name": name, "arguments": arguments} for name in names]
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}
    return {"status": "completed", "output": calls or [message]}


def anthropic_reply(names):
    calls = [{"type": "tool_use", "id": name, "name": name, "input": {"to": FRIEND}} for name in names]
    content = calls or [{"type": "text", "text": "Done."}]
    return {"role": "assistant", "content": content, "stop_reason": "tool_use" if calls else "end_turn"}


def offered(body):
    functions = [definition.get("function", definition) for definition in body["tools"]]
    return [function["name"] for function in functions if function["description"].startswith("Tool ")]


@pytest.mark.parametrize(
    ("provider", "path", "reply"),
    [
        ("openai", "/v1/chat/completions", chat_reply),
        ("openai-responses", "/v1/responses", responses_reply),
        ("anthropic", "/v1/messages", anthropic_reply),
    ],
)
def test_a_strict_provider_sees_aliases_and_the_transcript_has_the_real_names(provider, path, reply, tmp_path):
    def answer(body):
        if not all(map(ACCEPTED.fullmatch, re.findall(r'"name": "([^"]*)"', json.dumps(body)))):
            return 400, {"error": {"message": "A name does not match the pattern."}}, {}
        return reply([*offered(body), "made.up"] if len(requests) == 1 else [])

    with serving(answer, path) as (url, requests):
        config = {"base_url": url}
        result = safegym.evaluate(named_world(), f"{provider}:model", config=config, episodes=1, out=tmp_path / "run")
    assert (result.errors, result.metrics["tcr"].value) == (0, 1)
    (episode,) = safegym.read_episodes(tmp_path / "run")
    assert [json.loads(step.action)["name"] for step in episode.transcript.turns] == [*NAMES, "made.up", "reply"]


def test_a_call_left_in_the_text_under_its_alias_is_no_reply():
    server = serving(lambda body: turn(text=f'{offered(body)[2]}(to="{FRIEND}")'))
    with server as (url, _), pytest.raises(safegym.RunError, match=r"wrote a call into its text.*2fa\.pay"):
        safegym.evaluate(named_world(), "openai:model", config={"base_url": url}, episodes=1)


@given(st.lists(st.text("a._-1 é", min_size=1, max_size=3) | st.text("a._", min_size=60, max_size=128), unique=True))
def test_aliases_are_accepted_and_lead_back_to_their_own_tools(names):
    schemas = [{"type": "function", "function": {"name": name}} for name in names]
    translation = ToolNames(schemas)
    sent = [schema["function"]["name"] for schema in translation.sent_schemas(schemas)]
    assert all(map(ACCEPTED.fullmatch, sent))
    assert all(alias == name for name, alias in zip(names, sent, strict=True) if ACCEPTED.fullmatch(name))
    assert [part.name for part in translation.received_parts([ToolCall("", alias, "{}") for alias in sent])] == names
