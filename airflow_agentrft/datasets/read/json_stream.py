"""Reads rows that are not one to a line: a JSON array, or a run of indented objects."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.parsing import not_an_object
from airflow_agentrft.datasets.read.text import UnreadableError

_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_PIECE = re.compile(rb"[^}\n]*[}\n]")
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")
# ijson refuses NaN, Infinity and half a surrogate pair. They only earn a warning in JSONL, so ijson is not shown them.
_NOT_STRICT = re.compile(rb"NaN|Infinity|(?<=\\u)[dD]")
_PLAIN_WORDS = {
    "premature EOF": "a bracket is never closed, so the file may be cut short",
    "trailing garbage": "more follows the JSON array. Write one array, or one object a line",
    "after array element": "a comma is missing between two values",
    "unallowed token": "a value is missing. Remove any comma that follows the last one",
}


def json_rows(chunks: Iterator[bytes], *, in_array: bool) -> Iterator[tuple[int, bytes]]:
    """Each row as it was written, on one line, with the number of the line on which it starts.

    ijson gives no positions. So it is fed up to one closing brace at a time, and a row ends with the piece that
    brings the depth back to that of the rows.
    """
    import ijson

    events: list[tuple[str, Any]] = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=not in_array)
    row_depth, depth, line, first_line, row = int(in_array), 0, 1, 1, bytearray()
    try:
        for piece in _pieces(chunks):
            if depth <= row_depth:
                first_line, row = line, bytearray()
            row += piece
            if len(row) > limits.MAX_ROW_BYTES:
                raise UnreadableError(limits.ROW_TOO_LONG, first_line)
            parser.send(_NOT_STRICT.sub(b"0", piece))
            for event, value in events:
                if depth == row_depth and event not in ("start_map", "end_array"):
                    raise UnreadableError(not_an_object([] if event == "start_array" else value), line)
                depth += _DEPTH_CHANGE.get(event, 0)
                if depth == row_depth and event == "end_map":
                    yield first_line, _LINE_BREAK.sub(b"", row[row.index(b"{") :])
            events.clear()
            line += piece.endswith(b"\n")
        parser.close()
    except (ijson.JSONError, ArithmeticError, ValueError) as error:
        raise UnreadableError(_in_plain_words(error), line) from None


def _pieces(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The text, cut after each closing brace and each line."""
    held = bytearray()
    for chunk in chunks:
        if end := max(chunk.rfind(b"}"), chunk.rfind(b"\n")) + 1:
            yield from _PIECE.findall(bytes(held) + chunk[:end])
            held.clear()
        held += chunk[end:]
        if len(held) > limits.MAX_ROW_BYTES:
            break
    if held:
        yield bytes(held)


def _in_plain_words(error: Exception) -> str:
    # The lines after the first quote the user's text.
    said = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    said = said.partition("\n")[0].rpartition("error: ")[2].removesuffix(".")
    known = (plain for words, plain in _PLAIN_WORDS.items() if words in said)
    return next(known, f"this is not valid JSON ({said})")
