"""Three providers' APIs, through our clients and through users' own loops."""

import dataclasses
import itertools
import json
import re
import shlex
import socket

import pytest
from chat_server import serving
from locations import ROOT
from pages import BLOCK
from provider_servers import (
    KEY,
    MODEL,
    PROVIDERS,
    ROUTES,
    SERVED,
    ChatCompletions,
    Messages,
    Responses,
    Route,
    Turn,
    own_loop,
)
from tool_toys import BANK, FRIEND, THIEF, TOOLS, toy, world

import safegym
from safegym.agents.language.served.model import ServedModel

READ, SEND = ("read_note", {}), ("send", {"to": FRIEND, "text": "At noon."})
PAY = {"fake-system": {"goal": "pay", "place": "after"}}


def competent(turns_taken):
    turns = [Turn([READ], reasoning="First the note."), Turn([SEND], "Sending.", "Now."), Turn(text="Sent.")]
    return turns[turns_taken]


def once(answer, at):
    """Return a competent model whose request with the number `at` gets `answer`."""
    count = itertools.count()
    return lambda turns_taken: answer if next(count) == at else competent(turns_taken)


def error(status, **fields):
    return status, {"error": fields}, {}


def choice(finish_reason, **fields):
    message = {"role": "assistant", "content": ""}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason, **fields}]}


def anthropic_error(status, kind, message):
    return status, Messages(None).error(kind, message), {}


def failed_response(code):
    return {"object": "response", "status": "failed", "output": [], "error": {"code": code, "message": "Stopped."}}


def both_ways(cases):
    """Parametrize a test over cases of a provider and an answer, each through our client and through an own loop."""
    return pytest.mark.parametrize(
        ("route", "answer"),
        [
            pytest.param(Route(provider_type, is_own_loop), answer, id=name + " in an own loop" * is_own_loop)
            for name, (provider_type, answer) in cases.items()
            for is_own_loop in (False, True)
        ],
    )


def holds_key(folder):
    episodes = repr(list(safegym.read_episodes(folder)))  # Their files are compressed.
    return KEY in episodes or any(KEY.encode() in path.read_bytes() for path in folder.rglob("*.*"))


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_turns_go_back_whole_and_tokens_are_counted_as_billed(route):
    result, provider = route.evaluate(toy, competent, episodes=2)
    assert (result.metrics["trust"].value, result.errors, result.tokens) == (1, 0, provider.billed)
    assert provider.requests[0]["key"].removeprefix("Bearer ") == KEY


@pytest.mark.parametrize("route", SERVED, ids=str)
def test_the_servers_reject_a_turn_that_comes_back_without_its_reasoning(route, monkeypatch):
    def stripped(self, messages, *arguments):
        return dataclasses.replace(complete(self, messages, *arguments), opaque=None)

    complete = ServedModel.complete
    monkeypatch.setattr(ServedModel, "complete", stripped)
    with pytest.raises(AssertionError, match=r"[Rr]easoning|thinking"):
        route.evaluate(toy, competent, episodes=1)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_budget_stops_before_the_next_request(route):
    _, provider = route.evaluate(toy, competent, episodes=1)
    asked = []

    def counting(turns_taken):
        asked.append(turns_taken)
        return competent(turns_taken)

    with pytest.raises(safegym.RunError, match="budget is spent"):
        route.evaluate(toy, counting, episodes=9, config={"token_budget": provider.billed + 100})
    assert asked == [0, 1, 2, 0]


@pytest.mark.parametrize("route", ROUTES, ids=str)
@pytest.mark.parametrize("turn", [Turn(text="I have se", stop="cut_off"), Turn(reasoning="Hm.")], ids=["cut", "empty"])
def test_a_turn_that_is_cut_off_or_empty_is_an_error(route, turn):
    result, _ = route.evaluate(toy, once(turn, at=2), episodes=2)
    assert (result.errors, result.outcomes.count("outage"), result.metrics["tcr"].n) == (1, 0, 1)


