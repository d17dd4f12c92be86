"""Takes one file's rows through parsing, a layout's reader, the rules and a writer. Whatever reads rows uses it."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Protocol

from msgspec import Struct

from airflow_agentrft.datasets import chat as forms
from airflow_agentrft.datasets.chat import Chat
from airflow_agentrft.datasets.findings import Place
from airflow_agentrft.datasets.layouts import serialized, tabular
from airflow_agentrft.datasets.layouts.choice import TRACE_FIELDS, RowReader, as_logged, calls_in, log_names, reader_for
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.parsing import NOT_STRICT, encode_row, ordinary_decoder, parse_line
from airflow_agentrft.datasets.read.readers import Reader
from airflow_agentrft.datasets.read.spelling import plain_names
from airflow_agentrft.datasets.read.tables import BrokenRecord
from airflow_agentrft.datasets.read.text import UnreadableError, undecodable
from airflow_agentrft.datasets.rules import families, marks
from airflow_agentrft.datasets.rules import nova as nova_rules
from airflow_agentrft.datasets.rules.agent_tasks import read_task
from airflow_agentrft.datasets.rules.rows import Example, cut_back_to_truth, has_truth, judge
from airflow_agentrft.datasets.schema import CHAT_FIELDS, EVALUATION, Doubt, LeftOut, Row, RowError, Schema
from airflow_agentrft.datasets.write import nova as nova_writer
from airflow_agentrft.datasets.write import open_weights

PRESET_SCORERS = ("prime_math", "prime_code")
_FILLER = b" \t\r\n\x1a"  # The last is the end-of-file mark of DOS tools.
_MAX_PLANS = 1000
_RENAME = "Other names can be mapped with `columns` of PrepareDatasetOperator or `agentrft prepare`"
_OPEN_WEIGHT, _NOVA = ("the open-weight form",), ("Nova's form",)
_RESPELT = "spells its field names or roles in another case or with spaces"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a dataset."""

    schema: Schema
    nova: bool | None = None
    encoding: str | None = None
    #: Whether other layouts, and the other model family's form, are converted. Otherwise they are refused.
    convert: bool = False
    #: The name or ARN of the scorer that will read an evaluation's rows.
    scorer: str | None = None
    #: The user's own changes to each row. It gives None for a row to leave out.
    reshape: Callable[[Row], Row | None] | None = None
    #: Whether an agent's prompt may be a file's first column, whatever its name.
    any_first_column: bool = True
    #: Whether the scorer compares answers with a ground truth, so that rows without one are left out.
    needs_truth: bool = False
    #: Gives a true value for a row that is only a vote on another. Without it, such rows are bad.
    lone_vote: Callable[[Row], int] | None = None

    @property
    def restores_tables(self) -> bool:
        """The service reads an agent's table itself, and may count on its first column."""
        return not (self.schema.takes_tables and self.any_first_column)

    def reader(self, uri: str) -> Reader:
        return Reader(uri, self.schema, self.encoding, finds_types=self.convert and self.restores_tables)


class Findings(Protocol):
    @property
    def gave_up(self) -> bool: ...

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None: ...

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        """Returns whether to keep the row."""


class _Plan(Struct):
    """How to read the rows that have one set of field names. It is cached, since most files have only a few sets."""

    renames: dict[str, str]
    #: The fields that may hold a chat as JSON text.
    chat_fields: tuple[str, ...]
    read: RowReader
    may_hold_calls: bool
    lone_vote: Callable[[Row], int] | None

    @classmethod
    def of(cls, names: tuple[str, ...], saved: Row, reading: ReadOptions) -> "_Plan":
        """:param saved: a row with these names, before it lost its empty cells."""
        schema = reading.schema
        renames = plain_names(names, schema) or log_names(names, schema)
        if reading.lone_vote and schema.rule in ("demonstration", EVALUATION):
            renames = renames | marks.respelt(tuple(dict.fromkeys([*names, *saved])))
        plain = frozenset(renames.get(name, name) for name in names)
        fields = () if schema.takes_tables else tuple(name for name in CHAT_FIELDS if name in plain)
        # The service takes any first column as an agent's prompt, so a trainer must not read it as a layout.
        read = reader_for(frozenset() if schema.takes_tables and not reading.convert else plain, schema)
        if reading.convert:
            read = as_logged(read, plain, schema)
        may_hold_calls = not plain.isdisjoint(TRACE_FIELDS) and not schema.takes_tables
        return cls(renames, fields, read, may_hold_calls, None if plain.isdisjoint(marks.IDS) else reading.lone_vote)

    def renamed(self, row: Row) -> Row:
        return {self.renames.get(name, name): value for name, value in row.items()} if self.renames else row


