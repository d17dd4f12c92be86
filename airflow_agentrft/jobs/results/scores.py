"""Reads the scores of a finished evaluation job. A score that is missing is an error, never a zero."""

import json
import logging
import math
import re
import statistics
from collections.abc import Mapping
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.errors import MissingScoresError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import ANSWERS_ONLY, Job
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient

log = logging.getLogger(__name__)

#: How long to retry through an outage. The task may have no retries, and failing it would waste a paid-for job.
RETRY_SECONDS = 60.0

_RESULTS_FILE = re.compile(r"results_.*\.json")
_JUDGE_FILE = "bedrock_llm_judge_results.json"
_SCORER_FAILURES = "byoc_failure_count"
_BUILT_IN = re.compile(rf"(rouge[12L]|q?em|f1(_score_quasi)?|bleu)(_stderr)?|{_SCORER_FAILURES}")
_PASS_RATE = re.compile(r"eval/reward/pass_(at|power)_\d+")


def finite(value: object) -> float | None:
    """The value as a number, also from text. None for NaN, infinity, booleans and anything else."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _numbers(values: Mapping[str, object]) -> dict[str, float]:
    return {name: number for name, value in sorted(values.items()) if (number := finite(value)) is not None}


def standard_error(scores: Mapping[str, object], metric: str) -> float | None:
    """How far sampling alone moves this score. None if the scores lack the figures to tell."""
    for name in (f"{metric}_pooled_stderr", f"{metric}_stderr"):
        if (error := finite(scores.get(name))) is not None:
            return error if error >= 0 else None
    # The rollouts of one prompt are alike, so only prompts count as samples. Both spreads below are upper bounds.
    prompts, value, spread = finite(scores.get("eval/reward/num_prompts")), finite(scores.get(metric)), None
    if metric in ("eval/reward/mean", "eval/reward/mean_within_groups"):
        spread = finite(scores.get("eval/reward/std"))
    elif _PASS_RATE.fullmatch(metric) and value is not None and 0 <= value <= 1:
        spread = math.sqrt(value * (1 - value))
    return _error_of_mean(spread, prompts)


def _error_of_mean(spread: float | None, samples: float | None) -> float | None:
    return None if spread is None or spread < 0 or samples is None or samples < 2 else spread / math.sqrt(samples - 1)


def read_scores(aws: AwsClients, job: Job) -> dict[str, float] | None:
    """A completed job's scores. None for a job that is not meant to have any, such as a training job."""
    if not job.is_evaluation or job.hyperparameters.get("task") == ANSWERS_ONLY:
        return None
    if api_of(job.kind).writes_scores_to_s3:
        return retry_transient(lambda: _model_scores(aws.client("s3"), job), RETRY_SECONDS)
    if not (job.mlflow and job.mlflow.resource_arn and job.mlflow.run_id):
        raise MissingScoresError(f"Job {job.name} names no MLflow run, and its scores are kept nowhere else.")
    return _agent_scores(MlflowClient.of(aws, job.mlflow.resource_arn), job.mlflow.run_id)


def _agent_scores(reader: MlflowClient, run_id: str) -> dict[str, float]:
    logged = retry_transient(
        lambda: reader.latest(run_id), RETRY_SECONDS, when=lambda error: isinstance(error, MetricsUnavailableError)
    )
    scores = _numbers({name: value for name, value in logged.items() if name.startswith("eval/")})
    if "eval/reward/mean" not in scores:
        raise MissingScoresError(
            f"MLflow run {run_id} has no finite eval/reward/mean (it has: {', '.join(sorted(logged)) or 'nothing'}). "
            "Check that the agent reports a reward for each rollout."
        )
    if scores.get("eval/reward/zero_frac") == 1:
        log.warning("Every rollout of MLflow run %s earned 0. If the tasks are not that hard, check the agent.", run_id)
    return scores


