"""Records which DAG run started a job, and which version of the data the job read, in S3 beside the job's output.

A job names its data by URI, and the objects there may be replaced later. Tags would not do: a URI may be too
long for one, and users may have used all 50.
"""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from datetime import datetime, timedelta

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_denied
from airflow_agentrft.aws.s3 import encrypted_with, is_s3_uri, split_s3_uri
from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

FOLDER = "agentrft-provenance"

_CLOCK_SLACK = timedelta(minutes=5)


@dataclass(frozen=True)
class DataVersion:
    channel: str
    uri: str
    #: One object's ETag, or a digest of several. None if it is unknown.
    version: str | None

    def same_as(self, other: DataVersion) -> bool:
        return self.version == other.version if self.version and other.version else self.uri == other.uri


@dataclass(frozen=True)
class StartedBy(TaskInstanceId):
    """A task instance, and the version of the DAG that it ran."""

    dag_version: str | None = None


@dataclass(frozen=True)
class Provenance(Stored):
    stored_name = "job's provenance"

    job_arn: str
    run: StartedBy
    data: list[DataVersion]


def data_of(aws: AwsClients, job: Job) -> list[DataVersion]:
    return [
        DataVersion(channel, uri, _version(aws, dataset_location(aws, uri), job.created_at))
        for channel, uri in job.inputs.items()
    ]


def record(aws: AwsClients, job: Job, run: StartedBy, *, try_started_at: datetime, kms_key_id: str | None) -> None:
    """Write a training job's provenance, unless it has one. It never raises: the job is running and paid for."""
    if job.is_evaluation or not job.output_path:
        return
    # An older job was reused or adopted, and another version of the DAG may have started it.
    if not job.created_at or job.created_at <= try_started_at - _CLOCK_SLACK:
        return
    encryption = encrypted_with(kms_key_id)
    try:
        bucket, key = _place(job)
        body = json.dumps(Provenance(str(job.arn), run, data_of(aws, job)).to_json()).encode()
        aws.client("s3", single_try=True).put_object(Bucket=bucket, Key=key, Body=body, IfNoneMatch="*", **encryption)
    except Exception as error:
        if error_code(error) != "PreconditionFailed":
            log.warning("Could not note the version of the data that job %s reads: %s", job.name, error_message(error))


def read(aws: AwsClients, job: Job) -> Provenance | None:
    if not job.output_path:
        return None
    bucket, key = _place(job)
    try:
        return Provenance.from_json(json.load(aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"]))
    except Exception as error:
        if error_code(error) in {"NoSuchKey", "NoSuchBucket"}:
            return None
        raise


def _place(job: Job) -> tuple[str, str]:
    return split_s3_uri(f"{(job.output_path or '').rstrip('/')}/{FOLDER}/{job.name}.json")


def _version(aws: AwsClients, location: str | None, as_of: datetime | None) -> str | None:
    """None if an object is newer than the job, since the job was then given something else."""
    if not location or not is_s3_uri(location) or not as_of:
        return None
    bucket, prefix = split_s3_uri(location)
    pages = aws.client("s3", single_try=True).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    try:
        objects = [each for page in pages for each in page.get("Contents", ())]
    except Exception as error:
        if is_denied(error):
            return None
        raise
    if not objects or any(each["LastModified"] > as_of for each in objects):
        return None
    etags = {each["Key"].removeprefix(prefix): each["ETag"].strip('"') for each in objects}
    return str(next(iter(etags.values()))) if len(etags) == 1 else digest(etags)[:32]
