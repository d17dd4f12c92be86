"""Gets an evaluation's scored rows, from its job or from its output folder."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.s3 import is_s3_uri, split_s3_uri
from airflow_agentrft.datasets import storage
from airflow_agentrft.errors import InvalidInputError, MissingScoresError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.job import TRAINING_JOB, Job
from airflow_agentrft.jobs.requests.lookups import dataset_location
from airflow_agentrft.jobs.results.aws_rows import is_verdicts_file, row_of_trace, rows_in_files
from airflow_agentrft.jobs.results.dataset_rows import identify, join, read_dataset
from airflow_agentrft.jobs.results.metrics import MlflowClient
from airflow_agentrft.jobs.results.rows import ROWS_FILE, ScoredRow, read_rows

log = logging.getLogger(__name__)

_TRACE_READERS = 10
_ANSWERING_JOB = re.compile(r"/([^/]+)/output/output/")


def rows_uri_of(job: Job, output_path: str | None = None) -> str:
    """Where a task writes the job's rows: under its own output path, which for a reused job may be another."""
    return f"{(output_path or job.output_path or '').rstrip('/')}/{job.name}/{ROWS_FILE}"


def rows_of_job(aws: AwsClients, job: Job) -> list[ScoredRow]:
    """The file that the job's task wrote, or else the rows in AWS's own files."""
    if not job.is_evaluation or job.status != "Completed":
        raise InvalidInputError(f"Job {job.name} is not a completed evaluation, so it has no scored rows.")
    if storage.find_object(uri := rows_uri_of(job), s3 := aws.client("s3")):
        return list(read_rows(uri, s3))
    return collect_rows(aws, job)


def rows_in_folder(uri: str, s3: Any) -> list[ScoredRow]:
    """`uri` is one job's output folder or a rows file, in S3 or on disk. `s3` may be None for the latter."""
    if storage.find_object(uri, s3):
        return list(read_rows(uri, s3))
    files = storage.list_files(f"{uri.rstrip('/')}/", s3)
    ours = [file.uri for file in files if file.uri.endswith(ROWS_FILE)]
    if len(ours) > 1:
        raise MissingScoresError(f"{uri} holds the rows of {len(ours)} evaluations. Name one, such as {ours[0]}.")
    if ours:
        return list(read_rows(ours[0], s3))
    if not (rows := rows_in_files(files, s3)):
        raise MissingScoresError(
            f"{uri} holds no scored rows: no {ROWS_FILE}, details/**/*.parquet or *_output.jsonl. Check the path. "
            "For a judge or an agent, pass the job's name, since AWS keeps their rows elsewhere."
        )
    identify(rows)
    return rows


def collect_rows(aws: AwsClients, job: Job) -> list[ScoredRow]:
    """Read AWS's own files, and join the dataset's fields to them. Raises `MissingScoresError` if there are none."""
    agent = not api_of(job.kind).writes_scores_to_s3
    rows = _rollouts(aws, job) if agent else _rows_in_s3(aws.client("s3"), job)
    dataset = _dataset(aws, job, agent=agent)
    if (unmatched := join(rows, dataset)) and dataset:
        log.warning(
            "%d of %d scored rows match no prompt of the dataset, so they lack its fields.", unmatched, len(rows)
        )
    return rows


def _rows_in_s3(s3: Any, job: Job) -> list[ScoredRow]:
    folder, settings = f"{(job.output_path or '').rstrip('/')}/{job.name}/output/", job.hyperparameters
    files = storage.list_files(folder, s3)
    if "judge_model_id" in settings:
        # Bedrock writes the verdicts to a folder of its own, whose name begins with the hyperparameter `name`.
        folder = f"{str(settings.get('output_path') or job.output_path).rstrip('/')}/{settings.get('name', job.name)}"
        files = [*filter(is_verdicts_file, files)] or [*filter(is_verdicts_file, storage.list_files(folder, s3))]
    if not (rows := rows_in_files(files, s3)):
        raise MissingScoresError(f"Job {job.name} left no file of scored rows under {folder}.")
    return rows


def _rollouts(aws: AwsClients, job: Job) -> list[ScoredRow]:
    if not (job.mlflow and job.mlflow.resource_arn and job.mlflow.run_id):
        raise MissingScoresError(f"Job {job.name} names no MLflow run, and its rollouts are kept nowhere else.")
    mlflow, run_id, s3 = MlflowClient.of(aws, job.mlflow.resource_arn), job.mlflow.run_id, aws.client("s3")
    threshold = mlflow.latest(run_id).get("eval/reward/success_threshold")

    def read(folder: str) -> ScoredRow | None:
        # MLflow's own routes cannot parse these traces, whose span ids are UUIDs.
        bucket, key = split_s3_uri(f"{folder.rstrip('/')}/traces.json")
        return row_of_trace(json.load(s3.get_object(Bucket=bucket, Key=key)["Body"]), threshold)

    with ThreadPoolExecutor(_TRACE_READERS, thread_name_prefix="agentrft-read") as pool:
        rows = [row for row in pool.map(read, _trace_folders(mlflow, run_id)) if row]
    if not rows:
        raise MissingScoresError(f"MLflow run {run_id} of job {job.name} has no trace of a rollout in S3.")
    return rows


def _trace_folders(mlflow: MlflowClient, run_id: str) -> Iterator[str]:
    experiment = mlflow.call("runs/get", run_id=run_id)["run"]["info"]["experiment_id"]
    search = {
        "locations": [{"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": experiment}}],
        "filter": f"attribute.run_id = '{run_id}'",
        "max_results": 500,
    }
    while True:
        page = mlflow.call("traces/search", search, version=3)
        folders = (trace.get("tags", {}).get("mlflow.artifactLocation", "") for trace in page.get("traces", ()))
        yield from filter(is_s3_uri, folders)
        if page.get("next_page_token") in (None, "", search.get("page_token")):
            return
        search["page_token"] = page["next_page_token"]


def _dataset(aws: AwsClients, job: Job, *, agent: bool) -> list[ScoredRow]:
    """Empty for a benchmark, and if it cannot be read."""
    # A judge's job reads the answers of an earlier job, which read the dataset.
    answering = _ANSWERING_JOB.search(str(job.hyperparameters.get("inference_data_s3_path")))
    reader = JobClient(aws.client).find(answering[1], TRAINING_JOB) if answering else job
    if reader is None or not reader.inputs:
        return []
    try:
        location = dataset_location(aws, next(iter(reader.inputs.values())))
        return read_dataset(location, aws.client("s3"), agent=agent) if location else []
    except (storage.AccessError, storage.LocationError) as error:
        log.warning("The scored rows lack the dataset's own fields, since it could not be read: %s", error)
        return []
