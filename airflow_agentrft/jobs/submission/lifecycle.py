"""Decides each step of one try of a job task, and saves the record. `JobOperator` carries the steps out."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from airflow_agentrft import errors
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission import quota
from airflow_agentrft.jobs.submission.events import Slot, TryState, WaitEvent, WaitOutcome
from airflow_agentrft.jobs.submission.record import FROM_REQUEST_FIELDS, FROM_TEMPLATE_FIELDS, Fingerprint, Record
from airflow_agentrft.jobs.submission.recovery import recover_record
from airflow_agentrft.jobs.submission.submit import Draining, NeedsSlot, Submission

log = logging.getLogger(__name__)

#: A single refusal while no job runs proves nothing: the job that held the slot may have just ended.
MAX_IDLE_REFUSALS = 2
_FOR_MONEY = "Waiting for the run's other jobs to end and leave money over."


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
    slot: Slot
    deadline: float | None
    #: What it waits for, as a sentence.
    note: str


@dataclass(frozen=True)
class TimeUp:
    """`execution_timeout` has passed."""


Step = Started | Ended | Draining | Queued | TimeUp


@dataclass
class Lifecycle:
    submission: Submission
    state: TryState
    #: Whether a trigger will watch the job, and so stop it if the task is marked or cleared.
    defers: bool

    @property
    def record(self) -> Record:
        return self.submission.current

    @property
    def open_job_name(self) -> str | None:
        """The job whose outcome the task has yet to act on. It may not have been created."""
        record = self.submission.record
        return record.name if record and record.phase != "done" else None

    def begin(self) -> None:
        """Stop the job of a cleared task. This comes first in a try, since the try may fail before it plans a job.

        The trigger stops it too, but not if no triggerer runs, or if the task restarts before it is cancelled.
        """
        submission = self.submission
        recover_record(submission)
        if submission.record and self.record.phase == "deferred" and submission.cleared:
            job = submission.recorded_job()
            if job and job.status == "InProgress":
                log.info("The task was cleared. Stopping job %s.", job.name)
                submission.abandon()

    def next_step(self, event: WaitEvent | None) -> Step:
        """`event` is None at the start of a try, and of each stage."""
        if event and event.job and self.state.waits_for == "job":
            return self._ended(event.job)
        if event and event.outcome is WaitOutcome.DEADLINE:
            return self._time_up()
        if event and event.error_type:
            self._lose_contact(event)

        has_turn = event is not None and event.outcome is WaitOutcome.TURN
        if has_turn and self.submission.record:
            self._drop_request_if_data_changed()
        if has_turn and self.submission.record and self.record.step_args is None:
            self._follow_edits(self.record.earlier)
        step = self.submission.advance(self._fingerprint(), has_turn=has_turn)
        if isinstance(step, NeedsSlot):
            return self._queue(step)
        if isinstance(step, Draining):
            # The new job is planned after this wait, from the arguments as they are then. So is its fingerprint.
            self.state.waits_for, self.state.arguments = "predecessor", None
            return step
        self.state.waits_for, self.state.queued_at = "job", None
        by_trigger = self.defers and not step.finished
        watched = self.record.watched(by_trigger=by_trigger, deadline=self.state.deadline)
        self.submission.save(watched.having_seen(step, self.submission.counters.try_number))
        return Started(step)

    def starts_next_stage(self, finished: Job) -> bool:
        if len(self.record.earlier) + 1 >= self.submission.task.stages() or failure_of(finished):
            return False
        if self._follow_edits([*self.record.earlier, finished]):
            self.submission.start_next_stage(finished, self._fingerprint())
        return True

    def note_end(self, job: Job, stop_reason: str | None) -> None:
        record = self.record.stopped_for(stop_reason) if job.status == "Stopped" else self.record
        self.submission.save(record.having_seen(job, self.submission.counters.try_number, stop_reason))

    def finish(self) -> None:
        """The task has acted on the job's outcome, or does not wait for it. A clear now asks for a new job."""
        self.submission.save(self.record.done())

    def leave_for_next_try(self) -> None:
        """The try ends without the job's result. The next one adopts the job, even after a clear."""
        self.submission.save(self.record.unwatched())

    def abandon(self) -> None:
        """Stop the job, so that a retry starts another."""
        self.submission.abandon()

    def stop(self) -> None:
        """Stop the job and write nothing, since Airflow refuses the writes of a task that was cleared."""
        self.submission.stop()

    def _fingerprint(self) -> Fingerprint:
        """Called only when a job may have to be made, so that a bad argument cannot block a finished job's result."""
        state, task, record = self.state, self.submission.task, self.submission.record
        task.check_options()
        if state.arguments is None:
            new = task.fingerprint(FROM_REQUEST_FIELDS)
            state.arguments, state.fingerprint_scheme = new.arguments, new.scheme
            if record and record.fingerprint_scheme == FROM_TEMPLATE_FIELDS:
                self.submission.save(record.with_new_fingerprint(task.fingerprint(FROM_TEMPLATE_FIELDS), new))
        return Fingerprint(state.arguments, state.fingerprint_scheme)

    def _drop_request_if_data_changed(self) -> None:
        """The request that waited was checked and priced for the data as it was then."""
        record = self.record
        if record.step_args and self._data_version(StepArgs.from_json(record.step_args)) != record.data_version:
            log.info("The data may have changed while the task waited, so it is checked and priced again.")
            self.submission.save(record.without_request())

    def _data_version(self, step_args: StepArgs) -> str:
        return self.submission.retrying(lambda: self.submission.task.data_version(step_args))

    def _follow_edits(self, stages: list[Job]) -> bool:
        """Fingerprint the arguments again before a request is built from them in the middle of a try.

        Returns False if the finished stages do not fit them. The record then keeps its old fingerprint, so the task
        starts over. Any other difference costs no job, since some templates render differently at each resume.
        """
        submission = self.submission
        self.state.arguments = None
        fingerprint = self._fingerprint()
        if self.record.fingerprint == fingerprint.in_region(submission.aws.region):
            return True
        moved = self.record.region != submission.aws.region
        if moved or (stages and submission.retrying(lambda: submission.task.inputs_changed_since(stages[0]))):
            log.warning("The task's model, dataset or region was edited while it waited, so it starts over.")
            return False
        submission.save(self.record.with_fingerprint(fingerprint))
        return True

    def _ended(self, job: Job) -> Ended:
        if self.record.phase in {"named", "done"}:  # The try did not see the job start, or Airflow resumed it twice.
            self.submission.save(self.record.adopted(self.submission.generation))
        return Ended(job)

    def _queue(self, step: NeedsSlot) -> Queued:
        state, step_args = self.state, step.step_args
        stored = None if step_args.may_hold_secrets else step_args.to_json()
        # A request that goes back into the queue keeps the version that was checked.
        version = self._data_version(step_args) if stored and not self.record.step_args else self.record.data_version
        record = self.submission.save(self.record.queued(stored, version, state.deadline))
        state.waits_for, state.queued_at = "slot", state.queued_at or time.time()
        note, queue = "Waiting for a turn to create the job.", quota.name_of(step_args)
        if step.for_money:
            task = self.submission.task.job_owner().task
            # A queue for each run, so that a run that is short of money holds up no other.
            note, queue = f"{_FOR_MONEY} {step.refusal}", f"budget {task.dag_id} {task.run_id}"
            state.refusal, state.idle_refusals = note, 0
        elif step.refusal:
            note, state.refusal = f"Waiting for a slot of the account's quota: {step.refusal}", step.refusal
            if quota.can_never_fit(step.refusal):
                raise errors.NoQuotaError(
                    f"The account's quota is too small for this job: {step.refusal} {quota.how_to_raise(step_args)}"
                )
            idle = quota.nothing_runs(JobClient(self.submission.aws.client), step_args, step.refusal)
            state.idle_refusals = state.idle_refusals + 1 if idle else 0
            if state.idle_refusals >= MAX_IDLE_REFUSALS:
                raise errors.NoQuotaError(
                    f"SageMaker refuses the job although none is running: {step.refusal} "
                    + quota.how_to_raise(step_args)
                )
        quota_seconds = self.submission.task.quota_seconds()
        deadline = min(filter(None, [state.deadline, quota_seconds and state.queued_at + quota_seconds]), default=None)
        slot = Slot(state.queued_at, bool(step.refusal) and not state.idle_refusals, queue)
        return Queued(record.name, record.kind, slot, deadline, note)

    def _time_up(self) -> Ended | TimeUp:
        record, deadline = self.submission.record, self.state.deadline
        # After Airflow's own deferral timeout, only the record still knows the try's deadline.
        if record and record.phase == "named" and (deadline is None or time.time() < (record.deadline or deadline)):
            if (self.state.refusal or "").startswith(_FOR_MONEY):
                raise errors.CostCapBusyError(
                    f"{self.state.refusal} Not enough came free within quota_timeout, so no job was created. "
                    "Raise quota_timeout or max_run_cost."
                )
            refusal = f"SageMaker said: {self.state.refusal} " if self.state.refusal else ""
            raise errors.QuotaTimeoutError(
                f"No slot came free within quota_timeout, and no job was created. {refusal}"
                "Raise quota_timeout or the account's concurrent-job quota."
            )
        job = self.submission.recorded_job()
        if job and record and job.status == "Completed" and record.phase != "done" and not record.abandoned:
            return self._ended(job)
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
            self.leave_for_next_try()
        no_connection = event.outcome is WaitOutcome.NO_CONNECTION
        error = errors.ConnectionMissingError if no_connection else errors.LostContactError
        name = record.name if record else "the job"
        raise error(f"{message} Nothing was stopped: a retry or a clear of this task adopts {name}.")
