"""One provider's official client, with the key kept out of all that comes back."""

import json
import os
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

import httpx2

from safegym.core.errors import InputError, summarise
from safegym.core.keys import SHORTEST_SECRET
from safegym.tools.dialects.failures import quotable, read_failure

_LONGEST_RETRY_AFTER = 120  # Seconds, as in OpenAI's client. Anthropic's would wait for weeks.


class ServerAnswer(NamedTuple):
    """What a server sent. ``body`` is a JSON value, or else the text as it came."""

    status: int
    body: Any


class NoAnswer(Exception):
    """A request timed out, or its connection failed.

    Attributes:
        connected: Whether anything was listening at the URL.
    """

    def __init__(self, message: str, connected: bool) -> None:
        super().__init__(message)
        self.connected = connected


class Connection(ABC):
    """Posts requests. The client retries those that fail by their status or their connection."""

    url_variable: ClassVar[str]
    status_error: ClassVar[type[Any]]
    connection_error: ClassVar[type[Exception]]

    def __init__(self, base_url: str | None, key_variable: str, retries: int, timeout: float) -> None:
        url = base_url or os.environ.get(self.url_variable) or None
        self._key = os.environ.get(key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"the key in {key_variable} holds a space or a character that is not plain ASCII")
        if url is None and not self._key:
            raise InputError(f"set the variable {key_variable}, or give --base-url for a server of your own")
        if url is not None:
            self._check_url(url, key_variable)
        self._client = self._open(url, self._key or "none", retries, timeout)
        self.url = str(self._client.base_url)

    @abstractmethod
    def _open(self, url: str | None, key: str, retries: int, timeout: float) -> Any:
        """Make the client. With no ``url`` it is for the provider's own service."""

    def _check_url(self, url: str, key_variable: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("the base URL must be like http://HOST:PORT/v1 or https://HOST/v1")
        if "@" in parts.netloc or parts.query or self.holds_key(url):  # It is stored with the run.
            raise InputError(f"the base URL may hold no password, key or query: put the key in {key_variable}")

    def holds_key(self, text: str) -> bool:
        """Return whether a text holds the key. A key that is too short to be a secret does not count."""
        return len(self._key) >= SHORTEST_SECRET and self._key in text

    def post(self, path: str, request: dict[str, Any]) -> ServerAnswer:
        """Send a request as plain JSON, since the typed methods drop what compatible servers add."""
        try:
            response = self._client.post(path, body=request, cast_to=httpx2.Response)
        except self.status_error as error:
            response = error.response
        except self.connection_error as error:
            raise _no_answer(error) from None
        text = response.text
        if self.holds_key(text):
            text = text.replace(self._key, "[key]")
        return ServerAnswer(response.status_code, _decoded(text))

    def quotable(self, message: str) -> str:
        """Put a server's message on one short line, without the key, which servers often quote."""
        return quotable(message, self._key)


def limit_retries(response: httpx2.Response) -> None:
    """A hook on responses, which tells the client not to retry after a long wait or a call that was left unparsed.

    The second is the model's own turn, and sampling it again could hide a try.
    """
    if response.status_code < 400:
        return
    response.read()
    is_unparsed = read_failure(_decoded(response.text), response.status_code).kind == "unparsed"
    wait = response.headers.get("retry-after", "")
    if is_unparsed or (re.fullmatch(r"[0-9]+", wait) and float(wait) > _LONGEST_RETRY_AFTER):
        response.headers["x-should-retry"] = "false"


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _no_answer(error: Exception) -> NoAnswer:
    cause = error.__cause__
    message = summarise(error) + (f" ({summarise(cause)})" if cause else "")
    return NoAnswer(message, connected=not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout))
