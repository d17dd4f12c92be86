"""What the panel reads from Airflow's database, and the little that it writes. Only the API server imports this.

Airflow 3.3 keeps one row for a task instance. Airflow 3.4 keeps one for each try, with XComs of its own, and places
it in a *region*: the expansion of a mapped task, or a loop.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from airflow.jobs.job import Job
from airflow.models import DagModel, DagRun, Log, TaskInstance, Trigger, Variable
from airflow.models.xcom import XComModel
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.execution_time.xcom import resolve_xcom_backend
from airflow.state import TaskScope, get_state_backend
from airflow.utils.session import create_session
from sqlalchemy import Text, cast, select
from sqlalchemy.orm import Session

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS
from airflow_agentrft.runtime.compat.database import identify_row

#: The states of a try that has not run. Airflow 3.3 keeps the previous try's XComs during them.
_NOT_RUN = {None, "scheduled", "queued", "up_for_retry", "restarting", "skipped", "upstream_failed", "removed"}
_COLUMNS = (
    "id",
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
_COLUMNS_OF_3_4 = ("region_id", "region_index", "working_set")

#: `agentrft doctor` checks that each exists, and takes these keyword arguments.
PRIVATE_NAMES: dict[str, tuple[str, ...]] = {}
if HAS_LOOPS:
    PRIVATE_NAMES |= {
        "airflow.models.dynamic_region:DynamicRegion": (),
        "airflow.models.xcom:XComModel.set_for_attempt": ("task_instance_id", "key", "value", "serialize"),
        "airflow.sdk.bases.xcom:BaseXCom._load": (),
        "airflow.sdk.bases.xcom:BaseXCom._store": (),
        "airflow.sdk.bases.xcom:XComCoordinate": (),
    }


@dataclass(frozen=True)
class Triggerer:
    """The one that holds a deferred task's trigger."""

    #: By Airflow's own health check, which also fails when the triggers' event loop hangs.
    alive: bool
    started_at: datetime | None


@dataclass(frozen=True)
class InstanceRow:
    """The latest try of a task instance."""

    task: TaskInstanceId
    try_id: UUID
    #: What Airflow's UI calls a mapped instance: its `map_index_template`, or else its index.
    map_label: str | None
    #: `removed` for an iteration that was discarded when its loop was cleared.
    state: str | None
    operator: str | None
    try_number: int
    #: The method that a deferred task resumes with.
    next_method: str | None
    end_date: datetime | None
    #: None on Airflow 3.3.
    region_id: UUID | None
    region_index: int
    #: The XComs that were asked for, as their rows hold them. `load_xcom` turns one into its value.
    xcoms: dict[str, Any]
    #: None unless the task is deferred and a triggerer has claimed its trigger.
    triggerer: Triggerer | None = None


#: Takes an XCom's key, and its value as JSON text.
Parse = Callable[[str, str], Any]


def parse_json(key: str, text: str) -> Any:
    return json.loads(text)


def run_state(dag_id: str, run_id: str) -> str | None:
    """None if there is no such run."""
    with create_session() as session:
        state = session.scalar(select(DagRun.state).filter_by(dag_id=dag_id, run_id=run_id))
    return None if state is None else str(state)


def instances(
    dag_id: str,
    run_id: str,
    task_id: str | None = None,
    map_index: int | None = None,
    *,
    xcom_keys: Collection[str] = (),
    parse: Parse = parse_json,
) -> list[InstanceRow]:
    """The task instances of a run, ordered by task, map index and iteration.

    On every version, a task that was cleared or will retry has the XComs of its previous try until it runs again.
    """
    where = {"dag_id": dag_id, "run_id": run_id} | ({} if task_id is None else {"task_id": task_id})
    with create_session() as session:
        tries = {task: rows for task, rows in _tries(session, where).items() if map_index in {None, task.map_index}}
        xcoms = _xcoms(session, where, [row for rows in tries.values() for row in rows], xcom_keys, parse)
        deferred = any(rows[0].state == "deferred" for rows in tries.values())
        triggerers = _triggerers(session, where) if deferred else {}
    return [_instance(task, tries[task], xcoms, triggerers) for task in sorted(tries)]


