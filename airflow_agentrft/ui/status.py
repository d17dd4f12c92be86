"""The shapes of what a task has stored. Users can edit XComs, so nothing is taken on trust."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.results.history import MAX_CURVE_POINTS
from airflow_agentrft.jobs.results.metrics import headline
from airflow_agentrft.runtime.task_xcoms import STATUS_FORMAT
from airflow_agentrft.serving.status import State

T = TypeVar("T")

MAX_CURVES = 24
_Points = Annotated[list[tuple[float, float]], msgspec.Meta(min_length=1, max_length=MAX_CURVE_POINTS)]
_Steps = Annotated[list[float], msgspec.Meta(min_length=1, max_length=MAX_CURVE_POINTS)]


class UnreadableStatusError(AgentRFTError):
    """What is stored cannot be shown."""


def read_stored(kind: type[T], stored_format: StoredFormat | None, value: Any) -> T:
    """A `__post_init__` of `kind` refuses a value by raising ValueError."""
    try:
        return msgspec.convert(stored_format.read(value) if stored_format else value, kind)
    except InvalidInputError as error:
        raise UnreadableStatusError(str(error)) from None
    except (msgspec.ValidationError, ValueError, OverflowError) as error:
        raise UnreadableStatusError(f"It is damaged, or was edited: {error}.") from None


def check_times(*times: datetime | None) -> None:
    if any(time and not (time.tzinfo and time.astimezone(UTC)) for time in times):
        raise ValueError("a time has no zone")


def check_job(job: Job, now: datetime) -> None:
    check_times(job.created_at, job.ended_at)
    for each in job.transitions:
        check_times(each.started_at, each.ended_at)
    _check_numbers([job.billed_seconds or 0, job.billed_tokens or 0, job.seconds_left(now, 0) or 0])


def _check_numbers(numbers: list[float]) -> None:
    if not all(map(math.isfinite, numbers)):
        raise ValueError("a number is not finite")


@dataclass(frozen=True)
class Identity:
    """Leaves out `verify` and `botocore_config`: an edited proxy would be sent the API server's signed requests."""

    aws_conn_id: str | None
    region_name: Annotated[str, msgspec.Meta(pattern=r"^[a-z0-9-]+\Z")]


@dataclass(frozen=True)
class Status:
    aws: Identity
    updated_at: datetime
    job: Job | None = None
    curves: Annotated[dict[str, _Points], msgspec.Meta(max_length=MAX_CURVES)] = field(default_factory=dict)
    #: The steps at which each metric was NaN or infinite. `curves` leaves them out.
    not_finite: Annotated[dict[str, _Steps], msgspec.Meta(max_length=MAX_CURVES)] = field(default_factory=dict)
    #: MLflow could not be read, so the curves are those of an earlier read.
    curves_stale: bool = False
    stop_reason: str | None = None
    note: str | None = None

    @classmethod
    def from_json(cls, value: Any) -> Status:
        return read_stored(cls, STATUS_FORMAT, value)

    def __post_init__(self) -> None:
        check_times(self.updated_at)
        if self.job:
            check_job(self.job, self.updated_at)
        _check_numbers([number for points in self.curves.values() for point in points for number in point])
        _check_numbers([step for steps in self.not_finite.values() for step in steps])

    @property
    def metrics(self) -> list[str]:
        """The most important first."""
        names = self.curves.keys() | self.not_finite.keys()
        return list(dict.fromkeys([*headline(names), *sorted(names)]))

    def curve(self, name: str) -> list[tuple[float, float | None]]:
        """In step order. A value of None was NaN or infinite."""
        gaps = [(step, None) for step in self.not_finite.get(name, ())]
        return sorted([*self.curves.get(name, ()), *gaps], key=lambda point: point[0])

    @property
    def diverged(self) -> list[str]:
        """The metrics whose latest value is NaN or infinite."""
        return [name for name in sorted(self.not_finite) if self.curve(name)[-1][1] is None]


@dataclass(frozen=True)
class Heartbeat:
    job_arn: str
    heard_at: datetime | None
    next_at: datetime
    lost_contact: bool

    def __post_init__(self) -> None:
        check_times(self.heard_at, self.next_at)


@dataclass(frozen=True)
class StopNote:
    job_arn: str | None
    reason: str | None


@dataclass(frozen=True)
class Dropped:
    job_name: str
    at: datetime

    def __post_init__(self) -> None:
        check_times(self.at)


@dataclass(frozen=True)
class Failure:
    problems: list[str]


@dataclass(frozen=True)
class Warnings:
    warnings: list[str]


@dataclass(frozen=True)
class Decision:
    model_package_arn: str | None
    approval_status: str
    #: Unset if the task was not allowed to look it up.
    model_in_use: str | msgspec.UnsetType | None = msgspec.UNSET
    #: Only a rollback has this.
    rolled_back: list[str] | None = None


@dataclass(frozen=True)
class Deployment:
    kind: str
    name: str
    state: State
    note: str
    updated_at: datetime
    model_package_arn: str | None = None
    serving_package_arn: str | None = None
    instance_types: list[str] = field(default_factory=list)
    usd_per_hour: float | None = None

    def __post_init__(self) -> None:
        check_times(self.updated_at)

    @property
    def in_flight(self) -> bool:
        return self.state in {"deploying", "going_back", "deleting"}


def read_plan(step_args: Any) -> Job:
    """The job that a request would make. A request has the fields of a description, less the outcome."""
    try:
        plan = StepArgs.from_json(step_args)
        details = plan.api.read_details(plan.request)
    except (InvalidInputError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UnreadableStatusError(f"It is damaged, or was edited: {error}.") from None
    return read_stored(Job, None, Job("", plan.kind, "", "Planned", **details).to_json())
