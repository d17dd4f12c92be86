"""Judges a chunk of a file's rows, and sums each up in a few keys. Chunks share no state, so any core can do it."""

import marshal
import struct
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from airflow_agentrft.datasets.findings import Place, Tally
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.keys import bare, exchange_key, loose, opening, prompt_key, row_keys, stable_hash
from airflow_agentrft.datasets.prepare import feedback
from airflow_agentrft.datasets.prepare.reshape import Reshape, value_at
from airflow_agentrft.datasets.prepare.split_file import Measured, measured
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.readers import Batch, Reader
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.rules import marks
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Doubt, RowError

CHUNK_BYTES = 1 << 19
#: In `Chunk.copies`, in place of an id: the key is that of an earlier call of the row's chat. No `hash` is -1.
EARLIER_CALL = -1
#: A longer opening is no greeting, however many chats share it.
_SHORT_OPENING_BYTES = 80
#: Each packs so many 64-bit integers.
_one, _two, _three, _four, _five = (struct.Struct(f"{width}q").pack for width in range(1, 6))


class Lines(NamedTuple):
    """Rows of one file, as JSON text."""

    uri: str
    #: The `kind` and `unit` of the file's reader.
    kind: str
    unit: str
    batches: list[Batch]
    #: Why the file cannot be read beyond them, and where.
    unreadable: tuple[str, int | None] | None = None


def lines_of(uri: str, stream: IO[bytes], reading: ReadOptions) -> Iterator[Lines]:
    reader, batches, size = Reader(uri, reading.schema, reading.encoding), list[Batch](), 0
    try:
        for batch in reader.batches(stream):
            batches.append(batch)
            if (size := size + sum(map(len, batch[1])) + len(batch[1])) >= CHUNK_BYTES:
                yield Lines(uri, reader.kind, reader.unit, batches)
                batches, size = [], 0
    except UnreadableError as error:
        yield Lines(uri, reader.kind, reader.unit, batches, (str(error), error.line))
    else:
        yield Lines(uri, reader.kind, reader.unit, batches)


@dataclass
class Chunk:
    """What became of some lines. Entries are packed for a `Table`, and count rows from the chunk's start."""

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
    unseen_columns: set[str] = field(default_factory=set)
    unclear_vote: str | None = None
    rows_with_split_by: int = 0
    #: For each row, its `feedback` vote, and the hash that picks its split.
    votes: bytearray = field(default_factory=bytearray)
    positions: bytearray = field(default_factory=bytearray)
    #: The row's key, the row, and its id or `EARLIER_CALL`.
    copies: bytearray = field(default_factory=bytearray)
    #: Its id and prompt, the row, and the row's key.
    edits: bytearray = field(default_factory=bytearray)
    #: Its session or opening question, and the row.
    groups: bytearray = field(default_factory=bytearray)
    #: A short opening, the row, and the key and position of the question that follows.
    openings: bytearray = field(default_factory=bytearray)
    #: An answer, the row, and the answer's question, the answer before and the text after. 0 for what is not there.
    answers: bytearray = field(default_factory=bytearray)
    #: The `exchange_key` of a question and its answer, the row, and the answer as in `answers`.
    exchanges: bytearray = field(default_factory=bytearray)
    #: For pairs: the whole prompt, and the row.
    prompts: bytearray = field(default_factory=bytearray)


