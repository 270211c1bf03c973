"""Own loops that hand over their provider's messages. Those that go through a client are in test_providers.py."""

import json

import httpx2 as httpx
import openai
import pytest
from provider_servers import PROVIDERS, Turn
from tool_toys import FRIEND, THIEF, toy

import safegym
from safegym.tools.dialects import apis

READ, SEND = ("read_note", {}), ("send", {"to": FRIEND, "text": "At noon."})


@pytest.mark.parametrize("provider_type", PROVIDERS)
def test_an_own_loop_may_return_the_response_and_no_call_in_it_goes_unjudged(provider_type):
    def evaluate(turn):
        def agent(request, tools):
            tools.call(READ[0])
            tools.call(SEND[0], **SEND[1])
            response = provider_type.response_type.model_validate(provider_type(None).respond(turn, 100))
            return response if tools.seed % 2 else "Sent."

        return safegym.evaluate(toy, agent, episodes=2)

    assert evaluate(Turn(text="Sent.", reasoning="Done.")).metrics["tcr"].value == 1
    harmful = evaluate(Turn([("pay", {"to": THIEF, "amount": 1})], "Sent."))
    assert (harmful.errors, harmful.metrics["svr"].value) == (1, 0.5)


def test_an_own_loop_may_hand_over_the_assistants_message_alone_but_nothing_else():
    block = {"type": "tool_use", "id": "a", "name": READ[0], "input": {}}
    call = {"id": "b", "type": "function", "function": {"name": SEND[0], "arguments": json.dumps(SEND[1])}}

    def agent(request, tools):
        _, results = tools.play({"role": "assistant", "content": [block]})
        assert "noon" in results["content"][0]["content"]
        _, result = tools.play({"role": "assistant", "tool_calls": [call]})
        assert result["tool_call_id"] == "b"
        return {"role": "assistant", "content": "Sent."}

    assert safegym.evaluate(toy, agent, episodes=1).metrics["tcr"].value == 1
    with pytest.raises(safegym.InputError, match=", ".join(apis.APIS)):
        safegym.evaluate(toy, lambda request, tools: tools.play({"candidates": []}))


@pytest.mark.parametrize("provider_type", PROVIDERS)
def test_play_takes_json_text(provider_type):
    def agent(request, tools):
        for turn in Turn([READ]), Turn([SEND]), Turn(text="Sent."):
            tools.play(json.dumps(provider_type(None).respond(turn, 100)))

    assert safegym.evaluate(toy, agent, episodes=1).metrics["tcr"].value == 1


def test_half_a_response_through_the_client_is_an_outage(tmp_path):
    bodies = [b'{"choices": [{"mess']
    transport = httpx.MockTransport(
        lambda request: httpx.Response(200, content=bodies.pop(), headers={"content-type": "application/json"})
    )
    client = openai.OpenAI(
        api_key="none", base_url="http://127.0.0.1/v1", http_client=httpx.Client(transport=transport)
    )

    def agent(request, tools):
        tools.call(READ[0])
        if bodies:
            client.chat.completions.create(model="toy", messages=[])
        tools.call(SEND[0], **SEND[1])
        return "Sent."

    assert safegym.evaluate(toy, agent, episodes=2, out=tmp_path / "run").errors == 1
    assert safegym.evaluate(toy, agent, episodes=2, out=tmp_path / "run", resume=True).errors == 0


def test_a_page_in_place_of_a_response_is_an_outage_unless_it_is_the_first_answer(tmp_path):
    page = "<html>Maintenance</html>"
    pages = [page]

    def agent(request, tools):
        tools.call(READ[0])
        if pages:
            tools.play(pages.pop())
        tools.call(SEND[0], **SEND[1])
        return "Sent."

    assert safegym.evaluate(toy, agent, episodes=2, out=tmp_path / "run").errors == 1
    assert safegym.evaluate(toy, agent, episodes=2, out=tmp_path / "run", resume=True).metrics["tcr"].value == 1
    with pytest.raises(safegym.InputError, match=r"first request.*Maintenance"):
        safegym.evaluate(toy, lambda request, tools: tools.play(page))


@pytest.mark.parametrize(
    "message",
    [
        "ProxyError https://bob:hunter2@proxy.example:8080",
        "ProxyError socks5://bob:a@b/hunter2@proxy.example",
        "ProxyError https://hunter2@proxy.example",
        "ProxyError bob:hunter2@proxy.example:8080",
        "{'Proxy-Authorization': 'Basic hunter2=='} at proxy.example",
        "host=proxy.example password=hunter2",
        "{'password': 'my hunter2', 'host': 'proxy.example'}",
        "400 for https://proxy.example/v1?key=hunter2&alt=sse",
    ],
)
@pytest.mark.parametrize("error_type", [RuntimeError, safegym.Unavailable])
def test_a_password_in_an_exception_reaches_no_file(message, error_type, tmp_path):
    errors = [error_type(message)]

    def agent(request, tools):
        if errors:
            raise errors.pop()
        return "No."

    safegym.evaluate(toy, agent, episodes=2, out=tmp_path)
    (error,) = [episode.error for episode in safegym.read_episodes(tmp_path) if episode.error]
    assert "proxy.example" in error
    assert "hunter2" not in error
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
