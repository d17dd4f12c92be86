"""Two evaluations side by side in HTML. Other pages can embed the macro `body` of `templates/comparison.html`."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from airflow_agentrft.jobs.results.rows import ScoredRow
from airflow_agentrft.registry import noise
from airflow_agentrft.registry.pairs import (
    MIN_COVERAGE,
    MetricPairs,
    PairedRows,
    judge_slices,
    split_thinking,
    values_of,
)
from airflow_agentrft.registry.verdict import RowCounts
from airflow_agentrft.stopping.direction import usual_mode

_RISK = 1 - noise.DEFAULT_CONFIDENCE
#: How many worse and better rows are listed for each of the first metrics, and for each of the others.
_LEADING_METRICS, _MANY_ROWS, _FEW_ROWS = 3, (500, 50), (20, 5)
#: The same for a page that shows one metric, and has a filter to reach the other rows.
_FILTERED_ROWS = (100, 20)
_SLICES_SHOWN = 50
#: AWS adds these to every scorer's own metrics.
_TEXT_METRICS = re.compile(r"q?em|f1|f1_score_quasi|rouge.*|bleu")
_MAX_WORDS_TO_DIFF = 600


@dataclass(frozen=True)
class Line:
    """A metric, or one slice of it."""

    name: str
    counts: RowCounts
    baseline: float | None = None
    candidate: float | None = None
    gain: float | None = None
    #: Half the width of the 90% interval. None if the rows have no spread to estimate it from.
    margin: float | None = None
    #: "better", "worse", or a few words on why it is neither.
    finding: str = ""
    #: Which way is better, in words. Empty if higher is known to be.
    direction: str = ""

    @classmethod
    def of(cls, name: str, pairs: MetricPairs, finding: str | None = None) -> Line:
        if not pairs.counts.compared:
            return cls(name, pairs.counts, finding="not scored")
        margin = noise.margin(pairs.gain, _RISK)
        finding = _finding(pairs) if finding is None else finding
        spread = margin if 1e-12 < margin < math.inf else None
        return cls(name, pairs.counts, *pairs.means, pairs.gain.gain, spread, finding)


@dataclass(frozen=True)
class Answer:
    score: float | None
    thinking: str
    #: The text in pieces, each with whether the other answer lacks it.
    pieces: list[tuple[str, bool]]
    reason: str | None


@dataclass(frozen=True)
class Change:
    messages: list[dict[str, str]]
    ground_truth: str | None
    labels: list[str]
    baseline: Answer
    candidate: Answer


@dataclass(frozen=True)
class Section:
    line: Line
    #: By field: the slices that are shown, worst first, and how many there are.
    slices: dict[str, tuple[list[Line], int]]
    worse: list[Change]
    better: list[Change]
    #: Of the rows that pass the filter. None without one.
    matching: RowCounts | None = None


@dataclass(frozen=True)
class RowFilter:
    #: To be found in a prompt, an answer, the ground truth or a judge's reason, in any case.
    text: str = ""
    #: Such as `language=nl`.
    slice: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.slice)

    def apply(self, pairs: MetricPairs) -> MetricPairs:
        """The changed rows that match this filter."""
        text, (field, _, value) = self.text.casefold(), self.slice.partition("=")

        def passes(before: ScoredRow, after: ScoredRow) -> bool:
            if field and value not in values_of(after.fields or before.fields, field):
                return False
            reasons = (row.reasons.get(pairs.metric) for row in (before, after))
            prompt = (message["content"] for message in after.messages)
            texts = (*prompt, before.answer, after.answer, _as_text(after.ground_truth), *reasons)
            return not text or any(text in each.casefold() for each in texts if each)

        changed = pairs.chosen[pairs.gains[pairs.chosen] != 0]
        return replace(pairs, chosen=changed[[passes(*pairs.rows.pairs[position]) for position in changed]])


@dataclass(frozen=True)
class Comparison:
    """All that the template shows."""

    baseline: str
    candidate: str
    rows: int
    trained_on: int
    unpaired: int
    lines: list[Line]
    sections: list[Section]

    @classmethod
    def of(
        cls,
        rows: PairedRows,
        baseline: str,
        candidate: str,
        by: Sequence[str] = (),
        only: MetricPairs | None = None,
        lower_is_better: Mapping[str, bool] | None = None,
    ) -> Comparison:
        """:param only: The one metric whose slices and rows are listed. The others get just a line.
        :param lower_is_better: For the metrics whose direction a gate has settled.
        """
        first, settled = [only] if only else [], lower_is_better or {}
        others = [
            rows.on(name, lower_is_better=settled.get(name))
            for name in rows.metrics
            if all(name != each.metric for each in first)
        ]
        metrics = [*first, *sorted(others, key=lambda each: bool(_TEXT_METRICS.fullmatch(each.metric)))]
        # `accuracy` and `mmlu_accuracy` are one score, whose rows need listing only once.
        distinct: dict[bytes, MetricPairs] = {}
        for each in first or metrics:
            distinct.setdefault(each.gains.tobytes(), each)
        sections = [
            _section(each, by, _FILTERED_ROWS if only else _MANY_ROWS if position < _LEADING_METRICS else _FEW_ROWS)
            for position, each in enumerate(distinct.values())
        ]
        lines = [replace(Line.of(each.metric, each), direction=_direction(each, settled)) for each in metrics]
        return cls(baseline, candidate, len(rows.pairs), rows.trained_on, rows.total - len(rows.pairs), lines, sections)

    def filtered(self, only: MetricPairs, wanted: RowFilter) -> Comparison:
        """For a comparison that was made with `only`. Its tables still count every row."""
        if not wanted:
            return self
        [section], passing = self.sections, wanted.apply(only)
        worse, better = _changes(passing, list(section.slices), _FILTERED_ROWS)
        return replace(self, sections=[replace(section, worse=worse, better=better, matching=passing.counts)])

    def as_page(self) -> bytes:
        """A file that stands alone. It holds no script, and loads nothing."""
        from jinja2 import Environment, PackageLoader, StrictUndefined

        loader = PackageLoader("airflow_agentrft.registry")
        templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        # A lone surrogate is valid in JSON, but not in UTF-8.
        return templates.get_template("comparison_page.html").render(comparison=self).encode(errors="replace")


def _direction(pairs: MetricPairs, settled: Mapping[str, bool]) -> str:
    words = f"{'lower' if pairs.lower_is_better else 'higher'} is better"
    if pairs.metric not in settled and usual_mode(pairs.metric) is None:
        return f"assuming that {words}"
    return words if pairs.lower_is_better else ""


def _finding(pairs: MetricPairs) -> str:
    if pairs.counts.compared < MIN_COVERAGE * pairs.total:
        return "too few rows scored"
    if pairs.gain.is_above(0, _RISK):
        return "better"
    if pairs.gain.is_below(0, _RISK):
        return "worse"
    return "could be noise" if pairs.counts.better or pairs.counts.worse else "unchanged"


def _section(pairs: MetricPairs, by: Sequence[str], limits: tuple[int, int]) -> Section:
    judged = judge_slices([(pairs, 0)], by, _RISK)
    judged.sort(
        key=lambda each: (
            each.finding != "worse",
            each.finding == "too small",
            each.pairs.gain.gain if each.pairs.counts.compared else 0,
        )
    )
    slices = {}
    for field in by:
        own = [each for each in judged if each.field == field]
        slices[field] = [Line.of(each.value, each.pairs, each.finding) for each in own[:_SLICES_SHOWN]], len(own)
    worse, better = _changes(pairs, by, limits)
    return Section(Line.of(pairs.metric, pairs), slices, worse, better)


def _changes(pairs: MetricPairs, by: Sequence[str], limits: tuple[int, int]) -> list[list[Change]]:
    listed = pairs.worse_rows(limits[0]), pairs.better_rows(limits[1])
    return [[_change(pairs.metric, by, *pair) for pair in rows] for rows in listed]


def _change(metric: str, by: Sequence[str], before: ScoredRow, after: ScoredRow) -> Change:
    thinking, texts = zip(*(split_thinking(row.answer) for row in (before, after)), strict=True)
    answers = [
        Answer(row.scores.get(metric), thought, pieces, row.reasons.get(metric))
        for row, thought, pieces in zip((before, after), thinking, _differences(*texts), strict=True)
    ]
    labels = [value for field in by for value in values_of(after.fields, field)]
    return Change(after.messages, _as_text(after.ground_truth), labels, *answers)


def _differences(before: str, after: str) -> list[list[tuple[str, bool]]]:
    """Highlights the differences, but only between answers that are mostly alike."""
    words = [re.findall(r"\w+|\s+|.", text) for text in (before, after)]
    if (
        max(map(len, words)) <= 2 * _MAX_WORDS_TO_DIFF
        and (matcher := SequenceMatcher(None, words[0], words[1])).ratio() > 0.6
    ):
        steps = matcher.get_opcodes()
        return [
            [("".join(words[0][start:end]), tag != "equal") for tag, start, end, _, _ in steps],
            [("".join(words[1][start:end]), tag != "equal") for tag, _, _, start, end in steps],
        ]
    return [[(before, False)], [(after, False)]]


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
