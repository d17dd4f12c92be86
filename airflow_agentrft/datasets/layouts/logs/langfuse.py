"""Reads Langfuse's observations, from an export or a downloaded trace. Only a generation is a call to a model."""

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.layouts.logs import outcomes
from airflow_agentrft.datasets.layouts.logs.calls import read_call, vendor_labels
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

NAME = "Langfuse's observations"
_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")


def has_fields(names: frozenset[str]) -> bool:
    return "type" in names and not names.isdisjoint({"input", "traceId", "trace_id"})


def claims(row: Row) -> bool:
    return _type(row) == "GENERATION" or (_type(row) in _OTHER_TYPES and ("traceId" in row or "trace_id" in row))


def read(row: Row, schema: Schema) -> Chat:
    if _type(row) != "GENERATION":
        raise LeftOut("not_a_chat")
    if row.get("level") == "ERROR":
        raise LeftOut("failed")
    outcomes.check_endings(parse_if_json(row.get("metadata")), schema)
    if _used_all_tokens(row):
        outcomes.check_ending("max_tokens", schema)
    session, trace = row.get("session_id") or row.get("sessionId"), row.get("trace_id") or row.get("traceId")
    labels = vendor_labels({"session_id": session, "trace_id": trace})
    model = row.get("model") or row.get("provided_model_name")
    return read_call(NAME, row, schema, row.get("input"), row.get("output"), labels, model)


def _used_all_tokens(row: Row) -> bool:
    """Langfuse keeps the reply's message without the reason why it ended."""
    options = parse_if_json(row.get("modelParameters") or row.get("model_parameters"))
    usage = parse_if_json(row.get("usageDetails") or row.get("usage_details") or row.get("usage"))
    limits = (reach(options, name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens"))
    # A limit of a token or two is how a classifier asks for its whole answer.
    used = reach(usage, "output")
    return type(used) is int and used > 2 and any(str(limit) == str(used) for limit in limits)


def _type(row: Row) -> str:
    return str(row["type"]).strip().upper()


def observations(download: Row) -> list[Row] | None:
    """Each observation of a downloaded trace, with the trace's session and user."""
    found = download["observations"]
    if type(found) is not list or not found or not all(reach(each, "traceId") for each in found):
        return None
    trace = download.get("trace") or download
    return [
        {name: reach(trace, name) for name in ("sessionId", "userId")} | each | {"observations": None} for each in found
    ]
