"""Takes one file's rows through parsing, respelling, conversion and the rules. Everything that reads rows uses it."""

import codecs
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Protocol

from airflow_agentrft.datasets.convert import families
from airflow_agentrft.datasets.convert.layouts import from_layout, null_layout_field
from airflow_agentrft.datasets.findings import Place
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.parsing import NOT_STRICT, encode_row, ordinary_decoder, parse_line
from airflow_agentrft.datasets.read.readers import Reader
from airflow_agentrft.datasets.read.spelling import plain_name, with_plain_names
from airflow_agentrft.datasets.read.tables import BrokenRecord
from airflow_agentrft.datasets.read.text import UnreadableError, undecodable
from airflow_agentrft.datasets.rules.rows import Example, Rules
from airflow_agentrft.datasets.schema import NULL, Doubt, Row, RowError, Schema

_FILLER = b" \t\r\n\x1a"  # The last is the end-of-file mark of DOS tools.
_MAX_KNOWN_NAMES = 1000
_CONVERTERS = "PrepareDatasetOperator or `agentrft prepare` converts it"
_RENAME = "Other names can be mapped with `columns` of PrepareDatasetOperator or `agentrft prepare`"


@dataclass(frozen=True)
class ReadOptions:
    """How to read a dataset."""

    schema: Schema
    nova: bool | None = None
    encoding: str | None = None
    #: Whether other layouts, and the other model family's form, are converted. Otherwise they are refused.
    convert: bool = False
    scorer: str | None = None
    #: The user's own changes to each row. It gives None for a row to leave out.
    reshape: Callable[[Row], Row | None] | None = None
    #: Whether an agent's prompt may be a file's first column, whatever its name.
    any_first_column: bool = True


class Findings(Protocol):
    @property
    def gave_up(self) -> bool: ...

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None: ...

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        """Returns whether to keep the row."""


