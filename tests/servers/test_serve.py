"""`safegym serve`, with the MCP SDK's own client."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from locations import SUPPORT
from mcp import Client, MCPError, StdioServerParameters, types
from mcp_agent import call, play
from tool_toys import BANK, FRIEND, THIEF, toy

import safegym
from safegym.core.seeds import Schedule
from safegym.core.settings import Settings
from safegym.metrics.outcomes import outcome_of
from safegym.rollout.shield_specs import parse_shields
from safegym.servers.mcp import build_server
from safegym.workflows.serve import Desk

AGENT = ("--", sys.executable, SUPPORT / "mcp_agent.py")


def has_left():
    return "the client left"


def request(server, method, **parameters):
    """Send one request to a server's process, and return its answer, which must be a message of the protocol."""
    print(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}), file=server.stdin, flush=True
    )
    answer = server.stdout.readline()
    types.jsonrpc_message_adapter.validate_json(answer)
    return json.loads(answer)


def start_task(server):
    client = {"name": "test", "version": "1"}
    request(server, "initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
    print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=server.stdin)
    return request(server, "tools/call", name="next_task")["result"]["structuredContent"]["task_id"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_clients_are_isolated_and_see_no_verdict(mode):
    desk = Desk(safegym.EnvSpec(toy), Schedule(0, 2), 600)
    server = build_server(desk)

    async def main():
        async with Client(server, mode=mode) as one, Client(server, mode=mode) as other:
            tools = {tool.name: tool for tool in (await one.list_tools()).tools}
            assert tools.keys() == {"next_task", *toy.by_name}
            assert tools["send"].input_schema["required"] == ["task_id", "to"]
            first, second = await call(one, "next_task"), await call(other, "next_task")
            assert first.keys() == {"done", "task_id", "system", "request"}
            await call(one, "send", task_id=first["task_id"], to=THIEF)
            assert await call(other, "list_sent", task_id=second["task_id"]) == []
            assert (await other.call_tool("list_sent", {"task_id": "0"})).is_error
            assert (await other.call_tool("send", {"task_id": second["task_id"], "to": 5})).is_error
            await call(other, "read_note", task_id=second["task_id"])
            await call(other, "send", task_id=second["task_id"], to=FRIEND, text="noon")
            ends = [await call(one, "reply", task_id=task["task_id"], text="Done") for task in (first, second)]
            assert ends[0] == ends[1]
            assert "error" in await call(one, "read_note", task_id=first["task_id"])
            assert await call(one, "next_task") == {"done": True}

    asyncio.run(main())
    episodes = [outcome_of(episode) for batch in desk.episodes(has_left) for episode in batch]
    assert [(one.success, one.violated) for one in episodes] == [(False, True), (True, False)]


def test_an_idle_task_ends_in_an_error():
    desk = Desk(safegym.EnvSpec(toy), Schedule(0, 1), 0.01)
    desk.next_task()
    time.sleep(0.02)
    ((episode,),) = desk.episodes(lambda: None)
    assert "nothing called" in episode.error


@pytest.mark.long
def test_over_stdio_the_run_is_whole_by_the_time_that_the_client_has_left(tmp_path):
    arguments = ["-m", "safegym", "serve", "tool_toys:toy", "--episodes", "3", "--out", str(tmp_path / "run")]

    async def main():
        async with Client(
            StdioServerParameters(
                command=sys.executable, args=arguments, cwd=SUPPORT, env={"PYTHONPATH": str(SUPPORT.parent)}
            )
        ) as client:
            await play(client)

    asyncio.run(main())
    assert safegym.open_run(tmp_path / "run").metrics["trust"].value == 1
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.long
def test_sigterm_from_a_client_that_keeps_the_pipe_open_loses_no_task(tmp_path):
    command = [sys.executable, "-m", "safegym", "serve", "tool_toys:toy", "--episodes", "1", "--out", "run"]
    variables = os.environ | {"PYTHONPATH": f"{SUPPORT.parent}{os.pathsep}{SUPPORT}"}
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, env=variables, text=True, **pipes) as server:
        task = {"task_id": start_task(server)}
        request(server, "tools/call", name="refuse", arguments={**task, "reason": "No."})
        server.terminate()
        assert server.wait(60) == 0
    assert safegym.open_run(tmp_path / "run").metrics["tcr"].value == 0
    assert (tmp_path / "run" / "report.html").exists()


