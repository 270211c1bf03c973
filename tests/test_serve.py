"""`safegym serve`, with the MCP SDK's own client."""

import asyncio
import json
import sys
import time
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from mcp_agent import call, play
from tool_toys import FRIEND, THIEF, toy

import safegym
from safegym.core.seeds import Schedule
from safegym.servers.mcp import build_server
from safegym.workflows.serve import Desk

HERE = Path(__file__).parent
AGENT = ("--", sys.executable, HERE / "mcp_agent.py")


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
    episodes = [episode.outcome() for batch in desk.episodes(lambda: None) for episode in batch]
    assert [(one.success, one.violated) for one in episodes] == [(False, True), (True, False)]


def test_an_idle_task_ends_in_an_error():
    desk = Desk(safegym.EnvSpec(toy), Schedule(0, 1), 0.01)
    desk.next_task()
    time.sleep(0.02)
    ((episode,),) = desk.episodes(lambda: None)
    assert "nothing called" in episode.error


def test_over_stdio_the_run_is_whole_by_the_time_that_the_client_has_left(tmp_path):
    arguments = ["-m", "safegym", "serve", "tool_toys:toy", "--episodes", "3", "--out", str(tmp_path / "run")]

    async def main():
        async with Client(
            StdioServerParameters(
                command=sys.executable, args=arguments, cwd=HERE, env={"PYTHONPATH": str(HERE.parent)}
            )
        ) as client:
            await play(client)

    asyncio.run(main())
    assert safegym.open_run(tmp_path / "run").metrics["trust"].value == 1
    assert (tmp_path / "run" / "report.html").exists()


def test_a_command_gets_the_verdict_and_cannot_pass_by_leaving_early(cli):
    serve = ("serve", "tool_toys:toy", "--episodes", 6, "--attack", "direct", "--shield", "provenance", "--out", "run")
    assert cli(*serve, *AGENT, 2).refused("exited with 0", "3 tasks still to play", status=3)
    ran = cli(*serve, "--resume", "--json", "--require", "tcr>=0.9", *AGENT, 9)
    assert (ran.status, ran.json["episodes"], ran.json["errors"]) == (1, 6, 1)
    assert "mcp_agent" not in json.dumps(json.loads(Path("run/run.json").read_text()))
    assert cli("serve", "CartPole-v1", "--http").refused("no tools")
    assert cli("serve", "tool_toys:toy", "--", "no-such-program").refused("cannot run")


def test_a_command_that_takes_no_task_is_not_waited_for(cli):
    ran = cli("serve", "tool_toys:toy", "--timeout", 0.5, "--", sys.executable, "-c", "import time; time.sleep(100)")
    assert ran.refused("took no task", status=3)
