"""What passes between a task's worker and its trigger."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal

import msgspec

from airflow_agentrft.errors import AgentRFTError, ConnectionMissingError, JobNotFoundError, LostContactError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.fingerprint import FROM_TEMPLATE_FIELDS

EVENT_FORMAT = StoredFormat("trigger event")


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

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, value: dict[str, Any] | None) -> TryState:
        return msgspec.convert(value or {}, cls)


@dataclass(frozen=True)
class WaitEvent:
    """How a wait ended. What that means for the task is decided on the worker."""

    outcome: WaitOutcome
    #: Set when the job has ended.
    job: Job | None = None
    #: Set when contact was lost.
    message: str = ""

    @property
    def error_type(self) -> type[AgentRFTError] | None:
        """None unless the wait failed."""
        return _ERRORS.get(self.outcome)

    def to_json(self, try_state: dict[str, Any] | None) -> dict[str, Any]:
        details = {"job": self.job.to_json()} if self.job else {"message": self.message} if self.message else {}
        return EVENT_FORMAT.stamp({"carry": try_state, "outcome": self.outcome.value, **details})

    @classmethod
    def from_json(cls, payload: Any) -> tuple[WaitEvent, TryState]:
        value = EVENT_FORMAT.read(payload)
        return msgspec.convert(value, cls), TryState.from_json(value.get("carry"))


_ERRORS: dict[WaitOutcome, type[AgentRFTError]] = {
    WaitOutcome.MISSING: JobNotFoundError,
    WaitOutcome.LOST: LostContactError,
    WaitOutcome.NO_CONNECTION: ConnectionMissingError,
}
