"""One immutable snapshot of a job, whichever SageMaker API it came from."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import service_model
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.techniques import TECHNIQUES

#: Names the AWS API that a job belongs to. For SageMaker's Job API it is the category.
JobKind = str
TRAINING_JOB = "TrainingJob"
#: The kinds that our operators make.
KINDS: tuple[JobKind, ...] = (TRAINING_JOB, "AgentRFT", "AgentRFTEvaluation")

#: The `technique` of a job that scores a model, and SageMaker's word for such a job or recipe.
EVALUATION = "Evaluation"
#: The hyperparameter `task` of a judge's first job, which only answers. It takes no settings from the user.
ANSWERS_ONLY = "inference_only"
DAY = 24 * 3600
#: The seconds after which SageMaker stops a training job, unless the request says otherwise.
DEFAULT_RUNTIME = DAY
#: The statuses of a job that has stopped running.
ENDED_STATUSES = frozenset({"Completed", "Failed", "Stopped", "Deleting", "DeleteFailed"})

_JOB_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")


def all_kinds() -> tuple[JobKind, ...]:
    """Ours, and every other category of the Job API that the installed botocore knows."""
    model = service_model("sagemaker")
    categories = model.shape_for("JobCategory").enum if "CreateJob" in model.operation_names else ()
    return tuple(dict.fromkeys((*KINDS, *categories)))


def parse_kind(kind: str) -> JobKind:
    """Accepts a kind or a technique, in any case."""
    word = kind.strip().lower()
    techniques = {technique.name: technique.job_kind for technique in TECHNIQUES}
    ours = {"training": TRAINING_JOB, **techniques, **{each: each for each in KINDS}}
    # Ours come first, since botocore's model takes a while to load.
    found = next((each for name, each in ours.items() if name.lower() == word), None)
    found = found or next((each for each in all_kinds() if each.lower() == word), None)
    if found is None:
        choices = ", ".join(dict.fromkeys((*all_kinds(), *techniques)))
        raise InvalidInputError(
            f"{kind!r} is not a kind of job. Use one of {choices}, or upgrade botocore if the category is new."
        )
    return found


def split_job_arn(text: object) -> tuple[str, JobKind] | None:
    """The name and kind in a job's ARN. None for anything else."""
    if (arn := parse_arn(text, "job")) is None:
        return None
    return arn.path[-1], arn.path[1] if arn.path[0] == "job" else TRAINING_JOB


def parse_reference(job: str, kind: str | None, region: str) -> tuple[str, JobKind | None]:
    """The name and, if it can be told, the kind of a job given by name or ARN."""
    job = job.strip()
    if (arn := parse_arn(job)) and (named := split_job_arn(job)):
        if arn.region != region:
            raise InvalidInputError(f"{job} is in {arn.region}, but the region in use is {region}. Set the region.")
        return named[0], parse_kind(named[1])
    if not _JOB_NAME.fullmatch(job):
        hint = " That is a model: pass the task's `job_arn` XCom instead." if ":model-package/" in job else ""
        raise InvalidInputError(f"{job!r} is neither the name nor the ARN of a SageMaker job.{hint}")
    return job, parse_kind(kind) if kind else None


@dataclass(frozen=True, slots=True)
class Transition:
    status: str
    started_at: datetime | None = None
    ended_at: datetime | None = None
    message: str | None = None


@dataclass(frozen=True, slots=True)
class TrainingProgress:
    """Steps count from the start of the job, also when SageMaker counts them within an epoch."""

    step: int
    total_steps: int | None = None
    epoch: int | None = None
    total_epochs: int | None = None

    @property
    def fraction(self) -> float | None:
        return min(1.0, self.step / self.total_steps) if self.total_steps else None


@dataclass(frozen=True, slots=True)
class MlflowRun:
    resource_arn: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    experiment_name: str | None = None
    run_name: str | None = None


