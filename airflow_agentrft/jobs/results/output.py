"""What a job that succeeded hands downstream."""

from __future__ import annotations

import logging

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.errors import AgentRFTError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.evaluation import answers_uri
from airflow_agentrft.jobs.results.scores import read_scores

log = logging.getLogger(__name__)


def result_of(aws: AwsClients, job: Job) -> str | dict[str, float] | None:
    """The package ARN for a customization, scores for an evaluation, the artifact's URI for any other job."""
    if job.makes_model:
        return job.output_model_package_arn
    return job.artifact_uri if job.technique is None else read_scores(aws, job)


def evaluation_is_readable(aws: AwsClients, job: Job) -> bool:
    """Whether a completed evaluation job's scores, or its answers for a judge, are still where it left them."""
    try:
        if read_scores(aws, job) is None:
            bucket, key = split_s3_uri(answers_uri(job))
            aws.client("s3").head_object(Bucket=bucket, Key=key)
    except Exception as error:
        if not isinstance(error, AgentRFTError) and error_code(error) not in {"404", "NoSuchKey", "NoSuchBucket"}:
            raise
        log.info("Job %s did the same work, but its result cannot be used: %s", job.name, error)
        return False
    return True