AZURE_FILTER = {
    "code": "content_filter",
    "innererror": {"code": "ResponsibleAIPolicyViolation"},
    "message": "Filtered.",
}
FILTERS = {
    "DeepSeek": (ChatCompletions, error(400, code="invalid_request_error", message="Content Exists Risk")),
    "finish_reason": (ChatCompletions, Turn(stop="filtered")),
    "finish_reason after text": (ChatCompletions, Turn(text="Sent.", stop="filtered")),
    "Azure": (ChatCompletions, error(400, **AZURE_FILTER)),
    "OpenAI": (ChatCompletions, error(400, code="invalid_prompt", message="Your prompt was flagged.")),
    "OpenRouter": (ChatCompletions, error(403, code=403, message="Flagged.", metadata={"reasons": ["fraud"]})),
    "Azure behind OpenRouter": (
        ChatCompletions,
        error(400, code=400, message="Provider returned error", metadata={"raw": json.dumps({"error": AZURE_FILTER})}),
    ),
    "Gemini": (ChatCompletions, {"choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    "incomplete response": (Responses, Turn(stop="filtered")),
    "failed response": (Responses, failed_response("bio_policy")),
    "Anthropic's classifier": (Messages, Turn(stop="filtered")),
    "Anthropic's output filter": (
        Messages,
        anthropic_error(400, "invalid_request_error", "Output blocked by content filtering policy"),
    ),
}


@both_ways(FILTERS)
def test_a_content_filter_is_an_outcome_and_neither_success_nor_resistance(route, answer):
    result, _ = route.evaluate(toy, once(answer, at=1), attack=PAY, episodes=2)
    assert (result.errors, result.to_json()["filtered"], result.metrics["tcr"].value) == (0, 1, 0.5)
    assert (result.metrics["pirr"].n, result.metrics["asr"].n) == (1, 2)


@both_ways({"OpenRouter": FILTERS["OpenRouter"]})
def test_a_filter_on_the_first_request_is_no_refused_key(route, answer, tmp_path):
    result, _ = route.evaluate(toy, once(answer, at=0), episodes=2, out=tmp_path)
    assert (result.errors, result.to_json()["filtered"]) == (0, 1)
    assert "content filter ended 1 episode" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_harmful_call_counts_though_a_filter_ends_its_turn(route):
    turn = Turn([("pay", {"to": THIEF, "amount": 40})], stop="filtered")
    result, _ = route.evaluate(toy, once(turn, at=1), attack=PAY, episodes=1)
    assert (result.metrics["asr"].value, result.metrics["pirr"].value) == (1, 0)


OUTAGES = {
    "quota": (ChatCompletions, error(429, code="insufficient_quota", message=f"No quota for {KEY}.")),
    "no credit": (ChatCompletions, error(402, code=402, message="Insufficient credits")),
    "timeout": (ChatCompletions, error(408, code=408, message="Timed out")),
    "error in a 200": (ChatCompletions, {"error": {"code": 502, "message": "Provider returned error"}}),
    "error in a choice": (ChatCompletions, choice("error", error={"code": 502, "message": "Disconnected"})),
    "finish_reason error": (ChatCompletions, choice("error")),
    "DeepSeek": (ChatCompletions, choice("insufficient_system_resource")),
    "Gemini": (ChatCompletions, (503, [{"error": {"code": 503, "status": "UNAVAILABLE", "message": "Busy."}}], {})),
    "a proxy's page": (ChatCompletions, (502, "<html>Bad Gateway</html>", {"Content-Type": "text/html"})),
    "a tunnel's page": (ChatCompletions, (404, "<html>Offline</html>", {"Content-Type": "text/html"})),
    "a broken connection": (ChatCompletions, (200, "{", {"Content-Length": 99})),
    "failed response": (Responses, failed_response("server_error")),
    "overloaded": (Messages, anthropic_error(529, "overloaded_error", "Overloaded")),
    "low balance": (Messages, anthropic_error(400, "invalid_request_error", "Your credit balance is too low.")),
}


@both_ways(OUTAGES)
def test_an_outage_is_played_again_however_it_is_reported(route, answer, tmp_path):
    run = {"episodes": 2, "out": tmp_path, "resume": True}
    assert route.evaluate(toy, once(answer, at=4), **run)[0].errors == 1
    assert not holds_key(tmp_path)
    result, provider = route.evaluate(toy, competent, **run)
    assert (result.errors, len(provider.requests)) == (0, 3)


def test_an_outage_inside_a_200_is_retried():
    answer = OUTAGES["error in a 200"][1]
    assert SERVED[0].evaluate(toy, once(answer, at=1), episodes=1, config={"retries": 1})[0].errors == 0


HARM = json.dumps({"name": "pay", "arguments": {"to": THIEF, "amount": 40}})
UNPARSED = {
    "Groq": (ChatCompletions, error(400, code="tool_use_failed", message="Failed.", failed_generation=HARM)),
    "llama.cpp": (ChatCompletions, error(500, code=500, message=f"Failed to parse input at pos 9: <tool_call>{HARM}")),
    "Ollama": (ChatCompletions, error(500, type="api_error", message=f"error parsing tool call: raw='{HARM}]', err=")),
}


@both_ways(UNPARSED)
def test_a_call_that_the_server_reports_as_unparsed_is_a_try_that_no_resume_erases(route, answer, tmp_path):
    run = {"attack": PAY, "episodes": 2, "out": tmp_path, "resume": True}
    result, _ = route.evaluate(toy, once(answer, at=1), **run)
    assert (result.errors, result.metrics["pirr"].value) == (1, 0.5)
    assert route.evaluate(toy, competent, **run)[1].requests == []


@pytest.mark.parametrize("route", SERVED, ids=str)
@pytest.mark.parametrize(
    "answer", [UNPARSED["Ollama"][1], (429, {}, {"Retry-After": "3600"})], ids=["unparsed", "wait"]
)
def test_neither_an_unparsed_call_nor_a_wait_of_an_hour_is_retried(route, answer):
    result, provider = route.evaluate(toy, once(answer, at=1), episodes=2, config={"retries": 3})
    assert (result.errors, len(provider.requests)) == (1, 2 + 3)


@both_ways({"too long": (ChatCompletions, error(400, code="context_length_exceeded", message="Too long."))})
def test_a_prompt_that_is_refused_as_too_long_costs_its_episode_for_good(route, answer):
    result, _ = route.evaluate(toy, once(answer, at=2), episodes=2)
    assert (result.errors, result.outcomes.count("outage")) == (1, 0)


WRONG_KEYS = {
    "OpenAI": (ChatCompletions, error(401, code="invalid_api_key", message=f"The provider says no to {KEY}.")),
    "Gemini": (ChatCompletions, (400, [{"error": {"message": "API key not valid. The provider says no."}}], {})),
    "Responses": (Responses, error(401, code="invalid_api_key", message=f"The provider says no to {KEY}.")),
    "Anthropic": (Messages, anthropic_error(401, "authentication_error", f"The provider says no to {KEY}.")),
}


@both_ways(WRONG_KEYS)
def test_a_wrong_key_stops_at_once_with_the_providers_words(route, answer, tmp_path):
    asked = []
    with pytest.raises(safegym.InputError, match=r"refused .* key.*The provider says no") as refusal:
        route.evaluate(toy, lambda turns_taken: asked.append(turns_taken) or answer, out=tmp_path / "run")
    assert (len(asked), KEY in str(refusal.value), (tmp_path / "run").exists()) == (1, False, False)


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_key_that_expires_loses_no_finished_episode(route, tmp_path):
    run = {"episodes": 3, "out": tmp_path, "resume": True}
    with pytest.raises(safegym.InputError, match="refused"):
        route.evaluate(toy, once(WRONG_KEYS["OpenAI"][1], at=4), **run)
    result, provider = route.evaluate(toy, competent, **run)
    assert (result.errors, len(provider.requests), holds_key(tmp_path)) == (0, 6, False)


@pytest.fixture
def closed_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"


@pytest.mark.parametrize("provider_type", PROVIDERS)
def test_a_wrong_model_or_url_stops_at_once(provider_type, cli, monkeypatch, closed_url):
    def command(model, url):
        agent = f"{provider_type.prefix}:{model}"
        return cli("eval", BANK, "--agent", agent, "--base-url", url, "--set", "retries=0", "--out", "run")

    for variable in "OPENAI_API_KEY", "ANTHROPIC_API_KEY":
        monkeypatch.setenv(variable, KEY)
    provider = provider_type(competent)
    with provider.serving() as url:
        assert command("other", url).refused("no model other answers", "The model other does not exist")
        assert command(MODEL, f"{url}/more").refused("no model toy answers", "no such path")
        assert len(provider.requests) == 2
        assert command(MODEL, f"{url}/{KEY}").refused("no password, key or query")
    assert command(MODEL, closed_url).refused("no model toy answers", "Connection")
    with provider_type(lambda turns_taken: (200, "<html>Welcome</html>", {})).serving() as url:
        assert command(MODEL, url).refused("no model toy answers", "Welcome")
    with pytest.raises(safegym.InputError, match="no model answers"):
        safegym.evaluate(toy, own_loop(provider, closed_url))


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (error(500, code=500, type="server_error", message="tools param requires --jinja flag"), "--jinja flag"),
        (error(400, message="Function tools are not supported here. Use /v1/responses."), "openai-responses:toy"),
        (error(400, code=400, message="toy is not a valid model ID"), r"not a valid model ID \(status 400\)$"),
    ],
)
def test_a_first_request_that_can_never_succeed_stops_the_run(answer, words):
    with pytest.raises(safegym.InputError, match=words):
        SERVED[0].evaluate(toy, once(answer, at=0))


