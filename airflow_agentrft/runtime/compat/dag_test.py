"""What `run_dag` needs from inside `dag.test()`: to register a DAG, to clear tasks, and to watch them run."""

from __future__ import annotations

import contextvars
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any

import pytest
from airflow import settings
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.dag_processing.collection import update_dag_parsing_results_in_db
from airflow.models import Connection, DagRun, TaskInstance, dagrun, import_all_models, taskinstance
from airflow.models.asset import AssetEvent
from airflow.models.base import Base
from airflow.sdk import DAG
from airflow.sdk.definitions import dag as dag_module
from airflow.sdk.execution_time import supervisor, task_runner
from airflow.sdk.serde import deserialize
from airflow.serialization.serialized_objects import LazyDeserializedDAG
from airflow.utils import db
from airflow.utils.session import create_session
from anyio import to_thread
from fastapi.dependencies import utils as dependencies
from pydantic import TypeAdapter
from sqlalchemy import delete, event, select
from sqlalchemy.orm import Session

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS, database

#: The tag with which Cadwyn marks a route that the newest version of the API has dropped.
_ONLY_IN_OLDER_VERSIONS = "_CADWYN_DELETED_ROUTE"
_SERVER_THREAD = "InProcessExecutionAPI-loop"


@contextmanager
def configured_database() -> Iterator[None]:
    """Connect this process to the SQLite file that the environment now names, and create Airflow's tables in it."""
    settings.configure_vars()
    settings.reconfigure_orm()
    event.listen(settings.engine, "connect", lambda raw, _: raw.execute("PRAGMA synchronous=OFF"))
    _create_tables()
    with pytest.MonkeyPatch.context() as patch:
        # The task runner builds the same validator for each template field, and a trainer has about thirty.
        patch.setattr(task_runner, "TypeAdapter", cache(TypeAdapter))
        _serve_newest_version_only(patch)
        _answer_quickly(patch)
        yield
    settings.dispose_orm()


def _create_tables() -> None:
    """What `airflow db migrate` does for a new database, less Alembic's record of its version."""
    import_all_models()
    Base.metadata.create_all(settings.get_engine())
    db.add_default_pool_if_not_exists()
    db.synchronize_log_template()


