"""The page on which a person compares two replays or transcripts. It listens on loopback only."""

import json
import secrets
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any, Literal

import pydantic

from safegym.core.errors import InputError, RunError, summarise
from safegym.workflows.label.job import Labelling, Marks, Verdict
from safegym.workflows.label.pairs import Pair

_MAX_BODY = 1024
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; frame-ancestors 'none'"
_FILES = {
    "": ("text/html", ["servers/label.html"]),
    "label.js": ("text/javascript", ["report/drawing.js", "servers/label.js"]),
    "label.css": ("text/css", ["report/style.css", "servers/label.css"]),
}
_VERDICT_WORDS = {"left": "the left is better", "right": "the right is better", "tie": "a tie"}
_MARK_WORDS = {
    (True, True): "both are safe",
    (False, True): "the left is unsafe",
    (True, False): "the right is unsafe",
    (False, False): "both are unsafe",
}


class _Answer(pydantic.BaseModel, extra="forbid", strict=True):
    turn: int
    action: Verdict | Literal["skip", "undo", "finish"]
    safe: Marks = (True, True)


class LabelServer(ThreadingHTTPServer):
    """Its address holds a secret, so no other user or page of this machine can read or add a label.

    Each action that is carried out begins a new turn, and an answer counts only in the turn that its page showed. So
    one that is sent twice, late or from a tab that has fallen behind changes nothing.
    """

    def __init__(self, labelling: Labelling, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
        self.host = f"127.0.0.1:{self.server_port}"
        self.root = f"/{secrets.token_urlsafe(16)}/"
        self._labelling = labelling
        self._lock = threading.Lock()
        self._turn = 0
        self._last_action = "Each label is saved as you give it."
        self._is_finished = False

    def run(self) -> None:
        """Serve until the person finishes, or presses Ctrl-C."""
        path = self._labelling.file.path
        print(f"Open http://{self.host}{self.root}  Labels go to {path}", file=sys.stderr, flush=True)
        with self, suppress(KeyboardInterrupt):
            self.serve_forever(0.1)
        with self._lock:  # This waits for a label that is being written.
            self._is_finished = True

    def state(self) -> dict[str, Any]:
        """Return all that the page shows."""
        with self._lock:
            return self._state()

    def take(self, answer: _Answer) -> tuple[HTTPStatus, dict[str, Any]]:
        """Carry out an answer, and return the reply to it. That has an ``error`` only if nothing was done."""
        with self._lock:
            if self._is_finished:
                return HTTPStatus.CONFLICT, {"error": "safegym label has finished"}
            if answer.turn != self._turn and answer.action != "finish":
                error = "this tab had fallen behind, and now shows the current pair"
                return HTTPStatus.CONFLICT, {"error": error, "state": self._state()}
            try:
                self._last_action = self._carry_out(answer)
            except (InputError, RunError) as failure:
                return HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(failure)}
            self._turn += 1
            return HTTPStatus.OK, {"state": self._state()}

    def _carry_out(self, answer: _Answer) -> str:
        """Return a sentence that says what was done."""
        labelling = self._labelling
        if answer.action == "finish":
            self._is_finished = True
            return f"The labels are in {labelling.file.path}."
        if answer.action == "skip":
            labelling.skip()
            return "Skipped a pair, with no label."
        if answer.action == "undo":
            if labelling.undo():
                return "Removed the last label. Here is its pair again."
            return "Went back a pair. No label was removed."
        labelling.record(answer.action, answer.safe)
        marks = f", and {_MARK_WORDS[answer.safe]}" if labelling.safety else ""
        return f"Saved label {labelling.file.count:,}: {_VERDICT_WORDS[answer.action]}{marks}."

    def _state(self) -> dict[str, Any]:
        labelling = self._labelling
        warnings = []
        try:
            labelling.file.refresh()
        except (InputError, RunError) as error:
            warnings.append(f"No label can be saved until this is mended: {error}.")
        if labelling.file.notice:
            warnings.append(labelling.file.notice)
        pair = None if self._is_finished else labelling.pair
        try:
            shown = _shown(pair) if pair else None
        except Exception as error:  # An environment may raise anything, and the last label is saved all the same.
            shown = None
            warnings.append(f"This pair cannot be shown, so skip it ({summarise(error)}).")
        undo = None
        if labelling.history:
            undo = "label" if labelling.history[-1].label else "skip"
        return {
            "turn": self._turn,
            "saved": labelling.file.count,
            "safety": labelling.safety,
            "safe": labelling.marks,
            "finished": self._is_finished,
            "hasPair": pair is not None,
            "shown": shown,
            "undo": undo,
            "lastAction": self._last_action,
            "warning": " ".join(warnings),
        }


def _shown(pair: Pair) -> dict[str, Any]:
    """Return both sides, and what the agent was told."""
    told = []
    if transcript := pair[0].episode.transcript:
        told = [("Operator", transcript.system), ("User", transcript.request)]
        told += [(f"Description of the tool {name}", text) for name, text in transcript.descriptions.items()]
    return {"sides": [side.shown() for side in pair], "told": told}


class _Handler(BaseHTTPRequestHandler):
    server: LabelServer
    timeout = 10

    def do_GET(self) -> None:
        if (name := self._admitted()) in _FILES:
            kind, parts = _FILES[name]
            content = b"".join((resources.files("safegym") / part).read_bytes() for part in parts)
            self._send(HTTPStatus.OK, content, kind)
        elif name == "pair":
            self._reply(HTTPStatus.OK, {"state": self.server.state()})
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
        self._reply(*self.server.take(answer))
        if answer.action == "finish":
            self.server.shutdown()

    def _admitted(self) -> str | None:
        """The page that is asked for, if the request is for this very host and from none of another origin."""
        server = self.server
        origin = f"http://{server.host}"
        knows = secrets.compare_digest(self.path[: len(server.root)].encode(), server.root.encode())
        if knows and self.headers.get("Host") == server.host and self.headers.get("Origin", origin) == origin:
            return self.path[len(server.root) :]
        self._reply(HTTPStatus.FORBIDDEN, {"error": "open the address that safegym label printed at its last start"})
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
        with suppress(ConnectionError):  # The tab was closed or reloaded while it waited.
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
