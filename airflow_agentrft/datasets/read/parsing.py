"""Parses one line of JSON into a row, or says why it is none."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any, NewType, cast

import msgspec

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.schema import Row, RowError, kind_of

NOT_STRICT = "the row holds NaN, Infinity or half a surrogate pair, which strict JSON readers refuse"
NUMBER_TOO_LONG = "a number is too long to read. Write it as text"
_ORDINARY_DEPTH = 12
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
#: Writes JSON as a model should learn to write it: with the usual spaces, and no escapes for other scripts.
json_text = json.JSONEncoder(ensure_ascii=False).encode


@cache
def ordinary_decoder() -> Callable[[bytes], Row]:
    """Decodes a strict JSON object of ordinary depth, and raises `ValueError` for anything else.

    msgspec has no limit on nesting, but a type can spell one out. That spares nearly all rows a second walk.
    """
    scalar: Any = str | int | float | bool | None
    value, named = scalar, cast(Any, NewType)
    for _ in range(_ORDINARY_DEPTH - 1):
        # Without a name of its own, each level would take twice as long to hash as the last.
        value = named("Value", scalar | list[value] | dict[str, value])  # type: ignore[valid-type]
    return msgspec.json.Decoder(dict[str, value]).decode  # type: ignore[valid-type]


def parse_line(line: bytes) -> tuple[Row, bool]:
    """As `parse_row`, and quicker for ordinary rows. Raises `UnicodeDecodeError` too."""
    try:
        return ordinary_decoder()(line), True
    except ValueError:
        return parse_row(line.decode())


def parse_row(text: str) -> tuple[Row, bool]:
    """The row, and whether it is strict JSON. Python's own encoder also writes NaN and halves of surrogate pairs."""
    strict = True
    try:
        try:
            row = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeError):
            row, strict = json.loads(text), False
    except RecursionError:
        raise RowError(None, limits.TOO_DEEP) from None
    except ValueError as error:
        raise RowError(None, _why_not_json(text, error)) from None
    if not isinstance(row, dict):
        raise RowError(None, not_an_object(row))
    if text.count("{") + text.count("[") > limits.MAX_DEPTH and _too_deep(row):
        raise RowError(None, limits.TOO_DEEP)
    return row, strict


def encode_row(row: Row, strict: bool) -> bytes:
    """msgspec would write NaN as null, and refuse half a surrogate pair."""
    try:
        if strict:
            return msgspec.json.encode(row)
    except UnicodeError:
        pass
    return json.dumps(row, ensure_ascii=False).encode("utf-8", "backslashreplace")


def parse_if_json(value: object) -> Any:
    """Parses text that holds a JSON object or list. Anything else comes back as it is."""
    if type(value) is not str or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return msgspec.json.decode(value)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(value)  # It also reads NaN and half a surrogate pair.
    except (ValueError, RecursionError):
        return value


def sorted_json(value: object) -> str:
    """Text as it is, and anything else as JSON that the order of its keys does not change."""
    try:
        return value if type(value) is str else _encode_sorted(value).decode()
    except UnicodeError:  # msgspec refuses half a surrogate pair.
        return json.dumps(value, sort_keys=True, default=msgspec.structs.asdict)


def not_an_object(value: object) -> str:
    return f"the row is {kind_of(value)}. Write each row as one JSON object"


def _too_deep(row: Row) -> bool:
    level: list[Any] = [row]
    for _ in range(limits.MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True


def _why_not_json(text: str, error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return NUMBER_TOO_LONG
    if text.startswith("{'"):
        return "this is a Python dict, not JSON. Write it with json.dumps"
    if not text.startswith(("{", "[")):
        return "this is not a JSON object. Remove titles and comments, and keep each row on one line"
    if error.msg == "Extra data":
        return f"more follows the row at column {error.colno}. Put one object on each line, with no comma after it"
    return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
