"""A table of integers on disk, for finding the rows that share a key without holding all keys in memory."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Entry = tuple[int, ...]
#: One entry in each row of the array.
Entries = NDArray[np.int64]

PARTS = 64
_BUFFERED_BYTES = 1 << 19


class Table:
    """Each entry has `width` integers, and the first is its key. Entries with one key are in one part, oldest first."""

    def __init__(self, path: Path, width: int) -> None:
        self._path = path
        self._width = width
        self._buffers = [bytearray() for _ in range(PARTS)]
        self._is_on_disk = False

    def add(self, entries: Entries) -> None:
        parts = (entries[:, 0] % PARTS).astype(np.uint8)
        packed = entries.take(parts.argsort(kind="stable"), axis=0).tobytes()
        ends = np.bincount(parts).cumsum() * self._width * entries.itemsize
        for part, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
            self._buffers[part] += packed[start:end]
        if sum(map(len, self._buffers)) > _BUFFERED_BYTES:
            for part, buffer in enumerate(self._buffers):
                with self._file(part).open("ab") as file:
                    file.write(buffer)
                buffer.clear()
            self._is_on_disk = True

    @property
    def is_empty(self) -> bool:
        return not self._is_on_disk and not any(self._buffers)

    def part(self, part: int) -> Entries:
        return self._unpacked((self._file(part).read_bytes() if self._is_on_disk else b"") + self._buffers[part])

    def shared(self) -> Iterator[list[Entry]]:
        """For each key that has several entries, those entries without the key."""
        return map(itemgetter(1), self.shared_by_key())

    def shared_by_key(self) -> Iterator[tuple[int, list[Entry]]]:
        for entries in () if self.is_empty else map(self.part, range(PARTS)):
            keys = np.sort(entries[:, 0])
            if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
                first, *others = entries[np.isin(entries[:, 0], repeated)].T.tolist()
                groups = defaultdict[int, list[Entry]](list)
                for key, entry in zip(first, zip(*others, strict=True), strict=True):
                    groups[key].append(entry)
                yield from groups.items()

    def _file(self, part: int) -> Path:
        return self._path.with_name(f".{self._path.name}-{part}")

    def _unpacked(self, packed: bytes | bytearray) -> Entries:
        return np.frombuffer(packed, np.int64).reshape(-1, self._width)