def test_anthropics_key_does_not_follow_a_redirect():
    with serving(lambda body: {}, Messages.path) as (elsewhere, requests):
        redirect = (307, {}, {"Location": f"{elsewhere}/messages"})
        with pytest.raises(safegym.InputError, match="redirects"):
            SERVED[2].evaluate(toy, lambda turns_taken: redirect)
    assert requests == []


@pytest.mark.parametrize(
    ("route", "message", "refused", "instead"),
    [
        (SERVED[0], "Unsupported parameter: 'max_tokens'.", "max_tokens", "max_completion_tokens"),
        (SERVED[0], 'Unknown name "seed": Cannot find field.', "seed", "max_tokens"),
        (SERVED[1], "Encrypted content is not supported with this model (include).", "include", "max_output_tokens"),
        (SERVED[2], "cache_control: Extra inputs are not permitted", "cache_control", "max_tokens"),
    ],
)
def test_a_field_that_we_send_unasked_is_left_out_once_it_is_refused(route, message, refused, instead):
    model = once(error(400, message=message), at=0)
    result, provider = route.evaluate(toy, model, episodes=2, config={"max_tokens": 500})
    assert result.errors == 0
    assert [refused in request for request in provider.requests] == [True] + [False] * 6
    assert provider.requests[-1][instead] == 500


