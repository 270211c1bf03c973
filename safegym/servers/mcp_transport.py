"""Runs the MCP server over stdio or HTTP, and the agent's command if there is one."""

import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import anyio
import pyarrow
import uvicorn
from mcp.server.stdio import stdio_server

from safegym.core.errors import InputError, Resumable
from safegym.core.options import whole_number
from safegym.servers.mcp import build_server
from safegym.servers.stdio import Wire, reserved_stdout
from safegym.workflows.serve import Callers, Desk, Opener

URL_VARIABLE = "SAFEGYM_MCP_URL"
_GRACE_SECONDS = 10.0  # For a command to leave by itself, once its last task is over.
_LAST_ANSWER_SECONDS = 1.0  # For a client to hear that it is done, or that the server has failed.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Transport:
    """How callers reach the server: over HTTP if that is asked for or there is a command, and else over stdio."""

    command: Sequence[str]
    http: bool
    host: str
    port: int

    def __post_init__(self) -> None:
        if not (self.http or self.command) and (self.port or self.host != "127.0.0.1"):
            raise InputError("a host and a port do nothing over stdio: add --http")

    @contextmanager
    def prepared(self) -> Iterator[Opener]:
        """Enter this before any of the environment's code is imported, since that may print."""
        if self.http or self.command:
            yield self._over_http
        else:
            with reserved_stdout() as wire:
                yield functools.partial(_over_stdio, wire)

    @contextmanager
    def _over_http(self, desk: Desk) -> Iterator[Callers]:
        server = build_server(desk)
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
                with _running(self.command, url, desk) as callers:
                    yield callers
            else:
                print(f"Serving MCP at {url}", file=sys.stderr, flush=True)
                yield Callers(lambda: None if thread.is_alive() else "the server stopped")
                time.sleep(_LAST_ANSWER_SECONDS)
        finally:
            web.should_exit = True
            thread.join(5)
            listener.close()


@contextmanager
def _running(command: Sequence[str], url: str, desk: Desk) -> Iterator[Callers]:
    try:  # Its output goes to stderr, as stdout is for the result.
        process = subprocess.Popen(command, env=os.environ | {URL_VARIABLE: url}, stdout=2)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

    def gone() -> str | None:
        if process.poll() is not None:
            return _how_it_ended(process.returncode)
        return "the agent's command took no task in time" if desk.forsaken else None

    def require_no_crash() -> None:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        if process.returncode:
            raise Resumable(
                f"{_how_it_ended(process.returncode)}, so there is no verdict, though every task has been played",
                "To score them under a command that exits with 0, and whose scripts are unchanged",
            )

    try:
        yield Callers(gone, require_no_crash)
    finally:
        process.kill()
        process.wait()


def _how_it_ended(status: int) -> str:
    if status < 0:
        return f"the agent's command was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the agent's command exited with {status}"


@contextmanager
def _over_stdio(wire: Wire, desk: Desk) -> Iterator[Callers]:
    server = build_server(desk)

    async def run() -> None:
        async with stdio_server(stdout=anyio.wrap_file(wire.stream)) as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    _load_writers()
    wire.in_use = True
    thread = threading.Thread(target=anyio.run, args=(run,), daemon=True)
    with _sigterm_noted() as is_told_to_end:

        def gone() -> str | None:
            return None if thread.is_alive() and not is_told_to_end() else "the client left"

        thread.start()
        try:
            yield Callers(gone)
        except Exception:
            thread.join(_LAST_ANSWER_SECONDS)
            raise
        while not gone():
            thread.join(_POLL_SECONDS)
    wire.stream.close()


def _load_writers() -> None:
    """Load the libraries that write a run and its report.

    A client that has left kills its server within a few seconds, and loading them then would take most of those.
    """
    importlib.import_module("safegym.report.page")
    pyarrow.array([0])  # The first array makes pyarrow load pandas, where that is installed.


@contextmanager
def _sigterm_noted() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether SIGTERM has come, which meanwhile does not end the process.

    MCP's clients send that signal to a server that has not exited soon after its input was closed, and some send
    it at once. The server must then still store the tasks that it holds.
    """
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield lambda: bool(received)
