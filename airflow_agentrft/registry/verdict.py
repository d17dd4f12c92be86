"""What a gate and a review leave in XCom, for the promotion, the summary and the panel."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.registry.packages import group_of

LOOKUP_KEY = "agentrft_lookup"
GATE_KEY = "agentrft_gate"
REVIEW_KEY = "agentrft_review"
#: {"version", "model_package_arn", "approval_status", "model_in_use"}, from a promotion or a rollback.
DECISION_KEY = "agentrft_decision"

LOOKUP_FORMAT = StoredFormat("lookup of the model in use")
GATE_FORMAT = StoredFormat("gate's verdict")
REVIEW_FORMAT = StoredFormat("review")
DECISION_FORMAT = StoredFormat("decision")

COLUMNS = ("metric", "baseline", "candidate", "gain", "rule", "result")


@dataclass(frozen=True)
class Row:
    metric: str
    baseline: float | None
    candidate: float | None
    #: Above 0 if the candidate is better. None if a side is missing, or it is unknown which way is better.
    gain: float | None = None
    rule: str = ""
    #: "pass", "FAIL", or empty for a metric that no rule names.
    result: str = ""

    def cells(self) -> list[str]:
        sides = ["-" if value is None else format_number(value) for value in (self.baseline, self.candidate)]
        return [self.metric, *sides, "" if self.gain is None else f"{self.gain:+.4g}", self.rule, self.result]


@dataclass(frozen=True)
class Premise:
    """What a verdict takes to be in use. If something else is, the verdict says nothing about a promotion."""

    #: None for a first run.
    package: str | None
    #: The group's ARN. None means whichever group the candidate is in.
    group: str | None = None
    #: The task from which a clear gets a fresh baseline.
    task_id: str | None = None

    def is_about(self, candidate: str) -> bool:
        """False if the baseline was in use in another group. A package's ARN has its group's name in lower case."""
        return self.group is None or self.group.lower() == str(group_of(candidate)).lower()


@dataclass(frozen=True)
class Verdict:
    passed: bool
    failures: list[str]
    #: The metrics that rules name come first.
    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The model that each evaluation behind `scores` ran on, by task id.
    candidates: dict[str, str] = field(default_factory=dict)
    baseline_model: str | None = None
    #: Empty if the baseline is something other than the model in use.
    premises: list[Premise] = field(default_factory=list)
    #: Whether the gate rejected by failing. If it then reads as a success, a person has overruled it.
    failed_task: bool = False

    def to_json(self) -> dict[str, Any]:
        return GATE_FORMAT.stamp(asdict(self))

    @classmethod
    def from_json(cls, stored: Any) -> Verdict:
        return msgspec.convert(GATE_FORMAT.read(stored), cls)


@dataclass(frozen=True)
class Review:
    package: str
    approved: bool
    #: None if nobody answered in time and the default applied.
    reviewer: str | None
    decided_at: str

    def to_json(self) -> dict[str, Any]:
        return REVIEW_FORMAT.stamp(asdict(self))

    @classmethod
    def from_json(cls, stored: Any) -> Review:
        return msgspec.convert(REVIEW_FORMAT.read(stored), cls)
