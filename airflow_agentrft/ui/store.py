"""Reads tasks and what they have stored from Airflow's database, and writes the note of a stop and the audit log."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from airflow.models import DagRun, Log, TaskInstance
from airflow.models.xcom import XComModel
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.execution_time.xcom import resolve_xcom_backend
from airflow.state import TaskScope, get_state_backend
from airflow.utils.session import create_session
from sqlalchemy import select

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.cost.accounting import COST_KEY, TaskCost
from airflow_agentrft.jobs.submission.record import STATE_KEY
from airflow_agentrft.registry import verdict
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.tries import TRIES_KEY, Tries
from airflow_agentrft.runtime.xcom_values import DroppedJob, Failure, Heartbeat, JobStatus, StopRequest, Warnings
from airflow_agentrft.serving import status as serving
from airflow_agentrft.ui import status
from airflow_agentrft.ui.plugin import JOB_OPERATORS
from airflow_agentrft.ui.run_view import RunView
from airflow_agentrft.ui.status import UnreadableStatusError
from airflow_agentrft.ui.task_view import TaskView

log = logging.getLogger(__name__)

#: By XCom key, the field of `TaskView` that it fills and how it is read.
_READERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    JobStatus.key: ("status", JobStatus.from_json),
    Heartbeat.key: ("heartbeat", Heartbeat.from_json),
    StopRequest.key: ("stop_note", StopRequest.from_json),
    DroppedJob.key: ("dropped", DroppedJob.from_json),
    Failure.key: ("failure", Failure.from_json),
    Warnings.key: ("warned", Warnings.from_json),
    verdict.GATE_KEY: ("verdict", verdict.Verdict.from_json),
    verdict.REVIEW_KEY: ("review", verdict.Review.from_json),
    verdict.DECISION_KEY: ("decision", verdict.Decision.from_json),
    serving.STATUS_KEY: ("deployment", serving.DeploymentStatus.from_json),
}
#: Any task may use these keys, so they are read only from one that runs jobs.
_JOB_READERS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "step_args": ("planned", status.read_plan),
    COST_KEY: ("cost", TaskCost.from_json),
}
_TASK_COLUMNS = (
    "dag_id",
    "run_id",
    "task_id",
    "map_index",
    "state",
    "operator",
    "try_number",
    "next_method",
    "end_date",
)


def read_task(task: TaskXComs) -> TaskView | None:
    for view in _read_views(**task.to_json()):
        owns_job = bool(view.job and get_state_backend().get(TaskScope(**task.to_json()), STATE_KEY))
        return replace(view, owns_job=owns_job)
    return None


def read_run(dag_id: str, run_id: str) -> RunView | None:
    with create_session() as session:
        state = session.scalar(select(DagRun.state).filter_by(dag_id=dag_id, run_id=run_id))
    if state is None:
        return None
    return RunView(str(state), [view for view in _read_views(dag_id=dag_id, run_id=run_id) if view.is_ours])


def read_tries(task: TaskXComs) -> Tries:
    """Empty if the list cannot be read, as when workers keep their state in a backend of their own."""
    stored = get_state_backend().get(TaskScope(**task.to_json()), TRIES_KEY)
    with suppress(InvalidInputError, ValueError):
        return Tries.from_json(json.loads(stored)) if stored else Tries()
    return Tries()


def write_stop(task: TaskXComs, job_arn: str | None, reason: str) -> None:
    """Committed on return. With no `job_arn` the note matches no job, which withdraws it."""
    where, note = task.to_json(), StopRequest(job_arn, reason).to_json()
    stored = resolve_xcom_backend().serialize_value(note, key=StopRequest.key, **where)
    XComModel.set(StopRequest.key, stored, serialize=False, **where)


def write_audit(task: TaskXComs, event: str, user: str, details: dict[str, Any]) -> None:
    entry = Log(event=event, owner=user, owner_display_name=user, extra=json.dumps(details), **task.to_json())
    with create_session() as session:
        session.add(entry)


def _read_views(**where: Any) -> list[TaskView]:
    columns = [getattr(TaskInstance, name) for name in _TASK_COLUMNS]
    index_label = TaskInstance.rendered_map_index.label("index_label")  # type: ignore[attr-defined]
    tasks = select(*columns, index_label).select_from(TaskInstance).filter_by(**where)
    xcoms = select(XComModel.task_id, XComModel.map_index, XComModel.key, XComModel.value).filter_by(**where)
    stored: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    with create_session() as session:
        rows = session.execute(tasks.order_by(TaskInstance.task_id, TaskInstance.map_index)).all()
        for xcom in session.execute(xcoms.where(XComModel.key.in_([*_READERS, *_JOB_READERS]))):
            stored[xcom.task_id, xcom.map_index][xcom.key] = xcom
    now = datetime.now(UTC)
    return [_task_view(row, stored[row.task_id, row.map_index], now, alone="task_id" in where) for row in rows]


def _task_view(row: Any, xcoms: dict[str, Any], now: datetime, *, alone: bool) -> TaskView:
    runs_jobs, is_sensor = JobStatus.key in xcoms or row.operator in JOB_OPERATORS, row.operator == "JobSensor"
    readers = _READERS | _JOB_READERS if runs_jobs else _READERS
    values: dict[str, Any] = {}
    unreadable = {}
    for key in xcoms.keys() & readers.keys():
        name, read = readers[key]
        try:
            values[name] = read(_resolved(xcoms[key]))
        except (UnreadableStatusError, InvalidInputError) as error:
            unreadable[key] = str(error)
    # Each list costs a query, so a run's page reads it only where there can be more than one job.
    job = values["status"].job if "status" in values else None
    if runs_jobs and (alone or row.try_number > 1 or (job and job.is_evaluation)):
        values["tries"] = read_tries(TaskXComs.of(row))
    # A task that its trigger woke is scheduled too, but has a method to resume with. So is a sensor between pokes.
    starting = row.state in {"scheduled", "queued"} and not row.next_method and not is_sensor
    return TaskView(
        row.dag_id,
        row.run_id,
        row.task_id,
        row.map_index,
        label=row.task_id if row.map_index < 0 else f"{row.task_id} [{row.index_label}]",
        state=row.state,
        now=now,
        ended_at=row.end_date,
        between_tries=starting or row.state in {None, "up_for_retry", "restarting"},
        runs_jobs=runs_jobs,
        is_sensor=is_sensor,
        unreadable=unreadable,
        **values,
    )


def _resolved(row: Any) -> Any:
    """Our values are plain JSON. Airflow's deserializer, which builds any object an edited value names, is kept out."""
    value, backend = row.value, resolve_xcom_backend()
    if isinstance(value, str):  # Airflow's XCom editor stores JSON text.
        with suppress(ValueError):
            value = json.loads(value)
    is_ours = isinstance(value, dict) and not {"updated_at", "job_arn"}.isdisjoint(value)
    if is_ours or backend is BaseXCom or any(mark in json.dumps(value) for mark in ('"__classname__"', '"__type"')):
        return value
    try:
        return backend.deserialize_value(row)
    except Exception as error:
        log.warning("The XCom backend could not read a job's status: %r", error)
        raise UnreadableStatusError(
            f"The XCom backend raised {type(error).__name__}. Give the API server access to the backend's storage."
        ) from error
