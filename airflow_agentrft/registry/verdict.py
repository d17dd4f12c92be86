"""What a lookup, a gate, a review and a promotion leave in XCom, for later tasks, the summary and the panel."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.results.metrics import format_number
from airflow_agentrft.registry.packages import APPROVED, group_of, is_in, short_model, version_of
from airflow_agentrft.rendered import digest

LOOKUP_KEY = "agentrft_lookup"
GATE_KEY = "agentrft_gate"
REVIEW_KEY = "agentrft_review"
DECISION_KEY = "agentrft_decision"

COLUMNS = ("metric", "baseline", "candidate", "gain", "rule", "result")


@dataclass(frozen=True)
class Lookup(Stored):
    """What `LatestModelOperator` found in use."""

    stored_name = "lookup of the model in use"

    group: str | None
    #: None if nothing was approved.
    package: str | None

    @classmethod
    def from_result(cls, returned: str | None) -> Lookup:
        """Release 0.1 stored only the task's result, which is either a package or the fallback."""
        group = group_of(returned)
        return cls(group, returned if group else None)


@dataclass(frozen=True)
class RowCounts:
    better: int
    worse: int
    #: The rows that both sides scored, out of `total`.
    compared: int
    total: int

    def __str__(self) -> str:
        rows = f"{self.compared:,} row{'' if self.compared == 1 else 's'}"
        coverage = f" that both sides scored, out of {self.total:,}" if self.compared < self.total else ""
        return f"{self.better:,} better and {self.worse:,} worse, of {rows}{coverage}"


@dataclass(frozen=True)
class RowFiles:
    """Where the rows behind one of a gate's metrics are, so that a review or the panel can show them."""

    #: The metric's name in the rows. The gate may know it by another.
    metric: str
    lower_is_better: bool
    baseline: str
    candidate: str
    #: The settings of a hook that can read both files.
    aws: Json
    #: `MetricPairs.digest` of the rows that the gate judged.
    digest: str = ""

    def command(self, slices: list[str]) -> str:
        """The command line that shows the answers."""
        by = [word for name in slices for word in ("--by", name)]
        return shlex.join(["agentrft", "compare", self.baseline, self.candidate, *by, "--html", "compare.html"])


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
    #: None unless the models were compared row by row.
    counts: RowCounts | None = None

    def cells(self) -> list[str]:
        sides = ["-" if value is None else format_number(value) for value in (self.baseline, self.candidate)]
        return [self.metric, *sides, "" if self.gain is None else f"{self.gain:+.4g}", self.rule, self.result]


@dataclass(frozen=True)
class ExpectedInUse:
    """The model that was in use when the baseline was chosen. A promotion fails if another is in use by then."""

    #: None if nothing was in use.
    package: str | None
    #: The group's ARN. None means whichever group the candidate is in.
    group: str | None = None
    #: The task to clear for a fresh baseline.
    task_id: str | None = None

    def applies_to(self, candidate: str) -> bool:
        """False if the candidate is in another group."""
        return self.group is None or is_in(self.group, candidate)

    def outdated(self, candidate: str, in_use: str | None) -> str:
        """What to tell the user once another model is in use."""
        judged = f"compared {candidate} with {self.package}"
        if self.package is None:
            judged = f"passed {candidate} as a first model, with none in use to beat"
        fix = f"Clear {self.task_id} and what is downstream of it, to compare with the model in use."
        if self.task_id is None:
            fix = "Give the gate that model's scores as its baseline, and clear the gate and what is downstream of it."
        return f"The gate {judged}, but {in_use or 'nothing'} is in use now. {fix}"


@dataclass(frozen=True)
class Verdict(Stored):
    stored_name = "gate's verdict"
    stored_version = 2

    passed: bool
    failures: list[str]
    #: The metrics that rules name come first.
    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The model that each evaluation behind `scores` ran on, by task id.
    candidates: dict[str, str] = field(default_factory=dict)
    baseline_model: str | None = None
    #: Empty if the baseline is something other than the model in use.
    expected_in_use: list[ExpectedInUse] = field(default_factory=list)
    #: Whether the gate rejected by failing. If its state is a success anyway, a person has overruled it.
    failed_task: bool = False
    #: For each metric that was compared row by row.
    row_files: dict[str, RowFiles] = field(default_factory=dict)
    slices: list[str] = field(default_factory=list)

    @property
    def deciding_metrics(self) -> list[str]:
        return [row.metric for row in self.rows if row.rule]

    @property
    def compared_with(self) -> str | None:
        return self.baseline_model or next((each.package for each in self.expected_in_use), None)

    @property
    def digest(self) -> str:
        """Equal for two verdicts that would show a reviewer the same models and deciding scores."""
        scores = [row.cells() for row in self.rows if row.rule]
        return digest([sorted(self.candidates.values()), self.compared_with, scores])[:16]

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        return value | {"expected_in_use": value.get("premises", [])} if version == 1 else value

    @classmethod
    def from_result(cls, returned: Json, *, fail_on_reject: bool) -> Verdict:
        """Release 0.1 stored only the task's result."""
        return cls(returned["passed"], returned["failures"], failed_task=fail_on_reject and not returned["passed"])


@dataclass(frozen=True)
class Review(Stored):
    stored_name = "review"

    package: str
    approved: bool
    #: None if nobody answered in time and the default applied.
    reviewer: str | None
    decided_at: str
    #: The digest of each verdict that the reviewer was shown. None if the question was asked before release 0.3.
    shown: list[str] | None = None
    #: Set if a rejection came too late, since the package had been approved: what it still is.
    remains: Literal["in use", "approved"] | None = None

    @property
    def what_remains(self) -> str:
        return still_approved(self.package, self.remains == "in use") if self.remains else ""


def still_approved(package: str, is_in_use: bool) -> str:
    """What a reviewer's rejection of an approved package leaves as it is."""
    name = short_model(package)
    if not is_in_use:
        return f"{name} stays approved, and any deployment of it stays as it is."
    return f"{name} stays approved and in use, and serves wherever it is deployed. To end that, roll back."


@dataclass(frozen=True)
class Decision(Stored):
    """What a promotion or a rollback did."""

    stored_name = "decision"

    model_package_arn: str | None
    approval_status: str
    #: Unset if the task was not allowed to look it up.
    model_in_use: str | msgspec.UnsetType | None = msgspec.UNSET
    #: The packages that a rollback rejected. None for a promotion.
    rolled_back: list[str] | None = None

    @property
    def is_without_effect(self) -> bool:
        """The package was approved, and yet is not the one in use."""
        return self.approval_status == APPROVED and self.model_in_use not in (self.model_package_arn, msgspec.UNSET)

    @property
    def is_superseded(self) -> bool:
        """The package was approved, but so is a later version."""
        package, in_use = str(self.model_package_arn), str(self.model_in_use)
        comparable = self.is_without_effect and group_of(package) and group_of(in_use)
        return bool(comparable) and version_of(in_use) > version_of(package)

    def as_event(self) -> Json:
        """The form that asset events and `run_summary` show."""
        fields: Json = msgspec.to_builtins(self)
        if self.rolled_back is None:
            del fields["rolled_back"]
        return fields
