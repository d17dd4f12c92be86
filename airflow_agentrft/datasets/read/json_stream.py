"""Reads rows that are not one to a line: a JSON array, or a run of indented objects."""

import json
import re
from collections.abc import Iterator

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.parsing import NUMBER_TOO_LONG, not_an_object
from airflow_agentrft.datasets.read.text import CHUNK_BYTES, Text, UnreadableError

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")
_NOT_CLOSED = "a bracket is never closed, so the file may be cut short"
_decode = json.JSONDecoder().raw_decode


def object_rows(text: Text) -> Iterator[tuple[int, bytes]]:
    cursor = _Cursor(text)
    while cursor.next_character():
        yield cursor.row()


def array_rows(text: Text) -> Iterator[tuple[int, bytes]]:
    cursor = _Cursor(text)
    cursor.skip("[")
    if not cursor.skip("]"):
        yield cursor.row()
        while cursor.skip(","):
            yield cursor.row()
        if not cursor.skip("]"):
            reason = "a comma is missing between two values" if cursor.next_character() else _NOT_CLOSED
            raise UnreadableError(reason, cursor.line)
    if cursor.next_character():
        raise UnreadableError("more follows the JSON array. Write one array, or one object a line", cursor.line)


class _Cursor:
    """A position in the text. Only the part around it is held in memory."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._held = ""
        self._at = 0
        self.line = 1

    def next_character(self) -> str:
        """Moves past white space. Empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._held, self._at)):
            self._move_to(len(self._held))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._at += is_next
        return is_next

    def row(self) -> tuple[int, bytes]:
        """The line on which the next row starts, and the row as it was written, but on one line."""
        if (first := self.next_character()) in ("", "]", ","):
            reason = "a value is missing. Remove any comma that follows the last one" if first else _NOT_CLOSED
            raise UnreadableError(reason, self.line)
        value, end = self._next_value()
        if not isinstance(value, dict):
            raise UnreadableError(not_an_object(value), self.line)
        line, row = self.line, self._held[self._at : end].encode()
        self._move_to(end)
        return line, _LINE_BREAK.sub(b"", row) if self.line > line or b"\r" in row else row

    def _next_value(self) -> tuple[object, int]:
        while True:
            try:
                return _decode(self._held, self._at)
            except json.JSONDecodeError as error:
                # A row that is only partly held fails too, so an error counts only once reading more cannot mend it.
                line = self.line + self._held.count("\n", self._at, error.pos)
                if len(self._held) - self._at > limits.MAX_ROW_BYTES:
                    if error.msg.startswith("Unterminated") or len(self._held) - error.pos < CHUNK_BYTES:
                        raise UnreadableError(limits.ROW_TOO_LONG, self.line) from None
                elif self._read_more():
                    continue
                raise UnreadableError(f"this is not valid JSON ({error.msg.removesuffix(' at')})", line) from None
            except RecursionError:
                raise UnreadableError(limits.TOO_DEEP, self.line) from None
            except ValueError:
                raise UnreadableError(NUMBER_TOO_LONG, self.line) from None

    def _move_to(self, position: int) -> None:
        self.line += self._held.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least doubles what is held, so that a long row is parsed only a few times."""
        rest = self._held[self._at :]
        more = self._text.read(max(CHUNK_BYTES, min(len(rest), limits.MAX_ROW_BYTES - len(rest))))
        self._held, self._at = rest + more, 0
        return bool(more)
