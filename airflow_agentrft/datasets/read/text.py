"""Turns a file's bytes into UTF-8 text, whatever packing, encoding and line ends it was saved with."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.errors import InvalidInputError

CHUNK_BYTES = 1 << 18

_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
    b"\xfd7zXZ\x00": "packed with xz",
    b"BZh91AY": "packed with bzip2",
    b"ARROW1": "an Arrow file",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, not the data",
}
_OPENING_FENCE = re.compile(rb"\A```\w*[ \t]*(?=\r?\n)")
_FENCE_WITHIN = 64


class UnreadableError(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Quirks(dict[str, bool]):
    """How a file departs from the plain form, each with whether SageMaker is sure to stumble on it."""

    def breaks(self, what: str) -> None:
        self[what] = True

    def may_break(self, what: str) -> None:
        self.setdefault(what, False)


def check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise InvalidInputError(f"encoding is {encoding!r}. Use one that Python knows, such as 'cp1252'.") from None


def undecodable(codec: str, line: int) -> UnreadableError:
    return UnreadableError(
        f"the text is not {codec.removesuffix('-sig').upper()}. Save the file as UTF-8, or name its code page with "
        "the `encoding` argument, such as cp1252, of ValidateDatasetOperator, PrepareDatasetOperator or their commands",
        line,
    )


def unpack(stream: IO[bytes], quirks: Quirks) -> tuple[bytes, Iterator[bytes]]:
    """The file's first bytes, and all its chunks, after gzip."""
    head, chunks = peek(iter(partial(stream.read, CHUNK_BYTES), b""))
    if head.startswith(b"\x1f\x8b"):
        quirks.breaks("is packed with gzip")
        head, chunks = peek(_gunzip(chunks))
    for magic, kind in _FOREIGN.items():
        if head.startswith(magic):
            raise UnreadableError(f"it is {kind}. Save the rows as JSONL")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise UnreadableError("it is a tar archive. Unpack it first")
    return head, chunks


def as_text(
    head: bytes, chunks: Iterator[bytes], quirks: Quirks, encoding: str | None
) -> tuple[bytes, Iterator[bytes]]:
    """Undo another encoding, a byte-order mark, bare carriage returns and a code fence.

    What claims to be UTF-8 is not verified here, since parsing a JSONL row does that at no extra cost.
    """
    # "utf-8" is what detect_encoding answers when the first bytes say nothing, so only then can `encoding` know better.
    codec: str = json.detect_encoding(head)
    if codec == "utf-8" and encoding:
        codec = codecs.lookup(encoding).name.removesuffix("-sig")
    if codec == "utf-8-sig":
        quirks.may_break("starts with a byte-order mark")
    if codec != "utf-8":
        head, chunks = peek(as_utf8(chunks, codec, quirks))
    if b"\r" in head.rstrip() and b"\n" not in head.rstrip():
        quirks.breaks("ends its lines with bare carriage returns")
        head, chunks = peek(chunk.replace(b"\r", b"\n") for chunk in chunks)
    if _OPENING_FENCE.match(head):
        quirks.breaks("is wrapped in a Markdown code fence")
        head, chunks = peek(_unfenced(chunks))
    return head, chunks


def as_utf8(chunks: Iterator[bytes], codec: str, quirks: Quirks) -> Iterator[bytes]:
    """The chunks in UTF-8. Raises `UnreadableError` at the first line that is not in `codec`."""
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    for chunk in chain(filter(None, chunks), [b""]):
        state = decoder.getstate()
        try:
            recoded = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            decoder.setstate(state)
            decoder.errors = "ignore"
            # The error's own offset may count held bytes or omit a mark, but its distance from the end is the chunk's.
            unread = len(error.object) - error.start if isinstance(error, UnicodeDecodeError) else len(chunk)
            before = decoder.decode(chunk[: max(0, len(chunk) - unread)])
            raise undecodable(codec, line + before.count("\n")) from None
        if chunk != recoded and not codec.startswith("utf-8"):
            quirks.breaks(f"is {codec.upper()}")
        line += recoded.count(b"\n")
        yield recoded


def peek(chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    head = b""
    for chunk in chunks:
        head += chunk
        if len(head) >= CHUNK_BYTES:
            break
    return head, chain([head], chunks)


def split_lines(chunks: Iterable[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Batches of whole lines with their ends, each with the number of its first line."""
    number, held, held_bytes = 1, list[bytes](), 0
    for chunk in chunks:
        lines = io.BytesIO(chunk).readlines()
        if not lines:
            continue
        if held_bytes + len(lines[0]) > limits.MAX_ROW_BYTES:
            raise UnreadableError(limits.ROW_TOO_LONG, number)
        rest = b"" if lines[-1].endswith(b"\n") else lines.pop()
        if lines:
            lines[0] = b"".join([*held, lines[0]])
            held, held_bytes = [], 0
            yield number, lines
            number += len(lines)
        held.append(rest)
        held_bytes += len(rest)
    if held_bytes:
        yield number, [b"".join(held)]


def _unfenced(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The opening line is left blank, so that line numbers stay right."""
    held = _OPENING_FENCE.sub(b"", next(chunks))
    for chunk in chunks:
        held += chunk
        yield held[:-_FENCE_WITHIN]
        held = held[-_FENCE_WITHIN:]
    body, fence, rest = held.rpartition(b"\n```")
    yield body + b"\n" if fence and not rest.strip() else held


class _Packed(io.RawIOBase):
    """Chunks as a file that counts what it hands out."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (size := self._current.readinto(buffer)):
            self._current = io.BytesIO(next(self._chunks, b""))
            size = self._current.readinto(buffer)
        self.bytes_read += size
        return size


def _gunzip(chunks: Iterator[bytes]) -> Iterator[bytes]:
    packed, unpacked = _Packed(chunks), 0
    try:
        with gzip.GzipFile(fileobj=io.BufferedReader(packed), mode="rb") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                unpacked += len(chunk)
                if unpacked > limits.MAX_UNPACKED_BYTES:
                    raise UnreadableError(limits.TOO_LARGE)
                if unpacked > max(limits.GZIP_RATIO_FROM, packed.bytes_read * limits.MAX_GZIP_RATIO):
                    raise UnreadableError(limits.TOO_PACKED)
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UnreadableError("its gzip data is damaged or cut short. Upload it again") from error