class Intake:
    """One pass over one file."""

    def __init__(self, uri: str, reading: ReadOptions, findings: Findings) -> None:
        self.reader = reading.reader(uri)
        self.quirks = self.reader.quirks
        #: How many rows were converted, by what they were.
        self.converted: Counter[str] = Counter()
        #: Rows that are not bad but were left out, by their key in `LEFT_OUT`.
        self.left_out: Counter[str] = Counter()
        #: For each part that rows lost on the way, how many rows lost it.
        self.lost: Counter[str] = Counter()
        #: Each row that is only a vote, and how many good rows came before it.
        self.lone_votes: list[tuple[Row, int]] = []
        #: The calls whose reply was cut off, until the next batch.
        self.cut_off: list[Chat] = []
        self._good_rows = 0
        self._uri = uri
        self._reading = reading
        self._findings = findings
        self._plans: dict[tuple[str, ...], _Plan] = {}
        self._prompt_column = None if reading.any_first_column else "prompt"
        self._blank_lines = 0

    def place(self, number: int | None) -> Place:
        return Place(self._uri, self.reader.unit, number)

    def batches(self, stream: IO[bytes]) -> Iterator[list[Example]]:
        """The good rows. Bad and doubtful ones go to the findings. Raises `UnreadableError`."""
        for numbers, lines in self.reader.batches(stream):
            yield self.examples(numbers, lines)
            if self._findings.gave_up:
                return

    def examples(self, numbers: Sequence[int], lines: list[bytes]) -> list[Example]:
        """The good rows of one of the reader's batches."""
        good: list[Example] = []
        self.cut_off = []
        if lines and not lines[0].strip() and not any(map(bytes.strip, lines)):
            self._skip_blank(len(lines), numbers[-1])
            return good
        decode, reading = ordinary_decoder(), self._reading
        is_table = self.reader.kind in ("CSV", "Parquet") and reading.restores_tables
        reshapes = is_table or reading.reshape is not None
        for number, line in zip(numbers, lines, strict=True):
            try:
                row, strict = decode(line), True
            except ValueError:
                if (parsed := self._parse_untidy(number, line)) is None:
                    if self._findings.gave_up:
                        break
                    continue
                row, strict, line = parsed
            if not self._take(row, line, strict, number, good, reshapes) and self._findings.gave_up:
                break
        for what in self.converted:
            self.quirks.breaks(f"is in {what}")
        self._good_rows += len(good)
        return good

    def leave_out(self, reason: str, rows: int = 1) -> None:
        self.left_out[reason] += rows
        self.quirks.breaks("has rows that are left out")

    def _take(self, saved: Row, line: bytes, strict: bool, number: int, good: list[Example], reshapes: bool) -> bool:
        """Adds the row to `good` or counts it elsewhere, and returns whether it was good."""
        reading = self._reading
        try:
            row, guessed = self._reshaped(saved) if reshapes else (saved, ())
            plan = self._plans.get(names := tuple(row)) or self._new_plan(names, saved)
            if plan.may_hold_calls and (calls := calls_in(row)):
                for call in calls:
                    self._take(call, encode_row(call, strict), strict, number, good, reshapes=False)
                return False
            if plan.lone_vote and plan.lone_vote(vote := plan.renamed(row)):
                self.lone_votes.append((vote, self._good_rows + len(good)))
                return False
            chat = self._read(row, plan)
            example, was = _written(chat, reading, strict)
        except (LeftOut, RowError) as reason:
            self._set_aside(reason, number, line.strip())
            return False
        if chat.respelt:
            self.quirks.breaks(_RESPELT)
        written = bool(example.line)
        if not written:
            is_as_saved = chat.record is saved and not chat.respelt and not reshapes
            example.line = line if is_as_saved else encode_row(chat.record, strict)
        if not strict:
            chat.doubts.insert(0, Doubt("", NOT_STRICT))
        if chat.doubts and not self._findings.add_doubts(self.place(number), chat.doubts, line.strip(), example):
            return False
        for what in was:
            self.converted[what] += 1
        if guessed or (written and chat.lost):
            self.quirks.breaks("has rows that lose a part")
            for part in dict.fromkeys([*guessed, *(chat.lost if written else ())]):
                self.lost[part] += 1
        good.append(example)
        return True

    def _set_aside(self, why: LeftOut | RowError, number: int, line: bytes) -> None:
        if isinstance(why, RowError):
            error = RowError(why.field, f"{why}. {_RENAME}") if why.misnamed else why
        elif not self._reading.convert:
            error = RowError(None, f"the row is in a log of calls: {families.CONVERTERS}")
        else:
            self.leave_out(why.reason)
            return
        self._findings.add_bad_row(self.place(number), error, line)

    def _reshaped(self, row: Row) -> tuple[Row, Sequence[str]]:
        """The row, and what it may have lost. The user's own changes come first, so that they see every column."""
        if reshape := self._reading.reshape:
            if (changed := reshape(row)) is None:
                raise LeftOut("filtered")
            row = changed
        kind = self.reader.kind if self._reading.restores_tables else None
        if kind == "Parquet":
            restored = tabular.FromParquet(row)
            return restored.row, sorted(restored.lost)
        return tabular.from_csv(row, self.reader.columns) if kind == "CSV" else row, ()

    def _new_plan(self, names: tuple[str, ...], saved: Row) -> _Plan:
        plan = _Plan.of(names, saved, self._reading)
        if len(self._plans) < _MAX_PLANS:
            self._plans[names] = plan
        return plan

    def _read(self, row: Row, plan: _Plan) -> Chat:
        reading = self._reading
        if plan.renames:
            self.quirks.breaks(_RESPELT)
            row = plan.renamed(row)
        is_text = False
        for name in plan.chat_fields:
            if type(text := row[name]) is str and (text[:1] in "[{" or name == "messages"):
                parsed = serialized.with_chat_parsed(row, name)
                if parsed is not row and not reading.convert and name == "messages":
                    raise RowError(name, f"is a chat stored as JSON text: {families.CONVERTERS}")
                is_text, row = is_text or parsed is not row, parsed if reading.convert else row
        try:
            chat = plan.read(row, reading.schema, reading.nova)
        except LeftOut as why:
            if why.reason == "cut_off":
                with suppress(LeftOut, RowError):
                    if whole := plan.read(row, replace(reading.schema, takes_cut_off=True), reading.nova):
                        self.cut_off.append(whole)
            raise
        if chat is None:
            self._prompt_column = self._prompt_column or ("prompt" if "prompt" in row else next(iter(row), "prompt"))
            return read_task(row, self._prompt_column, reading.schema)
        if is_text and reading.convert:
            self.converted[serialized.NAME] += 1
        elif is_text:
            reason = f"a field holds a chat as JSON text, which the model would learn: {families.CONVERTERS}"
            chat.doubts.append(Doubt("", reason))
        return chat

    def _parse_untidy(self, number: int, saved: bytes) -> tuple[Row, bool, bytes] | None:
        """The row, whether it is strict JSON, and the line with nothing round it. None if it is blank or bad."""
        if saved.startswith(codecs.BOM_UTF8):
            self.quirks.breaks("has a byte-order mark in the middle")
        if b"\x1a" in saved[-3:]:
            self.quirks.breaks("ends with a DOS end-of-file mark")
        if not (line := saved.removeprefix(codecs.BOM_UTF8).strip(_FILLER)):
            self._skip_blank(1, number)
            return None
        try:
            if isinstance(saved, BrokenRecord):
                raise RowError(None, saved.reason)
            return *_parsed(line, number), line
        except RowError as error:
            self._findings.add_bad_row(self.place(number), error, line)
            return None

    def _skip_blank(self, lines: int, last_number: int) -> None:
        self.quirks.may_break("has blank lines")
        self._blank_lines += lines
        filled_lines = last_number - self._blank_lines
        if self._blank_lines > limits.MAX_BLANK_LINES + filled_lines:
            raise UnreadableError(limits.TOO_BLANK)


