"""Reads every supported format as batches of JSON rows, so that one set of rules serves them all."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO

from airflow_agentrft.datasets.read import tables
from airflow_agentrft.datasets.read.cells import Batch, Columns, with_columns_known
from airflow_agentrft.datasets.read.json_stream import array_rows, object_rows
from airflow_agentrft.datasets.read.parquet import parquet_rows
from airflow_agentrft.datasets.read.text import Quirks, Text, UnreadableError, unpacked
from airflow_agentrft.datasets.schema import Schema

SUFFIXES = {".jsonl": "JSONL", ".json": "a JSON array", ".csv": "CSV", ".parquet": "Parquet"}
_DATA_SUFFIXES = {*SUFFIXES, ".ndjson", ".tsv", ""}
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "license", "manifest.json", "readme", "state.json"}
_BATCH_BYTES = 1 << 16


class Reader:
    """One pass over one file. `quirks` is complete once the batches are used up.

    :param finds_types: whether to fill `columns` for a CSV, which may take reading all of it before the first batch.
    """

    def __init__(self, uri: str, schema: Schema, encoding: str | None, *, finds_types: bool = False) -> None:
        self.columns: Columns = {}
        self._finds_types = finds_types
        self.quirks = Quirks()
        self._encoding = encoding
        self.unit = "line"
        #: The file's format, once `batches` has looked at it.
        self.kind = "JSONL"
        self._suffix = suffix_of(uri)
        self._schema = schema

    def batches(self, stream: IO[bytes]) -> Iterator[Batch]:
        file = unpacked(stream, self.quirks)
        if file.peek().startswith(b"PAR1"):
            self.unit = "row"
            self._found("Parquet")
            return _batched(parquet_rows(file))
        text = Text(file, self._encoding, self.quirks)
        if "\0" in text.head[:100].partition("\n")[0]:
            raise UnreadableError("it is not text. Save an Excel workbook as CSV, and unpack any archive but gzip")
        if text.head.startswith("```"):
            raise UnreadableError("it is wrapped in a Markdown code fence. Delete the lines that start with ```", 1)
        if self._is_table(text.head):
            self._found("CSV")
            batches = _batched(tables.csv_rows(text, self._schema, self.quirks))
            return with_columns_known(batches, self.columns) if self._finds_types else batches
        if re.match(r"[ \t\r\n]*\[", text.head):
            self._found("a JSON array")
            return _batched(array_rows(text))
        if re.match(r"\s*\{[ \t]*[\r\n]", text.head):
            self.quirks.breaks("spreads each row over several lines")
            return _batched(object_rows(text))
        self._found("JSONL")
        return text.raw_lines() if text.is_plain else _batched(enumerate(map(str.encode, text.lines()), start=1))

    def _is_table(self, head: str) -> bool:
        if re.match(r'\s*(\[\s*)?\{\s*"', head):
            return False
        return self._suffix in (".csv", ".tsv") or tables.has_header(head, self._schema)

    def _found(self, kind: str) -> None:
        self.kind, named = kind, SUFFIXES.get(self._suffix)
        if not self._schema.takes_tables:
            if kind != "JSONL":
                self.quirks.breaks(f"is {kind}, not JSONL")
        # Guess: the service picks its reader by the file's suffix, as the SageMaker SDK does.
        elif named is None:
            self.quirks.may_break(f"is {kind}, but its name does not say so")
        elif named != kind:
            self.quirks.breaks(f"is {kind}, but is named {self._suffix}")


def suffix_of(uri: str) -> str:
    return PurePosixPath(uri.lower().removesuffix(".gz")).suffix


def looks_like_data(uri: str) -> bool:
    name = PurePosixPath(uri).name.lower()
    return suffix_of(uri) in _DATA_SUFFIXES and name not in _NOT_DATA and not name.startswith((".", "_"))


def _batched(rows: Iterator[tuple[int, bytes]]) -> Iterator[Batch]:
    numbers, lines, size = list[int](), list[bytes](), 0
    try:
        for number, line in rows:
            numbers.append(number)
            lines.append(line)
            size += len(line) + 1
            if size >= _BATCH_BYTES:
                yield numbers, lines
                numbers, lines, size = [], [], 0
    except UnreadableError:
        yield numbers, lines
        raise
    yield numbers, lines
