"""The values that a job task's workers, its trigger and the panel exchange as XComs. `TaskXComs` writes them.

Users can edit XComs, so each class refuses a value that would break its readers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from airflow_agentrft.formats import Stored, check_times
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.results.history import MAX_CURVE_POINTS
from airflow_agentrft.jobs.results.metrics import headline
from airflow_agentrft.jobs.task_instance import TaskInstanceId

#: The first heartbeat is due this long after the status, and routine ones never come more often.
HEARTBEAT_SECONDS = 15.0
MAX_CURVES = 24
#: As many as a sweep's chart has distinct strokes.
MAX_CHARTED_TRIALS = 16
Points = Annotated[list[tuple[float, float]], msgspec.Meta(min_length=1, max_length=MAX_CURVE_POINTS)]
_Steps = Annotated[list[float], msgspec.Meta(min_length=1, max_length=MAX_CURVE_POINTS)]


class XComValue(Stored):
    key: ClassVar[str]


@dataclass(frozen=True)
class AwsSettings:
    """The result of `CustomizationHook.settings`."""

    aws_conn_id: str | None
    region_name: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9-]+\Z")]
    verify: bool | str | None = None
    botocore_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class JobStatus(XComValue):
    """The latest news of the task's job. Rewritten whenever the job or its curves change."""

    key = "agentrft_status"
    stored_name = "job status"

    aws: AwsSettings
    updated_at: datetime
    #: None until the task has a job.
    job: Job | None = None
    curves: Annotated[dict[str, Points], msgspec.Meta(max_length=MAX_CURVES)] = field(default_factory=dict)
    #: The steps at which each metric was NaN or infinite. `curves` leaves them out.
    not_finite: Annotated[dict[str, _Steps], msgspec.Meta(max_length=MAX_CURVES)] = field(default_factory=dict)
    #: MLflow could not be read, so the curves are those of an earlier read.
    curves_stale: bool = False
    stop_reason: str | None = None
    #: What the task is waiting for, while it has no job.
    note: str | None = None
    #: In a plan, the task's `stop_when` in words. The request does not hold it.
    stops: str | None = None

    def __post_init__(self) -> None:
        check_times(self.updated_at)
        if job := self.job:
            check_times(job.created_at, job.ended_at)
            for each in job.transitions:
                check_times(each.started_at, each.ended_at)
            _check_finite([job.billed_seconds or 0, job.billed_tokens or 0, job.seconds_left(self.updated_at, 0) or 0])
        _check_finite(number for points in self.curves.values() for point in points for number in point)
        _check_finite(step for steps in self.not_finite.values() for step in steps)

    @property
    def metrics(self) -> list[str]:
        """The names of the curves, the most important first."""
        return list(_by_importance(frozenset([*self.curves, *self.not_finite])))

    def curve(self, name: str) -> list[tuple[float, float | None]]:
        """In step order. A value of None was NaN or infinite."""
        gaps = [(step, None) for step in self.not_finite.get(name, ())]
        return sorted([*self.curves.get(name, ()), *gaps], key=itemgetter(0))

    @property
    def diverged(self) -> list[str]:
        """The metrics whose latest value is NaN or infinite."""
        return [name for name in sorted(self.not_finite) if self.curve(name)[-1][1] is None]


@dataclass(frozen=True)
class StopRequest(XComValue):
    """Written before a stop that is meant to keep the model. A task whose job is stopped without one fails."""

    key = "agentrft_stop"
    stored_name = "request to stop"

    #: None matches no job, which means that no stop is requested.
    job_arn: str | None = None
    reason: str | None = None
    #: SageMaker has accepted the stop. The job's status says so only after the next poll.
    accepted: bool = False

    def reason_for(self, job: Job) -> str | None:
        return self.reason if self.job_arn == job.arn else None


@dataclass(frozen=True)
class Handback(XComValue):
    """The trigger returned the task to a worker although the job may still be running."""

    key = "agentrft_handback"
    stored_name = "note of a lost job"

    job_arn: str


@dataclass(frozen=True)
class Heartbeat(XComValue):
    """A trigger or a sensor watches the job. Rewritten by `next_at`, and when contact is lost or regained."""

    key = "agentrft_heartbeat"
    stored_name = "heartbeat"

    job_arn: str
    #: When SageMaker last answered about the job. None if it has not yet.
    heard_at: datetime | None
    #: When the next heartbeat is due.
    next_at: datetime
    lost_contact: bool

    def __post_init__(self) -> None:
        check_times(self.heard_at, self.next_at)


@dataclass(frozen=True)
class DroppedJob(XComValue):
    """The task was marked, cleared or timed out, and SageMaker accepted the stop of its job.

    It is kept in a Variable, because Airflow 3.4 refuses a trigger's XComs once its task has been marked or cleared.
    """

    #: Release 0.2 stored it as this XCom.
    key = "agentrft_dropped"
    variable_family = "agentrft_dropped_"
    stored_name = "note of a dropped job"

    job_name: str
    at: datetime

    def __post_init__(self) -> None:
        check_times(self.at)

    @classmethod
    def variable_prefix(cls, task: TaskInstanceId, job_name: str) -> str:
        """The Variable's key, up to its date."""
        return variables.key_without_date(cls.variable_family, task, job_name)


@dataclass(frozen=True)
class Failure(XComValue):
    """A try of any task ended with one of the provider's errors."""

    key = "agentrft_failure"
    stored_name = "failure"

    problems: list[str]


@dataclass(frozen=True)
class Warnings(XComValue):
    """What the task warned of while it checked its request."""

    key = "agentrft_warnings"
    stored_name = "list of warnings"

    warnings: list[str]


@dataclass(frozen=True)
class SkipNote(XComValue):
    """Why a task skipped itself. Airflow puts that only in the log."""

    key = "agentrft_skip"
    stored_name = "reason for a skip"

    reason: str
    #: The try's id. A task that is cleared, and then skipped without running, keeps its earlier try's XComs.
    try_id: str


@dataclass(frozen=True)
class BaseClass(XComValue):
    """Which of the provider's operators a user's subclass extends. Airflow stores only the subclass's name."""

    key = "agentrft_base_class"
    stored_name = "name of an operator's base class"

    name: str


@dataclass(frozen=True)
class RankedTrial:
    #: The task instance's label.
    task: str
    job_arn: str | None
    #: Both are None for a trial that could not win, because it left no model or no finite score.
    package: str | None
    score: float | None
    #: The deciding metric by step, if training logged it. A value of None was NaN or infinite.
    curve: Annotated[list[tuple[float, float | None]], msgspec.Meta(max_length=MAX_CURVE_POINTS)]


@dataclass(frozen=True)
class Choice(XComValue):
    """What `BestModelOperator` chose, and by what."""

    key = "agentrft_choice"
    stored_name = "choice of a sweep's winner"

    metric: str
    mode: Literal["max", "min"]
    #: The scores are the evaluators'. Otherwise each is the last value of `metric` in training.
    by_evaluators: bool
    #: Best first, so the first is the winner.
    trials: Annotated[list[RankedTrial], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if self.trials[0].package is None or self.trials[0].score is None:
            raise ValueError("the winner has no model or no score")
        _check_finite(trial.score or 0 for trial in self.trials)
        _check_finite(number or 0 for trial in self.trials for point in trial.curve for number in point)


@lru_cache(maxsize=64)  # The jobs of a sweep all log the same names.
def _by_importance(metrics: frozenset[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*headline(metrics), *sorted(metrics)]))


def _check_finite(numbers: Iterable[float]) -> None:
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a number is not finite")
