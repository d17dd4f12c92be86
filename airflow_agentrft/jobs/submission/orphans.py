"""Finds running jobs that no task will ever wait for or stop."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job, split_job_arn
from airflow_agentrft.jobs.owner import Owner, owner_of
from airflow_agentrft.jobs.submission.quota import MAX_JOB_AGE
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId

log = logging.getLogger(__name__)
T = TypeVar("T")

DEFAULT_GRACE = 600.0
RETRY_SECONDS = 120.0
AT_WORK = frozenset({"running", "deferred"})


@dataclass(frozen=True)
class TaskStatus:
    """What Airflow says of a task instance that exists."""

    #: None for a cleared task.
    state: str | None
    run_state: str
    #: Its XCom `job_arn`, if it has one.
    job_arn: object = None


@dataclass(frozen=True)
class Orphan:
    job: Job
    owner: Owner
    reason: str
    stopped: bool = False

    @property
    def is_certain(self) -> bool:
        """A job whose tags name no Airflow may be detached, or belong to another Airflow with the same DAG id."""
        return self.owner.installation is not None

    def findings(self) -> dict[str, object]:
        return self.owner.task.to_json() | {"reason": self.reason, "certain": self.is_certain, "stopped": self.stopped}

    def __str__(self) -> str:
        doubt = "" if self.is_certain else " Its tags do not say which Airflow started it, so stop it yourself."
        return f"Job {self.job.name} belongs to {self.owner.task}, but {self.reason}.{doubt}"


def reason_orphaned(job: Job, task: TaskStatus | None) -> str | None:
    if task is None:
        return "that task no longer exists"
    if task.state in ENDED_STATES:
        return f"that task has ended as {task.state}"
    if task.state in AT_WORK:
        # This happens when a run is deleted and made again under the same id.
        has_other_job = split_job_arn(task.job_arn) and task.job_arn != job.arn
        return "that task now has another job" if has_other_job else None
    if task.run_state in ENDED_STATES:
        return f"that run has ended as {task.run_state}, so the task will not run again"
    return None


@dataclass
class Sweep:
    aws: AwsClients
    #: The names of this Airflow.
    installations: Collection[str]
    #: Gives None for a task that does not exist, and raises if Airflow cannot tell.
    status_of: Callable[[TaskInstanceId], TaskStatus | None]

    def __post_init__(self) -> None:
        self._jobs = JobClient(self.aws.client)

    def find(self) -> list[Orphan]:
        since = self._jobs.now() - MAX_JOB_AGE
        running = _retrying(lambda: list(self._jobs.list_all(status="InProgress", created_after=since)))
        return [orphan for job in running if (orphan := self._judge(job))]

    def stop(self, orphans: list[Orphan], grace: float) -> list[Orphan]:
        """Wait, look again, and stop the jobs that are still orphans. Returns the orphans, less those that recovered.

        The wait gives a person time to clear a failed task, which then adopts its job.
        """
        due = [orphan for orphan in orphans if orphan.is_certain and self._age(orphan.job) >= grace]
        for orphan in orphans:
            if orphan.is_certain and orphan not in due:
                log.info("Job %s is younger than the grace of %g s, so it is left running.", orphan.job.name, grace)
        if due and grace:
            log.info("Waiting %g s before checking %d orphans again and stopping them.", grace, len(due))
            time.sleep(grace)
        return [*self._stop_each(due), *(orphan for orphan in orphans if orphan not in due)]

    def _stop_each(self, due: list[Orphan]) -> Iterator[Orphan]:
        for first_look in due:
            if orphan := self._stop_if_still_orphaned(first_look.job):
                log.info("Stopped job %s.", orphan.job.name)
                yield orphan
            else:
                log.info("Job %s is no longer an orphan: it has ended, or a task has adopted it.", first_look.job.name)

    def _stop_if_still_orphaned(self, listed: Job) -> Orphan | None:
        job = _retrying(lambda: self._jobs.find(listed.name, listed.kind))
        orphan = self._judge(job) if job and job.status == "InProgress" else None
        if orphan is None or not orphan.is_certain:
            return None
        _retrying(lambda: self._jobs.stop(listed.name, listed.kind))
        return replace(orphan, stopped=True)

    def _judge(self, job: Job) -> Orphan | None:
        owner = _retrying(lambda: owner_of(self.aws, job))
        if owner is None or owner.detached or owner.installation not in {None, *self.installations}:
            return None
        reason = reason_orphaned(job, self.status_of(owner.task))
        return Orphan(job, owner, reason) if reason else None

    def _age(self, job: Job) -> float:
        # AWS's clock reaches us in whole seconds, so a new job can seem to come from the future.
        return max(0.0, (self._jobs.now() - job.created_at).total_seconds()) if job.created_at else 0.0


def _retrying(call: Callable[[], T]) -> T:
    return retry_transient(call, RETRY_SECONDS)
