"""What a try does about the job that an earlier try recorded."""

from __future__ import annotations

import time
from enum import Enum, auto

from airflow_agentrft.errors import JobInfrastructureError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.submission.record import Record


class Decision(Enum):
    #: Wait for the recorded job, or take its result.
    ADOPT = auto()
    #: The recorded name has no job yet, so create one under it.
    CREATE = auto()
    #: Run the current stage again, keeping the finished stages and any checkpoint.
    RESTART_STAGE = auto()
    #: Start from nothing.
    RESTART_TASK = auto()


def decide(record: Record, job: Job | None, *, same_arguments: bool, cleared: bool, resume: bool = False) -> Decision:
    if not same_arguments:
        return Decision.RESTART_TASK
    if job is None:
        return Decision.CREATE if record.phase == "named" else Decision.RESTART_TASK
    if isinstance(failure_of(job), JobInfrastructureError):
        return Decision.RESTART_STAGE
    if cleared:
        # A clear asks for a new job, unless that would throw away one whose result the task never got.
        unseen = record.phase != "done" and job.status == "Completed"
        unwatched = record.phase in {"named", "running"} and (job.status == "InProgress" or _was_kept(record, job))
        if unseen or unwatched:
            return Decision.ADOPT
        return Decision.RESTART_STAGE if resume and has_failed(record, job) else Decision.RESTART_TASK
    if (
        job.status in {"Stopping", "Stopped"}
        and (record.abandoned or _timed_out(record))
        and not _was_kept(record, job)
    ):
        return Decision.RESTART_STAGE
    return Decision.ADOPT


def has_failed(record: Record, job: Job) -> bool:
    """Whether the job came to a bad end that a clear did not cause."""
    stopped_early = job.status == "Stopped" and (record.phase == "done" or (record.abandoned and _timed_out(record)))
    return job.status == "Failed" or (stopped_early and not _was_kept(record, job))


def _timed_out(record: Record) -> bool:
    return record.deadline is not None and time.time() >= record.deadline


def _was_kept(record: Record, job: Job) -> bool:
    return bool(record.stop_reason) and (not job.finished or failure_of(job, record.stop_reason) is None)
