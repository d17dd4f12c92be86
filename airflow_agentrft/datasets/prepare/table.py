"""A table of integers on disk, for finding the rows that share a key without holding all keys in memory."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

Entry = tuple[int, ...]

PARTS = 64
_BUFFERED_ENTRIES = 1 << 14


class Table:
    """Each entry has `width` integers, and the first is its key. Entries with one key are in one part, oldest first."""

    def __init__(self, path: Path, width: int) -> None:
        self._paths = [path.with_name(f".{path.name}-{part}") for part in range(PARTS)]
        self._width = width
        self._buffers = [list[int]() for _ in range(PARTS)]
        self._buffered = 0

    def add(self, entries: Iterable[Entry]) -> None:
        buffers, added = self._buffers, 0
        for entry in entries:
            buffers[entry[0] % PARTS] += entry
            added += 1
        self._buffered += added
        if self._buffered > _BUFFERED_ENTRIES:
            for path, buffer in zip(self._paths, buffers, strict=True):
                with path.open("ab") as file:
                    array("q", buffer).tofile(file)
                buffer.clear()
            self._buffered = 0

    def add_flat(self, values: Sequence[int], first_row: int) -> None:
        """Entries laid end to end. The second integer of each is a row, counted from `first_row`."""
        if not values:
            return
        keys, rows, *others = self._columns(values)
        self.add(zip(keys, map(first_row.__add__, rows), *others, strict=True))

    def columns(self, part: int) -> list[Sequence[int]]:
        path = self._paths[part]
        values = array("q", path.read_bytes() if path.exists() else b"")
        values.extend(self._buffers[part])
        return self._columns(values)

    def shared(self) -> Iterator[list[Entry]]:
        """For each key that has several entries, those entries without the key."""
        for part in range(PARTS):
            keys, *others = self.columns(part)
            if len(counts := Counter(keys)) == len(keys):
                continue
            groups: dict[int, list[Entry]] = {key: [] for key, entries in counts.items() if entries > 1}
            for key, entry in zip(keys, zip(*others, strict=True), strict=True):
                if key in groups:
                    groups[key].append(entry)
            yield from groups.values()

    def _columns(self, values: Sequence[int]) -> list[Sequence[int]]:
        return [values[column :: self._width] for column in range(self._width)]
