"""The arguments that trainers, evaluators and verl have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import XComArg

from airflow_agentrft.jobs.requests.arguments import Arguments, normal_form
from airflow_agentrft.operators.base import JobOperator
from airflow_agentrft.runtime.planned_data import unwritten_data
from airflow_agentrft.runtime.template_fields import counted_values, declared

if TYPE_CHECKING:
    from airflow.sdk import Context

Text = str | XComArg
Dict = dict[str, Any] | Text


class ModelJobOperator(JobOperator):
    """Base of the operators that build their request from arguments. One ``default_args`` serves them all.

    :param role: The ARN of the IAM role that the job runs as.
    :param s3_output_path: The S3 folder to which the job writes. Its bucket must exist.
    :param mlflow_resource_arn: The MLflow app or tracking server that receives the job's metrics. By default, the
        account's MLflow app, if it has one.
    :param mlflow_experiment_name: The MLflow experiment that holds the job's run.
    :param mlflow_run_name: The name of the job's MLflow run.
    :param kms_key_id: The id, alias or ARN of the KMS key that encrypts the output.
    :param networking: Runs the job in your VPC: ``{"security_group_ids": [...], "subnets": [...]}``.
    :param tags: The job's tags, as a dict or as a list of ``{"Key": ..., "Value": ...}``.
    :param request_overrides: Fields of AWS's create request. They are merged in last, dict by dict, also inside
        ``JobConfigDocument``. None in a nested dict removes that key.
    """

    #: The arguments that the request is built from. Each class lists only its own, and a subclass cannot drop one.
    request_fields: ClassVar[Sequence[str]] = (
        "model",
        "role",
        "s3_output_path",
        "mlflow_resource_arn",
        "mlflow_experiment_name",
        "mlflow_run_name",
        "kms_key_id",
        "networking",
        "tags",
        "request_overrides",
    )
    #: The request fields whose change between tries does not call for another job.
    incidental_fields: ClassVar[Sequence[str]] = ("tags",)
    template_fields: Sequence[str] = (*request_fields, *JobOperator.template_fields)

    def __init__(
        self,
        *,
        model: Text,
        role: Text,
        s3_output_path: Text,
        mlflow_resource_arn: Text | None = None,
        mlflow_experiment_name: Text | None = None,
        mlflow_run_name: Text | None = None,
        kms_key_id: Text | None = None,
        networking: Dict | None = None,
        tags: Dict | list[dict[str, str]] | None = None,
        request_overrides: Dict | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.role = role
        self.s3_output_path = s3_output_path
        self.mlflow_resource_arn = mlflow_resource_arn
        self.mlflow_experiment_name = mlflow_experiment_name
        self.mlflow_run_name = mlflow_run_name
        self.kms_key_id = kms_key_id
        self.networking = networking
        self.tags = tags
        self.request_overrides = request_overrides

    def arguments(self, context: Context) -> Any:
        names = dict.fromkeys((*self._request_fields(), *self.template_fields))
        return self._describe(counted_values(self, self._defining(names), omit_defaults_of=names))

    def _old_arguments(self, context: Context) -> Any:
        names = self._defining(self.template_fields)
        return self._describe(counted_values(self, names, omit_defaults_of=self._request_fields()))

    def _describe(self, values: dict[str, Any]) -> Any:
        """The arguments that define the job, as JSON that is equal whenever they mean the same."""
        return normal_form(values)

    def _defining(self, names: Iterable[str]) -> list[str]:
        left_out = {*JobOperator.template_fields, *declared(type(self), "incidental_fields")}
        return [name for name in names if name not in left_out]

    def _request_fields(self) -> tuple[str, ...]:
        return declared(type(self), "request_fields")

    def _rendered(self) -> Arguments:
        names = (*self._request_fields(), *JobOperator.template_fields, *self.template_fields)
        arguments = Arguments({name: getattr(self, name) for name in names}, self.hook.aws.region)
        if arguments.flag("plan_only") and self.upstream_task_ids:
            self._take_planned_data(arguments)
        return arguments

    def _take_planned_data(self, arguments: Arguments) -> None:
        """Data that a task upstream has only planned cannot be read, so its size comes from that task."""
        unwritten = unwritten_data(self._run_context)
        data = str(arguments.given.get("training_dataset") or arguments.given.get("dataset"))
        if data in unwritten:
            self.log.info("%s is only planned, so it is not checked against this job.", data)
            arguments.given = {**arguments.given, "check_dataset": False}
            arguments.workload = unwritten[data]
        elif str(arguments.given.get("validation_dataset")) in unwritten:
            arguments.given = {**arguments.given, "check_dataset": False}
