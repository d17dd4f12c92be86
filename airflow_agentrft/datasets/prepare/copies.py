"""Decides which copy of a row is kept: after edits, votes, duplicates, and longer calls of the same chat."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

import numpy as np

from airflow_agentrft.datasets.prepare.chunks import A_ROW, EARLIER_CALL
from airflow_agentrft.datasets.prepare.feedback import DOWN, NO_VOTE, UP
from airflow_agentrft.datasets.prepare.table import PARTS, Entry, Table

KEPT, DUPLICATE, EDITED, VOTED_DOWN, CONTINUED, UNPAIRED, BAD, CUT_OFF, IN_TRAIN = range(9)


class Copies:
    """Decides for each row whether it is kept, or else why it is dropped. That is its fate.

    :param votes: each row's vote. The copy that is kept gets the verdict on all copies.
    :param keeps_bad_answers: whether a thumbs-down answer is kept, for a pair. Otherwise it is already counted.
    """

    def __init__(self, votes: bytearray, *, keeps_bad_answers: bool) -> None:
        self._votes = votes
        self._keeps_bad_answers = keeps_bad_answers
        self.fates = bytearray(len(votes))
        if not keeps_bad_answers:
            np.asarray(self.fates)[np.asarray(votes) == DOWN] = BAD

    def add_votes(self, names: Table) -> int:
        """Applies the rows that are only a vote, and returns how many of them matched a row.

        A vote applies to the latest earlier row with its id. If there is none, it applies to the last later one.
        """
        found, cast = 0, list[tuple[int, int, int]]()
        for entries in names.shared():
            if rows := [row for row, vote in entries if vote == A_ROW]:
                votes = [(place, vote) for place, vote in entries if vote != A_ROW]
                found += len(votes)
                cast += {(row := rows[bisect_left(rows, at) - 1]): (at, vote, row) for at, vote in votes}.values()
        # Votes may name one row by several of its ids.
        for row, vote in {row: vote for _, vote, row in sorted(cast)}.items():
            self._votes[row] = vote
            if vote == DOWN and not self._keeps_bad_answers:
                self._drop([row], VOTED_DOWN)
        return found

    def drop_after_cut_off(self, cut_off: Table, replies: Table) -> None:
        """Drops the chats that continue a cut-off reply, since SFT would learn that reply from them."""
        for part in () if cut_off.is_empty else range(PARTS):
            keys, rows = replies.part(part).T
            self._drop(rows[np.isin(keys, cut_off.part(part)[:, 0])].tolist(), CUT_OFF)

    def settle(self, edits: Table, copies: Table) -> None:
        for versions in edits.shared():
            for row, key in versions:
                if key != versions[-1][1]:
                    self.fates[row] = EDITED
        # A shorter call is only covered by a longer one that is kept, so those are settled first.
        has_calls = False
        for entries in copies.shared():
            has_calls |= self._settle_copies(entries)
        for entries in copies.shared() if has_calls else ():
            if any(name == EARLIER_CALL and self.fates[row] in (KEPT, CONTINUED) for row, name in entries):
                self._drop([row for row, name in entries if name != EARLIER_CALL], CONTINUED)

    def drop_unpaired(self, prompts: Table) -> Counter[int]:
        """Keeps only the answers that have a partner. Returns how many others there are of each vote."""
        paired = bytearray(len(self.fates))
        for good, bad in good_and_bad(prompts, self._votes, self.fates):
            for row in good + bad:
                paired[row] = True
        unpaired: Counter[int] = Counter()
        for row, fate in enumerate(self.fates):
            if fate == KEPT and not paired[row]:
                self.fates[row] = UNPAIRED
                unpaired[self._votes[row]] += 1
        return unpaired

    def _settle_copies(self, entries: list[Entry]) -> bool:
        """Returns whether longer calls repeat these copies."""
        same = [(row, name) for row, name in entries if name != EARLIER_CALL and self.fates[row] != EDITED]
        longer = [row for row, name in entries if name == EARLIER_CALL]
        # Each id has one vote, its last. Rows with no id count as one row.
        last = list({name: self._votes[row] for row, name in same if self._votes[row] in (UP, DOWN)}.values())
        verdict = UP if last.count(UP) > last.count(DOWN) else DOWN if last else NO_VOTE
        rows = [row for row, _ in same if self.fates[row] not in (BAD, VOTED_DOWN)]
        if verdict == DOWN and not self._keeps_bad_answers:
            self._drop(rows + longer, VOTED_DOWN)
        elif rows:
            if last:
                self._votes[rows[0]] = verdict
            self._drop(rows[1:], DUPLICATE)
        return bool(rows and longer)

    def _drop(self, rows: list[int], fate: int) -> None:
        for row in rows:
            if self.fates[row] == KEPT:
                self.fates[row] = fate


def good_and_bad(prompts: Table, votes: bytearray, fates: bytearray) -> Iterator[tuple[list[int], list[int]]]:
    """The rows of each prompt that has both a good and a bad answer."""
    for entries in prompts.shared():
        good, bad = ([row for (row,) in entries if fates[row] == KEPT and votes[row] == vote] for vote in (UP, DOWN))
        if good and bad:
            yield good, bad
