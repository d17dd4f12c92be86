"""Reads LiteLLM's standard logging payload. Its `messages` are the request alone."""

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.logs import outcomes
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

NAME = "LiteLLM's logs"
#: Each may also start with "a", for an asynchronous call.
_CHATS = ("completion", "responses", "anthropic_messages")


def has_fields(names: frozenset[str]) -> bool:
    return "call_type" in names


def claims(row: Row) -> bool:
    return not row.keys().isdisjoint({"model_parameters", "error_str", "startTime", "request_id", "cache_hit"})


def read(row: Row, schema: Schema) -> Chat:
    if row.get("status") == "failure" or outcomes.is_set(row.get("error_str")):
        raise LeftOut("failed")
    if (kind := str(row["call_type"])) not in _CHATS and kind[1:] not in _CHATS:
        raise LeftOut("not_a_chat")
    messages = parse_if_json(row.get("messages"))
    if not messages:
        raise LeftOut("incomplete")
    options = parse_if_json(row.get("model_parameters"))
    request = (options if type(options) is dict else {}) | {"messages": messages}
    labels = vendor_labels({name: row.get(name) for name in ("session_id", "trace_id")})
    return read_call(NAME, row, schema, request, row.get("response"), labels, row.get("model"))