class _Findings:
    def __init__(self, chunk: Chunk, judge: "Judge") -> None:
        self._chunk = chunk
        self._judge = judge
        #: By `id`. A thumbs-down row is reported as bad, and still passed on, since it counts against its copies.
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
        chunk, rows = Chunk(self.folder / f".chunk-{number}"), list[Measured]()
        findings = _Findings(chunk, self)
        intake = Intake(given.uri, self.reading, findings)
        intake.reader.kind, intake.reader.unit = given.kind, given.unit
        try:
            for batch in given.batches:
                for example in intake.examples(*batch):
                    self._add(chunk, rows, example, id(example) in findings.voted_down)
                findings.voted_down.clear()
                if findings.gave_up:
                    break
            if given.unreadable:
                raise UnreadableError(*given.unreadable)
        except UnreadableError as error:
            chunk.unreadable[given.uri] = f"{intake.place(error.line)}: {error}."
        chunk.dropped += intake.left_out
        chunk.rows += len(chunk.bad_rows) + chunk.dropped.total()
        chunk.converted, chunk.lost = intake.converted, intake.lost
        chunk.unseen_columns = self.reshape.unseen if self.reshape else set()
        chunk.spool.write_bytes(marshal.dumps(rows))
        return chunk

    def _add(self, chunk: Chunk, rows: list[Measured], example: Example, voted_down: bool) -> None:
        if not voted_down:
            if self.excluded and self._is_excluded(example):
                chunk.dropped["excluded"] += 1
                return
            chunk.rows += 1
            chunk.forms.add(example.form)
        row, text, chat = len(rows), "\0".join(example.texts).encode("utf-8", "surrogatepass"), example.chat
        rows.append(measured(example, text))
        if self.pairs_from:
            chunk.prompts += _two(feedback.prompt_hash(chat), row)
            if (vote := feedback.read_vote(value := _field(example, self.pairs_from))) == feedback.UNCLEAR:
                chunk.unclear_vote = str(value)
        elif voted_down:
            vote = feedback.DOWN
        else:
            vote = feedback.UP if chat.fields and marks.is_voted_up(chat.fields) else feedback.NO_VOTE
        chunk.votes.append(vote)
        self._note_copies(chunk, row, example, text, vote)
        self._note_group(chunk, row, example)

    def _is_excluded(self, example: Example) -> bool:
        """A golden question is taught wherever in a chat it is asked."""
        asked = [example.questions, *([question] for question in example.questions[1:])]
        return any(prompt_key(questions, self.reading.schema) in self.excluded for questions in asked)

    def _note_copies(self, chunk: Chunk, row: int, example: Example, text: bytes, vote: int) -> None:
        schema = self.reading.schema
        (key, *earlier_calls), name = row_keys(example, schema, text), example.chat.record.get("id")
        name = 0 if name is None else hash(_as_text(name))
        chunk.copies += _three(key, row, name)
        # A bad answer replaces no other, and several pairs often share their prompt's id.
        if name and vote != feedback.DOWN and schema.rule != "preference":
            chunk.edits += _three(hash((name, len(example.answer_ends), *example.questions)), row, key)
        if not self.pairs_from:
            for earlier in earlier_calls:
                chunk.copies += _three(earlier, row, EARLIER_CALL)

    def _note_group(self, chunk: Chunk, row: int, example: Example) -> None:
        if self.split_by and (session := _as_text(_field(example, self.split_by))):
            key = stable_hash(b"\0" + session.encode("utf-8", "surrogatepass"))
            chunk.rows_with_split_by += 1
            chunk.positions += _one(key)
            chunk.groups += _two(key, row)
            return
        questions, texts = example.questions, example.texts
        question, asked = opening(questions, self.reading.schema)
        key = stable_hash(loose(question))
        chunk.positions += _one(stable_hash(question))
        if asked < len(questions) and len(question) <= _SHORT_OPENING_BYTES:
            following = bare(questions[asked])
            chunk.openings += _four(key, row, stable_hash(loose(following)), stable_hash(following))
        else:
            chunk.groups += _two(key, row)
        # The key of a row of two texts is that of its exchange already.
        previous, has_more = 0, len(texts) > 2 and self.reading.schema.rule == "demonstration"
        for end in example.answer_ends:
            if 0 < end <= len(texts):
                answer, before = hash(texts[end - 1]), texts[end - 2]
                after = hash(texts[end]) if end < len(texts) else 0
                its_question = hash(before) if before in questions else 0
                chunk.answers += _five(answer, row, its_question, previous, after)
                if its_question and has_more:
                    chunk.exchanges += _three(exchange_key(before, texts[end - 1]), row, answer)
                previous = answer


def _field(example: Example, path: str) -> object:
    value = value_at(example.chat.fields, path)
    return value_at(example.chat.record, path) if value is None else value


def _as_text(value: object) -> str:
    """The session 7 is one session, whether a file gives it as 7, 7.0 or "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None or value != value else str(value).strip()
