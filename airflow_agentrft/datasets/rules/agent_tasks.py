"""The rules for an agent's task. The service hands the agent its prompt unread, so the row is no chat."""

import re

from airflow_agentrft.datasets.chat import TEXT, Chat, Turn
from airflow_agentrft.datasets.findings import some
from airflow_agentrft.datasets.layouts.fields import required
from airflow_agentrft.datasets.read.parsing import sorted_json
from airflow_agentrft.datasets.schema import Doubt, Row, RowError, Schema, kind_of

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uu?id|guid|idx|index|key)$|^unnamed)|[a-z]I[dD]$")
_ID_VALUE = re.compile(r"\d+|[0-9a-fA-F-]{32,}")


def read_task(row: Row, column: str, schema: Schema) -> Chat:
    """:param column: "prompt", or else the first column of the file's first row, which the service then takes."""
    if column != "prompt" and "prompt" in row:
        raise RowError("prompt", "is in this row but not in the file's first row. Give every row a 'prompt'")
    chat = Chat(row, row.copy(), form=TEXT)
    if (prompt := chat.fields.pop(column, None)) is None:
        required(row, column, schema.name)
    if column != "prompt":
        chat.doubts.append(_first_column(row, column))
    if type(prompt) is not str:
        chat.doubts.append(Doubt(column, f"is {kind_of(prompt)}, but the agent is handed text"))
        prompt = sorted_json(prompt)
    chat.turns = [Turn("user", prompt, column)]
    return chat


def _first_column(row: Row, column: str) -> Doubt:
    prompt, named = row[column], some([column])
    if isinstance(prompt, dict | list) and column != "messages":
        raise RowError("prompt", f"is missing, and the first column, {named}, is {kind_of(prompt)}", misnamed=True)
    taken = f"is missing, so the service silently takes the first column, {named}"
    is_nested = any(isinstance(value, dict) and "prompt" in value for value in row.values())
    if is_nested or _ID_NAME.search(column):
        raise RowError("prompt", f"{taken}, which is an id. Name the prompt's column 'prompt'", misnamed=True)
    if _ID_VALUE.fullmatch(str(prompt)):
        return Doubt("prompt", f"{taken}, which holds an id", unfit=True)
    return Doubt("prompt", f"{taken}, as the prompt")
