"""What a try does about the job that an earlier try recorded, and whether a new job resumes its checkpoint."""

from __future__ import annotations

import logging
import time
from enum import Enum, auto

from airflow_agentrft.errors import JobInfrastructureError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.submission.record import Record

log = logging.getLogger(__name__)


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
        return Decision.RESTART_STAGE if resume and _has_failed(record, job) else Decision.RESTART_TASK
    if (
        job.status in {"Stopping", "Stopped"}
        and (record.abandoned or _timed_out(record))
        and not _was_kept(record, job)
    ):
        return Decision.RESTART_STAGE
    return Decision.ADOPT


def checkpoint_to_resume(
    record: Record, old: Job | None, decision: Decision, *, label: str, cleared: bool, resume: bool
) -> str | None:
    """`label` is the digest of the new request and its data. Logs a warning whenever steps are paid for again."""
    if not api_of(record.kind).resumes_from_checkpoints:
        return None
    checkpoint = (old and old.resumable_checkpoint_arn) or record.checkpoint
    if decision is Decision.RESTART_TASK:
        if checkpoint and old and _has_failed(record, old):
            why = "its arguments have changed" if resume or not cleared else "resume=True is not set"
            log.warning("Training starts from step 1, not from checkpoint %s: %s.", checkpoint, why)
        return None
    if not checkpoint:
        if old:
            log.warning("Job %s names no resumable checkpoint. Training starts over.", old.name)
        return None
    if label != record.label:
        log.warning("Training starts from step 1, not from checkpoint %s: the data or recipe has changed.", checkpoint)
        return None
    if not label and cleared and not resume:
        # People replace data and then clear. Without a label there is no telling whether they did.
        log.warning("Training starts from step 1, not from checkpoint %s: resume=True is not set.", checkpoint)
        return None
    log.info("Continuing the work of job %s from checkpoint %s", record.name, checkpoint)
    return checkpoint


def _has_failed(record: Record, job: Job) -> bool:
    """Whether the job failed or was cut short, for any reason other than a clear."""
    stopped_early = job.status == "Stopped" and (record.phase == "done" or (record.abandoned and _timed_out(record)))
    return job.status == "Failed" or (stopped_early and not _was_kept(record, job))


def _timed_out(record: Record) -> bool:
    return record.deadline is not None and time.time() >= record.deadline


def _was_kept(record: Record, job: Job) -> bool:
    return bool(record.stop_reason) and (not job.finished or failure_of(job, record.stop_reason) is None)
