"""The buttons on a job task. Airflow computes them each time the task leaves a worker, deferring included."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar
from urllib.parse import quote, urlencode

from airflow.sdk import BaseOperatorLink, conf

from airflow_agentrft.aws.arns import Arn, parse_arn
from airflow_agentrft.jobs.apis import TRAINING_JOBS, api_of
from airflow_agentrft.jobs.job import JobKind, split_job_arn
from airflow_agentrft.jobs.submission.task_jobs import TaskJob
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.links.console import DOMAINS, console_url, log_group_url
from airflow_agentrft.links.panel import task_path
from airflow_agentrft.runtime.compat.task_sdk import identify
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.xcom_values import JobStatus

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator
    from airflow.sdk.types import TaskInstanceKey


@dataclass(frozen=True)
class _LinkedJob:
    """A task, and the job of one of its tries."""

    task: TaskInstanceId
    tried: TaskJob
    arn: Arn
    name: str
    kind: JobKind
    #: The group that is to receive the job's package.
    group: str | None

    def resource(self, arn: str) -> str:
        # Guess: AWS documents no console page for agent jobs or packages. This resolver is the AWS Toolkit's.
        query = f"region={self.arn.region}&arn={quote(arn, safe='')}"
        return f"https://console.{DOMAINS[self.arn.partition]}/go/view?{query}"


class _JobLink(BaseOperatorLink):
    #: Airflow asks each link in turn with the same object, so they share one read of its status.
    _last_read: ClassVar[tuple[object, Any]] = (None, None)

    def get_link(self, operator: BaseOperator, *, ti_key: TaskInstanceKey) -> str:
        """Empty, which hides the button, while the task has no job."""
        asker, stored = _JobLink._last_read
        if asker is not ti_key:
            stored = TaskXComs.of(ti_key).pull_quietly(JobStatus.key)
            _JobLink._last_read = ti_key, stored
        if not stored or (job := JobStatus.from_json(stored).job) is None:
            return ""
        group = None if job.is_evaluation else getattr(operator, "model_package_group", None)
        return self.link_to(identify(ti_key), TaskJob(job.name).seen_as(job), group if isinstance(group, str) else None)

    def link_to(self, task: TaskInstanceId, tried: TaskJob, group: str | None = None) -> str:
        arn, named = parse_arn(tried.arn), split_job_arn(tried.arn)
        if not (arn and named and arn.region and arn.partition in DOMAINS):
            return ""
        return self.url(_LinkedJob(task, tried, arn, *named, group))

    @abstractmethod
    def url(self, job: _LinkedJob) -> str: ...


class ConsoleLink(_JobLink):
    name = "SageMaker job"

    def url(self, job: _LinkedJob) -> str:
        has_page = job.kind == TRAINING_JOBS.kind
        return console_url(job.arn, "sagemaker", f"/jobs/{job.name}") if has_page else job.resource(str(job.arn))


class LogsLink(_JobLink):
    name = "CloudWatch logs"

    def url(self, job: _LinkedJob) -> str:
        return f"{log_group_url(job.arn, str(api_of(job.kind).log_group))}$3FlogStreamNameFilter$3D{job.name}"


class MlflowLink(_JobLink):
    """Leads to the panel's route, which presigns at the click. A presigned URL is a credential and is never stored."""

    name = "MLflow run"

    def url(self, job: _LinkedJob) -> str:
        if not job.tried.has_mlflow:
            return ""
        base = conf.get("api", "base_url", fallback="")
        path = f"{task_path('mlflow', job.task)}&{urlencode({'job_name': job.name})}"
        return f"{base.rstrip('/')}/{path}" if base else path


class PackageLink(_JobLink):
    """The package that the job left. Until there is one, the group that is to receive it."""

    name = "Output model"

    def url(self, job: _LinkedJob) -> str:
        if job.tried.package and job.tried.finished:
            return job.resource(job.tried.package)
        if not job.group:
            return ""
        name = job.group.strip().rpartition("/")[2]
        return job.resource(str(replace(job.arn, resource=f"model-package-group/{name}")))
