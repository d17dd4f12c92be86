"""Which fields real DescribeTrainingJob replies have, for eight serverless jobs.

The facts come from replies printed in the example notebooks of the SageMaker Python SDK
(`v3-examples/model-customization-examples`). Field names, statuses and which fields are absent or empty are real.
Every other value is made up.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

ARN = "arn:aws:sagemaker:us-west-2:123456789012"
PHASES = ["Starting", "Pending", "Downloading", "Training", "Uploading"]

MLFLOW = {"MlflowConfig", "MlflowDetails"}
STARTED = {"TrainingStartTime", "TrainingTimeInSeconds"}
ENDED = STARTED | {"TrainingEndTime", "BillableTimeInSeconds", "OutputModelPackageArn"}
COMPLETED = ENDED | MLFLOW | {"ModelArtifacts"}
COUNTED = {"ProgressInfo", "BillableTokenCount"}


class Seen(NamedTuple):
    technique: str
    secondary_status: str
    optional_fields: set[str]
    #: The optional fields that were `{}`.
    empty: tuple[str, ...] = ()


SEEN = {
    "sft-completed": Seen("SFT", "Completed", COMPLETED),
    "sft-chained": Seen("SFT", "Completed", COMPLETED),
    "dpo-completed": Seen("DPO", "Completed", COMPLETED | COUNTED),
    "rlaif-completed": Seen("RLAIF", "Completed", COMPLETED),
    "rlvr-completed": Seen("RLVR", "Completed", COMPLETED | COUNTED),
    "dpo-in-progress": Seen("DPO", "Training", STARTED | MLFLOW | {"ProgressInfo"}),
    "rlvr-early": Seen("RLVR", "Pending", MLFLOW, empty=("MlflowDetails",)),
    "nova-sft-failed": Seen("SFT", "Failed", ENDED | {"FailureReason", "ProgressInfo"}, empty=("ProgressInfo",)),
}


def at(minute):
    return datetime(2026, 1, 5, tzinfo=UTC) + timedelta(minutes=minute)


def reply_like(name):
    """A reply with exactly the fields of the real one."""
    seen = SEEN[name]
    ended = seen.secondary_status not in PHASES
    phases = [*PHASES, seen.secondary_status] if ended else PHASES[: PHASES.index(seen.secondary_status) + 1]
    transitions = [
        {"Status": phase, "StartTime": at(n), "EndTime": at(min(n + 1, 5)), "StatusMessage": f"In {phase}"}
        for n, phase in enumerate(phases)
    ]
    if not ended:
        del transitions[-1]["EndTime"]
    source = {"SourceModelPackageArn": f"{ARN}:model-package/models/1"} if name == "sft-chained" else {}
    data = {"S3DataType": "S3Prefix", "S3Uri": "s3://acme/train/", "S3DataDistributionType": "FullyReplicated"}
    always = {
        "TrainingJobName": name,
        "TrainingJobArn": f"{ARN}:training-job/{name}",
        "TrainingJobStatus": seen.secondary_status if ended else "InProgress",
        "SecondaryStatus": seen.secondary_status,
        "SecondaryStatusTransitions": transitions,
        "CreationTime": at(0),
        "LastModifiedTime": transitions[-1]["StartTime"],
        "RoleArn": "arn:aws:iam::123456789012:role/job",
        "HyperParameters": {"max_epochs": "2"},
        "InputDataConfig": [{"ChannelName": "train", "DataSource": {"S3DataSource": data}}],
        "OutputDataConfig": {"KmsKeyId": "", "S3OutputPath": "s3://acme/out/", "CompressionType": "NONE"},
        "StoppingCondition": {"MaxRuntimeInSeconds": 3600},
        "EnableNetworkIsolation": False,
        "EnableInterContainerTrafficEncryption": False,
        "EnableManagedSpotTraining": False,
        "ModelPackageConfig": {"ModelPackageGroupArn": f"{ARN}:model-package-group/models", **source},
        "ServerlessJobConfig": {
            "BaseModelArn": "arn:aws:sagemaker:us-west-2:aws:hub-content/SageMakerPublicHub/Model/base/1.0.0",
            "AcceptEula": True,
            "JobType": "FineTuning",
            "CustomizationTechnique": seen.technique,
            "Peft": "LORA",
        },
    }
    optional = {
        "MlflowConfig": {"MlflowResourceArn": f"{ARN}:mlflow-app/app-1"},
        "MlflowDetails": {"MlflowExperimentId": "3", "MlflowRunId": "f" * 32},
        "TrainingStartTime": at(2),
        "TrainingEndTime": at(5),
        "TrainingTimeInSeconds": 180,
        "BillableTimeInSeconds": 0,
        "BillableTokenCount": 5000,
        "ProgressInfo": {"TotalStepCountPerEpoch": 10, "CurrentStep": 10, "CurrentEpoch": 2, "MaxEpoch": 2},
        "ModelArtifacts": {"S3ModelArtifacts": f"s3://acme/out/{name}/output/model"},
        "OutputModelPackageArn": f"{ARN}:model-package/models/2",
        "FailureReason": "ClientError: too few rows",
    }
    return always | {field: {} if field in seen.empty else optional[field] for field in sorted(seen.optional_fields)}
