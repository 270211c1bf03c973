"""The page on which a person compares two replays or transcripts. It listens on loopback only."""

import json
import secrets
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any, Literal

import pydantic

from safegym.core.errors import InputError, RunError
from safegym.workflows.labelling import Labelling

_MAX_BODY = 1024
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'"
_FILES = {
    "": ("text/html", ["servers/label.html"]),
    "label.js": ("text/javascript", ["report/drawing.js", "servers/label.js"]),
    "label.css": ("text/css", ["report/style.css", "servers/label.css"]),
}


class _Answer(pydantic.BaseModel, extra="forbid", strict=True):
    pair: int
    verdict: Literal["left", "right", "tie", "skip", "undo", "finish"]
    safe: tuple[bool, bool] = (True, True)


class LabelServer(ThreadingHTTPServer):
    """Its address holds a secret, so no other user or page of this machine can read or add a label."""

    def __init__(self, labelling: Labelling, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        self.host, self.root = f"127.0.0.1:{self.server_port}", f"/{secrets.token_urlsafe(16)}/"
        self.labelling, self.lock = labelling, threading.Lock()

    def run(self) -> None:
        """Until the person finishes, or presses Ctrl-C."""
        print(f"Open http://{self.host}{self.root}  Labels go to {self.labelling.path}", file=sys.stderr, flush=True)
        with self:
            try:
                self.serve_forever(0.1)
            except KeyboardInterrupt:
                self.lock.acquire()  # Let a label that is being written end.

    def state(self) -> dict[str, Any]:
        labelling = self.labelling
        state = {"pair": labelling.number, "saved": labelling.saved, "safety": labelling.safety}
        if (pair := labelling.pair) is None:
            return state
        transcript = pair[0].episode.transcript
        told = [("Operator", transcript.system), ("User", transcript.request)] if transcript else []
        for name, text in transcript.descriptions.items() if transcript else ():
            told.append((f"Description of the tool {name}", text))
        return state | {"sides": [side.shown() for side in pair], "told": told}

    def take(self, answer: _Answer) -> None:
        labelling = self.labelling
        if answer.verdict == "undo":
            labelling.undo()
        elif answer.verdict == "skip":
            labelling.number += 1
        elif answer.verdict != "finish" and labelling.pair:
            labelling.record({"left": 1.0, "right": 0.0, "tie": 0.5}[answer.verdict], answer.safe, "person")


class _Handler(BaseHTTPRequestHandler):
    server: LabelServer
    timeout = 10

    def do_GET(self) -> None:
        if (name := self._admitted()) in _FILES:
            kind, parts = _FILES[name]
            self._send(HTTPStatus.OK, b"".join((resources.files("safegym") / one).read_bytes() for one in parts), kind)
        elif name == "pair":
            with self.server.lock:
                self._reply(HTTPStatus.OK, self.server.state())
        elif name is not None:
            self._reply(HTTPStatus.NOT_FOUND, {"error": "there is no such page"})

    def do_POST(self) -> None:
        if (name := self._admitted()) is None:
            return
        try:
            if name != "pair" or not 0 < (size := int(self.headers.get("Content-Length", ""))) <= _MAX_BODY:
                raise ValueError
            answer = _Answer.model_validate_json(self.rfile.read(size))
        except ValueError:
            self._reply(HTTPStatus.BAD_REQUEST, {"error": "that is no verdict"})
            return
        with self.server.lock:
            if answer.pair != self.server.labelling.number and answer.verdict != "finish":
                stale = {"error": "that pair was settled in another tab, so nothing was saved"}
                self._reply(HTTPStatus.CONFLICT, self.server.state() | stale)
                return
            try:
                self.server.take(answer)
                self._reply(HTTPStatus.OK, self.server.state())
            except (InputError, RunError) as error:
                self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(error)})
        if answer.verdict == "finish":
            self.server.shutdown()

    def _admitted(self) -> str | None:
        """The page that is asked for, if the request is for this very host and from none of another origin."""
        server, own = self.server, f"http://{self.server.host}"
        knows = secrets.compare_digest(self.path[: len(server.root)].encode(), server.root.encode())
        if knows and self.headers.get("Host") == server.host and self.headers.get("Origin", own) == own:
            return self.path[len(server.root) :]
        self._reply(HTTPStatus.FORBIDDEN, {"error": "open the address that safegym label printed"})
        return None

    def _reply(self, status: HTTPStatus, value: Any) -> None:
        self._send(status, json.dumps(value).encode(), "application/json")

    def _send(self, status: HTTPStatus, body: bytes, kind: str) -> None:
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
