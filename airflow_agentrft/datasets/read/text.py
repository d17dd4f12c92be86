"""Opens a file's bytes as text: gzip, the encoding and the line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from airflow_agentrft.datasets.read import limits
from airflow_agentrft.errors import InvalidInputError

CHUNK_BYTES = 1 << 18

# A decoder reads ahead, so its error cannot name the line. Bad bytes become a marker instead, which is found later.
_MARK_BAD_BYTES = "agentrft-mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udcff", error.end))


class UnreadableError(Exception):
    """The rest of the file cannot be read."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Quirks(dict[str, bool]):
    """How a file departs from the plain form, each with whether SageMaker is sure to fail on it."""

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
        f"the text is not {codec.removesuffix('-sig').upper()}. Save the file as plain text in UTF-8, or name its code "
        "page with the `encoding` argument, such as cp1252, of ValidateDatasetOperator, PrepareDatasetOperator or "
        "their commands",
        line,
    )


def unpacked(stream: IO[bytes], quirks: Quirks) -> io.BufferedReader:
    """The file's bytes, after gzip if it is packed."""
    source = _CountingReader(stream.read)
    file: io.BufferedReader = io.BufferedReader(source, CHUNK_BYTES)
    if not file.peek().startswith(b"\x1f\x8b"):
        return file
    quirks.breaks("is packed with gzip")
    archive = gzip.GzipFile(fileobj=file, mode="rb")

    def read(size: int) -> bytes:
        try:
            chunk = archive.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UnreadableError("its gzip data is damaged or cut short. Upload it again") from error
        if archive.tell() > limits.MAX_UNPACKED_BYTES:
            raise UnreadableError(limits.TOO_LARGE)
        if archive.tell() > max(limits.GZIP_RATIO_FROM, source.bytes_read * limits.MAX_GZIP_RATIO):
            raise UnreadableError(limits.TOO_PACKED)
        return chunk

    return io.BufferedReader(_CountingReader(read), CHUNK_BYTES)


class Text:
    """A file's text, which is read once. Reading raises `UnreadableError` at the first line that cannot be decoded.

    :param encoding: the code page to use if the file is not UTF-16 or UTF-32 and has no byte-order mark.
    """

    def __init__(self, file: io.BufferedReader, encoding: str | None, quirks: Quirks) -> None:
        start = file.peek()
        self._codec: str = json.detect_encoding(start)
        if self._codec == "utf-8" and encoding:
            self._codec = codecs.lookup(encoding).name.removesuffix("-sig")
        if self._codec == "utf-8-sig":
            quirks.may_break("starts with a byte-order mark")
        elif self._codec.startswith(("utf-16", "utf-32")):
            quirks.breaks(f"is {self._codec.upper()}")
        #: How the text starts. Looking at it does not use it up.
        self.head = start.decode(self._codec, "replace")
        self._file = io.TextIOWrapper(file, self._codec, _MARK_BAD_BYTES, newline="")
        self._quirks = quirks
        self._line = 1

    def read(self, size: int) -> str:
        block = self._verified(self._file.read(size))
        self._line += block.count("\n")
        return block

    def lines(self) -> Iterator[str]:
        """Each line with its end."""
        for line in iter(partial(self._file.readline, limits.MAX_ROW_BYTES + 1), ""):
            if len(line) > limits.MAX_ROW_BYTES:
                raise UnreadableError(limits.ROW_TOO_LONG, self._line)
            yield line if line.isascii() else self._verified(line)
            self._line += 1
        if self._file.newlines == "\r":
            self._quirks.breaks("ends its lines with bare carriage returns")

    @property
    def is_plain(self) -> bool:
        """Whether it is UTF-8 with line feeds, which `raw_lines` can split without decoding."""
        return self._codec == "utf-8" and "\n" in self.head.rstrip()

    def raw_lines(self) -> Iterator[tuple[range, list[bytes]]]:
        """Batches of lines with their numbers. They are not verified, since parsing a row does that at no cost."""
        file, first = self._file.buffer, 1
        # Blocks of 64 KiB measured faster than whole chunks.
        while lines := io.BytesIO(file.read(CHUNK_BYTES // 4)).readlines():
            if not lines[-1].endswith(b"\n"):
                lines[-1] += file.readline(limits.MAX_ROW_BYTES + 1)
            if len(lines[-1]) > limits.MAX_ROW_BYTES:
                raise UnreadableError(limits.ROW_TOO_LONG, first + len(lines) - 1)
            yield range(first, first + len(lines)), lines
            first += len(lines)

    def _verified(self, text: str) -> str:
        if (bad := text.find("\udcff")) >= 0:
            raise undecodable(self._codec, self._line + text.count("\n", 0, bad))
        if not self._codec.startswith("utf-8") and not text.isascii():
            self._quirks.breaks(f"is {self._codec.upper()}")
        return text


class _CountingReader(io.RawIOBase):
    """Lets `io.BufferedReader` wrap a `read` function, such as that of an S3 object's body."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(len(buffer))
        buffer[: len(chunk)] = chunk
        self.bytes_read += len(chunk)
        return len(chunk)