def with_xcoms(rows: list[InstanceRow], keys: Collection[str]) -> list[InstanceRow]:
    """These task instances of one run, with more of their XComs."""
    if not rows:
        return []
    task = rows[0].task
    tries = [SimpleNamespace(id=row.try_id, task_id=row.task.task_id, map_index=row.region_index) for row in rows]
    with create_session() as session:
        found = _xcoms(session, {"dag_id": task.dag_id, "run_id": task.run_id}, tries, keys)
    return [replace(row, xcoms=row.xcoms | found.get(row.try_id, {})) for row in rows]


def task_state(row: InstanceRow, key: str) -> Any:
    """A value of the task's state store. None if it is absent, as when workers use a backend of their own."""
    region: dict[str, Any] = {} if row.region_id is None else {"region_id": row.region_id}
    scope = TaskScope(row.task.dag_id, row.task.run_id, row.task.task_id, row.region_index, **region)
    stored = get_state_backend().get(scope, key)
    return json.loads(stored) if stored else None


def variable_starting_with(prefix: str) -> str | None:
    """The provider's keys end in a date, and this gives the latest."""
    with create_session() as session:
        matching = select(Variable).where(Variable.key.startswith(prefix, autoescape=True))
        found = session.scalar(matching.order_by(Variable.key.desc()))
        return found.val if found else None


def variables_starting_with(prefix: str) -> dict[str, str]:
    with create_session() as session:
        matching = select(Variable).where(Variable.key.startswith(prefix, autoescape=True))
        return {each.key: each.val or "" for each in session.scalars(matching)}


def existing_dags(dag_ids: Collection[str]) -> set[str]:
    with create_session() as session:
        return set(session.scalars(select(DagModel.dag_id).where(DagModel.dag_id.in_(dag_ids))))


def has_xcom_backend() -> bool:
    """Whether a custom backend may keep XComs outside the database."""
    return resolve_xcom_backend() is not BaseXCom


def load_xcom(stored: Any) -> Any:
    """The value that an XCom's row stands for. This builds any object that the row names."""
    backend, result = resolve_xcom_backend(), SimpleNamespace(value=stored)
    # In 3.4 a backend may define `load_value` or `deserialize_value`, and `_load` picks between them.
    return backend._load(result) if HAS_LOOPS else backend.deserialize_value(result)


def set_xcom(row: InstanceRow, key: str, value: Any) -> None:
    """Write through the XCom backend, as the task itself would. Committed on return."""
    backend, task = resolve_xcom_backend(), row.task
    if HAS_LOOPS:
        from airflow.sdk.bases.xcom import XComCoordinate

        stored = backend._store(XComCoordinate(task.dag_id, task.run_id, task.task_id), task.map_index, key, value)
        # `XComModel.set` finds no task instance inside a loop.
        XComModel.set_for_attempt(task_instance_id=row.try_id, key=key, value=stored, serialize=False)
    else:
        XComModel.set(key, backend.serialize_value(value, key=key, **_key(task)), serialize=False, **_key(task))


def add_audit_entry(row: InstanceRow, event: str, user: str, details: dict[str, Any]) -> None:
    # Airflow 3.3 ignores `task_instance_id`. In 3.4 it tells the iterations of a loop apart.
    where: dict[str, Any] = _key(row.task) | {"task_instance_id": row.try_id}
    with create_session() as session:
        session.add(Log(event=event, owner=user, owner_display_name=user, extra=json.dumps(details), **where))


def add_dag_audit_entry(dag_id: str, event: str, user: str, details: dict[str, Any]) -> None:
    with create_session() as session:
        session.add(Log(event=event, owner=user, owner_display_name=user, extra=json.dumps(details), dag_id=dag_id))


def last_audit_entry(
    dag_ids: Collection[str], events: Collection[str], containing: str
) -> tuple[str, str, datetime, str] | None:
    """The event, user, time and details of the latest entry whose details contain this text."""
    where = Log.event.in_(events), Log.dag_id.in_(dag_ids), Log.extra.contains(containing, autoescape=True)
    with create_session() as session:
        entry = session.scalar(select(Log).where(*where).order_by(Log.id.desc()).limit(1))
        return (entry.event, str(entry.owner), entry.dttm, str(entry.extra)) if entry else None


