"""The concurrent-job quotas, and telling a full one from one that is zero."""

from __future__ import annotations

import logging
import re
from datetime import timedelta

from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs

log = logging.getLogger(__name__)

MAX_JOB_AGE = timedelta(days=30)
MAX_DESCRIBES = 10

#: As in "... is 1 Instances, with current utilization of 0 Instances and a request delta of 2 Instances."
_LIMIT = re.compile(r"service limit '.*' is (\d+)")
_REQUESTED = re.compile(r"request delta of (\d+)")
_UNUSED = re.compile(r"current utilization of 0\b")


def name_of(step_args: StepArgs) -> str:
    """Jobs with the same name here, and of the same API, count against the same quota."""
    instance_type = step_args.request.get("ResourceConfig", {}).get("InstanceType")
    return f"{step_args.purpose} {instance_type}" if instance_type else step_args.purpose


def can_never_fit(refusal: str) -> bool:
    """Whether the refusal says that the request is over the limit even with nothing else running."""
    limit, requested = _LIMIT.search(refusal), _REQUESTED.search(refusal)
    return limit is not None and int(limit[1]) < (int(requested[1]) if requested else 1)


def how_to_raise(step_args: StepArgs) -> str:
    if (quota := step_args.api.quotas.get(step_args.purpose)) is None:
        return "Ask for more of the quota that the refusal names, in Service Quotas."
    return (
        f"Raise the quota of {quota.name} ({quota.code}), which is 0 in a new account: aws service-quotas "
        f"request-service-quota-increase --service-code sagemaker --quota-code {quota.code} --desired-value 2"
    )


def nothing_runs(api: JobClient, step_args: StepArgs, refusal: str) -> bool:
    """Whether no job could be holding the slot that `step_args` was refused. False when that cannot be told."""
    if _UNUSED.search(refusal):
        return True
    try:
        running = (job for job in api.list(step_args.kind, created_after=api.now() - MAX_JOB_AGE) if not job.finished)
        return not any(
            count >= MAX_DESCRIBES or _shares_quota(api, job, step_args) for count, job in enumerate(running)
        )
    except Exception as error:
        log.info("Cannot tell whether other jobs hold the quota: %s", error)
        return False


def _shares_quota(api: JobClient, summary: Job, step_args: StepArgs) -> bool:
    if len(step_args.api.quotas) <= 1:
        return True
    return step_args.api.purpose_of(api.describe(summary.name, summary.kind)) == step_args.purpose
