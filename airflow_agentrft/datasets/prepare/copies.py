"""Decides which copy of a row is kept: after edits, votes, duplicates, and longer calls of the same chat."""

from collections import Counter
from collections.abc import Iterator

from airflow_agentrft.datasets.prepare.chunks import EARLIER_CALL
from airflow_agentrft.datasets.prepare.feedback import DOWN, NO_VOTE, UP
from airflow_agentrft.datasets.prepare.table import Entry, Table

KEPT, DUPLICATE, EDITED, VOTED_DOWN, CONTINUED, UNPAIRED, BAD = range(7)


class Copies:
    """Gives each row a fate.

    :param votes: each row's vote. The copy that is kept gets the verdict on all copies.
    :param keeps_bad_answers: whether a thumbs-down answer is kept, for a pair. Otherwise it was reported as bad.
    """

    def __init__(self, votes: bytearray, *, keeps_bad_answers: bool) -> None:
        self._votes = votes
        self._keeps_bad_answers = keeps_bad_answers
        self.fates = bytearray(BAD if vote == DOWN and not keeps_bad_answers else KEPT for vote in votes)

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
        rows = [row for row, _ in same if self.fates[row] != BAD]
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
