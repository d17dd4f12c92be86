"""One split on the worker's disk, before it is published."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from hashlib import sha256
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from airflow_agentrft.datasets.fingerprints import Integers, Mask, integers
from airflow_agentrft.datasets.prepare.report import SplitReport
from airflow_agentrft.datasets.rules.measures import BYTES_PER_TOKEN, sequence_tokens
from airflow_agentrft.datasets.rules.rows import Example


class Measured(NamedTuple):
    """Some rows, ready to be written."""

    #: Each with its end.
    lines: list[bytes]
    digests: NDArray[np.uint32]
    #: The bytes of each row's texts, and its length in tokens.
    sizes: Integers
    tokens: Integers

    @classmethod
    def of(cls, examples: list[Example], sizes: Integers) -> Self:
        lines = [example.line.strip() + b"\n" for example in examples]
        spares = [example.spare for example in examples]
        characters = [len("\0".join(example.texts)) for example in examples] if any(spares) else spares
        return cls(lines, _digests(lines), sizes, integers(map(sequence_tokens, sizes.tolist(), characters, spares)))

    def only(self, kept: Mask) -> "Measured":
        lines = list(compress(self.lines, kept.tolist()))
        return Measured(lines, self.digests[kept], self.sizes[kept], self.tokens[kept])

    def rewritten(self, rewrite: Callable[[bytes], bytes]) -> Self:
        lines = list(map(rewrite, self.lines))
        return self._replace(lines=lines, digests=_digests(lines))


def _digests(lines: list[bytes]) -> NDArray[np.uint32]:
    """Each line's SHA-256 as eight numbers, so that many can be added at once."""
    return np.frombuffer(b"".join([sha256(line).digest() for line in lines]), ">u4").reshape(-1, 8)


class SplitFile:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.path = folder / f"{name}.jsonl"
        self.path.touch()
        self.duplicates = 0
        self.asked_in_train = 0
        self._text_bytes = 0
        self._lengths: Counter[int] = Counter()
        self._whole = sha256()
        self._sum = 0

    def append(self, rows: Measured) -> None:
        self._text_bytes += int(rows.sizes.sum())
        self._lengths.update(rows.tokens.tolist())
        sums = rows.digests.sum(axis=0, dtype=np.uint64).tolist()
        self._sum += sum(part << 32 * place for place, part in enumerate(reversed(sums)))
        self._whole.update(block := b"".join(rows.lines))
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
            asked_in_train=self.asked_in_train,
        )
