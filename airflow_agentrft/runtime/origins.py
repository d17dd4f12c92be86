"""What a task records when its job starts, for lineage and for a gate further down."""

from typing import Any

from airflow.sdk import Context

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.registry.origin import provenance
from airflow_agentrft.registry.origin.provenance import StartedBy
from airflow_agentrft.rendered import text
from airflow_agentrft.runtime import comparison
from airflow_agentrft.runtime.compat.task_sdk import identify


def started_by(context: Context) -> StartedBy:
    ti = context["ti"]
    version = getattr(getattr(ti, "bundle_instance", None), "version", None) or getattr(ti, "dag_version_id", None)
    return StartedBy(**identify(ti).to_json(), dag_version=str(version) if version else None)


def note_origins(context: Context, task: Any, job: Job, earlier: list[Job]) -> None:
    aws: AwsClients = task.hook.aws
    if job.is_evaluation:
        comparison.record_evaluation(context, aws, job, earlier)
    else:
        key = text("kms_key_id", getattr(task, "kms_key_id", None))
        provenance.record(aws, job, started_by(context), try_started_at=context["ti"].start_date, kms_key_id=key)
