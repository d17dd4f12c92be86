"""Warns when a DAG under test relies on a metric that only the local service is known to report."""

import warnings
from collections.abc import Iterator

from airflow.sdk import DAG

from airflow_agentrft.local.service import LocalService
from airflow_agentrft.registry.verdict import GATE_KEY, Verdict
from airflow_agentrft.runtime import upstream
from airflow_agentrft.stopping import StopCondition
from airflow_agentrft.testing.results import DagResult


def warn_of_local_metrics(service: LocalService, dag: DAG, run: DagResult) -> None:
    jobs = [job for job in service.jobs if job.tags.get("airflow:dag-id") == dag.dag_id]
    local_only = {name: job for job in jobs for name in job.local_only_metrics}
    for task_id, name in dict.fromkeys(_names_used(dag, run)):
        if job := local_only.get(name):
            warnings.warn(
                f"{task_id} relies on the metric {name!r}, which is local only: AWS is not known to report it for "
                f"this {job.kind} job. See docs/metrics.md for the names that it does report.",
                stacklevel=2,
            )


def _names_used(dag: DAG, run: DagResult) -> Iterator[tuple[str, str]]:
    """Each task, with the names in its rules, its stop condition, its `metric` and the XCom keys that it reads."""
    for instance, result in run.tasks.items():
        if stored := result.xcom.get(GATE_KEY):
            yield from ((instance.task_id, row.metric) for row in Verdict.from_json(stored).rows if row.rule)
    for task in dag.tasks:
        condition, metric = (upstream.argument(task, name) for name in ("stop_when", "metric"))
        names = [*(condition.metrics if isinstance(condition, StopCondition) else ()), metric]
        names += [key for field in task.template_fields for _, key in upstream.references(task, field)]
        yield from ((task.task_id, name) for name in names if isinstance(name, str))
