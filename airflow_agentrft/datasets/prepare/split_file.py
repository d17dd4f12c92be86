"""One split on the worker's disk, before it is published."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

from airflow_agentrft.datasets.prepare.report import SplitReport
from airflow_agentrft.datasets.read.text import CHUNK_BYTES
from airflow_agentrft.datasets.rules.forms import in_one_form
from airflow_agentrft.datasets.rules.measures import BYTES_PER_TOKEN
from airflow_agentrft.datasets.schema import Schema


class SplitFile:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.path = folder / f"{name}.jsonl"
        self.path.touch()
        self.duplicates = 0
        self.text_bytes = 0
        self._lengths: Counter[int] = Counter()

    def append(self, lines: list[bytes], lengths: list[int]) -> None:
        if lines:
            self._lengths.update(lengths)
            with self.path.open("ab") as file:
                file.write(b"\n".join([*lines, b""]))

    def rewrite_in_one_form(self, schema: Schema) -> None:
        rewritten = self.path.with_suffix(".rewritten")
        with rewritten.open("wb") as file:
            for lines in self._batches():
                file.writelines([in_one_form(line, schema) for line in lines])
        rewritten.replace(self.path)

    def digests(self) -> tuple[str, str]:
        """The file's SHA-256, and a digest of its rows that their order does not change."""
        whole, total = sha256(), 0
        for lines in self._batches():
            whole.update(b"".join(lines))
            total += sum(map(int.from_bytes, [sha256(line).digest() for line in lines]))
        return whole.hexdigest(), f"{total:x}"

    def report(self, sequence_tokens: int) -> SplitReport:
        rows, lengths = self._lengths.total(), sorted(self._lengths)
        rows_up_to = list(accumulate(self._lengths[length] for length in lengths))
        shares = {"median": 0.5, "p95": 0.95, "max": 1} if rows else {}
        return SplitReport(
            rows_in=rows + self.duplicates,
            duplicates=self.duplicates,
            rows_out=rows,
            estimated_tokens=self.text_bytes // BYTES_PER_TOKEN,
            lengths={word: lengths[bisect_left(rows_up_to, share * rows)] for word, share in shares.items()},
            too_long=sum(self._lengths[length] for length in lengths if length > sequence_tokens),
        )

    def _batches(self) -> Iterator[list[bytes]]:
        with self.path.open("rb", buffering=CHUNK_BYTES) as file:
            yield from iter(partial(file.readlines, CHUNK_BYTES), [])