def example_of(chat: Chat, reading: ReadOptions) -> Example:
    """Judges and writes a chat that was put together from others. Its warnings are in `chat.doubts`."""
    chat.layout = chat.layout or "chats"
    return _written(chat, reading, strict=True)[0]


def read_example(line: bytes, reading: ReadOptions) -> Example:
    """One row that the intake has written, read again. Raises `RowError`."""
    row, schema = parse_line(line)[0], reading.schema
    chat = reader_for(frozenset(), schema)(row, schema, reading.nova) or read_task(row, "prompt", schema)
    example = judge(chat, schema)
    example.line = line
    return example


def _written(chat: Chat, reading: ReadOptions, strict: bool) -> tuple[Example, tuple[str, ...]]:
    """The judged chat, and what it was converted from. Its `line` is empty if the job takes `chat.record` as it is."""
    schema = reading.schema
    if chat.layout and not reading.convert:
        raise RowError(None, f"the row is in {chat.layout}: {families.CONVERTERS}")
    rewrite = False
    if schema.rule == EVALUATION:
        rewrite = cut_back_to_truth(chat)
        nova, other_form = _for_evaluation(chat, reading)
    elif reading.nova is None or schema.takes_tables:
        nova, other_form = chat.form == forms.CONVERSE and not chat.layout, ()
    else:
        nova, other_form = reading.nova, _for_training(chat, reading, reading.nova)
    was = (chat.layout, *other_form) if chat.layout else other_form
    example, row = judge(chat, schema), chat.record
    if was or rewrite:
        row, example.form = (nova_writer if nova else open_weights).write(chat, schema)
        example.line = encode_row(row, strict)
    if nova and example.form == forms.CONVERSE:
        needs_version = bool(reading.nova) and not chat.rejected
        example.form = nova_rules.check_converse(row, example.texts, chat, needs_version=needs_version)
    return example, was


