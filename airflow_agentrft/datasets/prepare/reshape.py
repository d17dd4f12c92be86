"""Applies the user's `columns` and `transform` to a row."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from airflow_agentrft.datasets.read.parsing import encode_row, parse_if_json, parse_line
from airflow_agentrft.datasets.read.spelling import plain_name
from airflow_agentrft.datasets.schema import Row, RowError

log = logging.getLogger(__name__)

_ABSENT = object()


class Reshape:
    def __init__(
        self, columns: dict[str, str], transform: Callable[[Row], Any] | None, redact: Callable[[str], str]
    ) -> None:
        self._columns = columns
        self._transform = transform
        self._redact = redact
        self._has_failed = False
        #: The user's names that some row has had.
        self.seen: set[str] = set()

    def __call__(self, row: Row) -> Row | None:
        row = self._renamed(row) if self._columns else row
        return self._transformed(row, self._transform) if self._transform else row

    def _renamed(self, row: Row) -> Row:
        """A row that lacks a column is left alone: its file may use our names already."""
        renamed, moved, names = dict(row), {}, tuple(row)
        for ours, theirs in self._columns.items():
            if (name := _column_named(theirs, names)) is not None:
                renamed.pop(name, None)
                moved[ours] = row[name]
            elif (value := _nested(row, theirs)) is not _ABSENT:
                moved[ours] = value
            else:
                continue
            self.seen.add(theirs)
        for ours, value in moved.items():
            _put(renamed, ours, value)
        return renamed

    def _transformed(self, row: Row, transform: Callable[[Row], Any]) -> Row | None:
        try:
            result = transform(row)
        except Exception as error:
            if not self._has_failed:
                log.warning("The transform failed on a row. Only this first traceback is shown.", exc_info=True)
            self._has_failed = True
            # Quoted or cut short, a secret would no longer be recognized.
            words = self._redact(str(error))[:200]
            raise RowError(None, f"the transform raised {type(error).__name__}({words!r})") from None
        if result is None:
            return None
        if not isinstance(result, dict):
            raise RowError(None, f"the transform returned a {type(result).__name__}. Return a dict, or None")
        try:
            # The rules must see what will be written: a date as text, and a tuple as a list.
            return parse_line(encode_row(result, strict=True))[0]
        except (TypeError, ValueError, RecursionError) as error:
            raise RowError(
                None, f"the transform returned a row that JSON cannot hold: {self._redact(str(error))}"
            ) from None


def value_at(row: Row, path: str) -> object:
    """A field named as in `columns`. None if the row lacks it."""
    if (name := _column_named(path, tuple(row))) is not None:
        return row[name]
    return None if (value := _nested(row, path)) is _ABSENT else value


@lru_cache(maxsize=256)
def _column_named(wanted: str, names: tuple[str, ...]) -> str | None:
    alike = [name for name in names if plain_name(name) == plain_name(wanted)]
    return wanted if wanted in names else alike[0] if len(alike) == 1 else None


def _nested(row: Row, path: str) -> object:
    value: Any = row
    for name in path.split("."):
        value = parse_if_json(value)  # A table or a tracing tool holds objects as JSON text.
        if isinstance(value, dict) and name in value:
            value = value[name]
        elif isinstance(value, list) and name.removeprefix("-").isdecimal() and -len(value) <= int(name) < len(value):
            value = value[int(name)]
        else:
            return _ABSENT
    return value


def _put(row: Row, path: str, value: object) -> None:
    name, _, rest = path.partition(".")
    if rest:
        row[name] = dict(row[name]) if isinstance(row.get(name), dict) else {}
        _put(row[name], rest, value)
    else:
        row[name] = value
