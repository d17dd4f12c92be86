"""Reads CSV as JSON rows. The header is the first record that names a column which the technique needs."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from statistics import median_low
from typing import NamedTuple

import msgspec

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.read.text import Quirks, Text, UnreadableError
from airflow_agentrft.datasets.schema import Schema

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_HEADER_WITHIN = 30
#: How a comment begins, and the line that tells Excel the separator.
_NOTES = ("#", "sep=")

#: The first records of a file, as each separator would cut them.
_Samples = dict[str, list[list[str]]]


class BrokenRecord(bytes):
    """The cells, as a JSON list, of a record that does not fit the header. The records after it can still be read."""

    reason: str


class _Header(NamedTuple):
    separator: str
    records_above: int
    cells: list[str]


def has_header(head: str, schema: Schema) -> bool:
    return not re.search(r'(?m)^[ \t]*\{[ \t]*"', head) and _named_header(_samples(head), schema) is not None


def csv_rows(text: Text, schema: Schema, quirks: Quirks) -> Iterator[tuple[int, bytes]]:
    samples = _samples(text.head)
    separator, above, cells = _named_header(samples, schema) or _first_record(samples)
    if separator != ",":
        quirks.breaks(f"separates its cells with {_SEPARATORS[separator]}")
    if above:
        quirks.breaks("has lines above its header")
    # Cells are text: the space in "a, b" is dropped only if the header has such spaces too.
    if padded := any(cell.startswith(" ") for cell in cells[1:]):
        quirks.breaks("has spaces after its separators")
    records = _records(text, separator, padded)
    titles = [_filled(cells) for _, cells in islice(records, above)]
    header_line, header = next(records, (1, []))
    names = _column_names(header, header_line, schema)
    for number, cells, is_header in _with_later_headers(records, header, titles, schema):
        if is_header:
            quirks.breaks("repeats its header")
            spelt = {plain_name(name): name for name in header}
            names = _column_names([spelt.get(plain_name(cell), cell) for cell in cells], number, schema)
        elif not "".join(cells).strip():
            yield number, b""
        elif "".join(cells[len(names) :]).strip():
            broken = BrokenRecord(msgspec.json.encode(cells))
            broken.reason = (
                f"the row has {len(cells)} cells, but the header has {len(names)}. "
                f"Put double quotes around text that holds {_SEPARATORS[separator]}"
            )
            yield number, broken
        else:
            if len(cells) != len(names):
                quirks.may_break("has rows of uneven length")
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield number, msgspec.json.encode(row)


def _with_later_headers(
    records: Iterator[tuple[int, list[str]]], header: list[str], titles: list[int], schema: Schema
) -> Iterator[tuple[int, list[str], bool]]:
    """Each record, and whether it is a header. Files joined with `cat` bring their own headers and titles.

    :param titles: how many cells are filled in each record above the first header.
    """
    names = {plain_name(cell) for cell in header} - {""}
    main = names.intersection(schema.header_words)
    needed = main if len(main) > 1 else names
    word = min(needed, default="").partition("_")[0]
    held: deque[tuple[int, list[str], bool]] = deque()
    for number, cells in records:
        is_header = False
        if needed and word in "".join(cells).lower():
            found = {plain_name(cell) for cell in cells} - {""}
            is_header = found >= needed if len(needed) > 1 else found == needed
            if len(cells) == 1 < len(needed) and needed <= set(map(plain_name, re.split(r"[,;\t|]", cells[0]))):
                raise UnreadableError("this header has another separator than the first. Keep the files apart", number)
        if is_header and [_filled(above) for _, above, _ in held] == titles:
            held.clear()
        held.append((number, cells, is_header))
        while len(held) > (0 if is_header else len(titles)):
            yield held.popleft()
    yield from held


def _samples(head: str) -> _Samples:
    # The limit is the process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    samples: _Samples = {separator: [] for separator in _SEPARATORS}
    for separator, records in samples.items():
        with suppress(csv.Error):
            records.extend(islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator), _HEADER_WITHIN))
    return samples


def _named_header(samples: _Samples, schema: Schema) -> _Header | None:
    def known(cells: list[str], words: tuple[str, ...]) -> list[str]:
        return [cell for cell in cells if plain_name(cell.strip(' "')) in words]

    found = [
        _Header(separator, index, cells)
        for separator, records in samples.items()
        for index, cells in enumerate(records)
        if known(cells, schema.header_words)
    ]
    if not found:
        return None
    found.sort(key=lambda header: (header.records_above, -len(header.cells)))
    # A title such as "Prompt" names a column too. The wider record just below it is then the header.
    nearby = [header for header in found if header.records_above <= found[0].records_above + 3]
    header = next((header for header in nearby if _filled(header.cells) > 1), found[0])
    names = known(header.cells, schema.known_columns)
    if len(names) == 1 and not _only_titles_above(samples[header.separator], header):
        raise UnreadableError(
            f"{names[0]!r} could be the header or a value. Delete any title, so that the first line is the header, "
            f"with a {schema.main_fields[0]!r} column",
            header.records_above + 1,
        )
    return header


def _only_titles_above(records: list[list[str]], header: _Header) -> bool:
    """A line that is as wide as the header may be a row. One such line is a title if an empty row sets it apart."""
    at = header.records_above
    wide = sum(_filled(cells) >= len(header.cells) and not cells[0].startswith(_NOTES) for cells in records[:at])
    return not wide or (wide == 1 and not _filled(records[at - 1]) and all(map(_filled, records[at + 1 : at + 2])))


def _first_record(samples: _Samples) -> _Header:
    """The header of a table with no known column, cut by the separator that also cuts most of the other records."""

    def fit(separator: str) -> tuple[bool, bool, int]:
        widths = [len(cells) for cells in samples[separator] if any(cells)] or [0]
        usual = median_low(widths)
        return usual > 1, usual == widths[0], usual

    separator = max(samples, key=fit)
    index, cells = next(((index, cells) for index, cells in enumerate(samples[separator]) if any(cells)), (0, []))
    if fit(separator)[0] and _filled(cells) == 1 and cells[0]:
        raise UnreadableError(
            "this is either a title or a header with too few columns. Put the header first, with a 'prompt' column",
            index + 1,
        )
    return _Header(separator, index, cells)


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


def _records(text: Text, separator: str, padded: bool) -> Iterator[tuple[int, list[str]]]:
    start, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in text.lines():
            if not size:  # Each of several joined files may start with a byte-order mark.
                line = line.removeprefix("\ufeff")
            size += len(line)
            if size > limits.MAX_ROW_BYTES:
                raise UnreadableError(limits.ROW_TOO_LONG, start)
            yield line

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