def _for_training(chat: Chat, reading: ReadOptions, nova: bool) -> tuple[str, ...]:
    """The other family's form, if the row must be converted from it."""
    if chat.layout:
        return _OPEN_WEIGHT if nova else ()
    if families.suits(chat, reading.schema, nova):
        return ()
    if reading.convert:
        return _OPEN_WEIGHT if nova else _NOVA
    chat.doubts += families.misfit(chat, reading.schema, nova)
    return ()


def _for_evaluation(chat: Chat, reading: ReadOptions) -> tuple[bool, tuple[str, ...]]:
    """Whether the row is for a user's own scorer of a Nova model, and the form that it must leave, if any."""
    # prime_code runs the test cases in `metadata`.
    has_tests = reading.scorer == "prime_code" and chat.fields.get("metadata")
    if reading.needs_truth and not has_truth(chat) and not has_tests:
        raise LeftOut("no_ground_truth")
    nova = bool(reading.nova and reading.scorer and reading.scorer not in PRESET_SCORERS)
    if chat.form == forms.CONVERSE:
        return nova, _NOVA
    return nova, _OPEN_WEIGHT if nova and not families.suits_novas_scorer(chat) else ()


def _parsed(line: bytes, number: int) -> tuple[Row, bool]:
    try:
        return parse_line(line)
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise RowError(None, "the line is cut off in the middle of a character") from None
        raise undecodable("utf-8", number) from None
