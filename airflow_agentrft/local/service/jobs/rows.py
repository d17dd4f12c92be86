"""Reads a dataset as strictly as the service is expected to: UTF-8, and nothing mended."""

import csv
import io
import json
from typing import Any

from airflow_agentrft.local.service.errors import JobFailed
from airflow_agentrft.local.service.http.wire import Json


def read_rows(uri: str, content: bytes, *, any_format: bool) -> list[Json]:
    """Single-turn jobs take only JSONL; agent jobs go by the file's extension."""
    suffix = uri.rpartition(".")[2].lower() if any_format else "jsonl"
    try:
        rows = _parse(suffix, content)
    except (ValueError, csv.Error, OSError, RecursionError) as error:
        raise JobFailed(f"ClientError: Invalid input error: {uri} could not be read: {error}") from error
    if not isinstance(rows, list) or not all(isinstance(row, dict) and row for row in rows):
        raise JobFailed(f"ClientError: Invalid input error: each row of {uri} must be an object with fields")
    return rows


def _parse(suffix: str, content: bytes) -> Any:
    if suffix == "parquet":
        from pyarrow import parquet

        return parquet.read_table(io.BytesIO(content)).to_pylist()
    text = content.decode()
    if suffix == "csv":
        return list(csv.DictReader(io.StringIO(text, newline="")))
    if suffix == "json":
        return json.loads(text)
    # Guess: blank lines are skipped.
    return [json.loads(line) for line in text.split("\n") if line.strip()]
