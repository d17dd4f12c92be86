"""Opens a task's record, and reaches its job as the identity that created it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_agentrft.errors import ConnectionMissingError
from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.submission.generation import TryCounters
from airflow_agentrft.jobs.submission.record import Record
from airflow_agentrft.jobs.submission.submit import Submission, out_of_reach
from airflow_agentrft.runtime import reporting

if TYPE_CHECKING:
    from airflow.sdk import Context

WORKER_RETRY_SECONDS = 120.0


def open_submission(context: Context, hook: CustomizationHook, retries: int) -> Submission:
    ti = context["ti"]
    submission = Submission(
        store=context["task_state_store"],
        aws=hook.aws,
        aws_conn_id=hook.aws_conn_id if hook.connection else None,
        connect=lambda record: hook_of_record(hook, record).aws,
        counters=TryCounters(ti.try_number, ti.max_tries, retries, context["dag_run"].clear_number or 0),
        retry_seconds=min(WORKER_RETRY_SECONDS, reporting.outage_limit()),
    )
    record = submission.record
    # A secrets backend that is down looks like an absent aws_default, and boto3's own identity would take over.
    if record and record.aws_conn_id and record.aws_conn_id == hook.aws_conn_id and not hook.connection:
        raise ConnectionMissingError(out_of_reach(record, "was not found"))
    return submission


def hook_of_record(current: CustomizationHook, record: Record) -> CustomizationHook:
    shared = {"verify": current.verify, "botocore_config": current.botocore_config}
    try:
        return CustomizationHook.from_settings(
            {"aws_conn_id": record.aws_conn_id, "region_name": record.region, **shared}
        )
    except ConnectionMissingError:
        raise ConnectionMissingError(out_of_reach(record, "was not found")) from None
