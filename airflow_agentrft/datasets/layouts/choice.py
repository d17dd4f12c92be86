"""Picks the reader of a row by the row's fields."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from airflow_agentrft.datasets.chat import CONVERSE, Chat
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts import public, sagemaker, scored
from airflow_agentrft.datasets.layouts.logs import bedrock, capture, exchange, langfuse, litellm, otel, outcomes
from airflow_agentrft.datasets.layouts.logs.callers import author_fields, drop_author, without_callers
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.schema import EVALUATION, Row, RowError, Schema

#: Gives None for a row that proves not to be in its layout.
Read = Callable[[Row, Schema], Chat | None]
RowReader = Callable[[Row, Schema, bool | None], Chat | None]

#: Logs that have fields of their own. Each has `NAME`, `has_fields(names)`, `claims(row)` and `read(row, schema)`.
_LOGS = (bedrock, capture, langfuse, litellm, otel)


#: Fields of a row that holds a whole trace.
TRACE_FIELDS = ("observations", "resourceSpans")
_LOG_FIELDS = """
    type input output level traceId trace_id sessionId session_id request response error status messages attributes
    schemaType errorCode modelId captureData call_type model_parameters error_str
"""
_SPELLINGS = {plain_name(name): name for name in _LOG_FIELDS.split()}


def log_names(names: tuple[str, ...], schema: Schema) -> dict[str, str]:
    """The usual spelling of each field of a log that a spreadsheet saved in another case or with spaces."""
    if schema.takes_tables or not set(names).isdisjoint(schema.main_fields) or public.has_fields(frozenset(names)):
        return {}
    return {name: usual for name in names if (usual := _SPELLINGS.get(plain_name(name), name)) not in names}


def reader_for(names: frozenset[str], schema: Schema) -> RowReader:
    """The reader of all rows with these field names. It gives None for an agent's task that is in no layout."""
    others: list[Read] = [public.read] if public.has_fields(names) else []
    if schema.takes_tables:
        return partial(_first, others)
    if {"messages", "scores"} <= names and not names.isdisjoint({"answer", "ground_truth"}):
        return partial(_first, [scored.read])
    if "preferred_output" in names:
        others.insert(0, public.read_preferences)
    vendors = [log for log in _LOGS if log.has_fields(names)]
    if vendors or exchange.has_fields(names):
        return partial(_log, vendors, [exchange.read, *others] if exchange.has_fields(names) else others)
    return partial(_first, others) if others else sagemaker.read


def as_logged(read: RowReader, names: frozenset[str], schema: Schema) -> RowReader:
    """Wraps `read` to leave out a chat that failed or was cut off, and to remove the fields that name its author."""
    learns = schema.rule in ("demonstration", "preference")
    authors = author_fields(names) if learns and "messages" in names else []
    has_ending = schema.rule in ("demonstration", EVALUATION) and not names.isdisjoint(outcomes.ENDING_FIELDS)

    def read_logged(row: Row, schema: Schema, nova: bool | None) -> Chat | None:
        if has_ending:
            outcomes.check_endings(row, schema)
        if (chat := read(row, schema, nova)) and chat.form != CONVERSE:
            drop_author(chat, authors)
        return chat

    return read_logged if authors or has_ending else read


def _first(readers: list[Read], row: Row, schema: Schema, nova: bool | None) -> Chat | None:
    for read in readers:
        if (chat := read(row, schema)) is not None:
            return chat
    return None if schema.takes_tables else sagemaker.read(row, schema, nova)


def _log(vendors: list[ModuleType], others: list[Read], row: Row, schema: Schema, nova: bool | None) -> Chat | None:
    """A row whose field names are a log's. Its values say whether it is one."""
    claims = [log for log in vendors if log.claims(row)]
    if _is_mapped(row, schema):
        chat = sagemaker.read(row, schema, nova)
        if claims or exchange.holds_reply(row):
            chat.layout = chat.layout or "logs with mapped columns"
            chat.fields = without_callers(chat.fields, chat, schema)
        return chat
    if len(claims) > 1:
        raise RowError(None, f"the row could be any of {some([log.NAME for log in claims])}. Keep the fields of one")
    return claims[0].read(row, schema) if claims else _first(others, row, schema, nova)


def _is_mapped(row: Row, schema: Schema) -> bool:
    """Whether the row says itself what to train on, as it does after `columns` or a `transform`."""
    if row.get("prompt") is not None:
        return schema.is_rewarded or row.get("completion") is not None or row.get("chosen") is not None
    return row.get("chosen") is not None or ("query" in schema.main_fields and row.get("query") is not None)


def calls_in(row: Row) -> list[Row] | None:
    """The records inside a row that holds a whole trace. None for any other row."""
    if "observations" in row and row.get("messages") is None and row.get("prompt") is None:
        return langfuse.observations(row)
    return otel.spans(row) if "resourceSpans" in row else None
