"""Jobs and metrics, as tables and as JSON."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from airflow_agentrft.cli.terminal import coloured, plain, print_lines, print_table
from airflow_agentrft.errors import AgentRFTError, JobStoppedError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import failure_of
from airflow_agentrft.jobs.progress_log import duration, progress_line
from airflow_agentrft.jobs.results.metrics import format_number, format_table
from airflow_agentrft.stopping import Point

_LISTED = ("name", "kind", "arn", "status", "secondary_status", "created_at", "ended_at")


def listed(job: Job) -> dict[str, Any]:
    return {field: getattr(job, field) for field in _LISTED}


def described(job: Job) -> dict[str, Any]:
    return job.to_json() | {"succeeded": failure_of(job) is None if job.finished else None}


def problem(job: Job) -> AgentRFTError | None:
    """Why a finished job did not succeed. `failure_of` would describe a stop in terms of an Airflow task."""
    if job.status == "Stopped" and not job.hit_runtime_cap:
        return JobStoppedError(state(job))
    return failure_of(job) if job.finished else None


def state(job: Job) -> str:
    left = job.status == "Stopped" and job.output_model_package_arn
    return f"Job {job.name} is {job.status}." + (f" It left the model {left}" if left else "")


def print_jobs(jobs: Sequence[Job], now: datetime) -> None:
    rows = [
        (
            job.name,
            job.kind,
            coloured(job.status),
            _phase(job),
            _moment(job.created_at),
            _span(job.created_at, job.ended_at if job.finished else now),
        )
        for job in jobs
    ]
    print_table(rows, ("NAME", "KIND", "STATUS", "PHASE", "CREATED (UTC)", "TIME"))


def print_job(job: Job, now: datetime) -> None:
    failure = problem(job)
    billed = [f"{job.billed_tokens:,} tokens"] if job.billed_tokens else []
    billed += [duration(job.billed_seconds)] if job.billed_seconds else []
    facts = {
        "Name": job.name,
        "ARN": job.arn,
        "Kind": job.kind + (f" ({job.technique})" if job.technique not in {None, job.kind} else ""),
        "Status": coloured(job.status),
        "Phase": _phase(job),
        "Problem": failure,
        "Progress": progress_line(job, now),
        "Created (UTC)": _moment(job.created_at),
        "Time": _span(job.created_at, job.ended_at if job.finished else now),
        "Base model": job.base_model_arn,
        "Source package": job.source_model_package_arn,
        "Left behind" if failure else "Output package": job.output_model_package_arn,
        "Checkpoint": job.resumable_checkpoint_arn,
        "Output": job.artifact_uri or job.output_path,
        "MLflow": job.mlflow and job.mlflow.resource_arn,
        "MLflow run": job.mlflow and job.mlflow.run_id,
        "Billed": ", ".join(billed),
    }
    print_table((label, value) for label, value in facts.items() if value)
    if job.transitions:
        print()
        open_end = None if job.finished else now
        timeline = [
            (
                step.status,
                _moment(step.started_at),
                _span(step.started_at, step.ended_at or open_end),
                step.message or "",
            )
            for step in job.transitions
        ]
        print_table(timeline, ("PHASE", "STARTED (UTC)", "TIME", "MESSAGE"))
    if job.hyperparameters:
        print()
        print_table(sorted(job.hyperparameters.items()), ("HYPERPARAMETER", "VALUE"))


def print_values(values: Mapping[str, float]) -> None:
    print_table([(name, format_number(value)) for name, value in sorted(values.items())], ("METRIC", "VALUE"))


def print_histories(histories: Mapping[str, Sequence[Point]], rows: int) -> None:
    print_lines(format_table({plain(name): points for name, points in histories.items()}, rows).splitlines())


def _phase(job: Job) -> str:
    return job.secondary_status if job.secondary_status and job.secondary_status != job.status else ""


def _moment(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else ""


def _span(start: datetime | None, end: datetime | None) -> str:
    return duration(max(0, (end - start).total_seconds())) if start and end else ""
