"""Gathers the rows that must stay together, and gives each such group its split."""

from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from airflow_agentrft.datasets.fingerprints import Mask
from airflow_agentrft.datasets.prepare import history
from airflow_agentrft.datasets.prepare.chunks import EARLIER_CALL
from airflow_agentrft.datasets.prepare.copies import IN_TRAIN, KEPT
from airflow_agentrft.datasets.prepare.table import PARTS, Entries, Table

_POSITIONS = 1 << 64
#: An opening is a greeting if this many different questions follow it, in this share of all rows.
_GREETED_QUESTIONS, _GREETED_SHARE = 5, 0.01
#: One endless chat would fill a single split, so one with more windows than this is cut into stretches.
MAX_WINDOWS, _STRETCH = 1000, 100


def in_order(shares: dict[str, float]) -> list[str]:
    """`test` comes first and `train` last. So when `test` grows, or a split is added, no test row moves."""
    return sorted(shares, key=lambda name: (name != "test", name == "train", name))


class Splitter:
    """Picks each row's split by its hash: with a test share of 0.1, the lowest tenth of all hashes go to `test`.

    Related rows form a group, which takes the hash of one member, its leader. A window is a row that holds only some
    turns of a longer chat.

    History overrides the hash: a group with a row that was in `train` goes there, and a held-out group stays held out.

    :param exchanges: each question with its answer. They identify a chat whose first turns have left the sources.
    """

    def __init__(self, shares: dict[str, float], positions: "array[int]", fates: bytearray, exchanges: Table) -> None:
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
        self._exchanges = exchanges
        #: Answers that unrelated chats share, such as "You are welcome", and the rows of chats that were cut.
        self._stock_answers, self._is_cut = array("q"), bytearray(len(fates))
        #: For each row, the index of its split.
        self.splits = bytearray(len(fates))
        #: How many rows would be held out, had their group not been in `train` before.
        self.kept_in_train = 0
        self.chats_cut = 0
        #: The chats without their system prompts, and which rows are trained on.
        self._taught: tuple[Table, Mask] | None = None

    def skip_greetings(self, openings: Table, groups: Table) -> None:
        """Adds the chats with a short opening to `groups`: by that opening, or by what follows if it is a greeting."""
        least = max(_GREETED_QUESTIONS, _GREETED_SHARE * len(self._fates))
        for part in () if openings.is_empty else map(openings.part, range(PARTS)):
            if not (entries := part.tolist()):
                continue
            followers = Counter(key for key, _ in {(key, following) for key, _, following, _ in entries})
            for key, row, _, position in entries:
                if followers[key] >= least:
                    self._positions[row] = position
            keyed = [(following if followers[key] >= least else key, row) for key, row, following, _ in entries]
            groups.add(np.array(keyed, np.int64))

    def assign(self, groups: Table, answers: Table, copies: Table, earlier: Table) -> None:
        if not self._ends:
            return
        self._join_windows(answers)
        if self._is_later_window.count(True) >= MAX_WINDOWS:
            self._cut_endless_chats()
        for entries in groups.shared():
            self._join([row for (row,) in entries if not self._is_later_window[row]])
        self._recall(groups, copies, earlier)
        leaders, before = self._final_leaders(), np.asarray(self._before)
        np.maximum.at(before, leaders, before.copy())
        by_hash = np.zeros_like(before)
        for end in self._ends:
            by_hash += np.frombuffer(self._positions, np.uint64) >= end
        by_hash, before = by_hash[leaders], before[leaders]
        splits = np.where(before, before - 1, by_hash)
        self.splits = bytearray(splits.data)
        in_train = (np.array(self._marks) == history.TRAINED)[splits]
        self.kept_in_train = int(np.count_nonzero(in_train & (splits != by_hash) & (np.asarray(self._fates) == KEPT)))

    def drop_taught(self, taught: Table, earlier: Table, counts: Mask) -> None:
        """Drops a held-out row if `train` has its chat, or had it, under whichever system prompt.

        Two sessions may share a chat. Joining them would soon join all sessions, through their most common questions.

        :param counts: marks the rows that this is about.
        """
        if taught.is_empty or history.TRAINED not in self._marks:
            return
        fates = np.asarray(self._fates)
        trained, held_out = self._sides(counts)
        self._taught = taught, trained
        for part in range(PARTS):
            (keys, rows, is_whole), known = taught.part(part).T, earlier.part(part)
            before = known[np.isin(known[:, 1], (history.TRAINED, history.TAUGHT)), 0]
            is_taught = np.isin(keys, np.concatenate([keys[trained[rows]], before]))
            fates[rows[is_taught & held_out[rows] & (is_whole == 1)]] = IN_TRAIN

    def asked_in_train(self, asked: Table, counts: Mask) -> list[int]:
        """For each split, how many of its rows ask what a row of `train` asks. With `split_by`, some may."""
        found = np.zeros(len(self._marks), np.int64)
        if not asked.is_empty and history.TRAINED in self._marks:
            trained, held_out = self._sides(counts)
            for keys, rows, is_last in (asked.part(part).T for part in range(PARTS)):
                repeats = rows[np.isin(keys, keys[trained[rows]]) & held_out[rows] & (is_last == 1)]
                np.add.at(found, np.asarray(self.splits)[repeats], 1)
        return list(map(int, found))

    def news(self, groups: Table, copies: Table, earlier: Table) -> Iterator[Entries]:
        """The entries that history lacks, each once, sorted within their part."""
        marks, splits = np.array(self._marks, np.int64), np.asarray(self.splits)
        for part in range(PARTS):
            known, kept = earlier.part(part), self._kept(groups, copies, part)
            kept[:, 1] = marks[splits[kept[:, 1]]]
            if self._taught:
                taught = self._taught[0].part(part)
                taught = taught[self._taught[1][taught[:, 1]], :2]
                taught[:, 1] = history.TAUGHT
                kept = np.concatenate([kept, taught])
            entries = np.concatenate([known, kept])
            # The sort is stable, so of equal entries a known one comes first.
            order = np.lexsort((entries[:, 1], entries[:, 0]))
            entries, is_new = entries[order], order >= len(known)
            is_new[1:] &= (entries[1:] != entries[:-1]).any(axis=1)
            yield entries[is_new]

    def _sides(self, counts: Mask) -> tuple[Mask, Mask]:
        """Of the rows that count and are kept, those in `train` and those that are held out."""
        kept = counts & (np.asarray(self._fates) == KEPT)
        in_train = np.asarray(self.splits) == self._marks.index(history.TRAINED)
        return kept & in_train, kept & ~in_train

    def _join_windows(self, answers: Table) -> None:
        """Groups rows that share an answer and the turns around it. Sharing only "You are welcome" is not enough."""
        for answer, entries in answers.shared_by_key():
            _, questions, earlier, later = zip(*entries, strict=True)
            if any(questions) and all(len({*context, 0}) <= 2 for context in (questions, earlier, later)):
                self._join([entry[0] for entry in entries])
                for row, question, previous, following in entries:
                    if following and (not question or (not previous and any(earlier))):
                        self._is_later_window[row] = True
            else:
                self._stock_answers.append(answer)

    def _cut_endless_chats(self) -> None:
        leaders = array("I", self._final_leaders().tobytes())
        stretches = {leader: list[int]() for leader, rows in Counter(leaders).items() if rows > MAX_WINDOWS}
        self.chats_cut = len(stretches)
        for row, leader in enumerate(leaders):
            if (stretch := stretches.get(leader)) is not None:
                if len(stretch) == _STRETCH:
                    stretch.clear()
                stretch.append(row)
                self._leaders[row], self._is_cut[row] = stretch[0], True

    def _recall(self, groups: Table, copies: Table, earlier: Table) -> None:
        before = np.asarray(self._before)
        for part in range(PARTS):
            if len(known := earlier.part(part)):
                keys, rows = self._kept(groups, copies, part).T
                for place, mark in enumerate(self._marks, start=1):
                    np.maximum.at(before, rows[np.isin(keys, known[known[:, 1] == mark, 0])], place)

    def _kept(self, groups: Table, copies: Table, part: int) -> Entries:
        """The keys by which history knows the rows that are written, each with its row."""
        grouped, copied = groups.part(part), copies.part(part)
        is_later_window = np.frombuffer(self._is_later_window, np.bool_)
        opened, whole = grouped[~is_later_window[grouped[:, 1]]], copied[copied[:, 2] != EARLIER_CALL, :2]
        # These may be in several splits, so they would draw held-out rows into train on each run.
        said = self._exchanges.part(part)
        is_shared = np.isin(said[:, 2], self._stock_answers) | np.frombuffer(self._is_cut, np.bool_)[said[:, 1]]
        found = np.concatenate([opened, whole, said[~is_shared, :2]])
        kept: Entries = found[np.asarray(self._fates)[found[:, 1]] == KEPT]
        return kept

    def _join(self, rows: list[int]) -> None:
        leaders = set(map(self._leader, rows))
        # The hash's low bits pick the leader, so neither the order of the rows nor the shares favor a split.
        first = min(leaders, key=lambda row: (self._positions[row] & 0xFFFFFFFF, row), default=0)
        for row in leaders:
            self._leaders[row] = first

    def _final_leaders(self) -> NDArray[np.uint32]:
        """The `_leader` of every row."""
        leaders = np.asarray(self._leaders)
        while ((above := leaders[leaders]) != leaders).any():
            leaders[:] = above
        return leaders

    def _leader(self, row: int) -> int:
        leaders = self._leaders
        while (up := leaders[row]) != row:
            leaders[row] = leaders[up]
            row = up
        return row
