"""A server on loopback that speaks OpenAI's chat completions, and does as a test tells it."""

import json
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

#: Each new client would spend 30 ms on loading the system's certificates, which plain HTTP never needs.
NO_CERTIFICATES = {"SSL_CERT_FILE": "", "SSL_CERT_DIR": os.path.dirname(__file__)}


def turn(*calls, text=None, finish=None, usage=True):
    """A completion. Each call is a name and its arguments, as a dict or as the text that the model wrote."""
    made = [
        {
            "id": f"id{at}",
            "type": "function",
            "function": {"name": name, "arguments": own if isinstance(own, str) else json.dumps(own)},
        }
        for at, (name, own) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": text, "tool_calls": made or None}
    choice = {"index": 0, "message": message, "finish_reason": finish or ("tool_calls" if made else "stop")}
    return {"choices": [choice], **({"usage": {"prompt_tokens": 90, "completion_tokens": 10}} if usage else {})}


@contextmanager
def serving(answer, path="/v1/chat/completions"):
    """`answer(body)` gives a completion, or (status, body, headers). Yields the URL and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"key": self.headers["Authorization"] or self.headers["X-Api-Key"]})
            given = answer(body) if self.path == path else (404, {"error": "no such path"}, {})
            status, value, headers = given if isinstance(given, tuple) else (200, given, {})
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, header in {
                    "Content-Type": "application/json",
                    "Content-Length": len(data),
                    **headers,
                }.items():
                    self.send_header(name, header)
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 128})(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        with mock.patch.dict(os.environ, NO_CERTIFICATES):
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
    finally:
        server.shutdown()
        server.server_close()
