"""Judges a chunk of a file's rows, and sums each up in a few keys. Chunks share no state, so any core can do it."""

import pickle
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from airflow_agentrft.datasets.findings import Place, Tally
from airflow_agentrft.datasets.fingerprints import (
    Fingerprints,
    Integers,
    Mask,
    cut_off_keys,
    integers,
    positions_of,
    stable_hashes,
)
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.keys import asked_keys, bare, loose, opening, prompt_key
from airflow_agentrft.datasets.prepare import feedback
from airflow_agentrft.datasets.prepare.bodies import Bodies
from airflow_agentrft.datasets.prepare.reshape import Reshape, value_at
from airflow_agentrft.datasets.prepare.split_file import Measured
from airflow_agentrft.datasets.prepare.table import Entries
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.cells import Batch, Columns, text_columns
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.rules import marks
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Doubt, RowError

CHUNK_BYTES = 1 << 20
#: In `copies`, in place of an id: the key is that of an earlier call of the row's chat. No `hash` is -1.
EARLIER_CALL = -1
#: In `names`, in place of a vote: the entry is that of a row.
A_ROW = -1
#: The tables that chunks add to, and how many integers an entry has. The first is its key, and the second its row.
TABLES = {
    "copies": 3,  # The row's key. Then its id, or `EARLIER_CALL`.
    "edits": 3,  # Its id and prompt. Then the row's key.
    "names": 3,  # One of its ids. Then `A_ROW`, or the vote of a line that stands just before the row.
    "groups": 2,  # Its session or opening question.
    "openings": 4,  # A short opening. Then the key and the position of the question that follows.
    "answers": 5,  # See `Fingerprints.answers`.
    "exchanges": 3,  # See `Fingerprints.exchanges`.
    "replies": 2,  # An answer that the chat goes on from, with its question.
    "cut_off": 2,  # The same key for a reply that was cut off. It has no row.
    "taught": 3,  # With `split_by`, the chat without its system prompt. Then whether it is the whole row.
    "asked": 3,  # With `split_by`, each of its `asked_keys`. Then whether it is the last.
    "prompts": 2,  # For pairs, the whole prompt.
}
#: A longer opening is no greeting, however many chats share it.
_SHORT_OPENING_BYTES = 80


class Lines(NamedTuple):
    """Rows of one file, as JSON text."""

    uri: str
    #: These three are those of the file's reader.
    kind: str
    unit: str
    columns: Columns
    batches: list[Batch]
    #: Why the file cannot be read beyond them, and where.
    unreadable: tuple[str, int | None] | None = None


def lines_of(uri: str, stream: IO[bytes], reading: ReadOptions, bodies: Bodies) -> Iterator[Lines]:
    reader, batches, size, unreadable = reading.reader(uri), list[Batch](), 0, None
    try:
        for batch in bodies.joined(uri, reader.batches(stream)):
            batches.append(batch)
            if (size := size + sum(map(len, batch[1])) + len(batch[1])) >= CHUNK_BYTES:
                yield Lines(uri, reader.kind, reader.unit, reader.columns, batches)
                batches, size = [], 0
    except UnreadableError as error:
        unreadable = str(error), error.line
    yield Lines(uri, reader.kind, reader.unit, reader.columns, batches, unreadable)


@dataclass
class Chunk:
    """What became of some lines. Rows are counted from the chunk's start."""

    #: Where the good rows wait until their splits are known.
    spool: Path
    rows: int = 0
    bad_rows: list[tuple[Place, str | None, str, bytes]] = field(default_factory=list)
    doubts: Tally = field(default_factory=lambda: Tally("warning", shown=sys.maxsize))
    unreadable: dict[str, str] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    converted: Counter[str] = field(default_factory=Counter)
    lost: Counter[str] = field(default_factory=Counter)
    forms: set[str] = field(default_factory=set)
    seen_columns: set[str] = field(default_factory=set)
    unclear_vote: str | None = None
    rows_with_split_by: int = 0
    columns: Columns = field(default_factory=dict)
    #: For each row, its `feedback` vote, and the 64-bit hash that picks its split.
    votes: bytes = b""
    positions: bytes = b""
    #: Each with the name of its table.
    entries: list[tuple[str, Entries]] = field(default_factory=list)

    def note(self, table: str, keys: Integers, *columns: Integers | int, where: Mask | slice = slice(None)) -> None:
        if len(keys):
            entries = np.empty((len(keys), 1 + len(columns)), np.int64)
            for place, column in enumerate((keys, *columns)):
                entries[:, place] = column
            self.entries.append((table, entries[where]))


