"""SageMaker's Job API, in which a job has a category and one JSON document."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.base import Quota
from airflow_agentrft.jobs.apis.replies import part, read_count, read_inputs, read_mlflow, read_progress
from airflow_agentrft.jobs.apis.sagemaker import SageMakerJobApi
from airflow_agentrft.jobs.job import EVALUATION, Job, JobKind
from airflow_agentrft.rendered import literal, mapping

DOCUMENT = "JobConfigDocument"


class CategoryJobs(SageMakerJobApi):
    """Any category. We do not know its schema, so its document is sent as it was given."""

    noun = rate_group = "Job"
    method_noun = "job"
    create_operation = "CreateJob"
    technique: ClassVar[str | None] = None
    job_purpose: ClassVar[str] = "job"

    def __init__(self, kind: JobKind) -> None:
        self.kind = kind

    @property
    def scope(self) -> Json:
        return {"JobCategory": self.kind}

    @property
    def log_group(self) -> str:
        return f"/aws/sagemaker/Job/{self.kind}"

    def require(self, client: Any) -> None:
        if not hasattr(client, "create_job"):
            import botocore

            raise InvalidInputError(
                f"botocore {botocore.__version__} has no CreateJob, which {self.kind} needs. Install boto3>=1.43.56."
            )

    def purpose(self, request: Json) -> str:
        return self.job_purpose

    def purpose_of(self, job: Job) -> str:
        return self.job_purpose

    def body(self, request: Json) -> Json:
        return dict(json.loads(request[DOCUMENT]))

    def normalized(self, request: Json) -> Json:
        given = request.get(DOCUMENT)
        document = literal(given) if mapping(DOCUMENT, given) else {}
        return request | self.scope | {DOCUMENT: json.dumps(document)}

    def read_details(self, reply: Json) -> Json:
        document = json.loads(reply.get(DOCUMENT) or "{}")
        config = part(document, "TrainingConfig") or part(document, "EvaluationConfig")
        output, result = part(document, "OutputDataConfig"), part(document, "ServiceOutput")
        tokens = {
            name.removesuffix("TokenCount").lower(): count
            for name, value in part(result, "BillableTokenUsage").items()
            if (count := read_count(value)) is not None
        }
        mlflow = part(config, "MlflowConfig") or part(output, "MlflowConfig")
        packages = part(document, "ModelPackageConfig")
        return {
            "technique": self.technique,
            "base_model_arn": config.get("BaseModelArn"),
            "source_model_package_arn": packages.get("InputModelPackageArn"),
            "resumed": self.resumes_from_checkpoints and _starts_from_a_checkpoint(packages),
            "output_model_package_arn": result.get("OutputModelPackageArn") or None,
            # Guess: AWS documents this name, but neither its place nor its shape.
            "resumable_checkpoint_arn": _package_in(result.get("ResumableCheckpoint")),
            "output_path": output.get("S3OutputPath"),
            "kms_key_id": output.get("KmsKeyArn"),
            "mlflow": read_mlflow(mlflow, part(result, "MlflowDetails")),
            "billed_tokens": sum(tokens.values()) if tokens else None,
            "billed_token_counts": tokens,
            "progress": read_progress(part(result, "ProgressInfo")),
            "hyperparameters": part(config, "HyperParameters"),
            "training_config": config,
            "inputs": read_inputs(document),
            "agent_config": part(document, "AgentConfig"),
        }


class _AgentJobs(CategoryJobs):
    """The two categories whose documents we know, and may therefore tidy and add to."""

    def normalized(self, request: Json) -> Json:
        return request | {DOCUMENT: json.dumps(mapping(DOCUMENT, request.get(DOCUMENT)))}

    def named(self, request: Json, name: str, checkpoint: str | None = None) -> Json:
        document = self.body(request)
        # Unlike training jobs, these write straight into the path, so jobs that share one would mix their outputs.
        if path := document.get("OutputDataConfig", {}).get("S3OutputPath"):
            document["OutputDataConfig"]["S3OutputPath"] = f"{path.rstrip('/')}/{name}/"
        if checkpoint:
            document.setdefault("ModelPackageConfig", {})["InputModelPackageArn"] = checkpoint
        return super().named(request, name) | {DOCUMENT: json.dumps(document)}


class AgentTrainingJobs(_AgentJobs):
    technique = "AgentRFT"
    job_purpose = "agent"
    resumes_from_checkpoints = True
    stop_keeps_model = True
    logs_step_tokens = True
    quotas: ClassVar[Mapping[str, Quota]] = {job_purpose: Quota("concurrent AgentRFT jobs", "L-A9CEE0B1")}

    def __init__(self) -> None:
        super().__init__("AgentRFT")


class AgentEvaluationJobs(_AgentJobs):
    technique = EVALUATION
    job_purpose = "evaluation"
    quotas: ClassVar[Mapping[str, Quota]] = {job_purpose: Quota("concurrent AgentRFTEvaluation jobs", "L-2633C043")}

    def __init__(self) -> None:
        super().__init__("AgentRFTEvaluation")


def _starts_from_a_checkpoint(packages: Json) -> bool:
    """A package's ARN has its group's name in lower case."""
    source = parse_arn(packages.get("InputModelPackageArn"), "package")
    checkpoints = parse_arn(packages.get("IntermediateCheckpointModelPackageGroupArn"), "group")
    return bool(source and checkpoints and source.path[1].lower() == checkpoints.path[1].lower())


def _package_in(value: Any) -> str | None:
    if isinstance(value, dict):
        return next(filter(None, map(_package_in, value.values())), None)
    return value if isinstance(value, str) and ":model-package/" in value else None
