"""SageMaker's training jobs: single-turn training, model evaluation, and jobs on the user's own image."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.base import Quota
from airflow_agentrft.jobs.apis.replies import part, read_count, read_inputs, read_mlflow, read_progress
from airflow_agentrft.jobs.apis.sagemaker import SageMakerJobApi
from airflow_agentrft.jobs.job import EVALUATION, TRAINING_JOB, Job

#: By a request's JobType, or a job's technique. A job with neither runs on the user's own image.
_PURPOSES = {None: "verl", EVALUATION: "evaluation"}


class TrainingJobs(SageMakerJobApi):
    kind = TRAINING_JOB
    noun = rate_group = TRAINING_JOB
    method_noun = "training_job"
    create_operation = "CreateTrainingJob"
    writes_scores_to_s3 = True
    has_runtime_limit = True
    quotas: ClassVar[Mapping[str, Quota]] = {
        "training": Quota("concurrent serverless customization jobs", "L-92BDBBEF"),
        "evaluation": Quota("concurrent serverless evaluation jobs", "L-619D690E"),
    }

    @property
    def log_group(self) -> str:
        return "/aws/sagemaker/TrainingJobs"

    def runtime_limit(self, seconds: int) -> Json:
        return {"StoppingCondition": {"MaxRuntimeInSeconds": seconds}}

    def purpose(self, request: Json) -> str:
        return _PURPOSES.get(part(request, "ServerlessJobConfig").get("JobType"), "training")

    def purpose_of(self, job: Job) -> str:
        return _PURPOSES.get(job.technique, "training")

    def read_details(self, reply: Json) -> Json:
        config = part(reply, "ServerlessJobConfig")
        evaluates = config.get("JobType") == EVALUATION
        mlflow = part(reply, "MlflowConfig") or _own_image_mlflow(reply)
        return {
            "technique": EVALUATION if evaluates else config.get("CustomizationTechnique"),
            "base_model_arn": config.get("BaseModelArn"),
            "source_model_package_arn": part(reply, "ModelPackageConfig").get("SourceModelPackageArn"),
            "output_model_package_arn": reply.get("OutputModelPackageArn") or None,
            "output_path": part(reply, "OutputDataConfig").get("S3OutputPath"),
            "kms_key_id": part(reply, "OutputDataConfig").get("KmsKeyId") or None,
            "artifact_uri": part(reply, "ModelArtifacts").get("S3ModelArtifacts") or None,
            "mlflow": read_mlflow(mlflow, part(reply, "MlflowDetails")),
            "billed_tokens": read_count(reply.get("BillableTokenCount")),
            "billed_seconds": read_count(reply.get("BillableTimeInSeconds")),
            "progress": read_progress(part(reply, "ProgressInfo")),
            "hyperparameters": part(reply, "HyperParameters"),
            "training_config": config,
            "inputs": read_inputs(reply),
            "image": part(reply, "AlgorithmSpecification").get("TrainingImage"),
            "instances": _instances(part(reply, "ResourceConfig")) if not config else {},
            "max_runtime": read_count(part(reply, "StoppingCondition").get("MaxRuntimeInSeconds")),
        }


def _instances(resources: Json) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for group in resources.get("InstanceGroups") or [resources]:
        if name := group.get("SelectedInstanceType") or group.get("InstanceType"):
            counts[name] += read_count(group.get("SelectedInstanceCount") or group.get("InstanceCount")) or 1
    return dict(counts)


def _own_image_mlflow(reply: Json) -> Json:
    """A job on the user's own image finds its MLflow run in its environment."""
    environment = part(reply, "Environment")
    if not environment.get("MLFLOW_TRACKING_URI", "").startswith("arn:"):
        return {}
    return {
        "MlflowResourceArn": environment["MLFLOW_TRACKING_URI"],
        "MlflowRunId": environment.get("MLFLOW_RUN_ID"),
        "MlflowExperimentId": environment.get("MLFLOW_EXPERIMENT_ID"),
    }
