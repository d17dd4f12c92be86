"""What every operator that puts a package into service checks, tests and records."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from airflow_agentrft import rendered
from airflow_agentrft.aws.arns import check_arn
from airflow_agentrft.aws.errors import error_message, is_absent
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.step_args import read_tags
from airflow_agentrft.operators.deployment import DeploymentOperator
from airflow_agentrft.registry import deployments
from airflow_agentrft.registry.packages import APPROVED, PENDING, REJECTED, describe_package, group_of, model_in_use
from airflow_agentrft.registry.verdict import LOOKUP_KEY, Lookup
from airflow_agentrft.runtime import comparison, reporting
from airflow_agentrft.runtime.compat.task_sdk import redact
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.upstream import RunReader
from airflow_agentrft.runtime.upstream_verdicts import hold_back_if_rejected
from airflow_agentrft.serving.ledger import check_group
from airflow_agentrft.serving.packages import package_or_base
from airflow_agentrft.serving.procedure import DeploymentRecord, Procedure
from airflow_agentrft.serving.smoke_test import Check, prompts_check, run_smoke_test

if TYPE_CHECKING:
    from airflow.sdk import Context

#: A resource holds 50 tags, and the record of what has passed needs the rest.
MAX_TAGS = 20


class DeployOperator(DeploymentOperator):
    """Base of the operators that put a package into service.

    :param model: The package's ARN, usually the output of `LatestModelOperator`.
    :param role: The IAM role with which AWS reads the weights.
    :param smoke_test: A list of prompts, each of which must get an answer. Or a function that receives
        ``chat(messages, **options)``, and rejects the model by returning False or failing an ``assert``.
    :param take_over: Allow the package to replace a model of another package group, or to go live although it is
        rejected. A base model needs this too, unless the package that it replaces is rejected.
    :param plan_only: Change nothing, and skip. The XCom ``plan`` holds the requests, and says what the test needs.
    """

    template_fields: Sequence[str] = (
        *DeploymentOperator.template_fields,
        "model",
        "role",
        "smoke_test",
        "take_over",
        "plan_only",
    )
    _deployed_arn: str | None = None

    def __init__(
        self,
        *,
        model: Any,
        role: Any,
        smoke_test: Any = None,
        take_over: bool | str = False,
        plan_only: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.role = role
        # Airflow would call a function that it finds in a template field.
        self.smoke_test = None if callable(smoke_test) else smoke_test
        self._smoke_function: Check | None = smoke_test if callable(smoke_test) else None
        self.take_over = take_over
        self.plan_only = plan_only

    def _checked_arguments(self, optional: dict[str, Callable[[], Any]], **required: Callable[[], Any]) -> Json:
        """Runs each argument's check, and reports all mistakes together.

        An optional one is left out at its default, so that a retry still finds the record that release 0.2 stored.
        """
        region, problems, arguments = self.hook.aws.region, rendered.Problems(), {}
        role = rendered.text("role", self.role) or ""
        optional = optional | {"take_over": lambda: rendered.flag("take_over", self.take_over)}
        checks = {
            "model": lambda: package_or_base(self.model, region),
            "role": lambda: check_arn("role", role, region, "role") and role,
            **required,
            **optional,
        }
        for name, check in checks.items():
            with problems.collect():
                arguments[name] = check()
        with problems.collect():
            prompts_check(self.smoke_test)
        problems.raise_any()
        return {name: value for name, value in arguments.items() if value or name not in optional}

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

    def _check_still_in_use(self, context: Context, arguments: Json) -> None:
        """Without this, a task that starts late or is cleared in an old run would deploy an outdated model."""
        for task_id, found in self._lookups(context):
            if found.package != arguments["model"]:
                continue
            in_use = model_in_use(self.hook.client("sagemaker"), str(found.group), retrying=found.package)
            if in_use != found.package:
                raise InvalidInputError(
                    f"{task_id} found {found.package}, but {in_use or 'nothing'} is in use now. "
                    f"Clear {task_id} and what is downstream of it."
                )

    def _lookups(self, context: Context) -> Iterator[tuple[str, Lookup]]:
        """The tasks that looked `model` up, and what each found."""
        for lookup in comparison.producers(self, "model", TaskKind.LOOKUP):
            instance = RunReader(context).sole(lookup)
            if stored := instance and instance.pull(LOOKUP_KEY):
                yield lookup.task_id, Lookup.from_json(stored)

    def _check_plan(self, context: Context, arguments: Json, record: DeploymentRecord) -> None:
        package, served = arguments["model"], record.served_before
        if not group_of(package):
            record.group = next((found.group for _, found in self._lookups(context)), None)
        record.approval = self._approval(package)
        if "take_over" in arguments or not served:
            return
        if record.group:
            check_group(record.address, served, record.group)
        if record.approval == REJECTED:
            hold_back_if_rejected(context, package)
            raise InvalidInputError(
                f"{package} is rejected, and {record.address} {'still serves it' if served == package else 'is live'}. "
                "Take model from a LatestModelOperator, or approve the package. To look at a rejected package, deploy "
                "it to a new name, or set take_over=True."
            )

    def _before_start(self, context: Context, procedure: Procedure[Any]) -> None:
        record = procedure.record
        assert record.release
        hold_back_if_rejected(context, record.release.package)
        record.approval = record.approval or self._approval(record.release.package)
        if not rendered.flag("plan_only", self.plan_only):
            return
        from airflow_agentrft.runtime.needs.plan import check_plan

        retry_transient(procedure.look, self._retry_seconds())  # Refuses a name that is not ours, as a real run would.
        plan = self._shown_plan(record)
        context["ti"].xcom_push("plan", plan)
        self.log.info("The requests would be:\n%s", json.dumps(plan, indent=2))
        check_plan(context)
        self._show(context, procedure, "planned", "plan_only is set, so nothing was changed.")
        raise AirflowSkipException("plan_only is set, so nothing was changed.")

    def _shown_plan(self, record: DeploymentRecord) -> Json:
        return dict(record.requests)

    def _approval(self, package: str) -> str | None:
        if not group_of(package):
            return None
        describe = partial(describe_package, self.hook.client("sagemaker"), package)
        try:
            return str(retry_transient(describe, self._retry_seconds()).get("ModelApprovalStatus"))
        except Exception as error:
            if is_absent(error):
                return "Deleted"
            raise

    def _check_not_rejected(self, record: DeploymentRecord) -> None:
        """Only a rejection during the task counts. One from before it began was checked by `_check_plan`."""
        assert record.release
        package = record.release.package
        if (now := self._approval(package)) in {REJECTED, "Deleted"} and now != record.approval:
            raise DeploymentFailedError(f"{package} was {now.lower()} while this task deployed it.")
        if (record.approval, now) == (APPROVED, PENDING):
            raise DeploymentFailedError(f"The approval of {package} was withdrawn while this task deployed it.")

    def _record_on_package(self, procedure: Procedure[Any]) -> None:
        """Callers are not affected if this fails, so it does not change the task's outcome."""
        record, sagemaker = procedure.record, self.hook.client("sagemaker")
        if not record.release or not group_of(package := record.release.package):
            return
        where = deployments.place(record.kind, "/".join(filter(None, [record.name, record.adapter])))
        write = (
            partial(deployments.record_failure, serving=procedure.serving)
            if record.failure
            else deployments.record_pass
        )
        try:
            retry_transient(lambda: write(sagemaker, package, where), self._retry_seconds())
        except Exception as error:
            self.log.warning(
                "Could not record the result on %s, so rollbacks and baselines will not know of it. Allow "
                "sagemaker:UpdateModelPackage, and clear this task. %s",
                package,
                error_message(error),
            )

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> Json:
        note = f"{procedure.record.address} serves {result['model_package_arn']}."
        self.log.info("%s", note)
        self._show(context, procedure, "serving", note)
        for key, value in result.items():
            context["ti"].xcom_push(key, value)
        reporting.tell_outlets(context, self, result)
        self._deployed_arn = procedure.arn
        return result

    def _lineage_outputs(self) -> list[Any]:
        return [self._deployed_arn]


def own_tags(value: Any) -> dict[str, str]:
    """The argument `tags`, checked."""
    tags = {tag["Key"]: tag["Value"] for tag in read_tags(value)}
    if len(tags) > MAX_TAGS:
        raise InvalidInputError(
            f"tags has {len(tags)} entries, and a deployment takes at most {MAX_TAGS}. Remove some."
        )
    if reserved := [key for key in tags if key.startswith("agentrft:")]:
        raise InvalidInputError(f"Tag {reserved[0]!r}: the prefix 'agentrft:' is reserved. Choose another key.")
    return tags


def vpc_config(networking: Any, region: str) -> Json | None:
    arguments = Arguments({"networking": networking}, region)
    vpc = arguments.networking()
    arguments.problems.raise_any()
    return vpc