@dataclass(frozen=True, slots=True)
class Job:
    """An immutable snapshot of a job. Any field but the first four may be empty.

    :ivar name: The job's name.
    :ivar kind: The AWS API that it belongs to, such as ``"TrainingJob"`` or ``"AgentRFT"``.
    :ivar arn: Its ARN.
    :ivar status: Only ``"Completed"`` means success. A failed job can have a package too.
    :ivar secondary_status: SageMaker's finer status. ``transitions`` lists the earlier ones.
    :ivar failure_reason: SageMaker's reason, if the job failed.
    :ivar created_at: A time in UTC, like ``modified_at`` and ``ended_at``.
    :ivar progress: Has ``step``, ``total_steps``, ``epoch``, ``total_epochs`` and ``fraction``.
    :ivar technique: Such as ``"SFT"`` or ``"Evaluation"``. None for a job on your own image.
    :ivar base_model_arn: The base model. If the job started from a package, that is ``source_model_package_arn``.
    :ivar hyperparameters: Its settings. An agent job also has ``training_config`` and ``agent_config``.
    :ivar output_model_package_arn: The package that it made.
    :ivar resumable_checkpoint_arn: The checkpoint from which another AgentRFT job can continue.
    :ivar output_path: The S3 folder that it writes to. The model's files are at ``artifact_uri``.
    :ivar mlflow: Its MLflow run, with ``resource_arn``, ``experiment_id`` and ``run_id``.
    :ivar billed_tokens: The tokens that AWS bills. ``billed_token_counts`` splits an agent job's tokens by type.
    :ivar billed_seconds: The time that AWS bills.
    """

    name: str
    kind: JobKind
    arn: str
    status: str
    secondary_status: str | None = None
    transitions: tuple[Transition, ...] = ()
    failure_reason: str | None = None
    created_at: datetime | None = None
    modified_at: datetime | None = None
    ended_at: datetime | None = None
    #: SFT, DPO, RLAIF, RLVR, AgentRFT or Evaluation; None for a job on the user's own image, or of another category.
    technique: str | None = None
    base_model_arn: str | None = None
    source_model_package_arn: str | None = None
    output_model_package_arn: str | None = None
    resumable_checkpoint_arn: str | None = None
    output_path: str | None = None
    artifact_uri: str | None = None
    mlflow: MlflowRun | None = None
    billed_tokens: int | None = None
    billed_seconds: int | None = None
    progress: TrainingProgress | None = None
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    training_config: dict[str, Any] = field(default_factory=dict)
    agent_config: dict[str, Any] = field(default_factory=dict)
    #: Each input channel's S3 URI or dataset ARN.
    inputs: dict[str, str] = field(default_factory=dict)
    #: Only for a job on the user's own image.
    image: str | None = None
    #: How many of each instance type. Empty for a serverless job.
    instances: dict[str, int] = field(default_factory=dict)
    #: An agent job's `billed_tokens` by type: prefill, sample and train. Each has its own price.
    billed_token_counts: dict[str, int] = field(default_factory=dict)
    max_runtime: int | None = None
    #: It goes on from an earlier job's checkpoint, and its steps count on from that job's.
    resumed: bool = False
    #: The key that encrypts its output.
    kms_key_id: str | None = None

    @property
    def finished(self) -> bool:
        """Whether the job has ended, successfully or not."""
        return self.status in ENDED_STATUSES

    @property
    def is_evaluation(self) -> bool:
        return self.technique == EVALUATION

    @property
    def makes_model(self) -> bool:
        return self.technique is not None and not self.is_evaluation

    @property
    def hit_runtime_cap(self) -> bool:
        return "MaxRuntimeExceeded" in {self.secondary_status, *(each.status for each in self.transitions)}

    def seconds_left(self, now: datetime, first_step: int | None = None, since: datetime | None = None) -> float | None:
        """An estimate from the pace since training began, or `since` a time at which it stood at `first_step`.

        SageMaker does not say how many steps a resumed job inherited, so without `first_step` it has no estimate.
        """
        began = since or next((t.started_at for t in self.transitions if t.status in {"Training", "Evaluating"}), None)
        progress = self.progress
        if self.finished or not began or not progress or not progress.total_steps:
            return None
        done = progress.step - (first_step or 0)
        if done <= 0 or (self.resumed and first_step is None):
            return None
        return max(0.0, (now - began).total_seconds() * (progress.total_steps - progress.step) / done)

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.json.decode(msgspec.json.encode(self)))

    def outline(self) -> dict[str, Any]:
        """Just enough JSON for a trigger to find the job again."""
        keys = ("name", "kind", "arn", "status", "secondary_status", "created_at")
        return {key: value for key, value in self.to_json().items() if key in keys}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Job:
        return msgspec.convert(value, cls)

    def summary(self, stop_reason: str | None = None, *, reused: bool = False) -> dict[str, Any]:
        """The `job` XCom. Its amounts are this one job's, also if another task paid for it."""
        mlflow = self.mlflow or MlflowRun()
        return {
            "name": self.name,
            "arn": self.arn,
            "kind": self.kind,
            "technique": self.technique,
            "status": self.status,
            "created_at": self.created_at.isoformat() if self.created_at else None,
            "ended_at": self.ended_at.isoformat() if self.ended_at else None,
            "source_model": self.source_model_package_arn or self.base_model_arn,
            "output_path": self.output_path,
            "mlflow_resource_arn": mlflow.resource_arn,
            "mlflow_experiment_id": mlflow.experiment_id,
            "mlflow_run_id": mlflow.run_id,
            "billed_tokens": self.billed_tokens,
            "billed_token_counts": self.billed_token_counts,
            "billed_seconds": self.billed_seconds,
            "reused": reused,
            "stop_reason": stop_reason,
            "resumable_checkpoint_arn": self.resumable_checkpoint_arn,
        }
