"""Airflow's side of a deployment. `serving/procedure.py` decides each step; this defers, logs and pushes XComs."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowTaskTimeout

from airflow_agentrft import rendered
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.jobs.progress_log import duration
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.links.deployment import DEPLOYMENT_LINKS
from airflow_agentrft.operators.deferring import DeferringOperator
from airflow_agentrft.runtime import installation, reporting
from airflow_agentrft.runtime.compat.task_sdk import identify
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.serving.procedure import STATE_KEY, Busy, DeploymentRecord, Procedure
from airflow_agentrft.serving.status import STATUS_KEY, State, failed_state, status_of

if TYPE_CHECKING:
    from airflow.sdk import Context


class DeploymentOperator(DeferringOperator):
    """Base of the operators that change what is served.

    :param wait_timeout: Seconds or a timedelta that AWS may take for any one change. After that the task fails, and a
        deploying task first restores the earlier model.
    """

    task_kind = TaskKind.DEPLOYMENT
    template_fields: Sequence[str] = (*DeferringOperator.template_fields, "wait_timeout")
    ui_color = "#dff5e1"
    operator_extra_links = DEPLOYMENT_LINKS

    def __init__(self, *, wait_timeout: float | timedelta | str | None = timedelta(hours=2), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wait_timeout = wait_timeout

    def as_teardown(self, *, setups: Any = None, on_failure_fail_dagrun: bool | None = None) -> Any:
        """Also adds the empty task `<task_id>_succeeded`, so that a deletion which fails makes its run fail.

        A run's state ignores teardowns. Airflow's own `on_failure_fail_dagrun=True` would count this one, but then
        ignore the tasks before it.
        """
        from airflow.providers.standard.operators.empty import EmptyOperator

        if on_failure_fail_dagrun is None and not self.is_teardown and self.get_dag():
            self >> EmptyOperator(
                task_id=f"{self.label}_succeeded",
                dag=self.dag,
                task_group=self.task_group,
                trigger_rule="none_failed",
                outlets=[],
            )
        return super().as_teardown(setups=setups, on_failure_fail_dagrun=on_failure_fail_dagrun)

    # What subclasses provide.

    def _arguments(self) -> Json:
        """What the user asked for, checked. If it differs between tries, the deployment is planned anew."""
        raise NotImplementedError

    def _check_still_in_use(self, context: Context, arguments: Json) -> None:
        """Called at the start of every try."""

    def _plan(self, arguments: Json) -> DeploymentRecord:
        """Look up and check everything. Changes nothing."""
        raise NotImplementedError

    def _check_plan(self, context: Context, arguments: Json, record: DeploymentRecord) -> None:
        """Checks a new plan against the registry and the tasks upstream."""

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        raise NotImplementedError

    def _check_not_rejected(self, record: DeploymentRecord) -> None:
        """Called before each step that gives callers the model, and after the last."""

    def _before_start(self, context: Context, procedure: Procedure[Any]) -> None:
        """The last chance to refuse."""

    def _record_on_package(self, procedure: Procedure[Any]) -> None:
        """Called after a success, and after a failed smoke test."""

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> Any:
        raise NotImplementedError

    # One try, from top to bottom.

    def _run(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        store = context["task_state_store"]
        record = (
            DeploymentRecord.from_json(store.get(STATE_KEY)) if event else self._begin(context, store.get(STATE_KEY))
        )
        procedure = self._procedure(record, lambda changed: store.set(STATE_KEY, changed.without_secrets().to_json()))
        if event is None:
            self._before_start(context, procedure)
            procedure.save()
        self._if_killed = procedure.unfinished
        procedure.check_wanted = procedure.check_still_wanted = partial(self._check_not_rejected, record)
        try:
            try:
                result = self._run_to_result(context, procedure, state.deadline, event)
            except AirflowTaskTimeout:
                if not record.failure:
                    procedure.fail(self._timeout_error(record.name, "execution_timeout"))
                result = self._run_to_result(context, procedure, None, None)
        except Exception as error:
            note = str(error)
            if not procedure.ended:
                note += f"\n{procedure.unfinished}"
                error.add_note(procedure.unfinished)
                self.log.error("%s", procedure.unfinished)
            self._show(context, procedure, failed_state(procedure, error), note)
            if record.failure and record.failure[0] == "smoke_test":
                self._record_on_package(procedure)
            if procedure.ended:
                record.at_work = False
                procedure.save()
            raise
        record.at_work = False
        procedure.save()
        self._record_on_package(procedure)
        return self._deliver(context, procedure, result)

    def _begin(self, context: Context, stored: Any) -> DeploymentRecord:
        """A retry goes on with the stored record. After a clear or an edit, the deployment is planned anew."""
        self._interval()
        self._wait_seconds()
        arguments, region, counters = self._arguments(), self.hook.settings()["region_name"], self._counters(context)
        earlier = DeploymentRecord.from_json(stored) if stored else None
        resumed = earlier is not None and earlier.is_for(arguments, region, counters)
        # Taken before the check, so that of two runs the one that saw the registry last prevails.
        started_at = time.time()
        try:
            if not (earlier and resumed and earlier.failure):
                retry_transient(lambda: self._check_still_in_use(context, arguments), self._retry_seconds())
            if earlier and resumed:
                return replace(earlier, at_work=True).taken_up(arguments, region, counters)
            record = retry_transient(lambda: self._plan(arguments), self._retry_seconds())
            self._check_plan(context, arguments, record)
        except InvalidInputError as refusal:
            # Release 0.2 did not record whether its try had ended.
            if not (earlier and earlier.release and earlier.at_work and (resumed or earlier.made is not None)):
                raise
            # An earlier try was cut off, and its trial must not be left to bill.
            failed = replace(earlier, failure=("lasting", str(refusal)), requested=[])
            return failed.taken_up(arguments, region, counters)
        if earlier and earlier.at_work and earlier.address != record.address:
            self.log.warning("An earlier try worked on %s, which is left with its trial and may bill.", earlier.address)
        run, take_over = f"{self.dag_id}/{context['ti'].run_id}", record.take_over or "take_over" in arguments
        record = replace(record, started_at=started_at, run=run, made=False, take_over=take_over)
        record.installation = installation.name_for_new_jobs() if record.release else None
        return record.taken_up(arguments, region, counters)

    def _run_to_result(
        self, context: Context, procedure: Procedure[Any], deadline: float | None, event: WaitEvent | None
    ) -> Json:
        record = procedure.record
        while True:
            if event and event.outcome is WaitOutcome.DEADLINE:
                passed = deadline is not None and time.time() >= deadline and not record.failure
                limit = record.limit or ("execution_timeout" if passed else "wait_timeout")
                procedure.fail(self._timeout_error(record.name, limit))
            elif event and event.error_type:
                raise event.error_type(event.message)
            step = retry_transient(procedure.advance, self._retry_seconds())
            if not isinstance(step, Busy):
                return step
            # The way back must be taken even after execution_timeout.
            deadline = None if record.failure else deadline
            event = self._wait(context, procedure, step, deadline)

    def _timeout_error(self, name: str, limit: str) -> DeploymentError:
        if limit == "execution_timeout":
            return DeploymentError(f"execution_timeout ({self.execution_timeout}) passed before {name} was ready.")
        return DeploymentError(
            f"AWS was still changing {name} after wait_timeout ({duration(self._wait_seconds() or 0)})."
        )

    def _wait(self, context: Context, procedure: Procedure[Any], step: Busy, deadline: float | None) -> WaitEvent:
        record, seconds = procedure.record, self._wait_seconds()
        self.log.info("%s", step.note)
        state: State = "going_back" if record.failure else "deploying" if record.release else "deleting"
        from airflow_agentrft.triggers.deployment import DeploymentTrigger, DeploymentTry, outline

        self._show(context, procedure, state, step.note)
        until = min(filter(None, [deadline, seconds and time.time() + seconds]), default=None)
        # Recorded, since Airflow's own deferral timeout resumes the task without the deadline.
        record.limit = "execution_timeout" if deadline and until == deadline else "wait_timeout"
        procedure.save()
        failure = record.failure and (record.failure[0], without_log(record.failure[1]))
        carry = DeploymentTry(
            deadline,
            task=identify(context["ti"]).to_json(),
            progress=replace(record, requests={}, failure=failure).to_json(),
        )
        trigger = DeploymentTrigger(
            aws=self.hook.settings(),
            job=outline(step),
            poll_interval=self._interval(),
            outage_limit=reporting.outage_limit(),
            deadline=until,
            carry=asdict(carry),
        )
        return self._wait_on(trigger)

    def on_kill(self) -> None:
        # The worker has seconds left, and AWS cannot cancel a change.
        if warning := getattr(self, "_if_killed", None):
            self.log.warning("%s", warning)

    def _show(self, context: Context, procedure: Procedure[Any], state: State, note: str) -> None:
        try:
            context["ti"].xcom_push(STATUS_KEY, status_of(procedure, self.hook.settings(), state, note).to_json())
        except Exception as error:
            self.log.warning("Could not update the deployment's panel: %r", error)

    def _wait_seconds(self) -> float | None:
        return rendered.seconds("wait_timeout", self.wait_timeout)
