"""What only Airflow knows when a job starts, kept in S3 beside the job's output.

A job names its data by URI, and the objects there may be replaced later. Tags would not do: they hold no URI whole,
and users may have filled all that a job takes.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_denied
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.registry.packages import Json
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

PROVENANCE_FORMAT = StoredFormat("job's provenance")
FOLDER = "agentrft-provenance"


def data_of(aws: AwsClients, job: Job) -> list[Json]:
    """Each input's `channel`, `uri` and `version`. The version is None if it cannot be told."""
    return [
        {"channel": channel, "uri": uri, "version": _version(aws, dataset_location(aws, uri), job.created_at)}
        for channel, uri in job.inputs.items()
    ]


def write(aws: AwsClients, job: Job, run: Mapping[str, Any], kms_key_id: str | None) -> None:
    """The first record stays: a task that adopts or reuses the job did not make it."""
    bucket, key = _place(job)
    record = PROVENANCE_FORMAT.stamp({"job_arn": job.arn, "run": dict(run), "data": data_of(aws, job)})
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key_id} if kms_key_id else {}
    try:
        aws.client("s3", single_try=True).put_object(
            Bucket=bucket, Key=key, Body=json.dumps(record).encode(), IfNoneMatch="*", **encryption
        )
    except Exception as error:
        if error_code(error) != "PreconditionFailed":
            raise


def read(aws: AwsClients, job: Job) -> Json | None:
    if not job.output_path:
        return None
    bucket, key = _place(job)
    try:
        return PROVENANCE_FORMAT.read(json.load(aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"]))
    except Exception as error:
        if error_code(error) in {"NoSuchKey", "NoSuchBucket"}:
            return None
        raise


def _place(job: Job) -> tuple[str, str]:
    return split_s3_uri(f"{(job.output_path or '').rstrip('/')}/{FOLDER}/{job.name}.json")


def _version(aws: AwsClients, location: str | None, as_of: datetime | None) -> str | None:
    """One object's ETag, or a digest of several. An object that is newer than the job is not what the job was given."""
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
