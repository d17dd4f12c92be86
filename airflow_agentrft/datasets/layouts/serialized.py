"""Finds chats that are stored as JSON text, and takes away what CSV and Parquet add to a row."""

from collections.abc import Callable
from typing import Any

from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import ROLES, Row

NAME = "chats stored as JSON text"
CHAT_FIELDS = ("messages", "prompt", "completion", "chosen", "rejected")
_SPEAKERS = (*ROLES, "human", "gpt")
_TEXT_FIELDS = ("prompt", "completion", "chosen", "rejected", "query", "instruction", "question", "output", "answer")
#: In other cells, JSON may be the very text that the model should write.
_OBJECT_FIELDS = ("tools", "toolConfig", "reward_model", "extra_info", "metadata", "images", "scores")


def with_chat_parsed(row: Row, name: str) -> Row:
    """The same object unless the field holds a message, a list of them or a whole request as JSON text."""
    value, beside = parse_if_json(row[name]), {}
    if type(value) is dict and type(value.get("messages")) is list:
        value, beside = value["messages"], {part: value[part] for part in ("system", "tools") if value.get(part)}
    messages = value if type(value) is list else [value]
    if (name == "messages" and type(value) is list) or (messages and all(map(_is_message, messages))):
        return beside | row | {name: messages}
    return row


def _is_message(value: Any) -> bool:
    if type(value) is not dict or value.get("role", value.get("from")) not in _SPEAKERS:
        return False
    return "content" in value or "value" in value or "tool_calls" in value


def from_csv(row: Row) -> Row:
    """An empty cell is a field that the row lacks, unless it is a question or an answer that was left empty."""
    is_chat = row.get("messages") or row.get("conversations")
    row = {name: cell for name, cell in row.items() if cell != "" or (name in _TEXT_FIELDS and not is_chat)}
    for name in _OBJECT_FIELDS:
        if name in row and isinstance(value := parse_if_json(row[name]), dict | list):
            row[name] = value
    if "schemaVersion" in row and type(system := parse_if_json(row.get("system"))) is list:
        row["system"] = system
    return row


def from_parquet(value: Any) -> Any:
    """Parquet gives every object all the fields that any object in its place has, and fills the gaps with nulls."""
    if type(value) is dict:
        return {
            name: from_parquet(inner) if isinstance(inner, dict | list) else inner
            for name, inner in value.items()
            if inner is not None or (name == "content" and value.get("tool_calls"))
        }
    return [from_parquet(item) for item in value] if type(value) is list else value


FROM_TABLE: dict[str, Callable[[Row], Row]] = {"CSV": from_csv, "Parquet": from_parquet}
