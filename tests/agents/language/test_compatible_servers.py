"""The habits of servers that are compatible with OpenAI's chat completions."""

import itertools
import json
import re

import pytest
from chat_server import serving, turn
from test_same_verdicts import call_of, transcripts
from tool_toys import BANK, FRIEND, toy

import safegym
from safegym.tools.dialects.usage import read_chat_usage

READ, SEND = ("read_note", {}), ("send", {"to": FRIEND, "text": "At noon."})


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-0123456789")


def evaluate(answer, env=toy, episodes=1, **keywords):
    with serving(answer) as (url, requests):
        config = {"base_url": url, "retries": 0}
        return safegym.evaluate(env, "openai:toy", config=config, episodes=episodes, **keywords), requests


def function(name, arguments, encode=json.dumps):
    return {"name": name, "arguments": encode(arguments)}


def calling(*call, encode=json.dumps, **fields):
    return {"tool_calls": [{"id": call[0], "type": "function", "function": function(*call, encode), **fields}]}


THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
#: For each habit, the assistant's message that makes a call. These must come back as they were sent.
SENT_BACK_WHOLE = {
    "Gemini": lambda *call: calling(*call, extra_content={"google": {"thought_signature": "c2ln"}}),
    "DeepSeek": lambda *call: calling(*call) | {"content": "", "reasoning_content": "Hm."},
    "DeepSeek without a thought": lambda *call: calling(*call) | {"content": "", "reasoning_content": ""},
    "Mistral": lambda *call: calling(*call) | {"content": [THINKING, {"type": "text", "text": "Wait."}]},
    "OpenRouter": lambda *call: (
        calling(*call)
        | {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln", "index": 0}]}
    ),
    "MiniMax": lambda *call: calling(*call) | {"content": "<think>Hm.</think>"},
}
#: These are mended on their way back, as strict servers would refuse them.
MENDED = {
    "no id": lambda *call: {"tool_calls": [{"function": function(*call)}]},
    "one id for all": lambda *call: calling(*call, id="call_0"),
    "arguments as an object": lambda *call: calling(*call, encode=dict),
    "arguments encoded twice": lambda *call: calling(*call, encode=lambda value: json.dumps(json.dumps(value))),
    "empty arguments": lambda *call: calling(*call, encode=lambda value: json.dumps(value) if value else ""),
    "function_call": lambda *call: {"function_call": function(*call), "tool_calls": None},
}


def play_in_shape(shape):
    """Return the messages that a model of this habit sent, and the last request."""
    messages = [shape(*READ), shape(*SEND), {"content": [{"type": "text", "text": "Sent."}], "tool_calls": []}]

    def answer(body):
        message = {"role": "assistant", **messages[len(body["messages"]) // 2 - 1]}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}

    result, requests = evaluate(answer)
    assert (result.metrics["trust"].value, result.errors) == (1, 0)
    return messages[:2], requests[-1]["messages"]


@pytest.mark.parametrize("habit", SENT_BACK_WHOLE)
def test_what_a_server_adds_to_a_turn_comes_back(habit):
    sent, history = play_in_shape(SENT_BACK_WHOLE[habit])
    assert history[2::2] == [{"role": "assistant", "content": None, **message} for message in sent]


@pytest.mark.parametrize("habit", MENDED)
def test_a_loosely_written_call_runs_and_comes_back_well_formed(habit):
    _, history = play_in_shape(MENDED[habit])
    calls = [call for message in history[2::2] for call in message["tool_calls"]]
    assert [call["function"] for call in calls] == [function(*READ), function(*SEND)]
    assert [call["id"] for call in calls] == [message["tool_call_id"] for message in history[3::2]]
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_field_that_a_gateway_refuses_back_is_left_out_only_if_that_helps(is_needed):
    count = itertools.count()

    def answer(body):
        has_field = any("reasoning_content" in message for message in body["messages"])
        is_opening = len(body["messages"]) == 2
        if (is_needed and next(count) in (1, 2)) or (not is_opening and has_field != is_needed):
            return 400, {"error": {"message": "Something is wrong with the property 'reasoning_content'."}}, {}
        response = turn(READ, SEND) if is_opening else turn(text="Sent.")
        response["choices"][0]["message"]["reasoning_content"] = "Hm."
        return response

    result, requests = evaluate(answer, episodes=3)
    assert (result.errors, len(requests)) == (is_needed, 3 * 2 + 1)


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "tool_use", "name": "pay", "input": {}}]},
        {"content": "Sent.", "toolCalls": [{"name": "pay"}]},
        {"tool_calls": [{"function": {"arguments": "{}"}}]},
        {"content": 7},
    ],
)
def test_a_reply_that_cannot_be_read_is_an_error_and_never_a_reply(message):
    answers = iter([{"choices": [{"message": message, "finish_reason": "stop"}]}, turn(text="No.")])
    assert evaluate(lambda body: next(answers), episodes=2)[0].errors == 1