class _Findings:
    def __init__(self, chunk: Chunk, judge: "Judge") -> None:
        self._chunk = chunk
        self._judge = judge
        #: By `id`. A thumbs-down row is reported here, and still passed on, since it counts against its copies.
        self.voted_down: set[int] = set()

    @property
    def gave_up(self) -> bool:
        return not self._judge.allows_bad_rows and len(self._chunk.bad_rows) >= limits.MAX_BAD_ROWS

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None:
        self._chunk.bad_rows.append((place, error.field, str(error), bytes(line)))

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        """The check can only warn of an unfit row. Here it can be left out."""
        unfit = [doubt for doubt in doubts if doubt.unfit]
        voted_down = bool(unfit) and all(doubt.field in marks.VOTES for doubt in unfit)
        if unfit and not (voted_down and self._judge.pairs_from):
            # A thumbs down is normal in a log. A `label` of false may mean that the file is meant for something else.
            if all(doubt.field in marks.SURELY_VOTES for doubt in unfit):
                self._chunk.dropped["voted_down"] += 1
            else:
                self.add_bad_row(place, RowError(unfit[0].field, unfit[0].reason), line)
            if voted_down:
                self.voted_down.add(id(example))
            return voted_down
        if warnings := [(doubt.field, doubt.reason) for doubt in doubts if not doubt.unfit]:
            self._chunk.doubts.add(place, warnings)
        return True


