"""The private parts of Airflow's Task SDK that workers and triggers need.

The imports are inside the functions, so that a name which Airflow moves cannot keep a DAG from parsing.

In a loop, Airflow picks the iteration from the caller, never from an argument. A worker or a trigger therefore reaches
the XComs of its own iteration, of the one before, and of tasks outside any loop. A trigger is recognized by a context
variable, so it must call these functions through `asyncio.to_thread`, or in a copy of its own context.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, TypeVar, cast

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat import HAS_LOOPS

T = TypeVar("T")

_XCOM = "airflow.sdk.execution_time.xcom:XCom"
_TASK = "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance"
_IDS = ("dag_id", "run_id", "task_id")
#: `agentrft doctor` checks that each exists, and takes these keyword arguments.
PRIVATE_NAMES: dict[str, tuple[str, ...]] = {
    f"{_XCOM}.get_one": (*_IDS, "key", "map_index", *(["_previous_iteration"] if HAS_LOOPS else [])),
    f"{_XCOM}.get_all": (*_IDS, "key"),
    f"{_XCOM}.set": (*_IDS, "map_index"),
    f"{_TASK}.get_task_states": ("map_index", "task_ids", "run_ids"),
    f"{_TASK}.get_task_breadcrumbs": (),
    "airflow.sdk.log:redact": (),
    "airflow.sdk.log:_secrets_masker": (),
}
if HAS_LOOPS:
    PRIVATE_NAMES |= {f"{_TASK}.loop": (), "airflow.sdk.definitions._internal.loop:get_enclosing_loop": ()}


def identify(ti: Any) -> TaskInstanceId:
    """`ti` is a worker's `context["ti"]`. A trigger's own task instance does not know its iteration."""
    ids = (ti.dag_id, ti.run_id, ti.task_id, -1 if ti.map_index is None else ti.map_index)
    loop = getattr(ti, "loop", None)
    return TaskInstanceId(*ids, loop.index, loop.trajectory, str(ti.region_id)) if loop else TaskInstanceId(*ids)


def dag_version(ti: Any) -> str | None:
    """The bundle's version, such as a Git commit. For a plain folder, the id of the DAG version in Airflow."""
    version = getattr(getattr(ti, "bundle_instance", None), "version", None) or getattr(ti, "dag_version_id", None)
    return str(version) if version else None


def enclosing_loop(task: Any) -> str | None:
    """The group id of the loop that holds this operator."""
    if not HAS_LOOPS:
        return None
    from airflow.sdk.definitions._internal.loop import get_enclosing_loop

    loop = get_enclosing_loop(task)
    return loop.group_id if loop else None


def loop_gate(task: Any) -> Any:
    """The operator with which Airflow ends each round of this task's loop, or None. Its `until` may be None."""
    loop = enclosing_loop(task)
    return task.dag.get_task(task.dag.task_group_dict[loop].gate_task_id) if loop else None


def pull_xcom(task: TaskInstanceId, key: str, *, previous_iteration: bool = False) -> Any:
    """None if there is none, for which Airflow logs an error."""
    from airflow.sdk.execution_time.xcom import XCom

    earlier = {"_previous_iteration": True} if previous_iteration else {}
    return XCom.get_one(key=key, **_address(task), **earlier)


def pull_all_xcoms(task: TaskInstanceId, key: str) -> list[Any]:
    """For a worker: the value of each instance of the task that has one, by iteration and then by map index.

    From outside the task's loop that covers every iteration, and from inside only the caller's. Logs no error.
    """
    from airflow.sdk.execution_time.xcom import XCom

    return list(XCom.get_all(key=key, dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id) or [])


def push_xcom(task: TaskInstanceId, key: str, value: Any) -> None:
    """On Airflow 3.4 a trigger may write only while its task is deferred, so not from `on_kill`."""
    from airflow.sdk.execution_time.xcom import XCom

    XCom.set(key, value, **_address(task))


def latest_states(
    dag_id: str, run_id: str, task_ids: list[str], map_index: int | None = None
) -> dict[tuple[str, int], str | None]:
    """By task id and map index, the state of each instance. For a task in a loop, that of its latest iteration."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    found = RuntimeTaskInstance.get_task_states(dag_id, map_index=map_index, task_ids=task_ids, run_ids=[run_id])
    return parse_states(found.get(run_id, {}), task_ids)


def parse_states(found: dict[str, str | None], task_ids: Collection[str]) -> dict[tuple[str, int], str | None]:
    """One run's part of what `get_task_states` returns, by task id and map index."""
    states = {}
    for key, state in found.items():
        # A mapped instance is named `<task id>_<index>`, and a task id may itself end so.
        task_id, _, index = (key, "", "-1") if key in task_ids else key.rpartition("_")
        states[task_id, int(index)] = state
    return states


def ended_in_loops(dag_id: str, run_id: str, task_ids: Collection[str]) -> dict[TaskInstanceId, str]:
    """For a worker: the state of each instance of these looped tasks that has ended, by iteration and map index.

    Airflow does not give a mapped instance's iteration. Its task has one region in each iteration, and their ids sort
    by age, so the iteration is counted from those. The trajectory is not known.
    """
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    rows = RuntimeTaskInstance.get_task_breadcrumbs(dag_id, run_id)
    ended = {}
    for task_id in task_ids:
        own = [row for row in rows if row["task_id"] == task_id and "region_id" in row]
        regions = sorted({str(row["region_id"]) for row in own})
        for row in own:
            region = str(row["region_id"])
            # A mapped task that was skipped before it expanded has no index either.
            iteration = row["region_index"] if row["map_index"] < 0 < row["region_index"] else regions.index(region) + 1
            ended[TaskInstanceId(dag_id, run_id, task_id, row["map_index"], iteration, region_id=region)] = row["state"]
    return dict(sorted(ended.items(), key=lambda entry: (entry[0].iteration, entry[0].map_index)))


def is_about_a_replaced_try(error: Exception) -> bool:
    """Whether Airflow 3.4 refused a call because the caller's try was cleared, retried or deleted."""
    detail = getattr(getattr(error, "error", None), "detail", None)
    return isinstance(detail, dict) and detail.get("status_code") in {403, 410}


def redact(value: T) -> T:
    """With the secrets hidden that Airflow would hide in the task's log."""
    from airflow.sdk.log import redact  # type: ignore[attr-defined]

    return cast("T", redact(value))


def masked_secrets() -> list[str]:
    """What Airflow hides in this task's log, such as the passwords of the connections that its DAG file has read."""
    from airflow.sdk.log import _secrets_masker  # type: ignore[attr-defined]

    return [re.sub(r"(?s)\\(.)", r"\1", pattern) for pattern in _secrets_masker().patterns]


def _address(task: TaskInstanceId) -> dict[str, Any]:
    return {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task.task_id, "map_index": task.map_index}