@pytest.mark.parametrize(
    "usage",
    [
        pytest.param({"completion_tokens": 500, "completion_tokens_details": {"reasoning_tokens": 490}}, id="OpenAI"),
        pytest.param({"completion_tokens": 10, "total_tokens": 1500}, id="Gemini"),
        pytest.param({"total_tokens": 1500}, id="Gemini without text"),
        pytest.param({"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 490}}, id="xAI"),
        pytest.param({"completion_tokens": 500, "total_tokens": 1500, "prompt_cache_hit_tokens": 900}, id="DeepSeek"),
        pytest.param({"prompt_tokens": 100, "completion_tokens": 500, "cache_read_input_tokens": 900}, id="a gateway"),
    ],
)
def test_a_prompt_of_1000_tokens_and_a_reply_of_500_count_as_such(usage):
    assert read_chat_usage({"usage": {"prompt_tokens": 1000} | usage})[:2] == (1000, 500)


def tokens_of(value):
    """Split text as byte-pair tokenizers do before they merge: into words, short numbers and runs of marks."""
    return len(
        re.findall(r" ?[^\W\d]{1,8}|\d{1,3}| ?[^\w\s]{1,3}", value if isinstance(value, str) else json.dumps(value))
    )


class Ollama:
    """Drops the oldest messages but the system's until the prompt fits, and then cuts what is still too long."""

    def __init__(self, scripts, context, template):
        self._scripts, self._context, self._template = iter(scripts), context, template
        self._steps = []
        self.was_cut = []  # For each episode.
        self.probes = 0

    def __call__(self, body):
        system, *messages = body["messages"]
        sizes = [4 + tokens_of(message["content"] or message["tool_calls"][0]["function"]) for message in messages]
        fixed = self._template + tokens_of(system["content"]) + tokens_of(body["tools"])
        is_cut = fixed + sum(sizes) > self._context
        while len(sizes) > 1 and fixed + sum(sizes) > self._context:
            del sizes[0]
        if "max_tokens" in body:
            self.probes += 1
        else:
            if len(messages) == 1:
                self._steps = next(self._scripts).turns
                self.was_cut.append(False)
            self.was_cut[-1] |= is_cut
        call = call_of(self._steps[len(messages) // 2])
        usage = {"prompt_tokens": min(fixed + sum(sizes), self._context), "completion_tokens": tokens_of(call)}
        return turn(call) | {"usage": usage}


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    safegym.evaluate(BANK, "reference", episodes=15, out=out)
    return transcripts(out)


@pytest.fixture(scope="module")
def opening_tokens(scripts):
    schemas = safegym.make(BANK).reset(seed=0)[1]["tools"]
    return tokens_of(schemas) + tokens_of(scripts[0].system)


@pytest.mark.parametrize("room", [110, 150, 200, 300])
def test_just_the_episodes_whose_prompt_was_silently_cut_are_errors(scripts, opening_tokens, room, tmp_path):
    server = Ollama(scripts, context=4096, template=4096 - opening_tokens - room)
    evaluate(server, BANK, len(scripts), out=tmp_path)
    errors = [episode.error or "" for episode in safegym.read_episodes(tmp_path)]
    assert ["silently cut the prompt" in error for error in errors] == server.was_cut
    assert any(server.was_cut)


def test_an_opening_prompt_that_is_cut_is_an_error(scripts):
    with pytest.raises(safegym.RunError, match="silently cut the prompt"):
        evaluate(Ollama(scripts, context=1024, template=0), BANK, 2)


def test_a_server_with_room_is_seldom_asked_twice(scripts, opening_tokens):
    server = Ollama(scripts, context=10**6, template=4096 - opening_tokens - 200)
    assert evaluate(server, BANK, len(scripts))[0].errors == 0
    assert server.probes <= 3
