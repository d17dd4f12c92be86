"""What a task notes when its job starts, for lineage and for a gate further down."""

from __future__ import annotations

import logging
from datetime import timedelta
from typing import TYPE_CHECKING

from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.operators.aws import AwsOperator
from airflow_agentrft.registry import fairness, packages, provenance
from airflow_agentrft.rendered import text
from airflow_agentrft.runtime import comparison
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.writing import dag_version

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)

_CLOCK_SLACK = timedelta(minutes=5)


def note_origins(context: Context, task: AwsOperator, job: Job, earlier: list[Job]) -> None:
    """Never fails the task: the job is running, and is paid for. `earlier` holds the task's finished stages."""
    try:
        if job.is_evaluation:
            _note_for_gates(context, task, job, earlier)
        # An older job was reused or adopted, and another version of the DAG may have started it.
        elif job.output_path and job.created_at and job.created_at > context["ti"].start_date - _CLOCK_SLACK:
            run = TaskXComs.of(context["ti"]).to_json() | {"dag_version": dag_version(context)}
            provenance.write(task.hook.aws, job, run, text("kms_key_id", getattr(task, "kms_key_id", None)))
    except Exception as error:
        log.warning("Could not note the version of the data that job %s reads: %s", job.name, error_message(error))


def _note_for_gates(context: Context, task: AwsOperator, job: Job, earlier: list[Job]) -> None:
    gates = [each for each in task.get_flat_relatives(upstream=False) if is_kind(each, TaskKind.GATE)]
    if not gates:
        return
    # A judge's second job reads the first one's answers, so the data is that of the first.
    data = provenance.data_of(task.hook.aws, earlier[0] if earlier else job)
    setup = {"data": data, "settings": fairness.settings_of(job)}
    context["ti"].xcom_push(fairness.SETUP_KEY, fairness.SETUP_FORMAT.stamp(setup))

    baselines = {each.task_id for gate in gates for each in comparison.evaluators_behind(gate, "baseline")}
    group = packages.group_of(job.source_model_package_arn)
    if group and task.task_id in baselines and not comparison.lookups_behind(task, "model"):
        in_use = packages.model_in_use(task.hook.client("sagemaker"), group)
        if in_use == job.source_model_package_arn:
            comparison.push_lookup(context, group, in_use)