def _answer_quickly(patch: pytest.MonkeyPatch) -> None:
    """Each task makes dozens of requests to `dag.test()`'s API server, which takes them one at a time.

    For each of a request's dependencies, FastAPI would inspect its function anew, and hand it to a pool thread.
    """
    in_a_thread, inspect, inspected = to_thread.run_sync, dependencies.get_dependant, {}

    async def run_sync(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if threading.current_thread().name == _SERVER_THREAD:
            return contextvars.copy_context().run(function, *arguments)
        return await in_a_thread(function, *arguments, **options)

    def inspect_once(*, call: Callable[..., Any], **options: Any) -> Any:
        if threading.current_thread().name != _SERVER_THREAD:
            return inspect(call=call, **options)
        if (key := (id(call), repr(options))) not in inspected:  # The result holds `call`, so its id is not reused.
            inspected[key] = inspect(call=call, **options)
        return inspected[key]

    patch.setattr(to_thread, "run_sync", run_sync)
    patch.setattr(dependencies, "get_dependant", inspect_once)


def _serve_newest_version_only(patch: pytest.MonkeyPatch) -> None:
    """The API server would spend seconds on building its routes for older versions, which no task here speaks."""
    from airflow.api_fastapi.execution_api import routes, versions
    from cadwyn import HeadVersion, Version, VersionBundle

    every = versions.bundle
    newest = VersionBundle(HeadVersion(), Version(every.versions[0].value), api_version_var=every.api_version_var)
    patch.setattr(versions, "bundle", newest)
    for router in (routes.execution_api_router, routes.dag_runs.router):
        current = [route for route in router.routes if _ONLY_IN_OLDER_VERSIONS not in getattr(route, "tags", ())]
        patch.setattr(router, "routes", current)


def register(dags: list[DAG]) -> None:
    """`dag.test()` runs only DAGs that are in the database, and one built in a test is in no bundle."""
    with create_session() as session:
        DagBundlesManager().sync_bundles_to_db(session=session)
        session.flush()
        errors: dict[tuple[str, str], str] = {}
        serialized = [LazyDeserializedDAG.from_dag(dag) for dag in dags]
        update_dag_parsing_results_in_db("dags-folder", None, serialized, errors, None, set(), session=session)
    if errors:
        raise InvalidInputError(errors.values())


def replace_connections(connections: Mapping[str, Mapping[str, Any]]) -> None:
    with create_session() as session:
        session.execute(delete(Connection))
        session.add_all(Connection(conn_id=conn_id, **fields) for conn_id, fields in connections.items())


def reuse_run(
    patch: pytest.MonkeyPatch, run_id: str, is_cleared: Callable[[TaskInstanceId], bool], *, keep_task_state: bool
) -> None:
    """Make the next `dag.test()` clear some tasks of this run and go on with it, rather than start a new one."""

    def cleared_run(*, dag: Any, session: Session, **_: Any) -> DagRun:
        where = {"dag_id": dag.dag_id, "run_id": run_id}
        run: DagRun = session.scalars(select(DagRun).filter_by(**where)).one()
        chosen = [ti for task, ti in database.task_instances(session, **where).items() if is_cleared(task)]
        if HAS_LOOPS and not keep_task_state:
            for ti in chosen:
                database.discard_state(ti, session)
        clear = taskinstance.clear_task_instances_for_runs if HAS_LOOPS else taskinstance.clear_task_instances
        clear(chosen, session=session)
        run.dag = dag
        run.set_state("running")  # type: ignore[arg-type]
        session.commit()
        return run

    patch.setattr(dagrun, "get_or_create_dagrun", cleared_run)


@dataclass
class Activity:
    """What a task instance did over all of its tries, of which `dag.test()` keeps nothing."""

    #: What ended its latest time on a worker or in a trigger.
    error: BaseException | None = None
    errors: list[BaseException] = field(default_factory=list)
    deferrals: list[dict[str, Any]] = field(default_factory=list)

    def ended_with(self, error: BaseException | None) -> None:
        self.error = error
        self.errors += [error] if error else []


class Watcher:
    """Notes each task's activity, and mends the ways in which `dag.test()` differs from a real Airflow."""

    def __init__(self) -> None:
        self.current: TaskInstanceId | None = None
        self.activity: defaultdict[TaskInstanceId | None, Activity] = defaultdict(Activity)

    @contextmanager
    def watching(self, patch: pytest.MonkeyPatch) -> Iterator[None]:
        run_task, run_in_process = dag_module._run_task, supervisor.run_task_in_process
        run_trigger: Callable[..., Any] = dag_module._run_inline_trigger
        set_state = TaskInstance.set_state

        def task(*, ti: Any, **arguments: Any) -> Any:
            with create_session(scoped=False) as session:
                self.current = database.identify_row(ti, session)
            try:
                return run_task(ti=ti, **arguments)
            finally:
                self.current = None

        def worker(ti: Any, task: Any) -> supervisor.TaskRunResult:
            with self._noting_crashes() as activity:
                outcome = run_in_process(ti, task)
            if isinstance(outcome.error, KeyboardInterrupt):  # Airflow takes Ctrl-C for a failure, and goes on.
                raise outcome.error
            activity.ended_with(outcome.error)
            if outcome.state == "deferred":
                sent: Any = outcome.msg
                activity.deferrals.append({"classpath": sent.classpath, "kwargs": deserialize(sent.trigger_kwargs)})
            return outcome

        def trigger(instance: Any, ti: Any) -> Any:
            with self._noting_crashes(), _calling_as(ti):
                return run_trigger(instance, ti)

        def stay_deferred(ti: TaskInstance, state: str | None, **arguments: Any) -> bool:
            # `dag.test()` queues the task before it runs the trigger. A real Airflow does so after.
            return (ti.state, state) != ("deferred", "queued") and set_state(ti, state, **arguments)

        patch.setattr(dag_module, "_run_task", task)
        patch.setattr(dag_module, "_run_inline_trigger", trigger)
        patch.setattr(supervisor, "run_task_in_process", worker)
        patch.setattr(TaskInstance, "set_state", stay_deferred)
        patch.setattr(TaskInstance, "next_retry_datetime", lambda *_, **__: datetime(2000, 1, 1, tzinfo=UTC))
        try:
            yield
        finally:
            settings.get_session().remove()

    @contextmanager
    def _noting_crashes(self) -> Iterator[Activity]:
        activity = self.activity[self.current]
        try:
            yield activity
        except Exception as error:
            activity.ended_with(error)
            raise


@contextmanager
def _calling_as(ti: Any) -> Iterator[None]:
    """A real triggerer tells the API whose trigger is calling. Without that, no XCom in a loop can be reached."""
    with pytest.MonkeyPatch.context() as patch:
        if HAS_LOOPS:
            make_client = supervisor.InProcessTestSupervisor._api_client
            as_task = staticmethod(lambda: make_client(attempt_id=ti.id))
            patch.setattr(supervisor.InProcessTestSupervisor, "_api_client", as_task)
        yield


def stored_results(dag_id: str, run_id: str) -> dict[TaskInstanceId, dict[str, Any]]:
    """What the database holds about each task instance of the run."""
    with create_session() as session:
        query = select(AssetEvent).filter_by(source_dag_id=dag_id, source_run_id=run_id).order_by(AssetEvent.id)
        events = [(_source_of(each, session), each.extra) for each in session.scalars(query).all()]
        return {
            task: {
                "state": getattr(ti.state, "value", ti.state),
                "tries": ti.try_number,
                "xcom": {key: deserialize(value) for key, value in database.stored_xcoms(ti, session).items()},
                "store": database.stored_state(ti, session),
                "asset_events": [extra for source, extra in events if source == task],
            }
            for task, ti in database.task_instances(session, dag_id=dag_id, run_id=run_id).items()
        }


def _source_of(sent: Any, session: Session) -> TaskInstanceId:
    if not HAS_LOOPS:
        return TaskInstanceId(sent.source_dag_id, sent.source_run_id, sent.source_task_id, sent.source_map_index)
    any_try = {"include_all_attempts": True}
    ti = session.get(TaskInstance, sent.source_task_instance_id, execution_options=any_try)
    return database.identify_row(ti, session)
