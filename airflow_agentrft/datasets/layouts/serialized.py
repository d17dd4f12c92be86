"""Finds chats that are stored as JSON text."""

from typing import Any

from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import ROLES, Row

NAME = "chats stored as JSON text"
_SPEAKERS = (*ROLES, "human", "gpt")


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
