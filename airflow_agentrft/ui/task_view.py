"""A task instance with what it has stored, and whether that is still current."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from airflow_agentrft.jobs.cost.accounting import JobCost, TaskCost, Total
from airflow_agentrft.jobs.job import ENDED_STATUSES, Job
from airflow_agentrft.jobs.submission.task_jobs import TaskJob, TaskJobs
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId
from airflow_agentrft.registry.review import Question
from airflow_agentrft.registry.verdict import Decision, Review, Verdict
from airflow_agentrft.runtime.compat.panel_store import InstanceRow
from airflow_agentrft.runtime.xcom_values import (
    HEARTBEAT_SECONDS,
    Choice,
    DroppedJob,
    Failure,
    Heartbeat,
    JobStatus,
    SkipNote,
    StopRequest,
    Warnings,
)
from airflow_agentrft.serving.status import DeploymentStatus
from airflow_agentrft.ui.jobless import OPERATORS, Work

#: A heartbeat may be this late, which allows for a busy triggerer and for clocks that differ.
HEARTBEAT_GRACE = timedelta(seconds=30)
_FIRST_BEAT_OVERDUE = timedelta(seconds=HEARTBEAT_SECONDS) + HEARTBEAT_GRACE

#: States in which a worker or a trigger is watching the job.
_WATCHING = {"running", "deferred"}

#: Why the stored status of an unfinished job may be out of date.
Staleness = Literal[
    "dropped",  # The task gave the job up and stopped it.
    "unwatched",  # The try is over.
    "woken",  # The wait has ended, and no worker has said why yet.
    "sagemaker",  # It does not answer.
    "watcher",  # The triggerer or worker has stopped reporting.
    "no_news",  # The triggerer is alive, but has not reported on this job. It may just have returned.
]
_NO_BILL = "The task ended before its job did, and never saw the bill. The command agentrft cost reads it from AWS."


@dataclass(frozen=True)
class TaskView:
    row: InstanceRow
    #: When the database was read.
    now: datetime
    #: The task is one of our job operators, or has started a job as they do.
    runs_jobs: bool = False
    #: The task has recorded a job as its own. Read only for a task's own page.
    owns_job: bool = False
    #: By XCom key, why a value could not be read.
    unreadable: dict[str, str] = field(default_factory=dict)

    status: JobStatus | None = None
    heartbeat: Heartbeat | None = None
    stop_note: StopRequest | None = None
    dropped: DroppedJob | None = None
    failure: Failure | None = None
    planned: Job | None = None
    warned: Warnings | None = None
    choice: Choice | None = None
    verdict: Verdict | None = None
    question: Question | None = None
    review: Review | None = None
    decision: Decision | None = None
    deployment: DeploymentStatus | None = None
    skip: SkipNote | None = None
    work: Work | None = None
    cost: TaskCost | None = None
    jobs: TaskJobs = field(default_factory=TaskJobs)

    @property
    def task(self) -> TaskInstanceId:
        return self.row.task

    @property
    def state(self) -> str | None:
        return self.row.state

    @property
    def expansion(self) -> tuple[str, int]:
        """What the instances of a mapped task share. A loop expands the task anew in each iteration."""
        return self.task.task_id, self.task.iteration

    @property
    def label(self) -> str:
        """Such as `sft`, `sft [3]` if it is mapped, and `sft#2` in a loop's second iteration."""
        name = self.task.with_map_index(-1).label
        return f"{name} [{self.row.map_label}]" if self.task.is_mapped else name

    @property
    def is_sensor(self) -> bool:
        return self.row.operator == "JobSensor"

    @property
    def between_tries(self) -> bool:
        """The task was cleared or will retry, and the next try has not started."""
        # A task that its trigger woke is scheduled too, but has a method to resume with. So is a sensor between pokes.
        starting = self.state in {"scheduled", "queued"} and not self.row.next_method and not self.is_sensor
        return starting or self.state in {None, "up_for_retry", "restarting"}

    @property
    def job(self) -> Job | None:
        """As last polled, but Stopping from the moment that SageMaker accepts a stop."""
        job, note = self.status.job if self.status else None, self.stop_note
        if job and note and note.accepted and note.job_arn == job.arn and job.status == "InProgress":
            return replace(job, status="Stopping")
        return job

    @property
    def is_ours(self) -> bool:
        return bool(self.runs_jobs or self.row.operator in OPERATORS or self.has_card or self.skip_reason)

    @property
    def has_card(self) -> bool:
        return bool(self.problems or self.unreadable or self.planned or self.has_outcome)

    @property
    def skip_reason(self) -> str | None:
        """Why the latest try skipped itself."""
        is_current = self.skip and self.state == "skipped" and self.skip.try_id == str(self.row.try_id)
        return self.skip.reason if self.skip and is_current else None

    @property
    def has_outcome(self) -> bool:
        return bool(self.verdict or self.question or self.review or self.decision or self.deployment)

    @property
    def awaits_answer(self) -> bool:
        return self.question is not None and self.state == "awaiting_input"

    @property
    def ended(self) -> bool:
        return self.state in ENDED_STATES

    @property
    def left_over(self) -> bool:
        """What is stored is from a try before a clear or a retry. A task that is then skipped never wipes it."""
        if self.state == "skipped":
            planned = self.planned or (self.deployment and self.deployment.state == "planned")
            gave_up = self.job and self.job.status == "Stopped" and not self.job.output_model_package_arn
            return not (planned or gave_up or (self.verdict and not self.verdict.passed))
        return self.between_tries or self.state in {"upstream_failed", "removed"}

    @property
    def problems(self) -> list[str]:
        """Why the latest try failed, if it did and one of our errors says."""
        return self.failure.problems if self.failure and self.state in {"failed", "up_for_retry"} else []

    @property
    def warnings(self) -> list[str]:
        """What the task warned of while it checked its request."""
        return self.warned.warnings if self.warned else []

    @property
    def stop_request(self) -> str | None:
        """The reason noted for a stop that is meant to keep the model."""
        return self.stop_note.reason_for(self.job) if self.stop_note and self.job else None

    @property
    def stop_reason(self) -> str | None:
        return (self.status and self.status.stop_reason) or self.stop_request

    @property
    def heard_at(self) -> datetime | None:
        """When SageMaker last answered about the job."""
        if self.status is None:
            return None
        beat = self._own_heartbeat
        if beat is None or beat.heard_at is None:
            return self.status.updated_at
        # The status is also rewritten for a new point from MLflow, which is no news from SageMaker.
        return beat.heard_at if beat.lost_contact else max(beat.heard_at, self.status.updated_at)

    @property
    def staleness(self) -> Staleness | None:
        if self.status is None or self.job is None or self.job.finished:
            return None
        if self.dropped and self.dropped.job_name == self.job.name:
            return "dropped"
        if self.ended or self.between_tries:
            return "unwatched"
        if self.row.next_method and self.state != "deferred":
            return "woken"
        beat = self._own_heartbeat
        if self.now - self.status.updated_at > _FIRST_BEAT_OVERDUE and (silent := self._silent_watcher(beat)):
            return silent
        return "sagemaker" if beat and beat.lost_contact else None

    def _silent_watcher(self, beat: Heartbeat | None) -> Staleness | None:
        triggerer = self.row.triggerer
        if triggerer and not triggerer.alive:
            return "watcher"
        # A heartbeat that is not renewed for long proves nothing once no triggerer holds the trigger.
        if self.state == "deferred" and not triggerer and beat and beat.next_at - self.now > _FIRST_BEAT_OVERDUE:
            return "watcher"
        if beat is None or self.now - beat.next_at > HEARTBEAT_GRACE:
            # In any other state, this is a sensor that waits for a worker to poke again.
            return "no_news" if triggerer else "watcher" if self.state in _WATCHING else "woken"
        started_at = triggerer and triggerer.started_at
        has_heard = beat.heard_at and not (started_at and beat.heard_at < started_at)
        return None if has_heard or beat.lost_contact else "no_news"

    @property
    def running(self) -> bool:
        """Whether the job is known to be running now."""
        return self.job is not None and not self.job.finished and self.staleness is None

    @property
    def seconds_left(self) -> float | None:
        """The estimate at the last update, less the time since. It must not grow between two steps."""
        job = self.job
        if not (self.status and job and self.running and job.status == "InProgress"):
            return None
        inherited = self.resumed_from.step if self.resumed_from else None
        left = job.seconds_left(self.status.updated_at, inherited)
        return left - (self.now - self.status.updated_at).total_seconds() if left else None

    @property
    def resumed_from(self) -> TaskJob | None:
        return next(iter(self.jobs.continued_by(self.job)), None) if self.job else None

    @property
    def source(self) -> str | None:
        """The model that the work started from. SageMaker names the checkpoint instead, if the job was resumed."""
        if self.job is None:
            return None
        earlier = self.jobs.continued_by(self.job)
        return earlier[-1].source if earlier else self.job.source_model_package_arn or self.job.base_model_arn

    @property
    def earlier_jobs(self) -> list[TaskJob]:
        return [each for each in self.jobs.seen if not self.job or each.arn != self.job.arn]

    @property
    def pruned(self) -> bool:
        """An AgentRFT trial that fell behind its peers keeps its checkpoint, so its task succeeds all the same."""
        if self.job is None or self.job.status != "Stopped":
            return False
        names_a_peer = self.task.task_id in re.findall(r" of ([\w.-]+)(?:#\d+)?\[", self.stop_reason or "")
        return self.state == "skipped" or names_a_peer

    @property
    def lacks_model(self) -> bool:
        job = self.job
        if job is None or job.status not in {"Completed", "Stopped"}:
            return False
        return job.makes_model and not job.output_model_package_arn

    @property
    def model(self) -> str | None:
        """The job's package, unless the job or the task failed, or the task is to make another."""
        if self.job is None or self.job.status == "Failed" or self.state == "failed" or self.left_over:
            return None
        return self.job.output_model_package_arn

    @property
    def spending(self) -> Total:
        return Total.of(self.job_costs({}))

    def job_costs(self, latest: dict[str, Job]) -> list[JobCost]:
        """A job that the XCom `cost` leaves out still counts. `latest` has other tasks' snapshots of jobs, by ARN."""
        if self.is_sensor:
            return []
        jobs = {self.job.name: latest.get(self.job.arn, self.job)} if self.job else {}
        costs = {name: JobCost.unread(name) for name in (*(tried.name for tried in self.jobs.seen), *jobs)}
        costs |= {cost.name: cost for cost in self.cost.jobs} if self.cost else {}
        given_up = self.job and self.staleness in {"dropped", "unwatched"} and jobs[self.job.name] == self.job
        current = [cost.as_of(jobs.get(name)) for name, cost in costs.items()]
        # A job with a price and no cost reads "Not yet billed", which holds only while somebody waits for the bill.
        return [
            replace(cost, price=None, unknown=_NO_BILL)
            if cost.price and cost.status not in ENDED_STATUSES and (given_up or cost.name not in jobs)
            else cost
            for cost in current
        ]

    @property
    def why_not_stoppable(self) -> str | None:
        if not self.job or not self.owns_job:
            return "This task has no job of its own."
        if self.state not in _WATCHING:
            return "The task is not waiting for its job."
        return why_not_stoppable(self.job)

    @property
    def _own_heartbeat(self) -> Heartbeat | None:
        return self.heartbeat if self.heartbeat and self.job and self.heartbeat.job_arn == self.job.arn else None


def why_not_stoppable(job: Job) -> str | None:
    if job.kind != "AgentRFT":
        return "Only an AgentRFT job keeps a checkpoint when it is stopped. Mark the task failed to stop this one."
    if job.status != "InProgress":
        return f"The job is already {job.status}."
    if job.secondary_status == "Uploading" or (job.progress and job.progress.fraction == 1):
        return "The job has finished training and is saving its model. A stop could only lose it."
    return None
