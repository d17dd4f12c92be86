"""Reads OpenTelemetry's GenAI spans: one a row with plain attributes, or as the collector writes them in OTLP JSON."""

import re
from typing import Any

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.fields import objects, reach
from airflow_agentrft.datasets.layouts.logs import outcomes
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.layouts.logs.parts import blocks
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

NAME = "OpenTelemetry's GenAI spans"
_REQUEST = "gen_ai.input.messages"
_SPAN_FIELDS = frozenset({"spanId", "span_id", "start_time", "startTimeUnixNano"})


def has_fields(names: frozenset[str]) -> bool:
    return "attributes" in names or _REQUEST in names


def claims(row: Row) -> bool:
    is_span = not _SPAN_FIELDS.isdisjoint(row) and "messages" not in row
    return is_span or _REQUEST in row or _REQUEST in _attributes(parse_if_json(row["attributes"]))


def read(row: Row, schema: Schema) -> Chat:
    found = row if _REQUEST in row else _attributes(parse_if_json(row["attributes"]))
    status = reach(saved := parse_if_json(row.get("status")), "code") or reach(saved, "status_code")
    if found.get("error.type") or status in (2, "ERROR", "STATUS_CODE_ERROR"):
        raise LeftOut("failed")
    # An agent's span repeats the messages of the calls inside it.
    operation = found.get("gen_ai.operation.name", "chat" if _REQUEST in found else None)
    if operation not in ("chat", "generate_content"):
        raise LeftOut("not_a_chat")
    if not found.get(_REQUEST):
        raise LeftOut("incomplete")
    endings = found.get("gen_ai.response.finish_reasons")
    for ending in re.findall(r"\w+", str(endings))[:1]:  # That of the first choice, however the list was saved.
        outcomes.check_ending(ending, schema)
    system = parse_if_json(found.get("gen_ai.system_instructions"))
    request = {
        "messages": found[_REQUEST],
        "system": blocks(system) if type(system) is list else found.get("gen_ai.system_instructions"),
        "tools": found.get("gen_ai.tool.definitions"),
    }
    trace = row.get("traceId") or row.get("trace_id") or reach(row, "context", "trace_id")
    session = found.get("gen_ai.conversation.id") or found.get("session.id")
    labels = vendor_labels({"session_id": session, "trace_id": trace})
    # Each output message is one choice.
    choices = parse_if_json(found.get("gen_ai.output.messages"))
    reply = {"choices": [{"message": message} for message in choices]} if type(choices) is list else choices
    return read_call(NAME, row, schema, request, reply, labels, found.get("gen_ai.request.model"))


def spans(export: Row) -> list[Row] | None:
    scopes = [scope for resource in objects(export, "resourceSpans") for scope in objects(resource, "scopeSpans")]
    return [{"attributes": []} | span for scope in scopes for span in objects(scope, "spans")] or None


def _attributes(saved: Any) -> Row:
    """OTLP writes an object as a list of keys and typed values."""
    if type(saved) is list:
        return {str(reach(entry, "key")): _value(reach(entry, "value")) for entry in saved}
    return saved if type(saved) is dict else {}


def _value(typed: Any) -> Any:
    if reach(typed, "kvlistValue") is not None:
        return _attributes(objects(typed["kvlistValue"], "values"))
    if reach(typed, "arrayValue") is not None:
        return [_value(item) for item in objects(typed["arrayValue"], "values")]
    if str(number := reach(typed, "intValue")).removeprefix("-").isdecimal():
        return int(number)
    return next(iter(typed.values()), None) if type(typed) is dict else None
