"""Gathers the counts and findings of one dataset, file by file."""

from collections import Counter
from collections.abc import Iterator
from typing import IO

from airflow_agentrft.datasets.asked import Unread
from airflow_agentrft.datasets.check.duplicates import PromptIndex, RowIndex
from airflow_agentrft.datasets.findings import Place, Tally, count, losses
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.keys import prompt_key
from airflow_agentrft.datasets.read import cells, limits
from airflow_agentrft.datasets.read.text import Quirks, UnreadableError
from airflow_agentrft.datasets.rules.forms import in_one_form, mixed_forms_warning, needs_one_form
from airflow_agentrft.datasets.rules.measures import (
    BYTES_PER_TOKEN,
    MESSAGE_TOKENS,
    most_tokens,
    sequence_tokens,
    utf8_size,
)
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import LEFT_OUT, Doubt, RowError

SHOWN = 10


class Scan:
    """One reading of a dataset.

    :param with_prompts: whether to index prompts, which only a comparison of two datasets needs.
    """

    def __init__(self, reading: ReadOptions, *, with_prompts: bool = False, sequence_tokens: int | None = None) -> None:
        self.reading = reading
        self.rows = 0
        self.bad_rows = 0
        self.unfit_rows = 0
        self.long_rows = 0
        self.media_rows = 0
        self.most_tokens = 0
        self.longest_row_bytes = 0
        self._text_bytes = 0
        self.complete = True
        self.index = RowIndex()
        self.prompts = PromptIndex()
        self.left_out: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()
        self.quirks: dict[str, Quirks] = {}
        self._with_prompts = with_prompts
        self._sequence_tokens = sequence_tokens
        self._forms: set[str] = set()
        self._columns: set[tuple[str, type | None]] = set()
        #: The keys of the replies that were cut off.
        self._cut_off = set[int]()
        #: Whether a cut-off reply came after rows were counted. One of those rows may continue it.
        self.must_read_again = False
        self._converted = False
        self._file_errors: list[str] = []
        self._bad = Tally("error", SHOWN)
        self._unfit = Tally("fault")
        self._doubts = Tally("warning")

    def restarted(self) -> "Scan":
        """An empty scan that already knows every cut-off reply."""
        scan = Scan(self.reading, with_prompts=self._with_prompts, sequence_tokens=self._sequence_tokens)
        scan._cut_off = self._cut_off
        return scan

    @property
    def gave_up(self) -> bool:
        return self.bad_rows + len(self._file_errors) >= limits.MAX_BAD_ROWS

    @property
    def estimated_tokens(self) -> int:
        return self._text_bytes // BYTES_PER_TOKEN

    @property
    def _all_unfit(self) -> bool:
        return self.complete and self.unfit_rows == self.rows > 0

    def errors(self) -> list[str]:
        errors = [*self._bad.messages(), *self._file_errors[:SHOWN]]
        if hidden := len(self._file_errors[SHOWN:]):
            errors.append(f"And {count(hidden, 'more file')} that cannot be read.")
        if self.gave_up:
            errors.append(f"Reading stopped after {limits.MAX_BAD_ROWS:,} errors.")
        if self._all_unfit:
            first, *others = self._unfit.messages()
            errors += [f"{first} No row is fit for use, so check how the data was exported.", *others]
        return errors

    def warnings(self, uri: str) -> list[str]:
        warnings = [*([] if self._all_unfit else self._unfit.messages()), *self._doubts.messages()]
        warnings += [f"Left out: {count(rows, 'row')} {LEFT_OUT[reason]}." for reason, rows in self.left_out.items()]
        warnings += losses(self.lost)
        if not self._copy_has_one_form():
            warnings += mixed_forms_warning(uri, self._forms)
        return warnings

    def read(self, uri: str, stream: IO[bytes]) -> None:
        intake = Intake(uri, self.reading, self)
        try:
            for examples in self._batches(intake, stream):
                self._add(examples)
        except UnreadableError as error:
            self.complete = False
            self.add_error(f"{intake.place(error.line)}: {error}.")
        if self.gave_up:
            self.complete = False
        if intake.quirks:
            self.quirks[uri] = intake.quirks
        self._converted |= bool(intake.converted)
        self._columns.update(intake.reader.columns.items())
        self.left_out += intake.left_out
        self.lost += intake.lost

    def _batches(self, intake: Intake, stream: IO[bytes]) -> Iterator[list[Example]]:
        """The good rows, without the SFT chats that continue a reply which is known to be cut off."""
        schema, cut_off = self.reading.schema, self._cut_off
        for examples in intake.batches(stream):
            if not (cut_off or intake.cut_off) or schema.rule != "demonstration":
                yield examples
                continue
            # Few datasets need numpy, which is slow to import.
            from airflow_agentrft.datasets.fingerprints import Fingerprints, cut_off_keys

            if new := set(cut_off_keys(intake.cut_off, schema).tolist()) - cut_off:
                cut_off |= new
                self.must_read_again |= self.rows > 0
            if examples:
                keys, goes_on = (prints := Fingerprints(examples, schema)).replies()
                held = zip(keys[goes_on].tolist(), prints.answer_rows[goes_on].tolist(), strict=True)
                spoilt = {row for key, row in held if key in cut_off}
                if spoilt:
                    intake.leave_out("after_cut_off", len(spoilt))
                yield [example for row, example in enumerate(examples) if row not in spoilt]

    def _add(self, examples: list[Example]) -> None:
        self.rows += len(examples)
        self._columns.update(cells.text_columns(examples[0].chat.fields).items() if examples else ())
        # Joined with a character that text hardly ever holds, so that ("ab", "c") and ("a", "bc") differ.
        texts = ["\0".join(example.texts) for example in examples]
        hashes = list(map(hash, texts))
        self.index.add(hashes)
        joined = "".join(texts).encode("utf-8", "replace")
        self._text_bytes += len(joined)
        self.most_tokens += most_tokens(joined) + MESSAGE_TOKENS * joined.count(0)
        self.media_rows += sum([example.chat.has_media for example in examples])
        self.longest_row_bytes = max([self.longest_row_bytes, *[len(example.line) for example in examples]])
        self._forms.update([example.form for example in examples])
        if self._with_prompts:
            for example, row in zip(examples, hashes, strict=True):
                self.prompts.add(prompt_key(example.questions, self.reading.schema), row)
        if limit := self._sequence_tokens:
            for example, text in zip(examples, texts, strict=True):
                if len(example.line) > limit * BYTES_PER_TOKEN:
                    self.long_rows += sequence_tokens(utf8_size(text), len(text), example.spare) > limit

    def clean_lines(self, uri: str, stream: IO[bytes]) -> Iterator[bytes]:
        """The rows of a file that passed, as JSONL. A row that needs no change keeps its exact text."""
        one_form, mixed = self._copy_has_one_form(), cells.mixed(self._columns)
        for examples in self._batches(Intake(uri, self.reading, Unread()), stream):
            lines = [example.line.strip() + b"\n" for example in examples]
            lines = [cells.with_text_in(line, mixed) for line in lines] if mixed else lines
            yield b"".join([in_one_form(line, self.reading.schema) for line in lines] if one_form else lines)

    def _copy_has_one_form(self) -> bool:
        return self._converted and needs_one_form(self._forms, self.reading.schema)

    def add_error(self, message: str) -> None:
        self._file_errors.append(message)

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None:
        self.rows += 1
        self.bad_rows += 1
        self._bad.add(place, [(error.field, str(error))])

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        if unfit := [(doubt.field, doubt.reason) for doubt in doubts if doubt.unfit]:
            self.unfit_rows += 1
            self._unfit.add(place, unfit)
        self._doubts.add(place, [(doubt.field, doubt.reason) for doubt in doubts if not doubt.unfit])
        return True
