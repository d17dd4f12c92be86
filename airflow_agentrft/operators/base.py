"""Runs one try of a job task. `Lifecycle` decides each step; this waits, logs and pushes XComs.

What only a running task needs is imported where it is used, so that parsing a DAG does not pay for it.
"""

from __future__ import annotations

import threading
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_agentrft import errors, rendered, stopping
from airflow_agentrft.jobs.cost.charges import is_cap_reason
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of, next_step, raise_unless_succeeded
from airflow_agentrft.jobs.progress_log import status_line
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.jobs.results.output import result_of
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent
from airflow_agentrft.jobs.submission.submit import Draining, Submission, out_of_reach
from airflow_agentrft.operators.job_task import JobTaskOperator
from airflow_agentrft.runtime import reporting, task_states
from airflow_agentrft.runtime.compat.task_sdk import dag_version, identify
from airflow_agentrft.runtime.form_words import FormWords
from airflow_agentrft.runtime.task_store import TaskStore
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.stopping.conditions import STEP_TOKENS, cautions, direction_notes

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.jobs.submission.lifecycle import Queued

#: Airflow counts a clear only if it kills the worker, at a heartbeat. One that ends by itself is merely retried.
_WAIT_TO_BE_KILLED = 30.0


class JobOperator(JobTaskOperator):
    """Base of the operators that run a SageMaker job. Its methods follow one try, from top to bottom."""

    def result(self, context: Context, job: Job) -> Any:
        """The task's return value, from its last job, which has succeeded."""
        return result_of(self.hook.aws, job)

    def _run(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        self._open(context, state)
        try:
            if event is None:
                self._begin(context)
            return self._run_to_outcome(context, event)
        except AirflowTaskTimeout:
            if name := self._lifecycle.open_job_name:
                self._lifecycle.abandon()
                self._xcoms.note_dropped(name)
            # Airflow calls on_kill next. Nothing is left for its thread to do, and dag.test() cannot serve two.
            del self._lifecycle
            raise
        except Exception as error:
            FormWords(self, context).reword_error(error)
            # Often the error is Airflow refusing the writes of a task that has been cleared.
            if self._stop_if_given_up():
                time.sleep(_WAIT_TO_BE_KILLED)
            elif isinstance(error, errors.CostCapError):
                self._push_cost(context)
            raise

    def _open(self, context: Context, state: TryState) -> None:
        from airflow_agentrft.jobs.submission.lifecycle import Lifecycle
        from airflow_agentrft.runtime.cost import open_account

        hook = self.hook
        self._run_context, self._id, self._xcoms = context, identify(context["ti"]), TaskXComs.of(context["ti"])
        submission = Submission(
            task=self,
            store=TaskStore(context),
            aws=hook.aws,
            aws_conn_id=hook.aws_conn_id if hook.connection else None,
            counters=self._counters(context),
            retry_seconds=self._retry_seconds(),
        )
        record = submission.record
        # A secrets backend that is down looks like an absent aws_default, and boto3's own identity would take over.
        if record and record.aws_conn_id and record.aws_conn_id == hook.aws_conn_id and not hook.connection:
            raise errors.ConnectionMissingError(out_of_reach(record, "was not found"))
        self._account = open_account(context, self, submission)
        self._lifecycle = Lifecycle(submission, state, defers=self.deferrable and self.wait_for_completion)

    def _begin(self, context: Context) -> None:
        if not self.retries and self.wait_for_completion:
            self.log.warning(
                "This task has no retries. If its worker dies, or Airflow resumes it too early, it fails although its "
                "job goes on or has completed. Set retries=2: a retry adopts the job, and pays for no other."
            )
        self._lifecycle.begin()
        self._push_cost(context)  # Airflow has wiped that of the earlier tries.
        if rendered.flag("plan_only", self.plan_only):
            from airflow_agentrft.runtime.needs.plan import check_plan

            plan = self.plan_job([])
            reporting.push_plan(context, self.hook, plan.step_args.without_secrets().to_json(), self.stop_when)
            self._push_cost(context, planned=plan.charge)
            check_plan(context)
            raise AirflowSkipException("plan_only is set, so nothing was created.")

    def _run_to_outcome(self, context: Context, event: WaitEvent | None) -> Any:
        from airflow_agentrft.jobs.submission.lifecycle import Queued, Started, TimeUp

        while True:
            step = self._lifecycle.next_step(event)
            if isinstance(step, TimeUp):
                raise AirflowTaskTimeout(
                    f"execution_timeout ({self.execution_timeout}) has passed, so the job is stopped."
                )
            if isinstance(step, Started):
                self._report_start(context, step.job)
            if isinstance(step, Queued):
                event = self._wait_for_slot(step)
            elif isinstance(step, Draining):
                event = self._wait_for_predecessor(step)
            elif step.job.finished and self._lifecycle.starts_next_stage(step.job):
                event = None
            elif step.job.finished:
                return self._deliver(context, step.job)
            elif self.wait_for_completion:
                event = self._wait_for_job(step.job)
            else:
                self._lifecycle.finish()
                self.log.info("Not waiting for job %s.", step.job.name)
                return self._unwaited_result(step.job)

    def _report_start(self, context: Context, job: Job) -> None:
        if self.stop_when is not None or self._account.caps():
            self._xcoms.expect_stop()  # Before the panel shows the job, and with it the stop button.
        reporting.push_job(context, self.hook, job, reused=self._lifecycle.record.reused)
        self._push_cost(context, job)
        self._record_inputs(context, job)
        # A mark or clear during the create call found no job to stop, and would cancel no trigger. So look last.
        if not job.finished and task_states.given_up(self._id):
            raise errors.JobStoppedError(f"The task was marked or cleared while it started job {job.name}.")

    def _push_cost(self, context: Context, job: Job | None = None, **details: Any) -> None:
        from airflow_agentrft.runtime.cost import push_cost

        push_cost(context, self._account, job, **details)

    def _record_inputs(self, context: Context, job: Job) -> None:
        from airflow_agentrft.registry.origin import provenance

        ti, key = context["ti"], rendered.text("kms_key_id", getattr(self, "kms_key_id", None))
        run = provenance.StartedBy(**self._id.to_json(), dag_version=dag_version(ti))
        provenance.record(self.hook.aws, job, run, try_started_at=ti.start_date, kms_key_id=key)

    def _wait_for_slot(self, step: Queued) -> WaitEvent:
        self.log.info("%s", step.note)
        self._xcoms.show(None, self.hook.settings(), note=step.note)
        return self._wait(job={"name": step.name, "kind": step.kind}, deadline=step.deadline, slot=asdict(step.slot))

    def _wait_for_predecessor(self, step: Draining) -> WaitEvent:
        self._xcoms.show(None, self.hook.settings(), note=f"Waiting for the previous job, {step.job.name}, to stop.")
        return self._wait(job=step.job.outline(), aws=self._hook_of(step.record).settings())

    def _wait_for_job(self, job: Job) -> WaitEvent:
        self.log.info("%s: %s", job.name, status_line(job))
        stop_when = None if self.stop_when is None else stopping.to_json(self.stop_when)
        for note in direction_notes(self.stop_when):
            self.log.info("%s", note)
        for caution in cautions(self.stop_when):
            self.log.warning("%s", caution)
        cap = guard.to_json() if (guard := self._account.guard(job)) else None
        return self._wait(job=job.outline(), task=self._id.to_json(), owns_job=True, stop_when=stop_when, cap=cap)

    def _wait(self, **options: Any) -> WaitEvent:
        """`options` are fields of `Wait`."""
        from airflow_agentrft.triggers.job import JobTrigger

        state = self._lifecycle.state
        options = {"aws": self.hook.settings(), "deadline": state.deadline, "carry": asdict(state), **options}
        return self._wait_on(
            JobTrigger(poll_interval=self._interval(), outage_limit=reporting.outage_limit(), **options)
        )

    def _deliver(self, context: Context, job: Job) -> Any:
        lifecycle, stop_reason = self._lifecycle, None
        history = reporting.read_history(self.hook, job, self.stop_when)
        self._push_cost(context, job, logged=history.own_points(STEP_TOKENS))
        if job.status == "Stopped":
            stop_reason = self._why_stopped(job, history)
        lifecycle.note_end(job, stop_reason)
        reporting.push_final_status(context, self.hook, job, history, stop_reason, reused=lifecycle.record.reused)
        self._account.log_costs()
        if failure := failure_of(job, stop_reason):
            lifecycle.finish()
            if stop_reason and self.stop_when and not is_cap_reason(stop_reason) and self._skips_on_stop():
                raise AirflowSkipException(str(failure))
            raise_unless_succeeded(self.hook.aws, job, stop_reason, self._next_step(job, stop_reason))
        try:
            result = self.result(context, job) if self.wait_for_completion else self._unwaited_result(job)
            reporting.push_model(context, self, job)
        except errors.AgentRFTError as error:
            # After a passing fault, such as an MLflow outage, even a clear must find the paid-for job again.
            if error.retryable and not isinstance(error, errors.MissingScoresError):
                lifecycle.leave_for_next_try()
            else:
                lifecycle.finish()
            raise
        lifecycle.finish()
        return result

    def _why_stopped(self, job: Job, history: HistoryReader) -> str | None:
        from airflow_agentrft.triggers.peers import read_peers

        record = self._lifecycle.record
        if noted := record.stop_reason or self._xcoms.stop_reason(job):
            return noted
        if record.abandoned:
            return None
        # A retry wipes the trigger's note. A limit that was reached when the job ended says as much as the note.
        if capped := self._account.stop_reason(job, history.own_points(STEP_TOKENS)):
            return capped
        peers = read_peers(self._xcoms) if self.stop_when and self.stop_when._reads_peers else {}
        return history.reason_to_stop(self.hook.aws, job, job.ended_at, peers=peers) if job.ended_at else None

    def _next_step(self, job: Job, stop_reason: str | None) -> str:
        return next_step(job, stop_reason, resumes=self.resumes_after_clear(), has_stop_when=bool(self.stop_when))

    def _unwaited_result(self, job: Job) -> str | None:
        """Airflow maps only over return values, so that is how a mapped `JobSensor` must get the job."""
        return job.arn if self.get_dag() and any(True for _ in self.iter_mapped_dependants()) else None

    def on_kill(self) -> None:
        # This is a signal handler, and the code it interrupted may hold the line to Airflow's supervisor.
        if hasattr(self, "_lifecycle"):
            threading.Thread(target=self._stop_if_given_up).start()

    def _stop_if_given_up(self) -> bool:
        if (name := self._lifecycle.open_job_name) is None or not task_states.given_up(self._id):
            return False
        self.log.info("The task was marked or cleared. Stopping job %s.", name)
        self._lifecycle.stop()
        self._xcoms.note_dropped(name)
        return True
