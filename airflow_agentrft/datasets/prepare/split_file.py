"""One split on the worker's disk, before it is published."""

from bisect import bisect_left
from collections import Counter
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

from airflow_agentrft.datasets.prepare.report import SplitReport
from airflow_agentrft.datasets.rules.forms import in_one_form
from airflow_agentrft.datasets.rules.measures import BYTES_PER_TOKEN, sequence_tokens
from airflow_agentrft.datasets.rules.rows import Example
from airflow_agentrft.datasets.schema import Schema

#: A row's line with its end, the line's SHA-256, the bytes of its texts, and its length in tokens.
Measured = tuple[bytes, bytes, int, int]


def measured(example: Example, text: bytes) -> Measured:
    """`text` is the example's texts, joined."""
    line, size = example.line.strip() + b"\n", len(text)
    characters = len("\0".join(example.texts)) if example.spare else size
    return line, sha256(line).digest(), size, sequence_tokens(size, characters, example.spare)


class SplitFile:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.path = folder / f"{name}.jsonl"
        self.path.touch()
        self.duplicates = 0
        self._text_bytes = 0
        self._lengths: Counter[int] = Counter()
        self._whole = sha256()
        self._sum = 0

    def append(self, rows: list[Measured], one_form_of: Schema | None) -> None:
        if not rows:
            return
        lines, digests, sizes, lengths = zip(*rows, strict=True)
        if one_form_of:
            lines = tuple(in_one_form(line, one_form_of) for line in lines)
            digests = tuple(sha256(line).digest() for line in lines)
        self._text_bytes += sum(sizes)
        self._lengths.update(lengths)
        self._sum += sum(map(int.from_bytes, digests))
        self._whole.update(block := b"".join(lines))
        with self.path.open("ab") as file:
            file.write(block)

    def digests(self) -> tuple[str, str]:
        """The file's SHA-256, and a digest of its rows that their order does not change."""
        return self._whole.hexdigest(), f"{self._sum:x}"

    def report(self, sequence_tokens: int) -> SplitReport:
        rows, lengths = self._lengths.total(), sorted(self._lengths)
        rows_up_to = list(accumulate(self._lengths[length] for length in lengths))
        shares = {"median": 0.5, "p95": 0.95, "max": 1} if rows else {}
        return SplitReport(
            rows_in=rows + self.duplicates,
            duplicates=self.duplicates,
            rows_out=rows,
            estimated_tokens=self._text_bytes // BYTES_PER_TOKEN,
            lengths={word: lengths[bisect_left(rows_up_to, share * rows)] for word, share in shares.items()},
            too_long=sum(self._lengths[length] for length in lengths if length > sequence_tokens),
        )
