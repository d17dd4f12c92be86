"""Reads which questions a finished dataset asks, so that they can be kept out of another one."""

from collections.abc import Iterator, Sequence
from typing import Any

from airflow_agentrft.datasets import storage
from airflow_agentrft.datasets.findings import Place, in_words
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.keys import asked_keys
from airflow_agentrft.datasets.read.readers import looks_like_data
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Doubt, RowError, Schema
from airflow_agentrft.datasets.storage import DataFile, LocationError


class Unread(list[str]):
    """Says where rows could not be read. Doubtful rows are kept."""

    gave_up = False

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None:
        if not self:
            self.append(f"{place}: {in_words(error.field, str(error))}")

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        return True


def examples_in(files: Sequence[DataFile], reading: ReadOptions, s3: Any, unread: Unread) -> Iterator[Example]:
    """Raises `LocationError` for a file that cannot be read to its end."""
    with storage.open_each(files, s3) as opened:
        for file, stream in opened:
            intake = Intake(file.uri, reading, unread)
            try:
                for examples in intake.batches(stream):
                    yield from examples
            except UnreadableError as error:
                raise LocationError(f"{intake.place(error.line)}: {error}.") from error


def asked_in(uri: str, technique: str, s3: Any) -> set[int]:
    """The `asked_key` of every prompt that training on `uri` teaches."""
    listed = storage.list_files(uri, s3)
    if not (files := [file for file in listed if looks_like_data(file.uri)] or listed):
        raise LocationError(f"There is nothing at {uri}.")
    schema = Schema.named(technique)
    examples = examples_in(files, ReadOptions(schema, convert=True), s3, Unread())
    return {key for example in examples for key in asked_keys(example.questions, schema)}
