"""What the rest of the provider needs to know about an AWS API that runs long work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.job import Job, JobKind

Operation = Literal["create", "list_page", "stop", "delete"]

#: AWS allows an account 5 Describes, 2 Lists and 1 Stop of training jobs a second. Some are left to workers and people.
#: Guess: the limits of the other APIs, which are not published, are no lower.
CALLS_PER_SECOND = {"describe": 4.0, "list": 1.5, "stop": 0.8}


class Call(Protocol):
    """Calls one method of the API's boto3 client."""

    def __call__(self, method: str, /, **request: Any) -> Json: ...


@dataclass(frozen=True)
class Quota:
    name: str
    #: Its code in Service Quotas.
    code: str


class JobApi(ABC):
    """Every API can describe. It has another operation only if its class overrides that method."""

    kind: JobKind
    #: boto3's name for the service.
    service: ClassVar[str]
    #: APIs of one group share their rate limits.
    rate_group: ClassVar[str]
    calls_per_second: ClassVar[Mapping[str, float]] = CALLS_PER_SECOND
    #: The quotas of concurrent jobs, by the purpose of the jobs that count against each.
    quotas: ClassVar[Mapping[str, Quota]] = {}
    #: From AWS's statuses to InProgress, Stopping, Completed, Failed and Stopped. Any other passes unchanged.
    statuses: ClassVar[Mapping[str, str]] = {}
    #: Whether a new job can go on from the checkpoint that a failed one names.
    resumes_from_checkpoints: ClassVar[bool] = False
    #: Whether an evaluation's scores are in its output folder. Otherwise they are in its MLflow run.
    writes_scores_to_s3: ClassVar[bool] = False
    #: Whether AWS stops a job at a runtime limit that the request sets.
    has_runtime_limit: ClassVar[bool] = False
    #: Whether a job that is stopped still leaves a model, from its last checkpoint.
    stop_keeps_model: ClassVar[bool] = False
    #: Whether a job logs the tokens of each step to MLflow.
    logs_step_tokens: ClassVar[bool] = False

    @property
    def log_group(self) -> str | None:
        return None

    def status_of(self, aws_status: str) -> str:
        return self.statuses.get(aws_status, aws_status)

    def supports(self, operation: Operation) -> bool:
        return getattr(type(self), operation) is not getattr(JobApi, operation)

    def require(self, client: Any) -> None:  # noqa: B027
        """Raise if the installed botocore is too old for this API."""

    @abstractmethod
    def describe(self, call: Call, name: str) -> Job: ...

    def create(self, call: Call, request: Json) -> str:
        """Returns the new job's ARN."""
        raise self._lacks("created")

    def list_page(self, call: Call, token: str | None, filters: Json) -> tuple[list[Job], str | None]:
        """One page of summaries, newest first, and the next page's token. Even an empty page may not be the last.

        The filters are `status`, `name_contains`, and `created_` or `modified_` with `after` or `before`.
        """
        raise self._lacks("listed")

    def runtime_limit(self, seconds: int) -> Json:
        """The part of a create request that makes AWS stop the job after this long."""
        raise self._lacks("given a runtime limit")

    def stop(self, call: Call, name: str) -> None:
        raise self._lacks("stopped")

    def delete(self, call: Call, name: str) -> None:
        raise self._lacks("deleted")

    def _lacks(self, done: str) -> InvalidInputError:
        return InvalidInputError(f"A job of the kind {self.kind} cannot be {done}: AWS has no call for that.")
