"""Airflow's side of a job task. `lifecycle.py` decides each step; this defers, logs and pushes XComs."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout, TaskDeferralError, TaskDeferralTimeout

from airflow_agentrft import errors, rendered, stopping
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.charges import is_cap_reason
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of, raise_unless_succeeded
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.progress_log import status_line
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.jobs.results.output import result_of
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.jobs.submission.fingerprint import Fingerprint
from airflow_agentrft.jobs.submission.lifecycle import Lifecycle, Queued, Started, TimeUp
from airflow_agentrft.jobs.submission.submit import Draining, Plan, Work
from airflow_agentrft.links import JOB_LINKS
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.runtime import installation, reporting, task_states
from airflow_agentrft.runtime.cost import open_account, push_cost
from airflow_agentrft.runtime.form_errors import use_form_words
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.origins import note_origins
from airflow_agentrft.runtime.resuming import hook_of_record, open_submission
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.waiting_checks import waiting_problems
from airflow_agentrft.stopping.conditions import cautions, direction_notes
from airflow_agentrft.triggers.job import JobTrigger, run_on_worker
from airflow_agentrft.triggers.peers import read_peers

if TYPE_CHECKING:
    from airflow.sdk import Context

#: The trigger enforces deadlines. Airflow's own timeout, this much later, is for when no triggerer runs.
_DEFERRAL_GRACE = 60.0
#: Airflow counts a clear only if it kills the worker, at a heartbeat. One that ends by itself is merely retried.
_WAIT_TO_BE_KILLED = 30.0


class JobOperator(AwsOperator):
    """Base of the operators that run a SageMaker job. A subclass says what to run: `arguments` and `build`.

    :param deferrable: Wait in the triggerer, holding no worker slot.
    :param wait_for_completion: If False, the task ends once the job exists. `JobSensor` can wait for it later.
    :param poll_interval: Seconds between looks at the job.
    :param stop_when: Stops the job early. The task then succeeds if the job left a model.
    :param quota_timeout: How long to wait for a slot of the account's concurrent-job quota.
    :param base_job_name: The start of the job's name. The default is the DAG and task ids.
    :param plan_only: Push the request as the XCom ``step_args``, create nothing, and skip.
    :param max_cost: The US dollars that all jobs of the task may cost, over all its tries.
    :param max_run_cost: The same for all jobs of the DAG run. Put it in ``default_args``.
    :param on_stop: ``"skip"`` skips the task, in place of failing it, if ``stop_when`` ends its job with no model.
    """

    task_kind = TaskKind.JOB
    template_fields: Sequence[str] = (
        *AwsOperator.template_fields,
        "base_job_name",
        "plan_only",
        "stop_when",
        "quota_timeout",
        "max_cost",
        "max_run_cost",
        "on_stop",
    )
    ui_color = "#d9ecff"
    operator_extra_links = JOB_LINKS

    def __init__(
        self,
        *,
        deferrable: bool = True,
        wait_for_completion: bool = True,
        poll_interval: float = 5,
        stop_when: stopping.StopCondition | None = None,
        quota_timeout: float | timedelta | str | None = timedelta(hours=24),
        base_job_name: str | None = None,
        plan_only: bool | str = False,
        max_cost: float | str | XComArg | None = None,
        max_run_cost: float | str | XComArg | None = None,
        on_stop: str = "fail",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self.wait_for_completion = wait_for_completion
        self.poll_interval = poll_interval
        self.stop_when = stop_when
        self.quota_timeout = quota_timeout
        self.base_job_name = base_job_name
        self.plan_only = plan_only
        self.max_cost = max_cost
        self.max_run_cost = max_run_cost
        self.on_stop = on_stop
        if isinstance(stop_when, stopping.StopCondition):
            XComArg.apply_upstream_relationship(self, stopping.field_values(stop_when))

    # What subclasses provide.

    def arguments(self, context: Context) -> Any:
        """What the user asked for, as JSON. If it differs between tries, the earlier try's job is replaced."""
        raise NotImplementedError

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        """Look up, check and assemble the request. `earlier` holds this task's finished stages."""
        raise NotImplementedError

    def prepare(self, context: Context, plan: Plan) -> Plan:
        """Side effects that a checked request needs, such as an upload. May be repeated; `plan_only` skips it."""
        return plan

    def stages(self) -> int:
        """How many jobs the task runs in a row."""
        return 1

    def result(self, context: Context, job: Job) -> Any:
        """The task's return value, from its last job, which has succeeded."""
        return result_of(self.hook.aws, job)

    # What Airflow calls.

    def execute(self, context: Context) -> Any:
        if not self.retries and self.wait_for_completion:
            self.log.warning(
                "This task has no retries. If its worker dies, or Airflow resumes it too early, it fails although its "
                "job goes on or has completed. Set retries=2: a retry adopts the job, and pays for no other."
            )
        deadline = time.time() + self.execution_timeout.total_seconds() if self.execution_timeout else None
        return self._drive(context, TryState(deadline), None)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        wait_event = WaitEvent.from_json(event)
        return self._drive(context, wait_event.carry or TryState(), wait_event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        try:
            return super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            return self._drive(context, TryState(deadline=0), WaitEvent(WaitOutcome.DEADLINE))
        except TaskDeferralError as error:
            message = f"The trigger crashed ({error}). The job may still be running."
            return self._drive(context, TryState(), WaitEvent(WaitOutcome.LOST, message=message))

    def on_kill(self) -> None:
        # This is a signal handler, and the code it interrupted may hold the line to Airflow's supervisor.
        if hasattr(self, "_submission"):
            threading.Thread(target=self._stop_if_given_up).start()

    # The life of a try.

    def _drive(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        self._xcoms = TaskXComs.of(context["ti"])
        self._submission = submission = open_submission(context, self.hook, self.retries or 0)
        self._account = open_account(context, self, submission)
        try:
            if event is None:
                submission.abandon_if_cleared()
                push_cost(context, self._account)  # Airflow has wiped that of the earlier tries.
                if rendered.flag("plan_only", self.plan_only):
                    self._plan(context)
            return self._run_to_outcome(context, state, event)
        except AirflowTaskTimeout:
            if submission.record and submission.record.phase != "done":
                submission.abandon()
                self._xcoms.note_dropped(submission.current.name)
            # Airflow calls on_kill next. Nothing is left for its thread to do, and dag.test() cannot serve two.
            del self._submission
            raise
        except Exception as error:
            use_form_words(error, self)
            # Often the error is Airflow refusing the writes of a task that has been cleared.
            if self._stop_if_given_up():
                time.sleep(_WAIT_TO_BE_KILLED)
            elif isinstance(error, errors.CostCapError):
                push_cost(context, self._account)
            raise

    def _run_to_outcome(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        """Alternate between acting and waiting. Deferring leaves this loop, and `execute_complete` enters it again."""
        lifecycle = Lifecycle(self._submission, state, lambda: self._work(context, state), bool(self.execution_timeout))
        while True:
            step = lifecycle.next_step(event)
            if isinstance(step, TimeUp):
                raise AirflowTaskTimeout(
                    f"execution_timeout ({self.execution_timeout}) has passed, so the job is stopped."
                )
            if isinstance(step, Started):
                self._note_start(context, state, step.job)
            if isinstance(step, Queued):
                event = self._wait_for_slot(state, step)
            elif isinstance(step, Draining):
                event = self._wait_for_predecessor(state, step)
            elif step.job.finished and lifecycle.starts_next_stage(step.job, self.stages()):
                event = None
            elif step.job.finished:
                return self._deliver(context, step.job)
            elif self.wait_for_completion:
                event = self._wait_for_job(state, step.job)
            else:
                self._submission.save(self._submission.current.done())
                self.log.info("Not waiting for job %s.", step.job.name)
                return self._unwaited_result(step.job)

    def _work(self, context: Context, state: TryState) -> Work:
        # A bad value must fail before there is a job.
        self._interval()
        self._account.caps()
        self.hook.settings()
        if state.arguments is None:
            new = Fingerprint(rendered.digest(self.arguments(context)))
            state.arguments, state.fingerprint_scheme = new.arguments, new.scheme
            self._submission.upgrade_fingerprint(
                lambda: Fingerprint(rendered.digest(self._old_arguments(context))), new
            )
        return Work(
            Fingerprint(state.arguments, state.fingerprint_scheme),
            plan=lambda earlier: self._checked_plan(context, earlier),
            prepare=lambda plan: replace(self.prepare(context, plan), charge=plan.charge),
            name_prefix=rendered.text("base_job_name", self.base_job_name) or f"{self.dag_id}-{self.task_id}",
            owner=self._owner,
            take_turns=self.deferrable and self._xcoms.task.is_mapped,
            quota_timeout=lambda: rendered.seconds("quota_timeout", self.quota_timeout),
            resume=self._resumes_after_clear(),
            admit=self._account.admit,
        )

    def _owner(self) -> Owner:
        name = installation.name_for_new_jobs()
        return Owner(self._xcoms.task, installation=name, detached=not self.wait_for_completion)

    def _resumes_after_clear(self) -> bool:
        return False

    def _old_arguments(self, context: Context) -> Any:
        """`arguments` as release 0.1 gave them."""
        return self.arguments(context)

    def _note_start(self, context: Context, state: TryState, job: Job) -> None:
        by_trigger = self.wait_for_completion and self.deferrable and not job.finished
        self._submission.save(self._submission.current.watched(by_trigger=by_trigger, deadline=state.deadline))
        if self.stop_when is not None or self._account.caps():
            self._xcoms.expect_stop()  # Before the panel shows the job, and with it the stop button.
        reporting.push_job(context, self.hook, job, reused=self._submission.current.reused)
        push_cost(context, self._account, job)
        note_origins(context, self, job, self._submission.current.earlier)
        # A mark or clear during the create call found no job to stop, and would cancel no trigger. So look last.
        if not job.finished and task_states.given_up(self._xcoms.task):
            raise errors.JobStoppedError(f"The task was marked or cleared while it started job {job.name}.")

    def _wait_for_job(self, state: TryState, job: Job) -> WaitEvent:
        self.log.info("%s: %s", job.name, status_line(job))
        stop_when = None if self.stop_when is None else stopping.to_json(self.stop_when)
        for note in direction_notes(self.stop_when):
            self.log.info("%s", note)
        for caution in cautions(self.stop_when):
            self.log.warning("%s", caution)
        options = {"task": self._xcoms.to_json(), "owns_job": True, "stop_when": stop_when}
        guard = self._account.guard(job)
        return self._wait(state, job=job.outline(), deadline=state.deadline, cap=guard and guard.to_json(), **options)

    def _wait_for_predecessor(self, state: TryState, step: Draining) -> WaitEvent:
        self._xcoms.show(None, self.hook.settings(), note=f"Waiting for the previous job, {step.job.name}, to stop.")
        its_settings = hook_of_record(self.hook, step.record).settings()
        return self._wait(state, job=step.job.outline(), deadline=state.deadline, aws=its_settings)

    def _wait_for_slot(self, state: TryState, step: Queued) -> WaitEvent:
        note = "Waiting for a turn to create the job."
        if step.refusal:
            note = f"Waiting for a slot of the account's quota: {step.refusal}"
        self.log.info("%s", note)
        self._xcoms.show(None, self.hook.settings(), note=note)
        slot = {"since": step.since, "refused": step.quota_is_full, "quota": step.quota}
        return self._wait(state, job={"name": step.name, "kind": step.kind}, deadline=step.deadline, slot=slot)

    def _wait(self, state: TryState, deadline: float | None, **options: Any) -> WaitEvent:
        trigger = JobTrigger(
            **{"aws": self.hook.settings(), **options},
            deadline=deadline,
            poll_interval=self._interval(),
            outage_limit=reporting.outage_limit(),
            carry=asdict(state),
        )
        if self.deferrable:
            timeout = timedelta(seconds=max(0, deadline - time.time()) + _DEFERRAL_GRACE) if deadline else None
            self.defer(trigger=trigger, method_name="execute_complete", timeout=timeout)
        return WaitEvent.from_json(run_on_worker(trigger))

    def _deliver(self, context: Context, job: Job) -> Any:
        submission, stop_reason = self._submission, None
        history = reporting.read_history(self.hook, job, self.stop_when)
        push_cost(context, self._account, job)
        if job.status == "Stopped":
            stop_reason = self._why_stopped(job, history)
            submission.save(submission.current.kept(stop_reason))
        reporting.push_final_status(context, self.hook, job, history, stop_reason, reused=submission.current.reused)
        self._account.log_costs()
        if failure := failure_of(job, stop_reason):
            submission.save(submission.current.done())
            if stop_reason and self.stop_when and not is_cap_reason(stop_reason) and self._skips_on_stop():
                raise AirflowSkipException(str(failure))
            raise_unless_succeeded(self.hook.aws, job, stop_reason)
        try:
            result = self.result(context, job) if self.wait_for_completion else self._unwaited_result(job)
            reporting.push_model(context, self, job)
        except errors.AgentRFTError as error:
            # After a passing fault, such as an MLflow outage, even a clear must find the paid-for job again.
            passing = error.retryable and not isinstance(error, errors.MissingScoresError)
            submission.save(submission.current.unwatched() if passing else submission.current.done())
            raise
        submission.save(submission.current.done())
        return result

    def _why_stopped(self, job: Job, history: HistoryReader) -> str | None:
        record = self._submission.current
        if noted := record.stop_reason or self._xcoms.stop_reason(job):
            return noted
        if record.abandoned:
            return None
        # A retry wipes the trigger's note. A limit that was reached when the job ended says as much as the note.
        if capped := self._account.stop_reason(job):
            return capped
        peers = read_peers(self._xcoms) if self.stop_when and self.stop_when._reads_peers else {}
        return history.reason_to_stop(self.hook.aws, job, job.ended_at, peers=peers) if job.ended_at else None

    def _skips_on_stop(self) -> bool:
        if (choice := (rendered.text("on_stop", self.on_stop) or "fail").lower()) not in {"fail", "skip"}:
            raise errors.InvalidInputError(f"on_stop must be 'fail' or 'skip', not {self.on_stop!r}.")
        return choice == "skip"

    def _unwaited_result(self, job: Job) -> str | None:
        """Airflow maps only over return values, so that is how a mapped `JobSensor` must get the job."""
        return job.arn if self.get_dag() and any(True for _ in self.iter_mapped_dependants()) else None

    def _stop_if_given_up(self) -> bool:
        record = self._submission.record
        if record is None or record.phase == "done" or not task_states.given_up(self._xcoms.task):
            return False
        self.log.info("The task was marked or cleared. Stopping job %s.", record.name)
        self._submission.stop()
        self._xcoms.note_dropped(record.name)
        return True

    def _plan(self, context: Context) -> NoReturn:
        plan = self._checked_plan(context, [])
        reporting.push_plan(context, self.hook, plan.step_args.without_secrets().to_json())
        push_cost(context, self._account, planned=plan.charge)
        raise AirflowSkipException("plan_only is set, so nothing was created.")

    def _checked_plan(self, context: Context, earlier: list[Job]) -> Plan:
        problems = rendered.Problems()
        with problems.collect():
            rendered.seconds("quota_timeout", self.quota_timeout)
        with problems.collect():
            self._skips_on_stop()
        with problems.collect(), reporting.showing_warnings(self._xcoms):
            plan = self.build(context, earlier)
            JobClient(self.hook.client).require(plan.step_args.kind)
            plan = replace(plan, step_args=plan.step_args.coerced(self.hook.get_conn()))
            problems += waiting_problems(context, self, plan.step_args)
            plan.step_args.check(self.hook.get_conn())
        problems.raise_any()
        return replace(plan, charge=self._account.quote(plan.step_args, plan.workload, reused=bool(plan.reused)))

    def _interval(self) -> float:
        return rendered.seconds("poll_interval", self.poll_interval) or 5
