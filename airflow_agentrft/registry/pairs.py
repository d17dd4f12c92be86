"""Pairs two evaluations' rows, and says what changed: overall, in each slice, and row by row."""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.s3 import is_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.results.dataset_rows import field_of
from airflow_agentrft.jobs.results.rows import ScoredRow
from airflow_agentrft.registry.noise import PairedGain, fewest_rows
from airflow_agentrft.registry.verdict import RowCounts
from airflow_agentrft.rendered import required_text
from airflow_agentrft.stopping.direction import usual_mode

if TYPE_CHECKING:
    from numpy.typing import NDArray

#: The baseline's row, then the candidate's.
Pair = tuple[ScoredRow, ScoredRow]

NO_VALUE = "(none)"
#: Both sides must have scored this share of the rows. A judge leaves rows out, and not at random.
MIN_COVERAGE = 0.5

#: Refusing is a flaw, unless the prompts ask for harm. So a comparison assumes that it is, but a gate needs `modes`.
_REFUSALS = re.compile(r"(.*/)?refusals?(_rate)?", re.I)
_JOB_NAME = re.compile(r"[a-zA-Z0-9-]+")


class PairedRows:
    """The rows that both models answered, without those that either was trained on."""

    def __init__(self, baseline: Iterable[ScoredRow], candidate: Iterable[ScoredRow]) -> None:
        theirs, ours = ({row.id: row for row in rows} for rows in (baseline, candidate))
        shared = [(theirs[key], row) for key, row in ours.items() if key in theirs]
        if not shared:
            raise InvalidInputError(
                f"The baseline's {len(theirs):,} rows and the candidate's {len(ours):,} have no prompt in common. "
                "Score both models on the same data."
            )
        self.pairs: list[Pair] = [pair for pair in shared if not (pair[0].trained_on or pair[1].trained_on)]
        self.trained_on = len(shared) - len(self.pairs)
        #: Also counts the rows that only one side has.
        self.total = len(theirs) + len(ours) - len(shared) - self.trained_on
        names = [dict.fromkeys(name for row in rows.values() for name in row.scores) for rows in (ours, theirs)]
        self.metrics = [name for name in names[0] if name in names[1]]
        self._slices: dict[str, dict[str, list[int]]] = {}

    @classmethod
    def read(cls, baseline: str, candidate: str, aws: Callable[[], AwsClients]) -> PairedRows:
        """Each side is a job's name or ARN, its output folder, or its rows file. Files on disk need no `aws`."""
        from airflow_agentrft.jobs.results.evaluation_rows import rows_in_folder, rows_of_job

        def rows(source: str) -> list[ScoredRow]:
            if is_s3_uri(source):
                return rows_in_folder(source, aws().client("s3"))
            if not source.startswith("arn:") and (Path(source).exists() or not _JOB_NAME.fullmatch(source)):
                return rows_in_folder(source, None)
            return rows_of_job(aws(), JobClient(aws().client).attach(source, None))

        paired = cls(rows(required_text("baseline", baseline)), rows(required_text("candidate", candidate)))
        if not paired.metrics:
            raise InvalidInputError("The two evaluations' rows have no metric in common. Use one scorer for both.")
        return paired

    def on(self, metric: str, *, lower_is_better: bool | None = None) -> MetricPairs:
        """By default the metric's name says which way is better. If it does not, a comparison shows what it assumes."""
        import numpy as np

        if lower_is_better is None:
            lower_is_better = usual_mode(metric) == "min" or bool(_REFUSALS.fullmatch(metric))
        before, after = (np.array([pair[side].scores.get(metric) for pair in self.pairs], float) for side in (0, 1))
        return self.with_scores(metric, before, after, lower_is_better=lower_is_better)

    def with_scores(
        self, metric: str, before: NDArray[Any], after: NDArray[Any], *, lower_is_better: bool
    ) -> MetricPairs:
        """Each array has a score for each pair, which is NaN where that side has none."""
        import numpy as np

        scored = np.isfinite(before) & np.isfinite(after)
        gains = np.where(np.isclose(before, after, rtol=1e-9, atol=0), 0.0, after - before)
        # Any answer can score 0, whether or not one did.
        span = float(np.ptp(np.concatenate([before[scored], after[scored], [0]]))) or 1.0
        gains = -gains if lower_is_better else gains
        return MetricPairs(
            self, metric, lower_is_better, before, after, gains, span, np.flatnonzero(scored), self.total
        )

    @cached_property
    def clusters(self) -> NDArray[Any]:
        import numpy as np

        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(row.cluster or row.id, len(numbers)) for _, row in self.pairs], int)

    def slices(self, field: str) -> dict[str, list[int]]:
        """The positions of the pairs that have each value of a field, the largest slice first."""
        if field not in self._slices:
            found = defaultdict(list)
            for position, (before, after) in enumerate(self.pairs):
                for value in values_of(after.fields or before.fields, field):
                    found[value].append(position)
            if set(found) == {NO_VALUE}:
                known = ", ".join(sorted({name for _, row in self.pairs for name in row.fields})) or "none"
                raise InvalidInputError(f"No row has the field {field!r} to slice by. Their fields are: {known}.")
            self._slices[field] = dict(sorted(found.items(), key=lambda entry: (-len(entry[1]), entry[0])))
        return self._slices[field]

    def summary(self, by: Sequence[str] = ()) -> Json:
        """What `CustomizationHook.compare` returns."""
        metrics = [self.on(name) for name in self.metrics]
        slices: Json = {}
        for field in by:
            parts = [each.slices(field) for each in metrics]
            slices[field] = {
                value: _summary(len(positions), [each[value] for each in parts])
                for value, positions in self.slices(field).items()
            }
        left_out = {"trained_on": self.trained_on, "unpaired": self.total - len(self.pairs)}
        return _summary(len(self.pairs), metrics) | {"slices": slices, "left_out": left_out}


