"""Airflow's side of a deployment. `serving/procedure.py` decides each step; this defers, logs and pushes XComs."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout

from airflow_agentrft import rendered
from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentError, InvalidInputError
from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.jobs.progress_log import duration
from airflow_agentrft.jobs.submission.events import TryState, WaitEvent, WaitOutcome
from airflow_agentrft.links.deployment import DEPLOYMENT_LINKS
from airflow_agentrft.operators.deferring import DeferringOperator
from airflow_agentrft.registry.packages import model_in_use
from airflow_agentrft.registry.verdict import LOOKUP_KEY, Lookup
from airflow_agentrft.runtime import comparison, reporting
from airflow_agentrft.runtime.compat.task_sdk import identify, redact
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.upstream import RunReader
from airflow_agentrft.runtime.upstream_verdicts import hold_back_if_rejected
from airflow_agentrft.serving.calls import Json
from airflow_agentrft.serving.packages import package_arn
from airflow_agentrft.serving.procedure import STATE_KEY, Busy, DeploymentRecord, Procedure
from airflow_agentrft.serving.smoke_test import Check, prompts_check, run_smoke_test
from airflow_agentrft.serving.status import STATUS_KEY, State, failed_state, status_of
from airflow_agentrft.triggers.deployment import DeploymentTrigger, DeploymentTry, outline

if TYPE_CHECKING:
    from airflow.sdk import Context


class DeploymentOperator(DeferringOperator):
    """Base of the operators that change what is served.

    :param wait_timeout: How long any one change may take. After that the task goes back, and fails.
    """

    template_fields: Sequence[str] = (*DeferringOperator.template_fields, "wait_timeout")
    ui_color = "#dff5e1"
    operator_extra_links = DEPLOYMENT_LINKS

    def __init__(self, *, wait_timeout: float | timedelta | str | None = timedelta(hours=2), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wait_timeout = wait_timeout

    # What subclasses provide.

    def _arguments(self) -> Json:
        """What the user asked for, checked. If it differs between tries, the deployment is planned anew."""
        raise NotImplementedError

    def _before_plan(self, context: Context, arguments: Json) -> None:
        """Not called when a retry goes on with an earlier try's plan."""

    def _plan(self, arguments: Json) -> DeploymentRecord:
        """Look up and check everything. Changes nothing."""
        raise NotImplementedError

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        raise NotImplementedError

    def _before_start(self, context: Context, procedure: Procedure[Any]) -> None:
        """The last chance to refuse."""

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> Any:
        raise NotImplementedError

    # One try, from top to bottom.

    def _run(self, context: Context, state: TryState, event: WaitEvent | None) -> Any:
        store = context["task_state_store"]
        record = (
            DeploymentRecord.from_json(store.get(STATE_KEY)) if event else self._begin(context, store.get(STATE_KEY))
        )
        procedure = self._procedure(record, lambda changed: store.set(STATE_KEY, changed.to_json()))
        if event is None:
            self._before_start(context, procedure)
            procedure.save()
        self._if_killed = procedure.unfinished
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
            raise
        return self._deliver(context, procedure, result)

    def _begin(self, context: Context, stored: Any) -> DeploymentRecord:
        """A retry goes on with the stored record. After a clear or an edit, the deployment is planned anew."""
        self._interval()
        self._wait_seconds()
        arguments, region, counters = self._arguments(), self.hook.settings()["region_name"], self._counters(context)
        earlier = DeploymentRecord.from_json(stored) if stored else None
        if earlier and earlier.is_for(arguments, region, counters):
            return earlier.taken_up(arguments, region, counters)
        retry_transient(lambda: self._before_plan(context, arguments), self._retry_seconds())
        record = retry_transient(lambda: self._plan(arguments), self._retry_seconds())
        if earlier and earlier.name != record.name:
            self.log.warning("An earlier try worked on %s, which is left as it is and may bill.", earlier.name)
        record = replace(record, started_at=time.time(), run=f"{self.dag_id}/{context['ti'].run_id}")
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


