"""Whether a new job goes on from the checkpoint of the job before it."""

from __future__ import annotations

import logging

from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.decision import Decision, has_failed
from airflow_agentrft.jobs.submission.record import Record

log = logging.getLogger(__name__)


def checkpoint_to_resume(
    record: Record, old: Job | None, decision: Decision, *, label: str, cleared: bool, resume: bool
) -> str | None:
    """`label` is the digest of the new request and its data. Paying for steps again is never done without a word."""
    if not api_of(record.kind).resumes_from_checkpoints:
        return None
    checkpoint = (old and old.resumable_checkpoint_arn) or record.checkpoint
    if decision is Decision.RESTART_TASK:
        if checkpoint and old and has_failed(record, old):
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
