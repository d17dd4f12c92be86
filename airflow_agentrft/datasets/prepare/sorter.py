"""Gathers the chunks, decides each row's fate and split once all are known, and writes the splits."""

import json
import marshal
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from airflow_agentrft.datasets.findings import Place, Tally, in_words
from airflow_agentrft.datasets.intake import ReadOptions
from airflow_agentrft.datasets.prepare import copies, feedback
from airflow_agentrft.datasets.prepare.chunks import Chunk
from airflow_agentrft.datasets.prepare.history import History
from airflow_agentrft.datasets.prepare.split_file import Measured, SplitFile, measured
from airflow_agentrft.datasets.prepare.splits import Splitter, in_order
from airflow_agentrft.datasets.prepare.table import Table
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.schema import RowError, Schema

_DROPPED = {
    copies.DUPLICATE: "duplicates",
    copies.EDITED: "edited",
    copies.VOTED_DOWN: "voted_down",
    copies.CONTINUED: "continued",
    copies.UNPAIRED: "unpaired",
}


class Sorter:
    """Keeps about 15 bytes a row in memory. The rows and their keys wait on disk.

    :param allows_bad_rows: without it, a thousand bad rows settle the outcome and end the reading.
    """

    def __init__(self, shares: dict[str, float], folder: Path, *, allows_bad_rows: bool) -> None:
        self._shares = shares
        self._folder = folder
        self._allows_bad_rows = allows_bad_rows
        self.splits = [SplitFile(folder, name) for name in in_order(shares)]
        # No split's name starts with a dot.
        self.bad_rows_path = folder / ".bad.jsonl"
        self.rows = 0
        self.rows_with_split_by = 0
        self.kept_in_train = self.chats_cut = 0
        self.dropped = Counter({"duplicates": 0, "bad": 0, "filtered": 0})
        #: The rows that found no partner, by their vote.
        self.unpaired: Counter[int] = Counter()
        self.forms: set[str] = set()
        self.converted: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.faults = Tally("fault", shown=10)
        self.doubts = Tally("warning")
        #: For each file that cannot be read to its end, why.
        self.unreadable: dict[str, str] = {}
        self._spools: list[Path] = []
        self._votes, self._positions = bytearray(), array("q")
        self._fates, self._split_of = bytearray(), bytearray()
        # `Chunk` says what their entries hold.
        self._copies, self._edits = Table(folder / "copies", 3), Table(folder / "edits", 3)
        self._groups, self._openings = Table(folder / "groups", 2), Table(folder / "openings", 4)
        self._answers, self._prompts = Table(folder / "answers", 5), Table(folder / "prompts", 2)
        self._exchanges = Table(folder / "exchanges", 3)

    @property
    def gave_up(self) -> bool:
        return not self._allows_bad_rows and self.dropped["bad"] >= limits.MAX_BAD_ROWS

    @property
    def rows_judged(self) -> int:
        """Those that passed the rules, copies included."""
        return len(self._votes)

    def add(self, chunk: Chunk) -> None:
        self._add_bad_rows(chunk.bad_rows)
        self.doubts.update(chunk.doubts)
        for uri, reason in chunk.unreadable.items():
            self.unreadable.setdefault(uri, reason)
        self.rows += chunk.rows
        self.rows_with_split_by += chunk.rows_with_split_by
        self.dropped.update(chunk.dropped)
        self.converted.update(chunk.converted)
        self.lost.update(chunk.lost)
        self.forms |= chunk.forms
        first_row = len(self._votes)
        self._spools.append(chunk.spool)
        self._votes += chunk.votes
        self._positions.frombytes(chunk.positions)
        self._copies.add_packed(chunk.copies, first_row)
        self._edits.add_packed(chunk.edits, first_row)
        self._groups.add_packed(chunk.groups, first_row)
        self._openings.add_packed(chunk.openings, first_row)
        self._answers.add_packed(chunk.answers, first_row)
        self._exchanges.add_packed(chunk.exchanges, first_row)
        self._prompts.add_packed(chunk.prompts, first_row)

    def sort(self, history: History, *, for_pairs: bool) -> None:
        """Also adds to `history` what it lacks."""
        settled = copies.Copies(self._votes, keeps_bad_answers=for_pairs)
        settled.settle(self._edits, self._copies)
        if for_pairs:
            self.unpaired = settled.drop_unpaired(self._prompts)
        self._fates = settled.fates
        self.dropped.update({name: rows for fate, name in _DROPPED.items() if (rows := self._fates.count(fate))})
        splitter = Splitter(self._shares, self._positions, self._fates, self._exchanges)
        splitter.skip_greetings(self._openings, self._groups)
        splitter.assign(self._groups, self._answers, self._copies, history.table)
        self._split_of, self.kept_in_train = splitter.splits, splitter.kept_in_train
        self.chats_cut = splitter.chats_cut
        for entries in splitter.news(self._groups, self._copies, history.table):
            history.add(entries)

    def write_rows(self, one_form_of: Schema | None) -> None:
        first = 0
        for rows in self._spooled():
            kept: list[list[Measured]] = [[] for _ in self.splits]
            chunk, first = slice(first, first + len(rows)), first + len(rows)
            for row, fate, split in zip(rows, self._fates[chunk], self._split_of[chunk], strict=True):
                if fate == copies.KEPT:
                    kept[split].append(row)
                elif fate == copies.DUPLICATE:
                    self.splits[split].duplicates += 1
            for file, its_rows in zip(self.splits, kept, strict=True):
                file.append(its_rows, one_form_of)

    def write_pairs(self, writing: ReadOptions) -> None:
        """A pair goes to the split of its good answer."""
        path, ends = self._folder / ".answers.jsonl", array("q", [0])
        with path.open("w+b") as file:
            for rows in self._spooled():
                file.writelines(row[0] for row in rows)
                ends.extend(accumulate((len(row[0]) for row in rows), initial=ends.pop()))

            def lines(rows: list[int]) -> list[tuple[bytes, int]]:
                found = []
                for row in rows:
                    file.seek(ends[row])
                    found.append((file.read(ends[row + 1] - ends[row]), row))
                return sorted(found)  # So that the order of the sources changes no pair.

            self.forms = set()
            # `hash` differs between processes, so the table's own order would give a retry other files.
            for good, bad in sorted(copies.good_and_bad(self._prompts, self._votes, self._fates)):
                for (chosen, row), (rejected, _) in feedback.matched(lines(good), lines(bad)):
                    self._write_pair(chosen, rejected, self.splits[self._split_of[row]], writing)

    def _write_pair(self, chosen: bytes, rejected: bytes, file: SplitFile, writing: ReadOptions) -> None:
        try:
            example = feedback.pair(chosen, rejected, writing)
        except RowError as error:
            self._add_bad_rows([(Place("A pair", "line", None), error.field, str(error), chosen.strip())])
            return
        self.forms.add(example.form)
        self.lost.update(set(example.chat.lost))
        file.append([measured(example, "\0".join(example.texts).encode("utf-8", "surrogatepass"))], None)

    def _spooled(self) -> Iterator[list[Measured]]:
        for spool in self._spools:
            yield marshal.loads(spool.read_bytes())
            spool.unlink()

    def _add_bad_rows(self, rows: list[tuple[Place, str | None, str, bytes]]) -> None:
        if not rows:
            return
        self.dropped["bad"] += len(rows)
        with self.bad_rows_path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            for place, field, reason, line in rows:
                self.faults.add(place, [(field, reason)])
                entry = {"source": place.uri, "line": place.number, "reason": in_words(field, reason)}
                file.write(f"{json.dumps(entry | {'row': line.decode(errors='replace')}, ensure_ascii=False)}\n")
