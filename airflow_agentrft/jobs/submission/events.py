"""What passes between a task's worker and its trigger."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from airflow_agentrft.errors import AgentRFTError, ConnectionMissingError, JobNotFoundError, LostContactError
from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.record import FROM_TEMPLATE_FIELDS


class WaitOutcome(StrEnum):
    ENDED = "ended"
    #: The task may now try to create its job.
    TURN = "turn"
    DEADLINE = "deadline"
    #: AWS says that there is no such job.
    MISSING = "missing"
    #: The job's status could not be read for too long.
    LOST = "lost"
    NO_CONNECTION = "no_connection"


@dataclass
class TryState:
    """What one try keeps through its deferrals. Times are epoch seconds."""

    deadline: float | None = None
    queued_at: float | None = None
    #: How often in a row the quota refused although no job ran.
    idle_refusals: int = 0
    waits_for: Literal["job", "predecessor", "slot"] = "job"
    #: A digest, taken once for a new job. Airflow renders templates again at each resume, and some differ every time.
    arguments: str | None = None
    fingerprint_scheme: int = FROM_TEMPLATE_FIELDS
    #: SageMaker's message when the quota last refused the job.
    refusal: str | None = None


@dataclass(frozen=True)
class Slot:
    """A task's place in the queue of those that wait to create a job."""

    #: When it first queued, in epoch seconds.
    since: float
    #: Whether another job holds the quota, so that it is pointless to try before one ends.
    refused: bool
    #: Which of the API's quotas the job counts against. Release 0.1 stored none.
    quota: str | None = None


@dataclass(frozen=True, kw_only=True)
class Wait(Stored):
    """What a trigger waits for. These are its kwargs."""

    stored_name = "trigger"

    #: From `CustomizationHook.settings()`.
    aws: Json
    #: From `Job.outline()`. With `slot`, only the name and kind.
    job: Json
    poll_interval: float
    outage_limit: float
    #: When to stop waiting, in epoch seconds.
    deadline: float | None = None
    #: The task whose panel shows the job, from `TaskInstanceId.to_json()`.
    task: Json | None = None
    #: Stop the job at the deadline, and when the task is marked or cleared.
    owns_job: bool = False
    #: From `stopping.to_json()`.
    stop_when: Json | None = None
    #: Stop the job at this cost cap, from `CapGuard.to_json()`.
    cap: Json | None = None
    #: Wait for a turn to create the job, not for its end.
    slot: Slot | None = None
    carry: TryState | None = None


@dataclass(frozen=True)
class WaitEvent(Stored):
    """How a wait ended. What that means for the task is decided on the worker."""

    stored_name = "trigger event"

    outcome: WaitOutcome
    #: Set when the job has ended.
    job: Job | None = None
    #: Set when contact was lost.
    message: str = ""
    #: The try's state. It comes back in the event, since `dag.test()` drops the kwargs of `defer`.
    carry: TryState | None = None

    @property
    def error_type(self) -> type[AgentRFTError] | None:
        """None unless the wait failed."""
        return _ERRORS.get(self.outcome)


_ERRORS: dict[WaitOutcome, type[AgentRFTError]] = {
    WaitOutcome.MISSING: JobNotFoundError,
    WaitOutcome.LOST: LostContactError,
    WaitOutcome.NO_CONNECTION: ConnectionMissingError,
}
