"""Finds the job that made a package. SageMaker links a job to its package, but not the other way round."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from datetime import timedelta

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_denied
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import TRAINING_JOB, Job, JobKind, split_job_arn
from airflow_agentrft.registry.packages import container_of, properties_of
from airflow_agentrft.techniques import TECHNIQUES

log = logging.getLogger(__name__)

JOB_PROPERTY = "agentrft:job"

_CLOCK_SLACK = timedelta(minutes=1)
_NAMED_IN_DESCRIPTION = re.compile(r"Trained with verl by job ([a-zA-Z0-9-]+)$")
_NAMED_IN_PATH = re.compile(r"/([a-zA-Z0-9][a-zA-Z0-9-]{0,62})/output/model")


def job_of(aws: AwsClients, package: Json) -> Job | None:
    """None if no job that this identity can see made it, as with an imported model or another account's."""
    jobs = JobClient(aws.client)
    try:
        for name, kind in _candidates(jobs, package):
            if (job := jobs.find(name, kind)) and _made(job, package):
                return job
    except Exception as error:
        if not is_denied(error):
            raise
        log.warning("Could not look for the job that made %s: %s", package["ModelPackageArn"], error_message(error))
    return None


def _made(job: Job, package: Json) -> bool:
    if package["ModelPackageArn"] in (job.output_model_package_arn, job.resumable_checkpoint_arn):
        return True
    return job.artifact_uri is not None and job.artifact_uri == package.get("SourceUri")


def _candidates(jobs: JobClient, package: Json) -> Iterator[tuple[str, JobKind]]:
    """The jobs that the package names, and then those that ran when it was made."""
    recorded = properties_of(package).get(JOB_PROPERTY)
    if named := split_job_arn(recorded):
        yield named
    uri = container_of(package).get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri", "")
    names = _NAMED_IN_PATH.findall(uri) + _NAMED_IN_DESCRIPTION.findall(package.get("ModelPackageDescription", ""))
    yield from ((name, TRAINING_JOB) for name in names)

    made_at = package["CreationTime"]
    running = [
        job
        for kind in dict.fromkeys(technique.job_kind for technique in TECHNIQUES)
        for job in _listed(jobs, kind, created_before=made_at + _CLOCK_SLACK, modified_after=made_at - _CLOCK_SLACK)
    ]
    # A job registers its package about a second before it ends.
    running.sort(key=lambda job: abs((job.ended_at or job.modified_at or made_at) - made_at))
    yield from ((job.name, job.kind) for job in running)


def _listed(jobs: JobClient, kind: JobKind, **filters: object) -> list[Job]:
    """A region, or a role that runs only one kind of job, may refuse to list the other kind."""
    try:
        return list(jobs.list(kind, **filters))
    except Exception as error:
        if not is_denied(error) and error_code(error) not in {"ValidationException", "UnknownOperationException"}:
            raise
        log.warning("Could not list %s jobs: %s", kind, error_message(error))
        return []