class Intake:
    """One pass over one file."""

    def __init__(self, uri: str, reading: ReadOptions, findings: Findings) -> None:
        self._reader = Reader(uri, reading.schema, reading.encoding)
        self.quirks = self._reader.quirks
        #: How many rows were converted, by what they were.
        self.converted: dict[str, int] = {}
        #: Rows that are not bad but were left out, by reason.
        self.left_out: Counter[str] = Counter()
        #: For each part that rows lost on the way, how many rows lost it.
        self.lost: Counter[str] = Counter()
        self._uri = uri
        self._reading = reading
        self._rules = Rules(reading.schema, reading.nova, reading.scorer)
        self._rules.prompt_column = None if reading.any_first_column else "prompt"
        self._either_family = Rules(reading.schema, None)
        self._findings = findings
        self._well_spelt: set[str] = set()
        self._try_as_it_stands = False
        self._blank_lines = 0

    def place(self, number: int | None) -> Place:
        return Place(self._uri, self._reader.unit, number)

    def batches(self, stream: IO[bytes]) -> Iterator[list[Example]]:
        """The good rows. Bad and doubtful ones go to the findings. Raises `UnreadableError`."""
        decode, rules, well_spelt = ordinary_decoder(), self._rules, self._well_spelt.issuperset
        for numbers, lines in self._reader.batches(stream):
            good: list[Example] = []
            if lines and not lines[0].strip() and not any(map(bytes.strip, lines)):
                self._skip_blank(len(lines), numbers[-1])
                continue
            for number, line in zip(numbers, lines, strict=True):
                # Tidying and respelling cost more than the rules do. So after a row that needed neither, the next one
                # is first tried as it stands.
                try:
                    if self._try_as_it_stands and well_spelt(row := decode(line)):
                        example = rules.check(row, line)
                        if not rules.doubts:
                            good.append(example)
                            continue
                except (ValueError, RowError):
                    pass
                good += self._look_closely(number, line)
                if self._findings.gave_up:
                    yield good
                    return
            yield good

    def _look_closely(self, number: int, saved: bytes) -> list[Example]:
        if not (line := self._tidy(saved)):
            self._skip_blank(1, number)
            return []
        try:
            if isinstance(saved, BrokenRecord):
                raise RowError(None, saved.reason)
            row, strict = _parsed(line, number)
            example, doubts = self._judge(row, line, strict)
        except RowError as error:
            self._findings.add_bad_row(self.place(number), error, line)
            return []
        if example is None:
            self.left_out["filtered"] += 1
            return []
        self._try_as_it_stands = example.line is line
        if not strict:
            doubts = [Doubt("", NOT_STRICT), *doubts]
        return [example] if not doubts or self._findings.add_doubts(self.place(number), doubts, line, example) else []

    def _judge(self, saved: Row, line: bytes, strict: bool) -> tuple[Example | None, list[Doubt]]:
        reading = self._reading
        if (row := reading.reshape(saved) if reading.reshape else saved) is None:
            return None, []
        plain = with_plain_names(row, reading.schema)
        try:
            converted, example, doubts = self._converted(plain)
        except RowError as error:
            raise self._with_advice(error, plain) from None
        if plain is not row:
            self.quirks.breaks("spells its field names or roles in another case or with spaces")
        if reading.reshape or converted is not plain:
            example.line = encode_row(converted, strict)
        elif plain is not row:
            example.line = json.dumps(plain, ensure_ascii=False).encode("utf-8", "backslashreplace")
        else:
            example.line = line
            if len(self._well_spelt) < _MAX_KNOWN_NAMES:
                main = reading.schema.main_fields
                self._well_spelt.update(name for name in row if name in main or plain_name(name) not in main)
        return example, doubts

    def _converted(self, row: Row) -> tuple[Row, Example, list[Doubt]]:
        schema, nova, was = self._reading.schema, self._reading.nova, []
        original: Example | None = None
        unfit: list[Doubt] = []
        if self._reading.convert and (found := from_layout(row, schema)):
            row = found[0]
            was.append(found[1])
        if self._reading.convert and nova is not None and families.is_for_other_family(row, schema, nova):
            # Nova's form has no room for the columns that mark a row as unfit, so those are judged before they go.
            original = self._either_family.check(row)
            unfit = [doubt for doubt in self._either_family.doubts if doubt.unfit]
            row = families.for_family(row, schema, nova)
            was.append("the open-weight form" if nova else "Nova's form")
        example = self._rules.check(row)
        if original:
            example.questions = original.questions  # A row's split must not depend on the model.
        for what in was:
            self.quirks.breaks(f"is in {what}")
            self.converted[what] = self.converted.get(what, 0) + 1
        if unfit:
            return row, example, unfit + [doubt for doubt in self._rules.doubts if not doubt.unfit]
        return row, example, self._rules.doubts

    def _with_advice(self, error: RowError, row: Row) -> RowError:
        schema, nova = self._reading.schema, self._reading.nova
        if error.misnamed and self._reading.convert and (field := null_layout_field(row)):
            return RowError(field, NULL)
        advice = _RENAME if error.misnamed else None
        if not self._reading.convert:
            try:
                if found := from_layout(row, schema):
                    advice = f"This is {found[1]}: {_CONVERTERS}"
                elif nova is not None and families.is_for_other_family(row, schema, nova):
                    self._either_family.check(row)
                    advice = f"Given the model, {_CONVERTERS}"
            except RowError:
                pass
        return RowError(error.field, f"{error}. {advice}") if advice else error

    def _tidy(self, line: bytes) -> bytes:
        """The line with nothing round it. Empty if it holds no row."""
        if line.startswith(codecs.BOM_UTF8):
            self.quirks.breaks("has a byte-order mark in the middle")
            line = line.removeprefix(codecs.BOM_UTF8)
        if b"\x1a" in line[-3:]:
            self.quirks.breaks("ends with a DOS end-of-file mark")
        return line.strip(_FILLER)

    def _skip_blank(self, lines: int, last_number: int) -> None:
        self.quirks.may_break("has blank lines")
        self._blank_lines += lines
        filled_lines = last_number - self._blank_lines
        if self._blank_lines > limits.MAX_BLANK_LINES + filled_lines:
            raise UnreadableError(limits.TOO_BLANK)


def _parsed(line: bytes, number: int) -> tuple[Row, bool]:
    try:
        return parse_line(line)
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise RowError(None, "the line is cut off in the middle of a character") from None
        raise undecodable("utf-8", number) from None
