"""Gathers the rows that must stay together, and gives each such group its split."""

import math
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from airflow_agentrft.datasets.prepare import history
from airflow_agentrft.datasets.prepare.chunks import EARLIER_CALL
from airflow_agentrft.datasets.prepare.copies import KEPT
from airflow_agentrft.datasets.prepare.table import PARTS, Entry, Table

_POSITIONS = 1 << 64
#: An opening is a greeting if this many different questions follow it, in this share of all rows.
_GREETED_QUESTIONS, _GREETED_SHARE = 5, 0.01
#: One endless chat would fill a single split, so one with more windows than this is cut into stretches.
MAX_WINDOWS, _STRETCH = 1000, 100


def in_order(shares: dict[str, float]) -> list[str]:
    """`test` comes first and `train` last. So when `test` grows, or a split is added, no test row moves."""
    return sorted(shares, key=lambda name: (name != "test", name == "train", name))


class Splitter:
    """A row's hash is a position on a line, of which each split owns a stretch. A group follows one of its rows.

    History overrides the hash: a group with a row that was in `train` goes there, and a held-out group stays held out.
    """

    def __init__(self, shares: dict[str, float], positions: "array[int]", fates: bytearray) -> None:
        names = in_order(shares)
        ends = accumulate(shares[name] for name in names[:-1])
        self._ends = [min(int(end * _POSITIONS), _POSITIONS - 1) for end in ends]
        self._marks = [history.mark(name, shares) for name in names]
        self._positions = positions
        self._fates = fates
        self._leaders = array("I", range(len(fates)))
        #: For each row, 1 more than the index of the split that it was in before. 0 for a new row.
        self._before = bytearray(len(fates))
        #: Marks the rows that start in the middle of a chat, so that their opening, such as "Yes", means nothing.
        self._is_later_window = bytearray(len(fates))
        #: For each row, the index of its split.
        self.splits = bytearray(len(fates))
        #: How many rows would be held out, had their group not been in `train` before.
        self.kept_in_train = 0
        self.chats_cut = 0

    def skip_greetings(self, openings: Table, groups: Table) -> None:
        """Adds the chats with a short opening to `groups`: by that opening, or by what follows if it is a greeting."""
        least = max(_GREETED_QUESTIONS, _GREETED_SHARE * len(self._fates))
        for part in range(PARTS):
            entries = list(zip(*openings.columns(part), strict=True))
            followers = Counter(key for key, _ in {(key, following) for key, _, following, _ in entries})
            for key, row, _, position in entries:
                if followers[key] >= least:
                    self._positions[row] = position
            groups.add((following if followers[key] >= least else key, row) for key, row, following, _ in entries)

    def assign(self, groups: Table, answers: Table, copies: Table, earlier: Table) -> None:
        if not self._ends:
            return
        self._join_windows(answers)
        if self._is_later_window.count(True) >= MAX_WINDOWS:
            self._cut_endless_chats()
        for entries in groups.shared():
            self._join([row for (row,) in entries if not self._is_later_window[row]])
        self._recall(groups, copies, earlier)
        before, positions, ends = self._before, self._positions, self._ends
        for row, leader in enumerate(self._leaders):
            if leader != row:
                leader = self._leaders[row] = self._leader(row)
                before[leader] = max(before[leader], before[row])
        for row, leader in enumerate(self._leaders):
            split = self.splits[row] = bisect_right(ends, positions[leader] % _POSITIONS)
            if before[leader] and before[leader] - 1 != split:
                self.splits[row] = before[leader] - 1
                self.kept_in_train += self._marks[before[leader] - 1] == history.TRAINED and self._fates[row] == KEPT

    def news(self, groups: Table, copies: Table, earlier: Table) -> Iterator[set[Entry]]:
        """The entries that history lacks."""
        marks, splits = self._marks, self.splits
        for part in range(PARTS):
            entries: set[Entry] = {(key, marks[splits[row]]) for key, row in self._kept(groups, copies, part)}
            entries.difference_update(zip(*earlier.columns(part), strict=True))
            yield entries

    def _join_windows(self, answers: Table) -> None:
        """The windows of one chat overlap in an answer, and agree on what surrounds it. A stock answer's do not."""
        for entries in answers.shared():
            _, questions, earlier, later = zip(*entries, strict=True)
            if any(questions) and all(len({*context, 0}) <= 2 for context in (questions, earlier, later)):
                self._join([entry[0] for entry in entries])
                for row, question, previous, following in entries:
                    if following and (not question or (not previous and any(earlier))):
                        self._is_later_window[row] = True

    def _cut_endless_chats(self) -> None:
        leaders = array("I", map(self._leader, range(len(self._fates))))
        stretches = {leader: list[int]() for leader, rows in Counter(leaders).items() if rows > MAX_WINDOWS}
        self.chats_cut = len(stretches)
        for row, leader in enumerate(leaders):
            if (stretch := stretches.get(leader)) is not None:
                if len(stretch) == _STRETCH:
                    stretch.clear()
                stretch.append(row)
                self._leaders[row] = stretch[0]

    def _recall(self, groups: Table, copies: Table, earlier: Table) -> None:
        places = {mark: index + 1 for index, mark in enumerate(self._marks)}
        for part in range(PARTS):
            known: dict[int, int] = {}
            for key, mark in zip(*earlier.columns(part), strict=True):
                if places.get(mark, 0) > known.get(key, 0):
                    known[key] = places[mark]
            for key, row in self._kept(groups, copies, part) if known else ():
                if known.get(key, 0) > self._before[row]:
                    self._before[row] = known[key]

    def _kept(self, groups: Table, copies: Table, part: int) -> list[tuple[int, int]]:
        """The keys by which history knows the rows that are written, each with its row."""
        fates = self._fates
        grouped = zip(*groups.columns(part), strict=True)
        found = [(key, row) for key, row in grouped if fates[row] == KEPT and not self._is_later_window[row]]
        entries = zip(*copies.columns(part), strict=True)
        return found + [(key, row) for key, row, name in entries if name != EARLIER_CALL and fates[row] == KEPT]

    def _join(self, rows: list[int]) -> None:
        leaders = set(map(self._leader, rows))
        # The hash's low bits pick the leader, so neither the order of the rows nor the shares favor a split.
        first = min(leaders, key=lambda row: (self._positions[row] & 0xFFFFFFFF, row), default=0)
        for row in leaders:
            self._leaders[row] = first

    def _leader(self, row: int) -> int:
        leaders = self._leaders
        while (up := leaders[row]) != row:
            leaders[row] = leaders[up]
            row = up
        return row


def is_far_from_its_share(rows: int, total: int, share: float) -> bool:
    """Further than chance explains, and far enough to matter."""
    gap = abs(rows - total * share)
    return gap > 5 * math.sqrt(total * share * (1 - share)) and gap > total * min(share, 1 - share) / 4
