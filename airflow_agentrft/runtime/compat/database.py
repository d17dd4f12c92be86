"""Task instances in Airflow's database. For the API server, the command line and tests: a worker has no access."""

from __future__ import annotations

import json
from typing import Any

from airflow.models import DagRun, TaskInstance, Variable
from airflow.models.task_state_store import TaskStateStoreModel
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from airflow_agentrft.jobs.submission.orphans import TaskStatus
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS

#: `agentrft doctor` checks that each exists.
PRIVATE_NAMES = {
    f"airflow.models.dynamic_region:DynamicRegion.{column}": ()
    for column in ("node_id", "parent_region_id", "parent_region_index", "forked_from_region_id")
    if HAS_LOOPS
}


def identify_row(row: Any, session: Session) -> TaskInstanceId:
    """`row` is a `TaskInstance`, or a row of the task state store."""
    ids = (row.dag_id, row.run_id, row.task_id)
    if not HAS_LOOPS:
        return TaskInstanceId(*ids, row.map_index)
    from airflow.models.dynamic_region import DynamicRegion

    def region(region_id: Any) -> Any:
        return session.get(DynamicRegion, region_id) if region_id and region_id.int else None

    # A mapped task has a region of its own, named after it. In a loop, that region lies inside the loop's.
    own = region(row.region_id)
    if own is None:
        return TaskInstanceId(*ids, row.region_index)
    if own.node_id == row.task_id:
        map_index, loop, iteration = row.region_index, region(own.parent_region_id), own.parent_region_index
    else:
        map_index, loop, iteration = -1, own, row.region_index
    if loop is None:
        return TaskInstanceId(*ids, map_index)
    trajectory = 1
    while loop := region(loop.forked_from_region_id):
        trajectory += 1
    return TaskInstanceId(*ids, map_index, iteration, trajectory)


def task_instances(session: Session, **where: Any) -> dict[TaskInstanceId, TaskInstance]:
    """The current try of each task instance whose columns have these values, such as `dag_id` and `run_id`."""
    rows = session.scalars(select(TaskInstance).filter_by(**where).execution_options(populate_existing=True)).all()
    return {identify_row(row, session): row for row in rows}


def find_task_instance(task: TaskInstanceId, session: Session) -> TaskInstance | None:
    """Its current try. None if it was deleted, or replaced by a rerun of its loop."""
    narrowed = {"region_index" if HAS_LOOPS else "map_index": task.map_index} if task.is_mapped else {}
    return task_instances(session, dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id, **narrowed).get(task)


def stored_xcoms(ti: TaskInstance, session: Session) -> dict[str, Any]:
    """As the database holds them, which with a custom XCom backend may be references."""
    where = {"task_instance_id": ti.id} if HAS_LOOPS else _place(ti)
    return {row.key: row.value for row in session.scalars(select(XComModel).filter_by(**where))}


def stored_state(ti: TaskInstance, session: Session) -> dict[str, Any]:
    """What the default backend of the task state store holds."""
    rows = session.scalars(select(TaskStateStoreModel).filter_by(**_place(ti)))
    return {row.key: json.loads(row.value) for row in rows}


def discard_state(ti: TaskInstance, session: Session) -> None:
    session.execute(delete(TaskStateStoreModel).filter_by(**_place(ti)))


def read_status(task: TaskInstanceId) -> TaskStatus | None:
    """None if it is gone."""
    with create_session() as session:
        ti = find_task_instance(task, session)
        return TaskStatus(ti.state, ti.dag_run.state, stored_xcoms(ti, session).get("job_arn")) if ti else None


def run_is_active(dag_id: str, run_id: str) -> bool:
    with create_session() as session:
        run = session.scalar(select(DagRun).filter_by(dag_id=dag_id, run_id=run_id))
        return run is not None and run.state in {"queued", "running"}


def variable_keys() -> list[str]:
    with create_session() as session:
        return list(session.scalars(select(Variable.key)))


def _place(ti: TaskInstance) -> dict[str, Any]:
    columns = ("region_id", "region_index") if HAS_LOOPS else ("map_index",)
    return {name: getattr(ti, name) for name in ("dag_id", "run_id", "task_id", *columns)}
