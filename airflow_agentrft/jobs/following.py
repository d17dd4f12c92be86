"""The blocking wait of the hook and the command. Tasks wait on the shared poller instead."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from functools import partial

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import JobTimeoutError
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job

#: Seconds to ride out an outage.
RETRY_SECONDS = 300.0


def looks(client: JobClient, job: Job, interval: float, timeout: float | None = None) -> Iterator[Job]:
    """Poll the job and yield each snapshot, until the caller stops or `timeout` seconds have passed."""
    deadline = time.monotonic() + (timeout or math.inf)
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(interval, left))
        patience = max(0, min(RETRY_SECONDS, deadline - time.monotonic()))
        job = retry_transient(partial(client.describe, job.name, job.kind), patience)
        yield job
    raise JobTimeoutError(
        f"Gave up waiting after {timeout:g} s. Job {job.name} is still {job.status}, and was left as it is."
    )


def until_finished(client: JobClient, job: Job, interval: float, timeout: float | None = None) -> Iterator[Job]:
    """`job` itself, then each new snapshot. The last one is of the finished job."""
    later = looks(client, job, interval, timeout)
    yield job
    while not job.finished:
        yield (job := next(later))
