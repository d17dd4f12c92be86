"""Respells field names and roles that were saved in another case or with spaces."""

import re
from dataclasses import replace
from functools import lru_cache
from operator import is_not
from typing import Any

from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.schema import CHAT_FIELDS, ROLES, Row, RowError, Schema

_HEADER_WORDS = ("instruction", "output", "question", "answer")


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def with_layout_columns(schema: Schema, *mapped: str) -> Schema:
    """The schema, able to find the header of a table that is in another layout or has the `mapped` columns."""
    # An agent's table may be one column of prompts, in which "Answer" is a row like any other.
    return replace(schema, other_columns=(*map(plain_name, mapped), *(() if schema.takes_tables else _HEADER_WORDS)))


def with_plain_names(row: Row, schema: Schema) -> Row:
    """The row with "Prompt " spelt "prompt", and "User" spelt "user". The same object if nothing is misspelt."""
    if renames := plain_names(tuple(row), schema):
        row = {renames.get(name, name): value for name, value in row.items()}
    if schema.takes_tables:  # The service hands an agent its prompt unread, so roles inside it are the user's affair.
        return row
    for field in CHAT_FIELDS:
        if field in schema.main_fields and isinstance(chat := row.get(field), list):
            plain = list(map(plain_message, chat))
            if any(map(is_not, plain, chat)):
                row = row | {field: plain}
    return row


def plain_message(message: Any) -> Any:
    if not isinstance(message, dict) or (message.get("role") in ROLES and "content" in message):
        return message
    plain = {plain_name(name) if plain_name(name) in ("role", "content") else name: message[name] for name in message}
    if isinstance(role := plain.get("role"), str) and plain_name(role) in ROLES:
        plain["role"] = plain_name(role)
    return plain if plain != message and len(plain) == len(message) else message


@lru_cache(maxsize=64)
def plain_names(names: tuple[str, ...], schema: Schema) -> dict[str, str]:
    """The usual spelling of each misspelt name."""
    renames = {name: plain for name in names if (plain := plain_name(name)) in schema.fields and plain not in names}
    # Beside correctly spelt main fields, a "System" column may well be the user's own.
    if not any(plain in schema.main_fields for plain in renames.values()):
        return {}
    for plain in renames.values():
        if len(rivals := [name for name in renames if renames[name] == plain]) > 1:
            raise RowError(plain, f"could be any of {some(rivals)}. Keep one")
    return renames
