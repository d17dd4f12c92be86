"""Makes a row from CSV or Parquet equal to the same row from JSONL, by removing empty cells and restoring types."""

from typing import Any

from airflow_agentrft.datasets.layouts.fields import reach
from airflow_agentrft.datasets.read.cells import OBJECT_FIELDS, Columns, value_of
from airflow_agentrft.datasets.read.parsing import parse_if_json
from airflow_agentrft.datasets.schema import Row

_TEXT_FIELDS = ("prompt", "completion", "chosen", "rejected", "query", "instruction", "question", "output", "answer")
_NULL = "a null in a tool's arguments, which Parquet cannot tell from a missing argument"
_POINT = "the .0 of a whole number in a tool's arguments, since Parquet cannot tell 1.0 from 1"


def from_csv(row: Row, columns: Columns) -> Row:
    """An empty cell is a field that the row lacks, unless it is a question or an answer that was left empty."""
    is_chat = row.get("messages") or row.get("conversations")
    row = {
        name: value_of(cell) if columns.get(name) not in (None, str) and type(cell) is str else cell
        for name, cell in row.items()
        if cell != "" or (name in _TEXT_FIELDS and not is_chat)
    }
    for name in OBJECT_FIELDS:
        if name in row and isinstance(value := parse_if_json(row[name]), dict | list):
            row[name] = value
    if "schemaVersion" in row and type(system := parse_if_json(row.get("system"))) is list:
        row["system"] = system
    return row


class FromParquet:
    """Parquet gives an object every field that any object in its place has, as nulls, and turns 1 beside 1.5 into 1.0.

    A model learns to write a tool's arguments, so there the tool's schema says what was meant.
    """

    def __init__(self, saved: Row) -> None:
        #: The guesses that no schema settled.
        self.lost: set[str] = set()
        self._schemas: dict[str, Any] = {}
        #: Each call, the field of its arguments, and those as they were saved.
        self._calls: list[tuple[Row, str, Row]] = []
        self.row: Row = self._cleaned(saved)
        if self._calls and type(tools := saved.get("tools")) is str:
            self._cleaned(parse_if_json(tools))
        for call, field, arguments in self._calls:
            call[field] = self._meant(arguments, self._schemas.get(call["name"]))

    def _cleaned(self, value: Any, in_schema: bool = False) -> Any:
        if type(value) is not dict:
            if type(value) is list:
                return [self._cleaned(item, in_schema) for item in value]
            return int(value) if in_schema and _is_whole(value) else value
        is_named = type(value.get("name")) is str
        schemas = ("parameters", "input_schema", "inputSchema") if is_named else ()
        cleaned = {
            name: inner if type(inner) is str else self._cleaned(inner, in_schema or name in schemas)
            for name, inner in value.items()
            if inner is not None or (name == "content" and value.get("tool_calls"))
        }
        if is_named and not in_schema:
            field = "input" if "toolUseId" in cleaned or cleaned.get("type") == "tool_use" else "arguments"
            if type(value.get(field)) is dict:
                self._calls.append((cleaned, field, value[field]))
            for name in cleaned.keys() & schemas:
                self._schemas[value["name"]] = reach(cleaned[name], "json") or cleaned[name]
        return cleaned

    def _meant(self, value: Any, schema: Any) -> Any:
        if type(value) is list:
            return [self._meant(item, reach(schema, "items")) for item in value]
        if _is_whole(value):
            if "integer" not in str(reach(schema, "type")):
                self.lost.add(_POINT)
            return int(value)
        if type(value) is not dict:
            return value
        meant, required, declared = {}, reach(schema, "required"), reach(schema, "properties")
        for name, inner in value.items():
            its_schema = reach(declared, name)
            may_be_null = "null" in str([reach(its_schema, word) for word in ("type", "anyOf", "oneOf")])
            if inner is not None or (may_be_null and type(required) is list and name in required):
                meant[name] = self._meant(inner, its_schema)
            elif may_be_null or declared is None:
                self.lost.add(_NULL)
        return meant


def _is_whole(value: object) -> bool:
    return type(value) is float and value.is_integer() and abs(value) < 1 << 53