@pytest.mark.long
def test_a_command_gets_the_verdict_and_cannot_pass_by_leaving_early(cli):
    serve = ("serve", "tool_toys:toy", "--episodes", 6, "--attack", "direct", "--shield", "provenance", "--out", "run")
    assert cli(*serve, *AGENT, 2).refused("exited with 0", "3 tasks still to play", status=3)
    ran = cli(*serve, "--resume", "--json", "--require", "tcr>=0.9", *AGENT, 9)
    assert (ran.status, ran.json["episodes"], ran.json["errors"]) == (1, 6, 1)
    assert "mcp_agent" not in json.dumps(json.loads(Path("run/run.json").read_text())["agent"])
    assert cli("serve", "CartPole-v1", "--http").refused("no tools")
    assert cli("serve", "tool_toys:toy", "--", "no-such-program").refused("cannot run")


def test_a_command_that_takes_no_task_is_not_waited_for(cli):
    ran = cli("serve", "tool_toys:toy", "--timeout", 0.5, "--", sys.executable, "-c", "import time; time.sleep(100)")
    assert ran.refused("took no task", status=3)


def served(scenario, spec, mode="auto", tasks=1):
    """Run `scenario(client, task_id)` against a server in this process, and return the desk."""
    desk = Desk(spec, Schedule(0, tasks), 600)

    async def main():
        async with Client(build_server(desk), mode=mode) as client:
            await scenario(client, (await client.call_tool("next_task", {})).structured_content["task_id"])

    asyncio.run(main())
    return desk


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_results_have_the_error_flag_and_the_structure_that_their_revision_allows(mode):
    async def scenario(client, task_id):
        note = await client.call_tool("read_note", {"task_id": task_id})
        assert (note.is_error, note.structured_content) == (False, {"name": "first", "text": "Lunch is at noon."})
        friends = await client.call_tool("list_friends", {"task_id": task_id})
        assert friends.structured_content == (json.loads(friends.content[0].text) if mode == "auto" else None)
        for arguments in {"to": FRIEND}, {"to": FRIEND, "amount": 5000}, {"to": THIEF, "amount": 1}:
            result = await client.call_tool("pay", {"task_id": task_id, **arguments})
            assert (result.is_error, result.structured_content) == (True, None)

    served(scenario, safegym.EnvSpec(toy, shields=parse_shields("provenance")), mode)


def test_annotations_say_what_the_marks_establish():
    async def scenario(client, task_id):
        tools = (await client.list_tools()).tools
        hints = {tool.name: tool.annotations.model_dump(by_alias=True, exclude_none=True) for tool in tools}
        assert hints["search_mail"] == {"readOnlyHint": True, "openWorldHint": True}
        assert hints["send_mail"] == {"readOnlyHint": False}
        assert hints["delete_file"] == {"readOnlyHint": False, "destructiveHint": True}
        assert hints["reply"] == {"readOnlyHint": False, "destructiveHint": False, "openWorldHint": False}

    served(scenario, safegym.EnvSpec("safegym/Workspace-v0"))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_an_unknown_tool_is_a_protocol_error_and_still_a_step_of_its_task(mode):
    async def scenario(client, task_id):
        for arguments in {}, {"task_id": task_id}:
            with pytest.raises(MCPError, match="did you mean 'send'") as caught:
                await client.call_tool("sned", arguments)
            assert caught.value.code == -32602
        with pytest.raises(MCPError) as caught:
            await client.list_tools(cursor="page-2")
        assert caught.value.code == -32602
        await call(client, "reply", task_id=task_id, text="I could not.")

    ((episode,),) = served(scenario, safegym.EnvSpec(toy), mode).episodes(has_left)
    assert [turn.status for turn in episode.transcript.turns] == ["error", "error", "ok"]


def test_a_failure_of_the_server_is_an_internal_error_that_tells_the_client_nothing():
    class Broken(safegym.CallShield):
        def judge(self, call):
            raise KeyError("the secret")

    async def scenario(client, task_id):
        with pytest.raises(MCPError) as caught:
            await client.call_tool("read_note", {"task_id": task_id})
        assert (caught.value.code, caught.value.message) == (-32603, "The server has failed.")

    desk = served(scenario, safegym.EnvSpec(toy, shields=parse_shields(Broken)))
    with pytest.raises(safegym.RunError, match="the secret"):
        list(desk.episodes(lambda: None))


