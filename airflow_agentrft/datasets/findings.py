"""Puts findings into words, and counts the rows that share a fault so that each fault is reported once."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

MAX_KINDS = 20
_NUMBER = re.compile(r"\b\d+\b")


class Place(NamedTuple):
    uri: str
    #: "line", or "row" where a format has no lines.
    unit: str
    number: int | None

    def __str__(self) -> str:
        return f"{self.uri}, {self.unit} {self.number}" if self.number else self.uri


class Tally:
    def __init__(self, noun: str, shown: int = MAX_KINDS) -> None:
        self._noun = noun
        self._shown = shown
        self._first: dict[str, tuple[Place, str]] = {}
        self._rows: Counter[str] = Counter()
        self._hidden = 0

    def add(self, place: Place, faults: Iterable[tuple[str | None, str]]) -> None:
        """The faults of one row, each a field and a reason. One that recurs within the row counts once."""
        kinds: dict[str, str] = {}
        for field, reason in faults:
            kinds.setdefault(*_kind_and_words(field, reason))
        for kind, words in kinds.items():
            self._count(kind, place, words, 1)

    def update(self, later: "Tally") -> None:
        """Adds the tally of later rows, which must hide none of its kinds."""
        for kind, (place, words) in later._first.items():
            self._count(kind, place, words, later._rows[kind])

    def _count(self, kind: str, place: Place, words: str, rows: int) -> None:
        if kind in self._first or len(self._first) < self._shown:
            self._first.setdefault(kind, (place, words))
            self._rows[kind] += rows
        else:
            self._hidden += rows

    def messages(self) -> list[str]:
        """Each fault at its first place."""
        found = [
            f"{place}: {words}{f' ({self._rows[kind]:,} rows)' if self._rows[kind] > 1 else ''}."
            for kind, (place, words) in self._first.items()
        ]
        return [*found, f"And {count(self._hidden, f'more {self._noun}')}."] if self._hidden else found

    def counts(self) -> dict[str, int]:
        counts = {words: self._rows[kind] for kind, (_, words) in self._first.items()}
        return counts | {"other faults": self._hidden} if self._hidden else counts


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def losses(lost: Counter[str]) -> list[str]:
    """A warning for each part that rows lost when they were converted."""
    found = [f"Left out of {count(rows, 'row')}: {part}." for part, rows in lost.most_common(MAX_KINDS)]
    return [*found, f"And {count(len(lost) - MAX_KINDS, 'more part')}."] if len(lost) > MAX_KINDS else found


def too_long(subject: str, rows: int, limit: str) -> str:
    return (
        f"{subject} has {count(rows, 'row')} likely to be longer than {limit}. "
        "The job may cut them short or leave them out. Shorten them, or choose a longer sequence_length."
    )


def some(names: list[str], shown: int = 3) -> str:
    """Quote the first few names. Quoting keeps control characters in users' text out of logs."""
    listed = ", ".join(repr(name if len(name) <= 80 else f"{name[:77]}...") for name in names[:shown])
    return listed if len(names) <= shown else f"{listed} and {len(names) - shown:,} more"


def in_words(field: str | None, reason: str) -> str:
    return f"{some([field])} {reason}" if field else reason


@lru_cache(maxsize=256)
def _kind_and_words(field: str | None, reason: str) -> tuple[str, str]:
    """The same fault in messages[3] and in messages[5], or at another column, is of one kind."""
    words = in_words(field, reason)
    return _NUMBER.sub("", words), words
