"""Finds the columns of a CSV that hold numbers, booleans or JSON. One cell such as 007 keeps its whole column text."""

import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import msgspec

from airflow_agentrft.datasets.read.parsing import encode_row, json_text, parse_if_json, parse_line
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.schema import Row

Batch = tuple[Sequence[int], list[bytes]]
"""Line numbers, and the rows as JSON text. A row may be blank, malformed or not UTF-8."""

#: The type of each column. A column of whole numbers counts as `float`, and one with no value yet has None.
Columns = dict[str, type | None]

#: A job reads these as objects or lists, whatever their other cells hold.
OBJECT_FIELDS = ("tools", "toolConfig", "reward_model", "extra_info", "metadata", "images", "scores")

_BOOLEANS = dict.fromkeys(("true", "True", "TRUE"), True) | dict.fromkeys(("false", "False", "FALSE"), False)
#: A longer whole number would not fit 64 bits.
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]+)?(e[-+][0-9]+)?")
#: A model reads or writes such a column, or a reward compares an answer with it. There, 42 is text.
_TEXT_WORDS = """
    prompt completion query instruction question input output answer response reply system context passage document
    truth expected solution target reference messages conversation conversations
"""
_TEXTS = frozenset(_TEXT_WORDS.split())


def value_of(cell: str) -> object:
    """A number only if writing it gives the cell again, unlike 007 and 1.10."""
    if not (match := _NUMBER.fullmatch(cell)):
        return _BOOLEANS[cell] if cell in _BOOLEANS else parse_if_json(cell)
    number = float(cell) if match.lastindex else int(cell)
    return number if str(number) == cell else cell


def with_columns_known(batches: Iterator[Batch], columns: Columns) -> Iterator[Batch]:
    """Fills `columns` before the first batch. Batches wait on disk for as long as a column may be other than text."""
    with tempfile.TemporaryFile() as spool:
        held, failure = 0, None
        try:
            for batch in batches:
                pickle.dump(batch, spool)
                held += 1
                _note_types(batch[1], columns)
                if set(columns.values()) <= {str}:
                    break
        except UnreadableError as error:
            failure = error
        spool.seek(0)
        yield from (pickle.load(spool) for _ in range(held))
    if failure:
        raise failure
    yield from batches


def text_columns(row: Row) -> Columns:
    """Stands in for the columns of a file in another format, which a CSV's must agree with."""
    return {name: str for name, value in row.items() if type(value) is str and value}


def mixed(columns: Iterable[tuple[str, type | None]]) -> list[str]:
    """The columns that have one type in one file and another in the next. A job would fail on them."""
    return [name for name, types in Counter(name for name, kind in set(columns) if kind).items() if types > 1]


def with_text_in(line: bytes, names: list[str]) -> bytes:
    row, strict = parse_line(line)
    texts = {name: json_text(row[name]) for name in names if not isinstance(row.get(name), str | None)}
    return encode_row(row | texts, strict) + b"\n" if texts else line


def _note_types(lines: list[bytes], columns: Columns) -> None:
    for line in lines:
        for name, cell in msgspec.json.decode(line).items() if line.startswith(b"{") else ():
            if (known := columns.setdefault(name, _type_by_name(name))) is not str and cell:
                kind = float if type(value := value_of(cell)) is int else type(value)
                columns[name] = kind if known in (None, kind) else str


@lru_cache(maxsize=1024)
def _type_by_name(name: str) -> type | None:
    plain = plain_name(name)
    is_text = plain in ("chosen", "rejected") or plain.rpartition("_")[2] in _TEXTS
    return str if is_text or name in OBJECT_FIELDS else None
