"""Gathers the chunks, decides each row's fate and split once all are known, and writes the splits."""

import json
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from itertools import accumulate
from pathlib import Path

import numpy as np

from airflow_agentrft.datasets.findings import Place, Tally, in_words
from airflow_agentrft.datasets.fingerprints import integers
from airflow_agentrft.datasets.intake import ReadOptions
from airflow_agentrft.datasets.prepare import copies, feedback
from airflow_agentrft.datasets.prepare.chunks import TABLES, Chunk
from airflow_agentrft.datasets.prepare.history import History
from airflow_agentrft.datasets.prepare.split_file import Measured, SplitFile
from airflow_agentrft.datasets.prepare.splits import Splitter, in_order
from airflow_agentrft.datasets.prepare.table import Table
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.rules.measures import utf8_size
from airflow_agentrft.datasets.schema import RowError

_DROPPED = {
    copies.DUPLICATE: "duplicates",
    copies.EDITED: "edited",
    copies.VOTED_DOWN: "voted_down",
    copies.CONTINUED: "continued",
    copies.UNPAIRED: "unpaired",
    copies.CUT_OFF: "after_cut_off",
    copies.IN_TRAIN: "in_train",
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
        self.kept_in_train = self.chats_cut = self.stray_votes = 0
        self.dropped = Counter({"duplicates": 0, "bad": 0, "filtered": 0})
        #: The rows that found no partner, by their vote.
        self.unpaired: Counter[int] = Counter()
        self.unclear_vote: str | None = None
        #: The names in the user's `columns` that some row has.
        self.seen_columns: set[str] = set()
        self.forms: set[str] = set()
        #: Each column of the CSV files, with each type that it has.
        self.columns: set[tuple[str, type | None]] = set()
        self.converted: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.faults = Tally("fault", shown=10)
        self.doubts = Tally("warning")
        #: For each file that cannot be read to its end, why.
        self.unreadable: dict[str, str] = {}
        self._spools: list[Path] = []
        self._votes, self._positions = bytearray(), array("q")
        self._fates, self._split_of = bytearray(), bytearray()
        self._tables = {name: Table(folder / name, width) for name, width in TABLES.items()}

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
        self.unclear_vote = self.unclear_vote or chunk.unclear_vote
        self.seen_columns |= chunk.seen_columns
        self.forms |= chunk.forms
        self.columns.update(chunk.columns.items())
        for table, entries in chunk.entries:
            entries[:, 1] += len(self._votes)
            self._tables[table].add(entries)
        if chunk.votes:
            self._spools.append(chunk.spool)
            self._votes += chunk.votes
            self._positions.frombytes(chunk.positions)

    def sort(self, history: History, *, for_pairs: bool, heeds_votes: bool) -> None:
        """Also adds to `history` what it lacks."""
        tables, settled = self._tables, copies.Copies(self._votes, keeps_bad_answers=for_pairs)
        if heeds_votes and (votes := self.dropped["votes"]):
            self.stray_votes = votes - settled.add_votes(tables["names"])
        settled.drop_after_cut_off(tables["cut_off"], tables["replies"])
        settled.settle(tables["edits"], tables["copies"])
        if for_pairs:
            self.unpaired = settled.drop_unpaired(tables["prompts"])
        self._fates = settled.fates
        splitter = Splitter(self._shares, self._positions, self._fates, tables["exchanges"])
        splitter.skip_greetings(tables["openings"], tables["groups"])
        splitter.assign(tables["groups"], tables["answers"], tables["copies"], history.table)
        # A pair goes where its good answer goes, so a bad answer's own split means nothing.
        counts = np.asarray(self._votes) != feedback.DOWN
        splitter.drop_taught(tables["taught"], history.table, counts)
        if for_pairs and copies.IN_TRAIN in self._fates:
            self.unpaired += settled.drop_unpaired(tables["prompts"])
        for file, rows in zip(self.splits, splitter.asked_in_train(tables["asked"], counts), strict=True):
            file.asked_in_train = rows
        self.dropped.update({name: rows for fate, name in _DROPPED.items() if (rows := self._fates.count(fate))})
        self._split_of, self.kept_in_train = splitter.splits, splitter.kept_in_train
        self.chats_cut = splitter.chats_cut
        for entries in splitter.news(tables["groups"], tables["copies"], history.table):
            history.add(entries)

    def write_rows(self, rewrites: list[Callable[[bytes], bytes]]) -> None:
        first, writes = 0, list[Future[None]]()
        # Hashing and writing release the interpreter, so the next chunk is read meanwhile.
        with ThreadPoolExecutor(1, thread_name_prefix="agentrft-write") as writer:
            for rows in self._spooled():
                chunk, first = slice(first, first + len(rows.lines)), first + len(rows.lines)
                fates, splits = np.asarray(self._fates[chunk]), np.asarray(self._split_of[chunk])
                for split, file in enumerate(self.splits):
                    file.duplicates += int(np.count_nonzero((splits == split) & (fates == copies.DUPLICATE)))
                    kept = reduce(Measured.rewritten, rewrites, rows.only((splits == split) & (fates == copies.KEPT)))
                    writes.append(writer.submit(file.append, kept))
                    if len(writes) > len(self.splits):
                        writes.pop(0).result()
        for write in writes:
            write.result()

    def write_pairs(self, writing: ReadOptions) -> None:
        """A pair goes to the split of its good answer."""
        path, ends = self._folder / ".answers.jsonl", array("q", [0])
        with path.open("w+b") as file:
            for rows in self._spooled():
                file.writelines(rows.lines)
                ends.extend(accumulate(map(len, rows.lines), initial=ends.pop()))

            def lines(rows: list[int]) -> list[tuple[bytes, int]]:
                found = []
                for row in rows:
                    file.seek(ends[row])
                    found.append((file.read(ends[row + 1] - ends[row]), row))
                return sorted(found)  # So that the order of the sources changes no pair.

            self.forms = set()
            # `hash` differs between processes, so the table's own order would give a retry other files.
            for good, bad in sorted(copies.good_and_bad(self._tables["prompts"], self._votes, self._fates)):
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
        file.append(Measured.of([example], integers([utf8_size("\0".join(example.texts))])))

    def _spooled(self) -> Iterator[Measured]:
        for spool in self._spools:
            yield pickle.loads(spool.read_bytes())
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
