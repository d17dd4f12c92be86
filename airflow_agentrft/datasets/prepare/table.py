"""A table of integers on disk, for finding the rows that share a key without holding all keys in memory."""

from array import array
from collections import defaultdict
from collections.abc import Iterator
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
        self._path = path.with_name(f".{path.name}")  # No split's name starts with a dot.
        self._width = width
        self._waiting: list[Entries] = []
        self._waiting_bytes = 0
        #: Each stretch of the file holds entries in the order of their parts. These are where the parts begin and end.
        self._stretches: list[array[int]] = []

    @property
    def is_empty(self) -> bool:
        return not self._waiting_bytes and not self._stretches

    def add(self, entries: Entries) -> None:
        """The array is not copied, so the caller must not change it."""
        self._waiting.append(entries)
        self._waiting_bytes += entries.nbytes
        if self._waiting_bytes > _BUFFERED_BYTES:
            self._write()

    def part(self, part: int) -> Entries:
        if self._waiting_bytes:
            self._write()
        packed = bytearray()
        if self._stretches:
            with self._path.open("rb", buffering=0) as file:
                for bounds in self._stretches:
                    file.seek(bounds[part])
                    packed += file.read(bounds[part + 1] - bounds[part])
        return np.frombuffer(packed, np.int64).reshape(-1, self._width)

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

    def _write(self) -> None:
        entries, self._waiting, self._waiting_bytes = np.concatenate(self._waiting), [], 0
        # The high bits of a polynomial's value are better mixed than the low ones.
        parts = (entries[:, 0] >> 32).astype(np.uint8) % PARTS
        sizes = np.bincount(parts, minlength=PARTS) * self._width * entries.itemsize
        with self._path.open("ab") as file:
            self._stretches.append(array("q", np.append(file.tell(), sizes).cumsum().tolist()))
            file.write(entries.take(parts.argsort(kind="stable"), axis=0).data)
