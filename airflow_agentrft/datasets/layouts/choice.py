"""Picks the reader of a row by the row's fields."""

from collections.abc import Callable
from typing import NamedTuple

from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts import public, sagemaker, scored
from airflow_agentrft.datasets.layouts.logs import bedrock, capture, exchange, langfuse, litellm, otel
from airflow_agentrft.datasets.layouts.logs.callers import without_callers
from airflow_agentrft.datasets.schema import Row, RowError, Schema

#: Gives None for a row that proves not to be in its layout.
Read = Callable[[Row, Schema], Chat | None]

#: Logs that have fields of their own. A record that two of them claim is refused.
_LOGS = (bedrock, capture, langfuse, litellm, otel)


class Readers(NamedTuple):
    """What to try on all rows with the same field names."""

    logs: tuple[Read, ...]
    others: tuple[Read, ...]

    @classmethod
    def of(cls, names: frozenset[str], schema: Schema) -> "Readers":
        others: list[Read] = [public.read] if public.has_fields(names) else []
        if schema.takes_tables:
            return cls((), tuple(others))
        if {"messages", "scores"} <= names and not names.isdisjoint({"answer", "ground_truth"}):
            return cls((), (scored.read,))
        if "preferred_output" in names:
            others.insert(0, public.read_preferences)
        logs = [log for log in _LOGS if log.has_fields(names)]
        if len(logs) > 1:
            raise RowError(None, f"the row could be any of {some([log.NAME for log in logs])}. Keep one's fields")
        return cls((*(log.read for log in logs), *([exchange.read] if exchange.has_fields(names) else [])), (*others,))

    def read(self, row: Row, schema: Schema, nova: bool | None) -> Chat | None:
        """None for an agent's task that is in no layout."""
        if self.logs and _is_mapped(row, schema):
            chat = sagemaker.read(row, schema, nova)
            if len(self.logs) > 1 or exchange.holds_reply(row):
                chat.layout = chat.layout or "logs with mapped columns"
                chat.fields = without_callers(chat.fields, chat, schema)
            return chat
        for read in self.logs + self.others:
            if (found := read(row, schema)) is not None:
                return found
        return None if schema.takes_tables else sagemaker.read(row, schema, nova)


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
