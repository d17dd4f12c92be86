"""Remembers rows by a 64-bit hash each. A Python set would take about nine times the memory."""

from array import array
from collections.abc import Iterable


class RowIndex:
    """Counts at the end. Hashes are kept in buckets, so that counting needs a set of only one bucket at a time."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(256)]

    def add(self, hashes: Iterable[int]) -> None:
        buckets = self._buckets
        for value in hashes:
            buckets[value & 255].append(value)

    def duplicates(self) -> int:
        return sum(len(bucket) - len(set(bucket)) for bucket in self._buckets)


class PromptIndex:
    """Each row with its prompt, in buckets by the prompt."""

    def __init__(self) -> None:
        self._buckets = [array("q") for _ in range(256)]

    def add(self, prompt: int, row: int) -> None:
        self._buckets[prompt & 255].extend((prompt, row))

    def rows_with_a_prompt_of(self, other: "PromptIndex") -> int:
        """Distinct rows."""
        shared = 0
        for ours, theirs in zip(self._buckets, other._buckets, strict=True):
            prompts = set(theirs[::2])
            shared += len({row for prompt, row in zip(ours[::2], ours[1::2], strict=True) if prompt in prompts})
        return shared
