"""Decides whether a finished job succeeded, and which error to raise if it did not."""

from __future__ import annotations

import re

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import (
    AgentRFTError,
    JobFailedError,
    JobInfrastructureError,
    JobNotFoundError,
    JobStoppedError,
)
from airflow_agentrft.jobs.cost.charges import is_cap_reason
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.logs import log_tail

LOG_HEADING = "\nThe end of its log:\n"
#: Each line of the log is indented, since the message goes on after it.
CONTAINER_LOG_HEADING = "\nThe end of the container's log:"

# Guess: AWS publishes no list of failure reasons. One that matches nothing is not retried, since a retry is paid for.
_USERS_FAULT = re.compile(r"\s*(ClientError|AlgorithmError|ValidationE|CustomerError|UserError)")
_AWS_FAULT = re.compile(r"capacity|internal\s*(server|service)?\s*(error|failure)|service\s*unavailable", re.I)


def failure_of(job: Job, stop_reason: str | None = None) -> AgentRFTError | None:
    """None if the finished job succeeded. `stop_reason` is set when we stopped it in order to keep its model."""
    if job.status == "Completed":
        if job.makes_model and not job.output_model_package_arn:
            return JobFailedError(f"Job {job.name} completed but made no model package. Look in {job.output_path}.")
        return None
    if job.status == "Failed":
        reason = job.failure_reason or "SageMaker gave no reason."
        infrastructure = _AWS_FAULT.search(reason) and not _USERS_FAULT.match(reason)
        return (JobInfrastructureError if infrastructure else JobFailedError)(
            f"Job {job.name} failed: {reason}{_last_checkpoint(job)}"
        )
    if job.status == "Stopped":
        return _stop_failure(job, stop_reason)
    return JobNotFoundError(f"Job {job.name} has no result: its status is {job.status}.")


def _stop_failure(job: Job, stop_reason: str | None) -> JobStoppedError | None:
    if stop_reason:
        if job.output_model_package_arn or (job.technique is None and job.artifact_uri):
            return None
        return JobStoppedError(f"Job {job.name} was stopped ({stop_reason}) and left no model.")
    if job.hit_runtime_cap:
        return JobStoppedError(f"Job {job.name} hit its runtime cap, max_runtime.{_last_checkpoint(job)}")
    return JobStoppedError(f"Job {job.name} was stopped from outside this task.{_last_checkpoint(job)}")


def _last_checkpoint(job: Job) -> str:
    return f"\nIts last checkpoint is {job.resumable_checkpoint_arn}." if job.resumable_checkpoint_arn else ""


def next_step(job: Job, stop_reason: str | None, *, resumes: bool, has_stop_when: bool) -> str:
    """What the user of the task that started the job can do about its failure. `resumes` is the task's `resume`."""
    if stop_reason and is_cap_reason(stop_reason):
        return " Raise the cap, and clear the task."
    if stop_reason:
        return " If stop_when ended it too early, raise that limit, and clear the task." if has_stop_when else ""
    if job.hit_runtime_cap:
        return " Raise that limit, or train on less, and clear the task."
    if job.resumable_checkpoint_arn and resumes:
        return " Clear the task to go on from it."
    if job.resumable_checkpoint_arn:
        return " Clear the task to start a new job, or first set resume=True to go on from there."
    return " Clear the task to start a new job." if job.status == "Stopped" else ""


def raise_unless_succeeded(aws: AwsClients, job: Job, stop_reason: str | None = None, advice: str = "") -> None:
    if failure := failure_of(job, stop_reason):
        lines = "\n".join(f"  {line}" for line in log_tail(aws, job))
        failure.args = (f"{failure}{advice}{LOG_HEADING + lines if lines else ''}",)
        raise failure


def without_log(message: str) -> str:
    """A job or a container may print anything, and more people can read an XCom or a trigger than a task's log."""
    return re.sub(rf"{re.escape(CONTAINER_LOG_HEADING)}(\n  .*)*", "", message.partition(LOG_HEADING)[0])
