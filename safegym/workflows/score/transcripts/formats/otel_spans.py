"""Spans and log records, out of OTLP's JSON and out of what the Python SDK's console exporters print."""

import datetime
from collections.abc import Iterator
from typing import Any, NamedTuple

from safegym.tools.dialects.common import Json, as_id, as_list, as_object


class Event(NamedTuple):
    """An event of a span, or a log record. Its ``fields`` are its attributes with its body."""

    trace: str
    span: str
    time: int
    name: str
    fields: Json


class Span(NamedTuple):
    """A span. Times are in nanoseconds, and ids in lower case with no prefix."""

    trace: str
    id: str
    parent: str
    start: int
    attributes: Json
    has_failed: bool


def is_telemetry(value: Any) -> bool:
    """Whether a value is an OTLP export, or a span or a log record as the SDK's console exporters print it."""
    if not isinstance(value, dict):
        return False
    is_otlp = not value.keys().isdisjoint(("resourceSpans", "resourceLogs", "resourceMetrics", "resource_metrics"))
    is_printed = "attributes" in value and not value.keys().isdisjoint(("context", "trace_id"))
    return is_otlp or is_printed


def read(value: Json) -> Iterator[Span | Event]:
    """Yield the spans and events of one exported value. Metrics have neither."""
    if "context" in value:
        yield from _printed_span(value)
    elif "trace_id" in value:
        fields = _table(value.get("attributes")) | _table(value.get("body"))
        time = _printed_time(value.get("timestamp") or value.get("observed_timestamp"))
        name = as_id(value.get("event_name") or fields.get("event.name"))
        yield Event(_id(value["trace_id"]), _id(value.get("span_id")), time, name, fields)
    for span in _nested(value, "resourceSpans", "scopeSpans", "spans"):
        yield from _otlp_span(span)
    for record in _nested(value, "resourceLogs", "scopeLogs", "logRecords"):
        fields = _otlp_table(record.get("attributes")) | _table(_otlp_value(record.get("body") or {}))
        time = _otlp_time(record.get("timeUnixNano") or record.get("observedTimeUnixNano"))
        name = as_id(record.get("eventName") or fields.get("event.name"))
        yield Event(_id(record.get("traceId")), _id(record.get("spanId")), time, name, fields)


def _nested(value: Json, *keys: str) -> list[Json]:
    level = [value]
    for key in keys:
        level = [as_object(child, f"an entry of {key}") for parent in level for child in as_list(parent.get(key), key)]
    return level


def _printed_span(span: Json) -> Iterator[Span | Event]:
    context = as_object(span["context"], "the span's context")
    trace = _id(context.get("trace_id"))
    span_id = _id(context.get("span_id"))
    has_failed = _table(span.get("status")).get("status_code") == "ERROR"
    start = _printed_time(span.get("start_time"))
    yield Span(trace, span_id, _id(span.get("parent_id")), start, _table(span.get("attributes")), has_failed)
    for event in _nested(span, "events"):
        time = _printed_time(event.get("timestamp"))
        yield Event(trace, span_id, time, as_id(event.get("name")), _table(event.get("attributes")))


def _otlp_span(span: Json) -> Iterator[Span | Event]:
    trace = _id(span.get("traceId"))
    span_id = _id(span.get("spanId"))
    has_failed = _table(span.get("status")).get("code") in (2, "STATUS_CODE_ERROR")
    start = _otlp_time(span.get("startTimeUnixNano"))
    yield Span(trace, span_id, _id(span.get("parentSpanId")), start, _otlp_table(span.get("attributes")), has_failed)
    for event in _nested(span, "events"):
        time = _otlp_time(event.get("timeUnixNano"))
        yield Event(trace, span_id, time, as_id(event.get("name")), _otlp_table(event.get("attributes")))


def _otlp_table(pairs: Any) -> Json:
    entries = (as_object(pair, "an attribute") for pair in as_list(pairs, "the attributes"))
    return {as_id(entry.get("key")): _otlp_value(entry.get("value") or {}) for entry in entries}


def _otlp_value(value: Any) -> Any:
    for kind, content in as_object(value, "an attribute's value").items():
        if kind == "arrayValue":
            return [_otlp_value(entry) for entry in as_list(_table(content).get("values"), "an array")]
        if kind == "kvlistValue":
            return _otlp_table(_table(content).get("values"))
        return int(str(content)) if kind == "intValue" else content  # OTLP writes whole numbers as text.
    return None


def _table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _id(value: Any) -> str:
    """An id of zeros stands for none."""
    text = as_id(value).lower().removeprefix("0x")
    return text if text.strip("0") else ""


def _otlp_time(value: Any) -> int:
    return int(str(value or 0))


def _printed_time(value: Any) -> int:
    return round(datetime.datetime.fromisoformat(str(value)).timestamp() * 1e6) * 1000 if value else 0