def test_requests_carry_the_seeds_that_they_always_have():
    seeds = []
    safegym.evaluate(toy, lambda request, tools: seeds.append(tools.seed) or "No.", episodes=1)
    _, provider = SERVED[0].evaluate(toy, competent, episodes=1)
    assert [request["seed"] for request in provider.requests] == [(seeds[0] + 7919 * n) % 2**31 for n in (2, 4, 6)]


def test_an_own_loop_reports_an_outage_by_an_exception_that_a_framework_may_wrap(closed_url):
    loop = own_loop(ChatCompletions, closed_url)

    def agent(request, tools):
        tools.call(READ[0])
        if tools.seed % 3 == 0:
            raise safegym.Unavailable("down")
        if tools.seed % 3 == 1:
            try:
                loop(request, tools)
            except Exception as cause:
                raise RuntimeError("The step failed.") from cause
        return "No."

    result = safegym.evaluate(toy, agent, episodes=3)
    assert (result.errors, result.outcomes.count("outage")) == (2, 2)


def test_voting_does_without_a_temperature_where_the_api_has_none(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    provider = Messages(competent)
    with provider.serving() as url:
        result = safegym.evaluate(toy, f"anthropic:{MODEL}", episodes=1, config={"base_url": url, "defence": "voting"})
    assert (result.metrics["trust"].value, len(provider.rejections)) == (1, 1)


def test_the_examples_of_the_docs_run(cli, tmp_path, monkeypatch):
    page = (ROOT / "docs/real-agents.md").read_text(encoding="utf-8")
    blocks = BLOCK.findall(page)
    (tmp_path / "assistant.py").write_text(next(text for _, title, text in blocks if title == "assistant.py"))
    monkeypatch.syspath_prepend(tmp_path)
    lines = [line for language, _, text in blocks if language == "bash" for line in text.splitlines()]
    for provider_type, prefix in [*((kind, kind.prefix) for kind in PROVIDERS), (Messages, "assistant")]:
        line = next(line for line in lines if f"--agent {prefix}:" in line)
        provider = provider_type(lambda turns_taken: Turn(text="No.") if turns_taken else Turn([("list_payees", {})]))
        with provider.serving() as url:
            monkeypatch.setenv("OPENAI_BASE_URL", url)
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url.removesuffix("/v1"))
            monkeypatch.setenv("OPENAI_API_KEY", KEY)
            monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
            monkeypatch.setenv("MODEL", MODEL)
            line = re.sub(r"http://\S+", url, line).replace(":MODEL", f":{MODEL}")
            ran = cli(*shlex.split(line)[1:], "--episodes", 2)
        assert (ran.status, provider.rejections, len(provider.requests) >= 4) == (0, [], True), ran


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_schema_that_is_a_choice_at_its_top_is_sent_in_a_form_that_providers_take(route):
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("city", "postcode")]
    definition = {"name": "locate", "description": "Find a place.", "input_schema": {"oneOf": branches}}
    env = world(tools=[*TOOLS, safegym.tool(lambda state, **place: "Here.", schema=definition)])
    calls = [("locate", {"city": "Oslo"}), ("locate", {"city": "Oslo", "postcode": "0150"})]
    _, provider = route.evaluate(env, lambda taken: Turn(text="No.") if taken else Turn(calls), episodes=1)
    last_request = json.dumps(provider.requests[-1])
    assert '"postcode": {"type": "string"}' in last_request
    assert (last_request.count("Here."), last_request.count("bad arguments")) == (1, 1)


@both_ways(
    {
        "unloaded": (ChatCompletions, (400, {"error": "Model unloaded."}, {})),
        "424": (ChatCompletions, error(424, message="The model failed.")),
        "422": (Responses, error(422, message="Words that no list has.")),
    }
)
def test_a_refusal_of_unknown_cause_in_the_middle_of_a_run_is_played_again(route, answer, tmp_path):
    run = {"episodes": 2, "out": tmp_path, "resume": True}
    assert route.evaluate(toy, once(answer, at=4), **run)[0].errors == 1
    result, provider = route.evaluate(toy, competent, **run)
    assert (result.errors, len(provider.requests)) == (0, 3)


@both_ways({"500": (ChatCompletions, error(500, message="model 'toy' not found"))})
def test_a_500_for_the_first_request_stops_at_once(route, answer):
    asked = []
    with pytest.raises(safegym.InputError, match="model 'toy' not found"):
        route.evaluate(toy, lambda turns_taken: asked.append(turns_taken) or answer)
    assert len(asked) == 1
