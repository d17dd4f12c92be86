"""What passes between a task's worker and its trigger."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from airflow_agentrft.errors import AgentRFTError, ConnectionMissingError, JobNotFoundError, LostContactError
from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.fingerprint import FROM_TEMPLATE_FIELDS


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
    #: A digest, taken once. Airflow renders templates again at each resume, and some differ every time.
    arguments: str | None = None
    fingerprint_scheme: int = FROM_TEMPLATE_FIELDS
    #: The quota's words when it last refused the job.
    refusal: str | None = None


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
