"""Reads CSV as JSON rows."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.text import Quirks, UnreadableError, split_lines
from airflow_agentrft.datasets.schema import Schema
from airflow_agentrft.datasets.spelling import plain_name

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_HEADER_WITHIN = 30
_NOTE = re.compile(r"#|sep=")


class BrokenRecord(bytes):
    """The cells, as a JSON list, of a record that does not fit the header. The records after it can still be read."""

    reason: str


class _Layout(NamedTuple):
    separator: str
    header_at: int
    """How many records come before the header."""


def has_header(head: bytes, schema: Schema) -> bool:
    return not re.search(rb'(?m)^[ \t]*\{[ \t]*"', head) and _by_known_column(_samples(head), schema) is not None


def csv_rows(head: bytes, chunks: Iterator[bytes], schema: Schema, quirks: Quirks) -> Iterator[tuple[int, bytes]]:
    samples = _samples(head)
    layout = _by_known_column(samples, schema) or _by_shape(samples)
    if layout.separator != ",":
        quirks.breaks(f"separates its cells with {_SEPARATORS[layout.separator]}")
    if layout.header_at:
        quirks.breaks("has lines above its header")
    # Cells are text: the spaces in "a, b" are dropped only where the header shows them to be padding.
    padded = any(cell.startswith(" ") for row in samples[layout.separator][layout.header_at :][:1] for cell in row[1:])
    records = islice(_records(chunks, layout.separator, padded), layout.header_at, None)
    header_line, header = next(records, (1, []))
    names = _column_names(header, header_line, schema)
    if padded:
        quirks.breaks("has spaces after its separators")
    for number, cells in records:
        if not "".join(cells).strip():
            yield number, b""
        elif cells == header:
            quirks.breaks("repeats its header")
        elif len(names) == 1 and _is_prose(cells, layout.separator):
            quirks.breaks("has one column, with commas outside quotes")
            yield number, msgspec.json.encode({names[0]: ",".join(cells)})
        elif "".join(cells[len(names) :]).strip():
            broken = BrokenRecord(msgspec.json.encode(cells))
            broken.reason = (
                f"the row has {len(cells)} cells, but the header has {len(names)}. "
                f"Put double quotes around text that holds {_SEPARATORS[layout.separator]}"
            )
            yield number, broken
        else:
            if len(cells) != len(names):
                quirks.may_break("has rows of uneven length")
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield number, msgspec.json.encode(row)


def _samples(head: bytes) -> dict[str, list[list[str]]]:
    """The first records, as each separator would cut them."""
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    text = head.decode("utf-8", "replace")
    samples: dict[str, list[list[str]]] = {separator: [] for separator in _SEPARATORS}
    for separator, records in samples.items():
        with suppress(csv.Error):
            records.extend(islice(csv.reader(io.StringIO(text, newline=""), delimiter=separator), _HEADER_WITHIN))
    return samples


def _by_known_column(samples: dict[str, list[list[str]]], schema: Schema) -> _Layout | None:
    """The first record that names a column the technique needs, cut by the separator that finds most columns."""
    found = [
        (index, -len(cells), rank, separator)
        for rank, (separator, records) in enumerate(samples.items())
        for index, cells in enumerate(records)
        if any(plain_name(cell.strip(' "')) in schema.header_words for cell in cells)
        and not _is_title(samples, cells, index)
    ]
    if not found:
        return None
    index, _, _, separator = min(found)
    records = samples[separator]
    known = [position for position, cell in enumerate(records[index]) if plain_name(cell) in schema.known_columns]
    if len(known) != 1 or _is_below_titles(records, index):
        return _Layout(separator, index)
    if known[0]:  # Below records of the same width, one such word in a later column is a value.
        return None
    raise UnreadableError(
        f"{records[index][0]!r} could be the header or a value. Put the header first, with a {schema.main_fields[0]!r} "
        "column",
        index + 1,
    )


def _is_below_titles(records: list[list[str]], index: int) -> bool:
    """Whether what stands above a record can only be titles and notes, so that no row is lost by dropping it."""
    width = len(records[index])
    row_like = [cells for cells in records[:index] if _filled(cells) >= width and not _NOTE.match(cells[0])]
    if not row_like:
        return True
    # An empty row sets a title apart, unless the whole table is double-spaced.
    set_apart = not _filled(records[index - 1]) and all(map(_filled, records[index + 1 : index + 2]))
    # In a table of one column every line is as wide as a row. There a title is a phrase, and a header one word.
    titled = width == 1 and " " in row_like[0][0].strip()
    return (set_apart or titled) if len(row_like) == 1 else set_apart and (titled or width > 1)


def _by_shape(samples: dict[str, list[list[str]]]) -> _Layout:
    """With no known column to go by: the separator that cuts most records to one width, and the first such record."""
    best, layout = 0, None
    for separator, records in samples.items():
        widths = [len(cells) for cells in records if any(cells)]
        width = max(widths, key=widths.count, default=0)
        if width > 1 and widths.count(width) > max(best, len(widths) // 2):
            best, layout = widths.count(width), separator
    separator = layout or ","
    records = samples[separator]
    first = next((index for index, cells in enumerate(records) if any(cells)), 0)
    if layout and _filled(records[first]) == 1 and records[first][0]:
        raise UnreadableError(
            "this is either a title or a header with too few columns. Put the header first, with a 'prompt' column",
            first + 1,
        )
    return _Layout(separator, first)


def _is_title(samples: dict[str, list[list[str]]], record: list[str], index: int) -> bool:
    """A lone word such as "Prompt" above a wider record that holds the same word."""
    word = plain_name("".join(record))
    below = (cells for records in samples.values() for cells in records[index + 1 : index + 4])
    return _filled(record) == 1 and any(_filled(cells) > 1 and word in map(plain_name, cells) for cells in below)


def _is_prose(cells: list[str], separator: str) -> bool:
    """Where the separator is a semicolon, a spreadsheet leaves commas unquoted. In prose a space follows each."""
    return separator == "," and _filled(cells[1:]) > 0 and all(cell.startswith(" ") for cell in cells[1:])


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _column_names(header: list[str], line: int, schema: Schema) -> list[str]:
    """A name for each column. Unnamed ones are dropped, unless the service would take one as the prompt."""
    names: list[str] = []
    has_main = any(plain_name(cell) in schema.header_words for cell in header)
    for position, cell in enumerate(header, start=1):
        if cell in names and plain_name(cell) in schema.known_columns:
            raise UnreadableError(f"two columns are named {cell!r}. Rename one", line)
        if not cell.strip():
            names.append("" if has_main else f"column {position}")
        else:
            names.append(f"{cell} ({position})" if cell in names else cell)
    return names


def _records(chunks: Iterator[bytes], separator: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, batch in split_lines(chunks):
            for line in batch:
                size += len(line)
                if size > limits.MAX_ROW_BYTES:
                    raise UnreadableError(limits.ROW_TOO_LONG, start)
                yield line.decode()

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=padded, strict=True)
    try:
        for cells in reader:
            yield start, cells
            start, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise UnreadableError(
            "a quote is not closed, or a quote or line break is out of place. "
            'Put double quotes around the cell and write each quote inside it as ""',
            start,
        ) from error