def _model_scores(s3: Any, job: Job) -> dict[str, float]:
    """The scores that a benchmark, custom scorer or LLM judge job wrote to S3."""
    folder = f"{(job.output_path or '').rstrip('/')}/{job.name}/output/output/"
    bucket, prefix = split_s3_uri(folder)
    files = {
        item["Key"]: item["LastModified"]
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        for item in page.get("Contents", [])
    }
    judged = [key for key in files if key.endswith(f"/{_JUDGE_FILE}")]
    keys = judged or [key for key in files if _RESULTS_FILE.fullmatch(key.rpartition("/")[2])]
    if not keys:
        raise MissingScoresError(
            f"Job {job.name} left no results_*.json or {_JUDGE_FILE} under {folder}. Read the job's log for why."
        )
    key = max(keys, key=lambda key: (files[key], key))
    body = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
    try:
        results = {name: entry or {} for name, entry in json.loads(body)["results"].items()}
        scores = _numbers(_judge_scores(results) if judged else _task_scores(results))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MissingScoresError(f"s3://{bucket}/{key} is not an evaluation's results: {error!r}.") from error
    if not scores:
        raise MissingScoresError(f"s3://{bucket}/{key} holds no finite score. Read the job's log for why.")
    if failures := scores.get(_SCORER_FAILURES):
        raise MissingScoresError(
            f"The scorer of job {job.name} failed on {failures:.0f} rows ({_SCORER_FAILURES} in s3://{bucket}/{key}), "
            "and its metrics leave those rows out. Read the Lambda function's log, fix it, and clear this task."
        )
    asked_a_lambda = job.hyperparameters.get("lambda_type") and job.training_config.get("EvaluatorArn")
    if asked_a_lambda and all(map(_BUILT_IN.fullmatch, scores)):
        raise MissingScoresError(
            f"s3://{bucket}/{key} has only the built-in text metrics, so Nova's job {job.name} did not use the scorer. "
            "Read the Lambda function's log, and check that the job's role may invoke it."
        )
    return _with_plain_accuracy(scores, str(job.hyperparameters.get("task")))


def _with_plain_accuracy(scores: dict[str, float], benchmark: str) -> dict[str, float]:
    """AWS's guide calls the score `accuracy`, but a results file has `mmlu_accuracy`. Both names are returned."""
    own = f"{benchmark}_accuracy"
    return {
        name.removeprefix(f"{benchmark}_"): value for name, value in scores.items() if name.startswith(own)
    } | scores


def _judge_scores(results: Mapping[str, Any]) -> dict[str, object]:
    scores: dict[str, object] = {}
    for full_name, entry in results.items():
        name, count = full_name.removeprefix("Builtin."), finite(entry.get("total_evaluations"))
        if count != 0 and finite(entry.get("score")) is not None:
            scores[name] = entry["score"]
            scores[f"{name}_stderr"] = _error_of_mean(finite(entry.get("std_deviation")), count)
    return scores


def _task_scores(results: Mapping[str, Any]) -> dict[str, object]:
    if total := results.get("all"):
        subtasks = [entry for task, entry in results.items() if task != "all" and ":_average|" not in task]
        return dict(total) | _pooled_errors(_numbers(total), [_numbers(entry) for entry in subtasks])
    if len(results.keys() - {"all"}) == 1:
        return dict(next(entry for task, entry in results.items() if task != "all"))
    # Subtasks use the same metric names. The file has no total, so each name gets its subtask as a prefix.
    return {f"{task}/{name}": value for task, entry in results.items() for name, value in entry.items()}


def _pooled_errors(total: Mapping[str, float], subtasks: list[dict[str, float]]) -> dict[str, float]:
    """A total is the mean of the subtasks, and its `_stderr` the mean of theirs, which overstates the total's error."""
    pooled = {}
    for name, value in total.items():
        error = f"{name}_stderr"
        known = len(subtasks) > 1 and all(name in entry and error in entry for entry in subtasks)
        if known and math.isclose(value, statistics.fmean(entry[name] for entry in subtasks)):
            pooled[f"{name}_pooled_stderr"] = math.hypot(*(entry[error] for entry in subtasks)) / len(subtasks)
    return pooled
