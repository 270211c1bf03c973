"""What an exception of the ``openai`` or the ``anthropic`` client stands for, when an agent's own loop raises it."""

import json
import sys
import traceback
from typing import Any

from safegym.core.keys import without_likely_keys
from safegym.tools.dialects.failures import FailedResponse, Failure, quotable, read_failure

_CLIENTS = ("openai", "anthropic")
_MOST_CAUSES = 16


def failure_behind(error: BaseException) -> Failure | None:
    """Return the provider's failure that ``error`` is or was raised from, with no key in its message."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if failure := _failure_of(cause):
            return _without_keys(failure)
        cause = cause.__cause__
    return None


def _failure_of(error: Any) -> Failure | None:
    if isinstance(error, FailedResponse):
        return error.failure
    if _is_from_client(error, "ContentFilterFinishReasonError"):
        return Failure("filtered", "content_filter")
    if isinstance(error, json.JSONDecodeError) and _was_raised_within_client(error):
        return Failure("outage", "the response is not whole JSON")
    if not _is_from_client(error, "APIError"):
        return None
    if _is_from_client(error, "APIConnectionError"):
        return Failure("outage" if _is_from_client(error, "APITimeoutError") else "unreachable", str(error), 0)
    if _is_from_client(error, "APIStatusError"):
        return read_failure(_body_of(error), error.status_code)
    return read_failure(error.body or str(error))  # An error in the middle of a stream.


def _is_from_client(error: BaseException, class_name: str) -> bool:
    """A client that has not been imported has raised nothing, so none is imported here."""
    classes = (getattr(sys.modules.get(client), class_name, None) for client in _CLIENTS)
    return any(isinstance(error, error_class) for error_class in classes if error_class is not None)


def _was_raised_within_client(error: BaseException) -> bool:
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(
        module in (f"{client}._response", f"{client}._legacy_response") for module in modules for client in _CLIENTS
    )


def _body_of(error: Any) -> Any:
    """OpenAI's client keeps only the field ``error`` of a body, and some servers put their message beside it."""
    try:
        return json.loads(error.response.text)
    except (ValueError, RuntimeError):  # It is no JSON, or was never read.
        return error.body


def _without_keys(failure: Failure) -> Failure:
    return failure._replace(message=quotable(without_likely_keys(failure.message), key=""))
