"""Rebuilds a lost record from the tags of the task's jobs.

Airflow 3.4 deletes a task's stored state on a clear. `TaskStore` restores it from a copy, but release 0.2 kept none.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from datetime import timedelta
from functools import partial

from airflow_agentrft.aws.errors import error_message, is_denied
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.job import KINDS, Job, JobKind
from airflow_agentrft.jobs.owner import owner_of
from airflow_agentrft.jobs.requests.reuse import label_of
from airflow_agentrft.jobs.requests.step_args import start_of_name
from airflow_agentrft.jobs.submission.record import FROM_REQUEST_FIELDS, Phase, Record
from airflow_agentrft.jobs.submission.submit import Submission
from airflow_agentrft.jobs.variables import KEEP

log = logging.getLogger(__name__)

#: Airflow's clock may be ahead of AWS's.
_CLOCK_SLACK = timedelta(minutes=15)


def recover_record(submission: Submission) -> None:
    """Record the jobs from before a clear, so that the caps count them and `decide` deals with the last one."""
    task = submission.task
    if submission.record or not _may_have_lost_a_record(submission):
        return
    jobs = [job for kind in KINDS for job in submission.retrying(partial(_own_jobs, submission, kind))]
    if not jobs:
        return
    jobs.sort(key=lambda job: (not job.finished, job.created_at))
    last = jobs[-1]
    log.warning("A clear has deleted this task's record of job %s (%s). Its tags identify it.", last.name, last.status)

    plan = submission.retrying(lambda: task.plan_job([]))
    record = Record(
        name=last.name,
        kind=last.kind,
        fingerprint="",
        generation=submission.generation - 1,
        region=submission.aws.region,
        aws_conn_id=submission.aws_conn_id,
        phase=_phase(last, unwanted=task.unwanted_job() == last.name),
        label=label_of(last),
    )
    # Only the label in its name tells whether the job does what the task now asks for. Without one it is replaced.
    if plan.label and plan.label == record.label:
        record = record.with_fingerprint(task.fingerprint(FROM_REQUEST_FIELDS))
    # The caps fall back on this estimate if AWS reports no amount for a job.
    estimate = plan.charge.estimate if plan.charge else None
    for job in jobs:
        record = record.charged(Charge(job.name, job.kind, record.region, record.aws_conn_id, estimate=estimate))
    submission.save(record)


def _may_have_lost_a_record(submission: Submission) -> bool:
    """A clear may replace a mapped instance or an iteration with one whose tries start at 1 again."""
    counters = submission.counters
    if not counters.run_clears:
        return False
    task = submission.task.job_owner().task
    return counters.try_number > 1 or task.is_mapped or task.in_loop


def _phase(job: Job, *, unwanted: bool) -> Phase:
    if unwanted:
        return "deferred"
    # Nothing tells whether the task got a finished job's result. Most often it did, and the clear asks for a new job.
    return "done" if job.finished else "running"


def _own_jobs(submission: Submission, kind: JobKind) -> list[Job]:
    task, client = submission.task, JobClient(submission.aws.client)
    ours, name_start = task.job_owner(), start_of_name(task.job_name_prefix())
    since = max(task.run_after() - _CLOCK_SLACK, client.now() - KEEP)

    def is_ours(job: Job) -> bool:
        owner = owner_of(submission.aws, job)
        if owner is None or owner.installation != ours.installation:
            return False
        return replace(owner.task, trajectory=ours.task.trajectory) == ours.task

    try:
        # Reading tags costs a call for each job, so a finished job must also have the task's name.
        listed = client.list(kind, created_after=since)
        return [job for job in listed if (not job.finished or job.name.startswith(name_start)) and is_ours(job)]
    except Exception as error:
        if not (is_denied(error) or isinstance(error, InvalidInputError)):
            raise
        log.warning("Cannot tell whether the task had a %s before the clear: %s", kind, error_message(error))
        return []
