"""Sorts rows into their splits, the duplicates and the bad rows, in one pass."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from airflow_agentrft.datasets.duplicates import SeenRows
from airflow_agentrft.datasets.findings import Place, Tally, in_words
from airflow_agentrft.datasets.intake import Intake, ReadOptions
from airflow_agentrft.datasets.prepare.split_file import SplitFile
from airflow_agentrft.datasets.prepare.splits import Splitter
from airflow_agentrft.datasets.read import limits
from airflow_agentrft.datasets.read.text import UnreadableError
from airflow_agentrft.datasets.rules.measures import prompt_key, sequence_tokens, utf8_size
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Doubt, RowError


class Sorter:
    """:param allows_bad_rows: without it, a thousand bad rows settle the outcome and end the reading."""

    def __init__(self, reading: ReadOptions, shares: dict[str, float], folder: Path, *, allows_bad_rows: bool) -> None:
        self._reading = reading
        self._splitter = Splitter(shares)
        self._seen = SeenRows()
        self._allows_bad_rows = allows_bad_rows
        self.splits = [SplitFile(folder, name) for name in self._splitter.names]
        # No split's name starts with a dot.
        self.bad_rows_path = folder / ".bad.jsonl"
        self.rows = 0
        self.bad_rows = 0
        self.filtered = 0
        self.forms: set[str] = set()
        self.converted: Counter[str] = Counter()
        self.faults = Tally("fault", shown=10)
        self.doubts = Tally("warning")
        self.unreadable: list[str] = []

    @property
    def gave_up(self) -> bool:
        return not self._allows_bad_rows and self.bad_rows >= limits.MAX_BAD_ROWS

    def read(self, uri: str, stream: IO[bytes]) -> Iterator[None]:
        """Yields after each batch of rows."""
        intake = Intake(uri, self._reading, self)
        try:
            for examples in intake.batches(stream):
                self._sort(examples)
                yield
        except UnreadableError as error:
            self.unreadable.append(f"{intake.place(error.line)}: {error}.")
        self.rows += intake.left_out.total()
        self.filtered += intake.left_out.total()
        self.converted.update(intake.converted)

    def _sort(self, examples: list[Example]) -> None:
        self.rows += len(examples)
        self.forms.update([example.form for example in examples])
        schema, index_of, is_new = self._reading.schema, self._splitter.index_of, self._seen.is_new
        batches = [(split, list[bytes](), list[int]()) for split in self.splits]
        for example in examples:
            split, lines, lengths = batches[index_of(prompt_key(example, schema)) if len(batches) > 1 else 0]
            text = "\0".join(example.texts)
            if is_new(hash(text)):
                size = utf8_size(text)
                split.text_bytes += size
                lines.append(example.line.strip())
                lengths.append(sequence_tokens(size, len(text), example.spare))
            else:
                split.duplicates += 1
        for split, lines, lengths in batches:
            split.append(lines, lengths)

    def add_bad_row(self, place: Place, error: RowError, line: bytes) -> None:
        self.rows += 1
        self.bad_rows += 1
        self.faults.add(place, [(error.field, str(error))])
        reason, row = in_words(error.field, str(error)), line.decode(errors="replace")
        with self.bad_rows_path.open("a", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            entry = {"source": place.uri, "line": place.number, "reason": reason, "row": row}
            file.write(f"{json.dumps(entry, ensure_ascii=False)}\n")

    def add_doubts(self, place: Place, doubts: list[Doubt], line: bytes, example: Example) -> bool:
        """The check can only warn of an unfit row. Here it can be left out."""
        if unfit := next((doubt for doubt in doubts if doubt.unfit), None):
            self.add_bad_row(place, RowError(unfit.field, unfit.reason), line)
            return False
        self.doubts.add(place, [(doubt.field, doubt.reason) for doubt in doubts])
        return True
