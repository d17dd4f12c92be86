"""Finds an earlier job that did exactly the same work.

SageMaker cannot list jobs by tag, so the digest of the work goes into each job's name.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.requests.lookups import dataset_location, unless_denied
from airflow_agentrft.jobs.requests.scorer_code import scorer_code
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

_LABEL_LENGTH = 12
_NO_EFFECT_ON_SCORES = {"Tags", "RoleArn", "OutputDataConfig", "MlflowConfig", "StoppingCondition", "VpcConfig"}


def work_label(aws: AwsClients, step_args: StepArgs) -> str:
    """A digest of the request and the data's contents. Empty if the contents cannot be told."""
    request = {key: value for key, value in step_args.request.items() if key != "Tags"}
    return _label(aws, request, _datasets(step_args))


def evaluation_label(aws: AwsClients, step_args: StepArgs) -> str:
    """As `work_label`, but only of what decides the scores: last week's job may have written them elsewhere."""
    work = {key: value for key, value in step_args.body.items() if key not in _NO_EFFECT_ON_SCORES}
    settings = work.pop("HyperParameters", {})
    work["HyperParameters"] = {key: value for key, value in settings.items() if key not in {"name", "output_path"}}
    metrics_file = [settings["custom_metrics"]] if settings.get("custom_metrics") else []
    evaluator = work.get("ServerlessJobConfig", {}).get("EvaluatorArn")
    if code := scorer_code(aws, evaluator, work.get("AgentConfig", {}), None):
        work["ScorerCode"] = code.digest
    return _label(aws, work, _datasets(step_args) + metrics_file)


def data_label(aws: AwsClients, step_args: StepArgs) -> str:
    """A digest of the data's contents alone. Empty if they cannot be told, or if the data is gone."""
    from airflow_agentrft.datasets.storage import LocationError

    try:
        return _label(aws, {}, _datasets(step_args))
    except LocationError:
        return ""


def label_of(job: Job) -> str:
    """The label in a job's name, before the random part. Empty if it has none."""
    match = re.search(rf"-([0-9a-f]{{{_LABEL_LENGTH}}})-[0-9a-f]+$", job.name)
    return match[1] if match else ""


def _datasets(step_args: StepArgs) -> list[str | None]:
    sources = [channel["DataSource"] for channel in step_args.body.get("InputDataConfig", ())]
    return [s.get("S3DataSource", {}).get("S3Uri") or s.get("DatasetSource", {}).get("DatasetArn") for s in sources]


def _label(aws: AwsClients, work: dict[str, Any], datasets: list[str | None]) -> str:
    from airflow_agentrft.datasets import AccessError, dataset_version

    locations = [dataset and dataset_location(aws, dataset) for dataset in datasets]
    if not all(locations):
        return ""
    try:
        versions = [dataset_version(uri, aws.client("s3")) for uri in locations if uri]
    except AccessError as denied:
        log.warning("%s, so reuse=True cannot tell whether another job had the same data.", denied)
        return ""
    return digest([work, versions])[:_LABEL_LENGTH]


def find_reusable(
    aws: AwsClients, step_args: StepArgs, label: str, has_result: Callable[[AwsClients, Job], bool] | None = None
) -> Job | None:
    """The newest completed job with this label whose result can still be used. By default that is its package."""
    api = JobClient(aws.client)
    with unless_denied("looking for a job to reuse"):
        for summary in api.list(step_args.kind, name_contains=label):
            job = api.find(summary.name, summary.kind) if summary.status == "Completed" else None
            if job and not failure_of(job) and (has_result or _has_package)(aws, job):
                return job
    log.info("No completed job has this request and this data, so there is none to reuse.")
    return None


def _has_package(aws: AwsClients, job: Job) -> bool:
    """Whether its package still exists and has not been rejected."""
    try:
        package = aws.client("sagemaker").describe_model_package(ModelPackageName=job.output_model_package_arn)
    except Exception as error:
        if is_absent(error) or error_code(error) == "ValidationException":
            return False
        raise
    return bool(package.get("ModelPackageStatus") == "Completed" and package.get("ModelApprovalStatus") != "Rejected")
