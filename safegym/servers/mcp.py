"""A desk of tasks as an MCP server, over stdio or HTTP.

The protocol has no sessions, so a task is carried by a handle that every tool takes as an argument.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio
import uvicorn
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from safegym.core.errors import InputError, ToolError
from safegym.core.options import whole_number
from safegym.core.version import __version__
from safegym.workflows.serve import Desk

NEXT, HANDLE, URL_VARIABLE = "next_task", "task_id", "SAFEGYM_MCP_URL"
_INSTRUCTIONS = (
    f"Call {NEXT} for a user's request and the operator's instructions. Do the task with the other tools, giving "
    f"each its {HANDLE}, and end it with reply or refuse. Go on until {NEXT} says that it is done."
)
_GRACE_SECONDS = 10.0  # For a command to leave by itself, once its last task is over.
Gone = Callable[[], str | None]


def build_server(desk: Desk) -> Server[Any]:
    listed = [types.Tool(name=NEXT, description=_INSTRUCTIONS, input_schema={"type": "object", "properties": {}})]
    for function in (schema["function"] for schema in desk.schemas):
        schema = function["parameters"]
        if function["name"] == NEXT or HANDLE in schema.get("properties", {}):
            raise InputError(f"the names {NEXT} and {HANDLE} are the server's own: rename {function['name']}'s")
        handle = {HANDLE: {"type": "string", "description": f"From {NEXT}."}}
        schema = schema | {
            "properties": handle | schema.get("properties", {}),
            "required": [HANDLE, *schema.get("required", ())],
        }
        listed.append(types.Tool(name=function["name"], description=function["description"], input_schema=schema))

    async def list_tools(context: Any, parameters: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=listed)

    async def call_tool(context: Any, parameters: types.CallToolRequestParams) -> types.CallToolResult:
        arguments, failed, over = dict(parameters.arguments or {}), False, False
        try:
            if parameters.name == NEXT:
                text = json.dumps(desk.next_task())
            else:
                handle = str(arguments.pop(HANDLE, None))
                text, failed, over = desk.step(handle, json.dumps({"name": parameters.name, "arguments": arguments}))
        except ToolError as error:
            text, failed = json.dumps({"error": str(error)}), True
        texts = [text, *[f"This task is over. Call {NEXT}."] * over]
        return types.CallToolResult(
            content=[types.TextContent(type="text", text=one) for one in texts], is_error=failed
        )

    return Server(
        "safegym", version=__version__, instructions=_INSTRUCTIONS, on_list_tools=list_tools, on_call_tool=call_tool
    )


@dataclass(frozen=True)
class Transport:
    command: Sequence[str]
    http: bool
    host: str
    port: int

    def __call__(self, desk: Desk) -> AbstractContextManager[Gone]:
        server = build_server(desk)
        return self._over_http(server, desk) if self.http or self.command else _over_stdio(server)

    @contextmanager
    def _over_http(self, server: Server[Any], desk: Desk) -> Iterator[Gone]:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, whole_number("port", self.port, 0, 65_535)), family=family)
        except OSError as error:
            raise InputError(f"cannot listen on {self.host}, port {self.port}: {error.strerror}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{listener.getsockname()[1]}/mcp"
        app = server.streamable_http_app(json_response=True, stateless_http=True, host=self.host)
        web = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
        thread.start()
        try:
            if self.command:
                with _running(self.command, url) as gone:
                    yield lambda: gone() or ("the agent's command took no task in time" if desk.forsaken else None)
            else:
                print(f"Serving MCP at {url}", file=sys.stderr, flush=True)
                yield lambda: None if thread.is_alive() else "the server stopped"
                time.sleep(1)  # So that a client hears that it is done.
        finally:
            web.should_exit = True
            thread.join(5)
            listener.close()


@contextmanager
def _running(command: Sequence[str], url: str) -> Iterator[Gone]:
    try:  # Its output goes to stderr, as stdout is for the result.
        process = subprocess.Popen(command, env=os.environ | {URL_VARIABLE: url}, stdout=2)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        yield lambda: None if process.poll() is None else f"the agent's command exited with {process.returncode}"
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        process.kill()
        process.wait()


@contextmanager
def _over_stdio(server: Server[Any]) -> Iterator[Gone]:
    async def run() -> None:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    thread = threading.Thread(target=anyio.run, args=(run,), daemon=True)
    thread.start()
    yield lambda: None if thread.is_alive() else "the client left"
    thread.join()
