"""One try of a job task, from event to event. It decides; `operators/base.py` tells Airflow."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from airflow_agentrft import errors
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.submission import quota
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.jobs.submission.submit import Draining, NeedsSlot, Submission, Work

#: One refusal while nothing runs may only mean that the slot's last job had just ended.
MAX_IDLE_REFUSALS = 2


@dataclass(frozen=True)
class Started:
    """The job exists, created or adopted. It may have finished already."""

    job: Job


@dataclass(frozen=True)
class Ended:
    job: Job


@dataclass(frozen=True)
class Queued:
    """Wait for a turn to create the job."""

    name: str
    kind: JobKind
    #: Which of the API's quotas the job counts against.
    quota: str
    since: float
    deadline: float | None
    #: The quota's own words. None if the task has not been refused and only awaits its turn.
    refusal: str | None
    #: Whether another job holds the slot, so that it is pointless to try before one ends.
    quota_is_full: bool


@dataclass(frozen=True)
class TimeUp:
    """`execution_timeout` has passed."""


Step = Started | Ended | Draining | Queued | TimeUp


@dataclass
class Lifecycle:
    submission: Submission
    state: TryState
    #: Called only when a job may have to be made, so that an argument gone bad cannot block a finished job's result.
    work: Callable[[], Work]
    has_execution_timeout: bool

    def next_step(self, event: WaitEvent | None) -> Step:
        """`event` is None at the start of a try, and of each stage."""
        if event and event.job and self.state.waits_for == "job":
            return Ended(event.job)
        if event and event.outcome is WaitOutcome.DEADLINE:
            return self._time_up()
        if event and event.error_type:
            self._lose_contact(event)

        work = self.work()
        step = self.submission.advance(work, has_turn=bool(event and event.outcome is WaitOutcome.TURN))
        if isinstance(step, NeedsSlot):
            return self._queue(step, work.quota_timeout())
        if isinstance(step, Draining):
            self.state.waits_for = "predecessor"
            return step
        self.state.waits_for, self.state.queued_at = "job", None
        return Started(step)

    def starts_next_stage(self, finished: Job, stages: int) -> bool:
        if len(self.submission.current.earlier) + 1 >= stages or failure_of(finished):
            return False
        self.submission.start_next_stage(finished, self.work())
        return True

    def _queue(self, step: NeedsSlot, quota_timeout: float | None) -> Queued:
        state, record = self.state, self.submission.current
        state.waits_for, state.queued_at = "slot", state.queued_at or time.time()
        if step.refusal:
            state.refusal = step.refusal
            if quota.can_never_fit(step.refusal):
                raise errors.NoQuotaError(
                    f"The account's quota is too small for this job: {step.refusal} "
                    + quota.how_to_raise(step.step_args)
                )
            idle = quota.nothing_runs(JobClient(self.submission.aws.client), step.step_args, step.refusal)
            state.idle_refusals = state.idle_refusals + 1 if idle else 0
            if state.idle_refusals >= MAX_IDLE_REFUSALS:
                raise errors.NoQuotaError(
                    f"SageMaker refuses the job although none is running: {step.refusal} "
                    + quota.how_to_raise(step.step_args)
                )
        deadlines = [state.deadline, quota_timeout and state.queued_at + quota_timeout]
        return Queued(
            record.name,
            record.kind,
            quota=quota.name_of(step.step_args),
            since=state.queued_at,
            deadline=min(filter(None, deadlines), default=None),
            refusal=step.refusal,
            quota_is_full=bool(step.refusal) and not state.idle_refusals,
        )

    def _time_up(self) -> Ended | TimeUp:
        record = self.submission.record
        time_left = self.state.deadline is None or time.time() < self.state.deadline
        if record and record.phase == "named" and (time_left or not self.has_execution_timeout):
            refusal = f"SageMaker said: {self.state.refusal} " if self.state.refusal else ""
            raise errors.QuotaTimeoutError(
                f"No slot came free within quota_timeout, and no job was created. {refusal}"
                "Raise quota_timeout or the account's concurrent-job quota."
            )
        job = self.submission.recorded_job()
        if job and record and job.status == "Completed" and record.phase != "done" and not record.abandoned:
            return Ended(job)
        return TimeUp()

    def _lose_contact(self, event: WaitEvent) -> None:
        """Raises, unless the job that is gone is only the one that the task was waiting to replace."""
        record, message = self.submission.record, event.message
        if event.outcome is WaitOutcome.MISSING:
            if self.submission.recorded_job():
                message = "The triggerer cannot see the job, but this worker can. Give both the same AWS identity."
            elif self.state.waits_for == "predecessor":
                return
            else:
                raise errors.JobNotFoundError(f"The job was deleted while the task waited. {message}")
        if record and record.phase == "deferred" and not record.abandoned:
            self.submission.save(record.unwatched())
        no_connection = event.outcome is WaitOutcome.NO_CONNECTION
        error = errors.ConnectionMissingError if no_connection else errors.LostContactError
        name = record.name if record else "the job"
        raise error(f"{message} Nothing was stopped: a retry or a clear of this task adopts {name}.")
