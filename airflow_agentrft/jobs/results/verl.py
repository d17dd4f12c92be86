"""The work around a verl job. For a serverless job SageMaker opens the MLflow run and registers the model itself."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.aws.s3 import encrypted_with, split_s3_uri
from airflow_agentrft.errors import AgentRFTError, JobFailedError, JobStoppedError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.verl.launch import INCOMPLETE
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient

log = logging.getLogger(__name__)


def upload(aws: AwsClients, files: Mapping[str, bytes], kms_key_id: str | None) -> None:
    encryption = encrypted_with(kms_key_id)
    for uri, content in files.items():
        bucket, key = split_s3_uri(uri)
        aws.client("s3").put_object(Bucket=bucket, Key=key, Body=content, **encryption)


def open_run(aws: AwsClients, resource_arn: str, experiment: str, name: str) -> dict[str, str]:
    """Create an MLflow run. The job's environment then names it, which is how the trigger and the panel find it."""
    mlflow = MlflowClient.of(aws, resource_arn)
    try:
        experiment_id = mlflow.call("experiments/create", {"name": experiment})["experiment_id"]
    except MetricsUnavailableError:
        # MLflow refuses to create an experiment that exists. If the cause was an outage, this lookup raises it again.
        found = mlflow.call("experiments/get-by-name", experiment_name=experiment)
        experiment_id = found["experiment"]["experiment_id"]
    run = {"experiment_id": experiment_id, "run_name": name, "start_time": int(time.time() * 1000)}
    run_id = mlflow.call("runs/create", run)["run"]["info"]["run_id"]
    return {"MLFLOW_EXPERIMENT_ID": str(experiment_id), "MLFLOW_RUN_ID": str(run_id)}


def merged_model(aws: AwsClients, job: Job) -> str:
    """The artifact's URI, once it is seen to hold a whole model. SageMaker names one even if nothing was saved."""
    from airflow_agentrft.datasets import storage

    folder = f"{(job.artifact_uri or '').rstrip('/')}/"
    try:
        names = [file.uri.removeprefix(folder) for file in storage.list_files(folder, aws.client("s3"))]
    except storage.AccessError:
        if job.status != "Completed":
            raise
        log.warning("Airflow's role may not list %s, so the model's files were not checked.", folder)
        return str(job.artifact_uri)
    if names and INCOMPLETE not in names:
        return str(job.artifact_uri)
    checkpoints = f"Its checkpoints, if it saved any, are under {job.output_path}/verl/."
    if job.status == "Stopped":
        raise JobStoppedError(f"Job {job.name} was stopped before it had merged a model. {checkpoints}")
    raise JobFailedError(f"Job {job.name} completed, but {folder} holds no whole model. {checkpoints}")


def register(aws: AwsClients, job: Job, group: str) -> str:
    """Register the job's model. The client token comes from the job, so a repeat returns the same package."""
    try:
        reply = aws.client("sagemaker").create_model_package(
            ModelPackageGroupName=group,
            ModelPackageDescription=f"Trained with verl by job {job.name}",
            # An InferenceSpecification needs a serving image, which is unknown here, so only the files are named.
            SourceUri=job.artifact_uri,
            ModelApprovalStatus="PendingManualApproval",
            ClientToken=rendered.digest([job.arn, group])[:32],
        )
    except Exception as error:
        raise AgentRFTError(
            f"The model is at {job.artifact_uri}, but registering it in {group} failed: {error_message(error)} "
            "A retry or a clear of this task registers it without training again."
        ) from error
    return str(reply["ModelPackageArn"])
