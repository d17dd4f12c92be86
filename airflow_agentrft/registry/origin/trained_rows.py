"""Marks the test rows that a model, or a model that it was trained from, has seen in training."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_transient
from airflow_agentrft.datasets.asked import asked_in
from airflow_agentrft.datasets.keys import asked_key
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.jobs.results.rows import ScoredRow
from airflow_agentrft.registry.origin import provenance
from airflow_agentrft.registry.origin.job import job_of
from airflow_agentrft.registry.packages import describe_package

log = logging.getLogger(__name__)


def mark_trained_rows(aws: AwsClients, package: str | None, rows: Sequence[ScoredRow]) -> None:
    """Set `trained_on`. Where the lineage cannot be read, the rows stay unmarked and the log says so."""
    try:
        for job in _training_jobs(aws, package):
            if uri := _training_data(aws, job):
                # A job on the user's own image has no technique. verl's reads RLVR's rows.
                mark_taught(rows, asked_in(uri, job.technique or "RLVR", aws.client("s3")))
    except Exception as error:
        if is_transient(error):
            raise
        log.warning("Could not tell which test rows %s was trained on: %s", package, error_message(error))
    if count := sum(row.trained_on for row in rows):
        log.warning("%s was trained on %d of the %d scored rows. A gate leaves those out.", package, count, len(rows))


def mark_taught(rows: Sequence[ScoredRow], taught: set[int]) -> None:
    for row in rows:
        row.trained_on |= asked_key([turn["content"] for turn in row.messages if turn["role"] == "user"]) in taught


def _training_jobs(aws: AwsClients, package: str | None) -> Iterator[Job]:
    # A package is older than the jobs that read it, so the chain has no loop.
    while package and (job := job_of(aws, describe_package(aws.client("sagemaker"), package))):
        yield job
        package = job.source_model_package_arn


def _training_data(aws: AwsClients, job: Job) -> str | None:
    """None if the data was replaced since, as it then says nothing about the model."""
    now = next((each for each in provenance.data_of(aws, job) if each.channel == "train"), None)
    if now is None:
        return None
    if now.version is None:
        log.warning("Job %s trained on %s, which has changed since or cannot be read.", job.name, now.uri)
        return None
    return dataset_location(aws, now.uri)