def _key(task: TaskInstanceId) -> dict[str, Any]:
    return {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task.task_id, "map_index": task.map_index}


def _instance(
    task: TaskInstanceId, tries: list[Any], xcoms: dict[UUID, dict[str, Any]], triggerers: dict[UUID, Triggerer]
) -> InstanceRow:
    live = next((row for row in tries if not HAS_LOOPS or row.working_set), None)
    latest, state = (live, live.state) if live else (tries[0], "removed")
    writers = [latest, *tries] if state in _NOT_RUN else [latest]
    return InstanceRow(
        task=task,
        try_id=latest.id,
        map_label=latest.map_label if task.is_mapped else None,
        state=state,
        operator=latest.operator,
        try_number=latest.try_number,
        next_method=latest.next_method,
        end_date=latest.end_date,
        region_id=latest.region_id if HAS_LOOPS else None,
        region_index=latest.map_index,
        xcoms=next((xcoms[row.id] for row in writers if row.id in xcoms), {}),
        triggerer=triggerers.get(latest.id),
    )


def _triggerers(session: Session, where: dict[str, str]) -> dict[UUID, Triggerer]:
    """By the id of each deferred try."""
    query = select(TaskInstance.id, Trigger.triggerer_id).select_from(TaskInstance).filter_by(**where, state="deferred")
    query = query.join(Trigger, Trigger.id == TaskInstance.trigger_id).where(Trigger.triggerer_id.is_not(None))
    claims = session.execute(query).all()
    jobs = session.scalars(select(Job).where(Job.id.in_({job_id for _, job_id in claims})))
    known: dict[int | None, Triggerer] = {job.id: Triggerer(job.is_alive(), job.start_date) for job in jobs}
    # `airflow db clean` deletes the row of a triggerer that has long been dead.
    return {try_id: known.get(job_id) or Triggerer(False, None) for try_id, job_id in claims}


def _tries(session: Session, where: dict[str, str]) -> dict[TaskInstanceId, list[Any]]:
    """The rows of each task instance's tries, the latest first."""
    names = (*_COLUMNS, *_COLUMNS_OF_3_4) if HAS_LOOPS else _COLUMNS
    label = TaskInstance.rendered_map_index.label("map_label")  # type: ignore[attr-defined]
    query = select(*(getattr(TaskInstance, name).label(name) for name in names), label).select_from(TaskInstance)
    query = query.filter_by(**where).order_by(TaskInstance.try_number.desc())
    rows = session.execute(query.execution_options(include_all_attempts=True)).all()
    if HAS_LOOPS:
        from airflow.models.dynamic_region import DynamicRegion

        # While the session holds the regions, `identify_row` needs no query for each row.
        regions = select(DynamicRegion).filter_by(dag_id=where["dag_id"], run_id=where["run_id"])
        session.info["agentrft_regions"] = session.scalars(regions).all()
    tries = defaultdict(list)
    for row in rows:
        tries[identify_row(row, session)].append(row)
    return tries


def _xcoms(
    session: Session, where: dict[str, str], tries: list[Any], keys: Collection[str], parse: Parse = parse_json
) -> dict[UUID, dict[str, Any]]:
    """By the id of the try that wrote them."""
    ids = {(each.task_id, each.map_index): each.id for each in tries}
    query = select(XComModel.task_id, XComModel.map_index, XComModel.key).filter_by(**where)
    query = query.add_columns(cast(XComModel.value, Text).label("text"))
    if HAS_LOOPS:
        query = query.add_columns(XComModel.task_instance_id).execution_options(include_all_attempts=True)
    if len(indexes := {each.map_index for each in tries}) == 1:  # Spare one trial's page the XComs of its whole sweep.
        query = query.where(XComModel.map_index.in_(indexes))
    query = query.where(XComModel.task_id.in_({each.task_id for each in tries}))
    found: dict[UUID, dict[str, Any]] = defaultdict(dict)
    for xcom in session.execute(query.where(XComModel.key.in_(keys))):
        if owner := xcom.task_instance_id if HAS_LOOPS else ids.get((xcom.task_id, xcom.map_index)):
            found[owner][xcom.key] = parse(xcom.key, xcom.text or "null")
    return found
