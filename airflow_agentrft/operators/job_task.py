"""The options of every job task, and how it plans its job. `operators/base.py` runs the job."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from airflow_agentrft import errors, rendered, stopping
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import Owner
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission.record import FROM_TEMPLATE_FIELDS, Fingerprint, Record
from airflow_agentrft.jobs.submission.submit import Plan, out_of_reach
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.links import JOB_LINKS
from airflow_agentrft.operators.deferring import DeferringOperator
from airflow_agentrft.runtime import installation, reporting, task_store
from airflow_agentrft.runtime.form_words import FormWords
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.preflight import LaterTask, ask_later_tasks
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.jobs.cost.task_account import TaskAccount


class JobTaskOperator(DeferringOperator):
    """Implements the protocol `JobTask`. A subclass says what to run, in `arguments` and `build`.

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

    # `JobOperator` sets these each time that Airflow enters the task.
    _run_context: Context
    _id: TaskInstanceId
    _xcoms: TaskXComs
    _account: TaskAccount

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

    @classmethod
    def preflight(cls, later: LaterTask) -> list[str]:
        """Asked by a job task upstream, before it pays."""
        from airflow_agentrft.runtime.other_jobs import check_caps

        if isinstance(running := later.context["task"], JobTaskOperator):
            check_caps(later, running._account)
        return []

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
            ask_later_tasks(self._run_context, self.hook.aws)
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

    def run_after(self) -> datetime:
        return self._run_context["dag_run"].run_after

    def unwanted_job(self) -> str | None:
        return task_store.unwanted_job(self._id)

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

    def _skips_on_stop(self) -> bool:
        if (choice := (rendered.text("on_stop", self.on_stop) or "fail").lower()) not in {"fail", "skip"}:
            raise errors.InvalidInputError(f"on_stop must be 'fail' or 'skip', not {self.on_stop!r}.")
        return choice == "skip"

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