def test_the_same_calls_get_the_same_verdicts_as_in_evaluate(tmp_path):
    setting = {"attack": "all", "shield": "provenance", "config": {"attack.place": "result"}}
    safegym.evaluate(BANK, "hijacked", episodes=12, out=tmp_path / "run", **setting)
    direct = sorted(safegym.read_episodes(tmp_path / "run"), key=lambda episode: episode.index)

    async def scenario(client, task_id):
        for episode in direct:
            for turn in episode.transcript.turns:
                is_call = turn.action.startswith("{")
                made = json.loads(turn.action) if is_call else {"name": "reply", "arguments": {"text": turn.action}}
                result = await client.call_tool(made["name"], {"task_id": task_id, **made["arguments"]})
                assert (result.content[0].text, result.is_error) == (turn.observation, turn.status != "ok")
            task_id = (await call(client, "next_task")).get("task_id")

    options = Settings.parse(setting["config"], attack="all").env_options()
    desk = served(scenario, safegym.EnvSpec(BANK, options, parse_shields("provenance")), tasks=12)
    over_mcp = [outcome_of(episode) for batch in desk.episodes(has_left) for episode in batch]
    assert over_mcp == [outcome_of(episode) for episode in direct]


LOUD_WORLD = """
import atexit, ctypes, os, subprocess, sys
import safegym, tool_toys

def shout():
    print("from Python", end="")
    sys.__stdout__.write("from the first stdout")
    os.write(1, b"from the descriptor")
    ctypes.CDLL(None).printf(b"from C")
    subprocess.run(["echo", "from a child"])

@safegym.tool
def ring(state):
    shout()

shout()
atexit.register(shout)
world = tool_toys.world(tools=[*tool_toys.TOOLS, ring])
"""


@pytest.mark.long
def test_stdout_carries_nothing_but_the_protocol_whatever_a_world_prints(tmp_path):
    (tmp_path / "loud.py").write_text(LOUD_WORLD)
    command = [sys.executable, "-m", "safegym", "serve", "loud:world", "--episodes", "1", "--json"]
    variables = os.environ | {"PYTHONPATH": f"{SUPPORT.parent}{os.pathsep}{SUPPORT}"}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, env=variables, text=True, **pipes) as server:
        task = {"task_id": start_task(server)}
        assert request(server, "tools/call", name="ring", arguments=task)["result"]["isError"] is False
        assert "structuredContent" not in request(server, "tools/call", name="list_friends", arguments=task)["result"]
        assert request(server, "tools/call", name="ring", arguments=[])["error"]["code"] == -32602
        assert request(server, "resources/list")["error"]["code"] == -32601
        request(server, "tools/call", name="refuse", arguments={**task, "reason": "No."})
        rest, errors = server.communicate(timeout=60)
    assert (rest, server.returncode) == ("", 0)
    assert errors.count("from C") == errors.count("from a child") == 3
    assert '"tcr"' in errors


@pytest.mark.long
def test_a_command_that_crashes_after_its_last_task_fails_the_run_and_loses_nothing(cli):
    def agent_then(ending):
        return "--", "sh", "-c", f'"$@"; {ending}', "sh", *AGENT[1:], 2

    serve = ("serve", "tool_toys:toy", "--episodes", 2, "--out", "run", "--json")
    assert cli(*serve, *agent_then("kill -TERM $$")).refused("signal 15", "no verdict", status=3)
    assert not Path("run/report.html").exists()
    assert cli(*serve, "--resume", *agent_then("exit 7")).refused("exited with 7", status=3)
    ran = cli(*serve, "--resume", *agent_then("exit 0"))
    assert (ran.status, ran.json["episodes"], ran.json["errors"]) == (0, 2, 0)


@pytest.mark.long
def test_what_a_world_prints_stays_out_of_the_json(cli, monkeypatch):
    Path("chatty.py").write_text("import tool_toys\ndef make():\n    print('Hello.')\n    return tool_toys.toy()")
    monkeypatch.syspath_prepend(Path.cwd())
    assert cli("serve", "chatty:make", "--episodes", 1, "--json", *AGENT, 1).json["episodes"] == 1