class DeployOperator(DeploymentOperator):
    """Base of the operators that put a package into service.

    :param model: The package's ARN.
    :param role: The IAM role with which AWS reads the weights.
    :param smoke_test: Prompts, each of which must get an answer. Or a function that is given `chat`, which takes text
        or messages and returns text, and that raises or returns False to refuse.
    :param plan_only: Push the requests as the XCom ``plan``, change nothing, and skip.
    """

    template_fields: Sequence[str] = (*DeploymentOperator.template_fields, "model", "role", "smoke_test", "plan_only")
    _deployed_arn: str | None = None

    def __init__(
        self, *, model: Any, role: Any, smoke_test: Any = None, plan_only: bool | str = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.role = role
        # Airflow would call a function that it finds in a template field.
        self.smoke_test = None if callable(smoke_test) else smoke_test
        self._smoke_function: Check | None = smoke_test if callable(smoke_test) else None
        self.plan_only = plan_only

    def _checked(self, **own: Callable[[], Any]) -> Json:
        """Runs each argument's check, and reports all mistakes together."""
        region, problems, arguments = self.hook.aws.region, rendered.Problems(), {}
        role = rendered.text("role", self.role) or ""
        checks = {
            "model": lambda: package_arn(self.model, region),
            "role": lambda: check_arn("role", role, region, "role") and role,
            **own,
        }
        for name, check in checks.items():
            with problems.collect():
                arguments[name] = check()
        with problems.collect():
            prompts_check(self.smoke_test)
        problems.raise_any()
        return arguments

    def _smoke_test(self) -> Callable[[Json], None] | None:
        check = self._smoke_function or prompts_check(self.smoke_test)
        return partial(self._run_smoke_test, check) if check else None

    def _run_smoke_test(self, check: Check, deployment: Json) -> None:
        try:
            run_smoke_test(self.hook.aws, check, deployment)
        except DeploymentError as error:
            # The text quotes the user's function, and is stored. Airflow masks secrets only in logs.
            error.args = (redact(str(error)),)
            raise

    def _before_plan(self, context: Context, arguments: Json) -> None:
        """A task that starts late, or is cleared in an old run, would serve what was in use at its run's lookup."""
        for lookup in comparison.producers(self, "model", TaskKind.LOOKUP):
            instance = RunReader(context).sole(lookup)
            stored = instance and instance.pull(LOOKUP_KEY)
            if not stored or (found := Lookup.from_json(stored)).package != arguments["model"]:
                continue
            if (in_use := model_in_use(self.hook.client("sagemaker"), str(found.group))) != found.package:
                raise InvalidInputError(
                    f"{lookup.task_id} found {found.package}, but {in_use or 'nothing'} is in use now. "
                    f"Clear {lookup.task_id} and what is downstream of it."
                )

    def _before_start(self, context: Context, procedure: Procedure[Any]) -> None:
        record = procedure.record
        assert record.release
        hold_back_if_rejected(context, record.release.package)
        if not rendered.flag("plan_only", self.plan_only):
            return
        retry_transient(procedure.look, self._retry_seconds())  # Refuses a name that is not ours, as a real run would.
        plan = record.requests | ({"components": record.release.components} if record.release.components else {})
        context["ti"].xcom_push("plan", plan)
        self.log.info("The requests would be:\n%s", json.dumps(plan, indent=2))
        self._show(context, procedure, "planned", "plan_only is set, so nothing was changed.")
        raise AirflowSkipException("plan_only is set, so nothing was changed.")

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> Json:
        note = f"{procedure.record.name} serves {result['model_package_arn']}."
        self.log.info("%s", note)
        self._show(context, procedure, "serving", note)
        for key, value in result.items():
            context["ti"].xcom_push(key, value)
        reporting.tell_outlets(context, self, result)
        self._deployed_arn = procedure.arn
        return result

    def _lineage_outputs(self) -> list[Any]:
        return [self._deployed_arn]
