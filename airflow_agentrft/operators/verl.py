"""Run verl on your own image and instances. `jobs/requests/verl/` turns the arguments into a request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import XComArg

from airflow_agentrft import rendered
from airflow_agentrft.errors import JobFailedError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.arguments import Arguments, normal_form
from airflow_agentrft.jobs.requests.verl.request import verl_job
from airflow_agentrft.jobs.requests.verl.state import STATE_KEY, VerlState
from airflow_agentrft.jobs.results import verl
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError
from airflow_agentrft.jobs.submission.submit import Plan
from airflow_agentrft.operators.model_job import Dict, ModelJobOperator, Text
from airflow_agentrft.runtime import reporting
from airflow_agentrft.runtime.template_fields import HiddenValues

if TYPE_CHECKING:
    from airflow.sdk import Context


class VERLOperator(ModelJobOperator):
    """Run verl's PPO trainer as a SageMaker training job, on your own image and instances.

    Returns the S3 folder of the trained model, and pushes :ref:`the XComs of a job task <job-xcoms>`.

    :param model: A Hugging Face id, an S3 folder such as an earlier task's output, or an absolute path in the image.
        With an id, the job needs access to the internet.
    :param training_dataset: The S3 URI of a Parquet or JSON file in verl's format, or of a folder of such files.
    :param training_image: The URI of an image in ECR that has verl.
    :param instance_type: Such as ``"ml.p4d.24xlarge"``.
    :param s3_output_path: The S3 folder for the launch script, the checkpoints and the model.
    :param validation_dataset: The validation rows, in the same form as ``training_dataset``.
    :param instance_count: The number of instances. Several form a Ray cluster.
    :param config: verl's settings, with nested or dotted keys. Put ``+`` before a key that verl lacks. The model's
        path, the data files, ``trainer.nnodes`` and ``trainer.default_local_dir`` come from the other arguments.
    :param verl_config_dir: A copy of the image's ``verl/trainer/config``, against which the task checks ``config``. The
        path is absolute, or relative to the DAG's file. Needs the ``verl`` extra.
    :param channels: More S3 files or folders, by name. Each appears under ``/opt/ml/input/data/<name>/``.
    :param environment: The container's environment variables. Airflow shows only their names. Changing them does not
        replace a running job.
    :param model_package_group: A group in which to register the model, as ``PendingManualApproval``. The package's ARN
        is then the XCom ``output_model_package_arn``.
    :param max_runtime: Seconds or a timedelta after which SageMaker stops the job. By default, one day.
    :param check_dataset: Check every row before paying for a job. The check is skipped if ``data.custom_cls`` is set.
    """

    request_fields: ClassVar[Sequence[str]] = (
        "training_dataset",
        "training_image",
        "instance_type",
        "validation_dataset",
        "instance_count",
        "config",
        "verl_config_dir",
        "channels",
        "environment",
        "model_package_group",
        "max_runtime",
        "check_dataset",
    )
    # Tokens in the environment get rotated.
    incidental_fields: ClassVar[Sequence[str]] = (
        "environment",
        "verl_config_dir",
        "model_package_group",
        "check_dataset",
    )
    template_fields: Sequence[str] = (*request_fields, *ModelJobOperator.template_fields)
    template_fields_renderers = {"config": "json", "request_overrides": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        training_dataset: Text,
        training_image: Text,
        instance_type: Text,
        validation_dataset: Text | None = None,
        instance_count: int | Text = 1,
        config: Dict | None = None,
        verl_config_dir: Text | Path | None = None,
        channels: Dict | None = None,
        environment: Dict | None = None,
        model_package_group: Text | None = None,
        max_runtime: float | timedelta | Text | None = None,
        check_dataset: bool | Text = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.training_dataset = training_dataset
        self.training_image = training_image
        self.instance_type = instance_type
        self.validation_dataset = validation_dataset
        self.instance_count = instance_count
        self.config = config
        self.verl_config_dir = verl_config_dir
        self.channels = channels
        self.environment = None if environment is None else HiddenValues(environment)
        self.model_package_group = model_package_group
        self.max_runtime = max_runtime
        self.check_dataset = check_dataset
        XComArg.apply_upstream_relationship(self, environment)

    def _rendered(self) -> Arguments:
        arguments = super()._rendered()
        if isinstance(self.environment, HiddenValues):
            arguments.given = {**arguments.given, "environment": self.environment.data}
        return arguments

    def _describe(self, values: dict[str, Any]) -> Any:
        # To verl, None and "3" are not the same as absent and 3, so its config is not normalised.
        others = {name: value for name, value in values.items() if name != "config"}
        return ["verl", rendered.literal(self.config), normal_form(others)]

    def build(self, context: Context, earlier: list[Job]) -> Plan:
        # A retry keeps the checkpoints and the MLflow run, and so resumes. A clear or a change starts afresh.
        work, old_work = (
            rendered.digest([arguments, self.hook.aws.region, self._lifecycle.submission.generation])
            for arguments in (self.arguments(context), self._old_arguments(context))
        )

        def workspace_for(data: str) -> str:
            self._state = VerlState.resume(context["task_state_store"].get(STATE_KEY), work, old_work, data)
            return self._state.workspace

        arguments = self._rendered()
        if arguments.text("model_package_group") and not self.wait_for_completion:
            self.log.warning("The task does not wait for the model, so it registers none in model_package_group.")
        self._job = verl_job(self.hook.aws, arguments, workspace_for, Path(self.dag.fileloc).parent)
        return Plan(self._job.step_args)

    def prepare(self, context: Context, plan: Plan) -> Plan:
        verl.upload(self.hook.aws, self._job.uploads, rendered.text("kms_key_id", self.kms_key_id))
        if self._job.mlflow and not self._state.run:
            self._state.run = self._open_run(context, self._job.mlflow)
        context["task_state_store"].set(STATE_KEY, self._state.to_json())
        if not self._state.run:
            return plan
        return Plan(plan.step_args.overridden({"Environment": self._state.run}))

    def result(self, context: Context, job: Job) -> str:
        if not job.artifact_uri:
            raise JobFailedError(f"Job {job.name} ended without a model. Look in {job.output_path}.")
        uri = verl.merged_model(self.hook.aws, job)
        self.log.info("The merged model: %s", uri)
        if group := rendered.text("model_package_group", self.model_package_group):
            package = verl.register(self.hook.aws, job, group)
            reporting.push_model(context, self, replace(job, technique="verl", output_model_package_arn=package))
        return uri

    def _open_run(self, context: Context, mlflow: dict[str, str]) -> dict[str, str]:
        experiment = mlflow.get("MlflowExperimentName", self.dag_id)
        name = mlflow.get("MlflowRunName", f"{self.task_id} {context['run_id']}")
        try:
            return verl.open_run(self.hook.aws, mlflow["MlflowResourceArn"], experiment, name)
        except MetricsUnavailableError as error:
            if self.stop_when is not None and self.stop_when.metrics:
                raise
            self.log.warning("%s The job starts all the same, and Airflow will not see its metrics.", error)
            return {}
