"""How tasks and runs lead to each other, as Airflow's database has it. Only the API server imports this."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models import DagRun, TaskInstance
from airflow.models.asset import AssetEvent
from airflow.models.dagbag import DBDagBag
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_agentrft.jobs.task_instance import TaskInstanceId

_MAX_ROWS = 50


class Run(NamedTuple):
    dag_id: str
    run_id: str


def parents(task: TaskInstanceId) -> dict[str, set[str]]:
    """The ids of the tasks directly upstream of each task of this one's run. Empty if its DAG is gone."""
    with create_session() as session:
        run = session.scalar(select(DagRun).filter_by(dag_id=task.dag_id, run_id=task.run_id))
        dag = DBDagBag(load_op_links=False).get_dag_for_run(run, session) if run else None
    return {each.task_id: set(each.upstream_task_ids) for each in dag.tasks} if dag else {}


def runs_started_by(task: TaskInstanceId) -> list[Run]:
    """Those that the task's asset events have triggered, the oldest first."""
    query = select(DagRun.dag_id, DagRun.run_id).select_from(AssetEvent).join(AssetEvent.created_dagruns)
    query = query.where(
        AssetEvent.source_dag_id == task.dag_id,
        AssetEvent.source_run_id == task.run_id,
        AssetEvent.source_task_id == task.task_id,
    )
    with create_session() as session:
        return [Run(*row) for row in session.execute(query.order_by(DagRun.id).limit(_MAX_ROWS))]


def tasks_awaiting_input(dag_ids: Collection[str]) -> list[tuple[Run, str]]:
    """The run and the id of each task of these DAGs that waits for a person."""
    query = select(TaskInstance.dag_id, TaskInstance.run_id, TaskInstance.task_id).distinct()
    query = query.where(TaskInstance.dag_id.in_(dag_ids), TaskInstance.state == "awaiting_input")
    with create_session() as session:
        return [(Run(row.dag_id, row.run_id), row.task_id) for row in session.execute(query.limit(_MAX_ROWS))]


def xcoms_since(key: str, dag_ids: Collection[str], since: datetime) -> list[tuple[Run, Any]]:
    """The first values that any run of these DAGs stored under `key` from that moment, as their rows hold them."""
    query = select(XComModel.dag_id, XComModel.run_id, XComModel.value).where(
        XComModel.key == key, XComModel.dag_id.in_(dag_ids), XComModel.timestamp >= since
    )
    with create_session() as session:
        rows = session.execute(query.order_by(XComModel.timestamp).limit(_MAX_ROWS))
        return [(Run(row.dag_id, row.run_id), row.value) for row in rows]
