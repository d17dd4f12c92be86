"""Whether a task can wait for its job in the way that it was asked to."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_agentrft import stopping
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.runtime.task_xcoms import TaskXComs

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_agentrft.operators.base import JobOperator


def waiting_problems(context: Context, task: JobOperator, step_args: StepArgs) -> list[str]:
    if not task.wait_for_completion and task.stages() > 1:
        return ["This task runs several jobs in a row, so it needs wait_for_completion=True."]
    if (stop_when := task.stop_when) is None:
        return []
    if not task.wait_for_completion:
        return ["stop_when needs wait_for_completion=True: nothing would check it."]
    bundle = getattr(context["ti"], "bundle_instance", None) if task.deferrable else None
    stopping.to_json(stop_when, bundle_path=bundle and bundle.path)
    problems = stop_when.problems(step_args.purpose)
    if stop_when.metrics and not step_args.logs_to_mlflow:
        problems.append("stop_when reads metrics, but the job logs to no MLflow on SageMaker. Set mlflow_resource_arn.")
    if stop_when._reads_peers and not TaskXComs.of(context["ti"]).task.is_mapped:
        problems.append("WorseThanPeers compares the instances of a mapped task. Make this task with expand().")
    present = stopping.existing_files(stop_when.files, lambda: task.hook.client("s3"))
    return problems + [f"The stop file {uri} exists already and would stop the job. Delete it." for uri in present]
