"""Picks the rows of a dataset on which a reward is tried."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice
from typing import Any

from airflow_agentrft.datasets.read.parsing import parse_row
from airflow_agentrft.datasets.read.readers import Reader
from airflow_agentrft.datasets.read.spelling import with_plain_names
from airflow_agentrft.datasets.read.text import UnreadableError, check_encoding
from airflow_agentrft.datasets.schema import Row, RowError, Schema
from airflow_agentrft.datasets.storage import DataFile, list_files, open_file
from airflow_agentrft.errors import InvalidInputError

SAMPLE_ROWS = 8
_ROWS_READ = 1000

#: Where a row stands, such as "s3://acme/train.jsonl, line 3", and the row.
PlacedRow = tuple[str, Row]


def sample_rows(
    dataset: str,
    s3: Any,
    encoding: str | None = None,
    count: int = SAMPLE_ROWS,
    techniques: Sequence[str] = ("evaluation", "RLVR"),
) -> list[PlacedRow]:
    """Rows spread evenly over the start of the dataset. Rows with unusual fields come first: they break rewards."""
    check_encoding(encoding)
    if not dataset.strip():  # As a path, it would mean every file under the working directory.
        raise InvalidInputError("The dataset's name is empty. Give a file, a folder or an S3 URI.")
    files, schemas = list_files(dataset, s3), [Schema.named(name) for name in techniques]
    rows = list(islice((row for file in files for row in _rows(file, s3, encoding, schemas)), max(count, _ROWS_READ)))
    if not rows:
        raise InvalidInputError(f"The dataset {dataset} {'has no rows' if files else 'does not exist'}.")
    first_of_each_kind = {frozenset(row): number for number, (_, row) in reversed(list(enumerate(rows)))}
    spread = (step * len(rows) // count for step in range(count))
    chosen = list(dict.fromkeys([*sorted(first_of_each_kind.values()), *spread]))[:count]
    return [rows[number] for number in sorted(chosen)]


def _rows(file: DataFile, s3: Any, encoding: str | None, schemas: list[Schema]) -> Iterator[PlacedRow]:
    reader, place = Reader(file.uri, schemas[0], encoding), file.uri
    try:
        with open_file(file, s3) as stream:
            for numbers, lines in reader.batches(stream):
                for number, line in zip(numbers, lines, strict=True):
                    place = f"{file.uri}, {reader.unit} {number}"
                    if text := line.decode("utf-8-sig").strip(" \t\r\n\x1a"):
                        yield place, reduce(with_plain_names, schemas, parse_row(text)[0])
    except (RowError, UnreadableError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"{place}: {error}. Check the dataset with `agentrft validate`.") from error
