"""Tells whether a logged call finished normally, and whether the logger kept all of it."""

import re
from typing import Any

from airflow_agentrft.datasets.chat import Turn
from airflow_agentrft.datasets.schema import LeftOut, Row, Schema

#: The fields in which a flat record says why its reply ended.
ENDING_FIELDS = ("finish_reason", "stop_reason", "finishReason", "stopReason")
_CUT_OFF = "length max_tokens max_output_tokens model_length model_context_window_exceeded pause_turn abort"
_FAILED = """
    error content_filter content_filtered guardrail_intervened refusal malformed_model_output malformed_tool_use
    safety recitation blocklist prohibited_content spii malformed_function_call
"""
_ENDINGS = dict.fromkeys(_CUT_OFF.split(), "cut_off") | dict.fromkeys(_FAILED.split(), "failed")
#: How JSON, and a table's cell, say that there is nothing.
_NOTHING = ("", "none", "null", "nan", "false", "0", "0.0", "{}", "[]")
_STATUSES = ("status", "status_code", "http_status")
_STATUS_FIELDS = frozenset({*_STATUSES, "error", "success"})
_FAILED_STATUS = re.compile(r"[45]\d\d(\.0)?|error|failed|failure|timeout|cancell?ed")
#: What LiteLLM and Langfuse write in place of text that they do not store.
_SHORTENED = re.compile(r"\(litellm_truncated |^redacted-by-litellm$|^<truncated due to size exceeding limit>$")


def is_set(value: Any) -> bool:
    return bool(value) and str(value).strip().lower() not in _NOTHING


def check_ending(ending: Any, schema: Schema) -> None:
    """Raises `LeftOut` if `ending`, in any API's words, says that the reply failed or was cut off."""
    if (reason := _ENDINGS.get(str(ending).lower())) and not (reason == "cut_off" and schema.takes_cut_off):
        raise LeftOut(reason)


def check_endings(record: Any, schema: Schema) -> None:
    for name in ENDING_FIELDS if type(record) is dict else ():
        if ending := record.get(name):
            check_ending(ending, schema)


def check_status(record: Row) -> None:
    """For a user's own record, which may say in several ways that the call failed."""
    if _STATUS_FIELDS.isdisjoint(record):
        return
    statuses = (record.get(name) for name in _STATUSES)
    if is_set(record.get("error")) or any(each and _FAILED_STATUS.fullmatch(str(each).lower()) for each in statuses):
        raise LeftOut("failed")
    if str(record.get("success")).lower() == "false":
        raise LeftOut("failed")


def check_whole(turns: list[Turn]) -> None:
    for turn in turns:
        for text in (turn.text, turn.reasoning) if turn.reasoning else (turn.text,):
            if ("litellm" in text or text[:6] == "<trunc") and _SHORTENED.search(text):
                raise LeftOut("incomplete")