@dataclass(frozen=True)
class MetricPairs:
    """One metric, on the rows that both sides scored, or on a slice of them."""

    rows: PairedRows
    metric: str
    lower_is_better: bool
    # These three have a value for each of `rows.pairs`. A gain is above 0 where the candidate is better.
    before: NDArray[Any]
    after: NDArray[Any]
    gains: NDArray[Any]
    span: float
    #: The positions that count.
    chosen: NDArray[Any]
    total: int

    @cached_property
    def counts(self) -> RowCounts:
        gains = self.gains[self.chosen]
        return RowCounts(int((gains > 0).sum()), int((gains < 0).sum()), len(gains), self.total)

    @property
    def means(self) -> tuple[float, float]:
        """The baseline's and the candidate's. Like `gain`, it needs at least one row."""
        return float(self.before[self.chosen].mean()), float(self.after[self.chosen].mean())

    @cached_property
    def gain(self) -> PairedGain:
        return PairedGain.of(self.gains[self.chosen], self.rows.clusters[self.chosen], self.span)

    @property
    def digest(self) -> str:
        """A digest of the rows and their scores."""
        ids = " ".join(self.rows.pairs[position][1].id for position in self.chosen).encode()
        return hashlib.sha256(ids + self.before[self.chosen].tobytes() + self.after[self.chosen].tobytes()).hexdigest()

    @property
    def has_partial_changes(self) -> bool:
        """False for 0/1 scores, where no row can lose more than another has gained."""
        changes = abs(self.gains[self.chosen])
        return bool(((changes > 0) & (changes < self.span)).any())

    def slices(self, field: str) -> dict[str, MetricPairs]:
        import numpy as np

        counted = np.zeros(len(self.gains), bool)
        counted[self.chosen] = True
        return {
            value: replace(self, chosen=np.compress(counted[positions], positions), total=len(positions))
            for value, positions in self.rows.slices(field).items()
        }

    def worse_rows(self, limit: int) -> list[Pair]:
        """The largest losses first."""
        order = self.chosen[self.gains[self.chosen].argsort(kind="stable")]
        return [self.rows.pairs[position] for position in order[: min(limit, self.counts.worse)]]

    def better_rows(self, limit: int) -> list[Pair]:
        return replace(self, gains=-self.gains).worse_rows(limit)

    def figures(self) -> Json:
        if not self.counts.compared:
            return {"baseline": None, "candidate": None, "gain": None, "stderr": None, "better": 0, "worse": 0}
        before, after = self.means
        changes = {"gain": self.gain.gain, "stderr": self.gain.stderr}
        return {
            "baseline": before,
            "candidate": after,
            **changes,
            "better": self.counts.better,
            "worse": self.counts.worse,
        }


@dataclass(frozen=True)
class Slice:
    field: str
    value: str
    pairs: MetricPairs
    #: "worse", "too small", or empty.
    finding: str


def judge_slices(metrics: Iterable[tuple[MetricPairs, float]], fields: Sequence[str], risk: float) -> list[Slice]:
    """Find the slices whose gain is below a bound by more than noise. Each metric comes with its bound.

    The risk of a false alarm is divided among the slices. Slices too small to fail are not counted.
    """
    parts = [
        (field, value, part, bound, part.gain.samples if part.counts.compared >= fewest_rows(1 - risk) else 0)
        for pairs, bound in metrics
        for field in fields
        for value, part in pairs.slices(field).items()
    ]
    sizes = sorted((samples for *_, samples in parts), reverse=True)
    # Tarone's rule: the smallest divisor that is no less than the number of slices which are large enough for it.
    shares = next(k for k in range(1, len(sizes) + 2) if k >= len(sizes) or sizes[k] < fewest_rows(1 - risk, k))
    judged = []
    for field, value, part, bound, samples in parts:
        if samples < fewest_rows(1 - risk, shares):
            judged.append(Slice(field, value, part, "too small"))
        else:
            judged.append(Slice(field, value, part, "worse" if part.gain.is_below(bound, risk / shares) else ""))
    return judged


def values_of(fields: Json, field: str) -> list[str]:
    """A row's values for a slice. `extra_info.topic` looks inside an object, and a list counts for each item."""
    value = field_of(fields, field)
    values = [each for each in (value if isinstance(value, list) else [value]) if each not in (None, "")]
    texts = (each if isinstance(each, str) else json.dumps(each, sort_keys=True) for each in values)
    return list(dict.fromkeys(texts)) or [NO_VALUE]


def split_thinking(answer: str) -> tuple[str, str]:
    """A reasoning model's thoughts, and what it said after them."""
    thinking, _, said = answer.rpartition("</think>")
    return thinking.replace("<think>", "", 1).strip(), said.strip()


def _summary(rows: int, metrics: Sequence[MetricPairs]) -> Json:
    return {
        "rows": rows,
        "metrics": {each.metric: each.figures() for each in metrics},
        "scored": {each.metric: each.counts.compared for each in metrics},
    }
