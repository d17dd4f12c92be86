"""Airflow's side of a job task. `Lifecycle` decides each step; this waits, logs and pushes XComs.

What only a running task needs is imported where it is used, so that parsing a DAG does not pay for it.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_agentrft import errors, rendered, stopping
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.charges import is_cap_reason
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of, next_step, raise_unless_succeeded
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.progress_log import status_line
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.results.history import HistoryReader
from airflow_agentrft.jobs.results.output import result_of
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent
from airflow_agentrft.jobs.submission.record import FROM_TEMPLATE_FIELDS, Fingerprint, Record
from airflow_agentrft.jobs.submission.submit import Draining, Plan, Submission, out_of_reach
from airflow_agentrft.links import JOB_LINKS
from airflow_agentrft.operators.deferring import DeferringOperator
from airflow_agentrft.runtime import installation, reporting, task_states
from airflow_agentrft.runtime.compat.task_sdk import dag_version, identify
from airflow_agentrft.runtime.form_words import FormWords
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask, ask_later_tasks
from airflow_agentrft.runtime.task_store import TaskStore
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.stopping.conditions import STEP_TOKENS, cautions, direction_notes

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.jobs.submission.lifecycle import Queued

#: Airflow counts a clear only if it kills the worker, at a heartbeat. One that ends by itself is merely retried.
_WAIT_TO_BE_KILLED = 30.0


class JobOperator(DeferringOperator):
    """Base of the operators that run a SageMaker job. A subclass says what to run, in `arguments` and `build`.

    :param wait_for_completion: With False, the task ends as soon as the job exists, and `JobSensor` can wait for it.
        The task then returns the job's ARN if another task is mapped over it, and otherwise nothing.
    :param stop_when: A stop condition that ends the job early. The task then succeeds if the job left a model.
    :param on_stop: What the task does if ``stop_when`` ends its job without a model: ``"fail"`` or ``"skip"``.
    :param max_cost: The most that this task's jobs may cost over all its tries, in US dollars.
    :param max_run_cost: The most that all jobs of the DAG run may cost, in US dollars. Put it in ``default_args``.
    :param quota_timeout: How long to wait for a slot in the account's job quota, or for budget that the run's other
        jobs have reserved. Seconds or a timedelta; None waits for ever.
    :param base_job_name: The start of the job's name, to which a random part is added. By default, the DAG and task
        ids.
    :param plan_only: Check the request, push it as the XCom ``step_args`` with an estimate in ``cost``, and skip. No
        job is created.
    """

    task_kind = TaskKind.JOB
    template_fields: Sequence[str] = (
        *DeferringOperator.template_fields,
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
        wait_for_completion: bool = True,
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
        self.wait_for_completion = wait_for_completion
        self.stop_when = stop_when
        self.quota_timeout = quota_timeout
        self.base_job_name = base_job_name
        self.plan_only = plan_only
        self.max_cost = max_cost
        self.max_run_cost = max_run_cost
        self.on_stop = on_stop
        for name, cap in (("max_cost", max_cost), ("max_run_cost", max_run_cost)):
            if isinstance(cap, float) and not math.isfinite(cap):  # Airflow would fail to store it as JSON.
                from airflow_agentrft.jobs.cost.caps import read_cap

                read_cap(name, cap)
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

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]:
        """Asked by a job task upstream, before it pays."""
        from airflow_agentrft.runtime.other_jobs import check_caps

        if isinstance(running := later.context["task"], JobOperator):
            check_caps(later, running._account)
        return []

    # One try, from top to bottom.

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

    def _skips_on_stop(self) -> bool:
        if (choice := (rendered.text("on_stop", self.on_stop) or "fail").lower()) not in {"fail", "skip"}:
            raise errors.InvalidInputError(f"on_stop must be 'fail' or 'skip', not {self.on_stop!r}.")
        return choice == "skip"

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

    # What the lifecycle asks. `JobTask` says what each means.

    def check_options(self) -> None:
        self._interval()
        self._account.caps()
        self.hook.settings()

    def fingerprint(self, scheme: int) -> Fingerprint:
        describe = self._old_arguments if scheme == FROM_TEMPLATE_FIELDS else self.arguments
        return Fingerprint(rendered.digest(describe(self._run_context)), scheme)

    def plan_job(self, earlier: list[Job]) -> Plan:
        problems = rendered.Problems()
        with problems.collect():
            self.quota_seconds()
        with problems.collect():
            self._skips_on_stop()
        words = FormWords(self, self._run_context)
        with problems.collect(), reporting.showing_warnings(self._xcoms, words.reword):
            plan = self.build(self._run_context, earlier)
            JobClient(self.hook.client).require(plan.step_args.kind)
            plan = replace(plan, step_args=plan.step_args.coerced(self.hook.get_conn()))
            problems += self._waiting_problems(plan.step_args)
            plan.step_args.check(self.hook.get_conn())
        problems.raise_any()
        jobs = self.stages() - len(earlier)
        charge = self._account.quote(plan.step_args, plan.workload, reused=bool(plan.reused), jobs=jobs)
        if not earlier and not plan.reused:
            ask_later_tasks(self._run_context)
        return replace(plan, charge=charge)

    def prepare_job(self, plan: Plan) -> Plan:
        return replace(self.prepare(self._run_context, plan), charge=plan.charge)

    def admit_job(self, step_args: StepArgs) -> StepArgs:
        return self._account.admit(step_args)

    def job_name_prefix(self) -> str:
        prefix = rendered.text("base_job_name", self.base_job_name) or f"{self.dag_id}-{self.task_id}"
        return f"{prefix}-{self._id.iteration}" if self._id.in_loop else prefix

    def job_owner(self) -> Owner:
        return Owner(self._id, installation.name_for_new_jobs(), detached=not self.wait_for_completion)

    def queues_first(self) -> bool:
        return self.deferrable and self._id.is_mapped

    def quota_seconds(self) -> float | None:
        return rendered.seconds("quota_timeout", self.quota_timeout)

    def resumes_after_clear(self) -> bool:
        return False

    def data_version(self, step_args: StepArgs) -> str:
        from airflow_agentrft.jobs.requests.arguments import Arguments
        from airflow_agentrft.jobs.requests.reuse import data_label

        aws = self.hook.aws
        arguments = Arguments({"check_dataset": getattr(self, "check_dataset", False)}, aws.region)
        return data_label(aws, step_args) if arguments.flag("check_dataset", default=True) else ""

    def data_changed_since(self, earlier: list[Job]) -> bool:
        return False

    def inputs_changed_since(self, first_stage: Job) -> bool:
        then, now = first_stage, self.build(self._run_context, []).step_args.as_job()
        models = {job.source_model_package_arn or job.base_model_arn for job in (then, now)}
        return len(models) > 1 or then.inputs != now.inputs

    def clients_of(self, record: Record) -> AwsClients:
        return self._hook_of(record).aws

    def _hook_of(self, record: Record) -> CustomizationHook:
        its_own = {"aws_conn_id": record.aws_conn_id, "region_name": record.region}
        try:
            return CustomizationHook.from_settings(
                {**its_own, "verify": self.hook.verify, "botocore_config": self.hook.botocore_config}
            )
        except errors.ConnectionMissingError:
            raise errors.ConnectionMissingError(out_of_reach(record, "was not found")) from None

    def _old_arguments(self, context: Context) -> Any:
        """`arguments` as release 0.1 gave them."""
        return self.arguments(context)

    def _waiting_problems(self, step_args: StepArgs) -> list[str]:
        """Why the task cannot wait for this job in the way that it was asked to."""
        if not self.wait_for_completion and self.stages() > 1:
            return ["This task runs several jobs in a row, so it needs wait_for_completion=True."]
        if (stop_when := self.stop_when) is None:
            return []
        if not self.wait_for_completion:
            return ["stop_when needs wait_for_completion=True: nothing would check it."]
        bundle = getattr(self._run_context["ti"], "bundle_instance", None) if self.deferrable else None
        stopping.to_json(stop_when, bundle_path=bundle and bundle.path)
        problems = stop_when.problems(step_args.purpose)
        if stop_when.metrics and not step_args.logs_to_mlflow:
            problems.append(
                "stop_when reads metrics, but the job logs to no MLflow on SageMaker. Set mlflow_resource_arn."
            )
        if stop_when._reads_peers and not self._id.is_mapped:
            problems.append("WorseThanPeers compares the instances of a mapped task. Make this task with expand().")
        present = stopping.existing_files(stop_when.files, lambda: self.hook.client("s3"))
        return problems + [f"The stop file {uri} exists already and would stop the job. Delete it." for uri in present]