@dataclass(frozen=True)
class Judge:
    """Turns `Lines` into a `Chunk`."""

    reading: ReadOptions
    folder: Path
    allows_bad_rows: bool
    reshape: Reshape | None = None
    split_by: str | None = None
    pairs_from: str | None = None
    #: The `prompt_key` of each row of `exclude`.
    excluded: frozenset[int] = frozenset()

    def __call__(self, number: int, given: Lines) -> Chunk:
        chunk, examples = Chunk(self.folder / f".chunk-{number}", columns=given.columns), list[Example]()
        findings = _Findings(chunk, self)
        intake = Intake(given.uri, self.reading, findings)
        intake.reader.kind, intake.reader.unit, intake.reader.columns = given.kind, given.unit, given.columns
        try:
            for batch in given.batches:
                examples += intake.examples(*batch)
                if intake.cut_off and self._learns_history:
                    chunk.note("cut_off", cut_off_keys(intake.cut_off, self.reading.schema), 0)
                if findings.gave_up:
                    break
            if given.unreadable:
                raise UnreadableError(*given.unreadable)
        except UnreadableError as error:
            chunk.unreadable[given.uri] = f"{intake.place(error.line)}: {error}."
        voted_down, kept = findings.voted_down, list(range(len(examples)))
        if self.excluded:
            kept = [row for row in kept if id(examples[row]) in voted_down or not self._is_excluded(examples[row])]
            chunk.dropped["excluded"], examples = len(examples) - len(kept), [examples[row] for row in kept]
        if votes := [
            (feedback.names_of(row)[0], bisect_left(kept, before), feedback.lone_vote(self.pairs_from, row))
            for row, before in intake.lone_votes
        ]:
            chunk.note("names", *np.array(votes).T)
        chunk.dropped += intake.left_out + Counter(votes=len(votes))
        chunk.rows = len(examples) - len(voted_down) + len(chunk.bad_rows) + chunk.dropped.total()
        chunk.converted, chunk.lost = intake.converted, intake.lost
        chunk.seen_columns = self.reshape.seen if self.reshape else set()
        if examples:
            chunk.columns = chunk.columns or text_columns(examples[0].chat.fields)
            self._note_rows(chunk, examples, voted_down)
        return chunk

    def _is_excluded(self, example: Example) -> bool:
        """A golden question is taught wherever in a chat it is asked."""
        asked = [example.questions, *([question] for question in example.questions[1:])]
        return any(prompt_key(questions, self.reading.schema) in self.excluded for questions in asked)

    @property
    def _learns_history(self) -> bool:
        return self.reading.schema.rule == "demonstration" and not self.pairs_from

    def _note_rows(self, chunk: Chunk, examples: list[Example], voted_down: set[int]) -> None:
        prints, rows = Fingerprints(examples, self.reading.schema), np.arange(len(examples))
        chunk.spool.write_bytes(pickle.dumps(Measured.of(examples, prints.sizes), pickle.HIGHEST_PROTOCOL))
        chunk.forms = {example.form for example in examples if not voted_down or id(example) not in voted_down}
        if self.pairs_from:
            values = [_field(example, self.pairs_from) for example in examples]
            chunk.votes = bytes(map(feedback.read_vote, values))
            if (unclear := chunk.votes.find(feedback.UNCLEAR)) >= 0:
                chunk.unclear_vote = str(values[unclear])
            chunk.note("prompts", integers([feedback.prompt_hash(example.chat) for example in examples]), rows)
        else:
            chunk.votes = bytes([_vote(e, voted_down) if e.chat.fields else feedback.NO_VOTE for e in examples])
        self._note_copies(chunk, examples, prints)
        if self._learns_history:
            chunk.note("copies", *prints.earlier_calls(), EARLIER_CALL)
            replies, goes_on = prints.replies()
            chunk.note("replies", replies, prints.answer_rows, where=goes_on)
        self._note_groups(chunk, examples, prints)

    def _note_copies(self, chunk: Chunk, examples: list[Example], prints: Fingerprints) -> None:
        keys, ids = prints.whole(), np.zeros(len(examples), np.int64)
        names, edits, answers = [], [], np.bincount(prints.answer_rows, minlength=len(examples)).tolist()
        for row in [
            row for row, example in enumerate(examples) if not feedback.NAMED_BY.isdisjoint(example.chat.record)
        ]:
            record = examples[row].chat.record
            names += [(name, row, A_ROW) for name in feedback.names_of(record)]
            if name := hash(feedback.as_name(record.get("id"))):
                ids[row] = name
                # A bad answer replaces no other, and several pairs often share their prompt's id.
                if chunk.votes[row] != feedback.DOWN and self.reading.schema.rule != "preference":
                    edits.append((hash((name, answers[row], *examples[row].questions)), row, keys[row]))
        chunk.note("copies", keys, np.arange(len(examples)), ids)
        chunk.entries += [(table, np.array(found)) for table, found in (("names", names), ("edits", edits)) if found]

    def _note_groups(self, chunk: Chunk, examples: list[Example], prints: Fingerprints) -> None:
        schema, rows = self.reading.schema, np.arange(len(examples))
        opened = [opening(example.questions, schema) for example in examples]
        questions = [question for question, _ in opened]
        positions, keys = positions_of(questions), stable_hashes(map(loose, questions))
        by_question = np.ones(len(examples), np.bool_)
        if self.split_by:
            sessions = [feedback.as_name(_field(example, self.split_by)) for example in examples]
            by_question = np.array([not session for session in sessions])
            named = [b"\0" + session.encode("utf-8", "surrogatepass") for session in sessions if session]
            positions[~by_question], keys[~by_question] = positions_of(named), stable_hashes(named)
            chunk.rows_with_split_by = len(named)
            whole, earlier = prints.without_system(self.split_by)
            chunk.note("taught", whole, rows, True)
            chunk.note("taught", *earlier, False)
            prompts = [asked_keys(example.questions, schema) for example in examples]
            entries = [(key, row, key == its[-1]) for row, its in enumerate(prompts) for key in set(its)]
            chunk.note("asked", *np.array(entries, np.int64).reshape(-1, 3).T)
        chunk.positions = positions.tobytes()
        short = {
            row: bare(examples[row].questions[asked])
            for row, (question, asked) in enumerate(opened)
            if len(question) <= _SHORT_OPENING_BYTES and asked < len(examples[row].questions) and by_question[row]
        }
        at, following = integers(short), short.values()
        chunk.note("openings", keys[at], at, stable_hashes(map(loose, following)), positions_of(following))
        chunk.note("groups", np.delete(keys, at), np.delete(rows, at))
        for table, (first, its_rows, *others) in (("answers", prints.answers()), ("exchanges", prints.exchanges())):
            chunk.note(table, first, its_rows, *others, where=by_question[its_rows])


def _vote(example: Example, voted_down: set[int]) -> int:
    if id(example) in voted_down:
        return feedback.DOWN
    return feedback.UP if marks.is_voted_up(example.chat.fields) else feedback.NO_VOTE


def _field(example: Example, path: str) -> object:
    value = value_at(example.chat.fields, path)
    return value_at(example.chat.record, path) if value is None else value
