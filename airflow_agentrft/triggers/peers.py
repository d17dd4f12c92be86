"""Reads the curves of a mapped task's other instances, from the statuses that they keep for the panel."""

from __future__ import annotations

import logging

from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.runtime.xcom_values import JobStatus
from airflow_agentrft.stopping.history import Peers, Point

log = logging.getLogger(__name__)


def read_peers(xcoms: TaskXComs) -> Peers:
    """Only those that have a model or may still get one, so that no sweep stops its last hope. Empty on any error."""
    task = xcoms.task
    try:
        states = task_sdk.latest_states(task.dag_id, task.run_id, [task.task_id])
        # On Airflow 3.3 a cleared instance keeps its XComs until it starts again, so waiting tasks are left out.
        statuses = {
            index: (state, TaskXComs(task.with_map_index(index)).status())
            for (_, index), state in sorted(states.items())
            if index != task.map_index and state in {"success", "running", "deferred"}
        }
    except Exception as error:
        log.warning("The other trials cannot be read (%r), so this one is not compared with them for now.", error)
        return {}
    return {
        f"{task.task_id}[{index}]": _curves(status)
        for index, (state, status) in statuses.items()
        if status and status.job and (state == "success" or _is_on_its_way(status))
    }


def _is_on_its_way(status: JobStatus) -> bool:
    is_healthy = status.job is not None and status.job.status in {"InProgress", "Completed"}
    return is_healthy and not status.curves_stale and not status.stop_reason


def _curves(status: JobStatus) -> dict[str, list[Point]]:
    """Without those that have ended in NaN or infinity."""
    diverged = status.diverged
    return {
        name: [Point(int(step), value) for step, value in points]
        for name, points in status.curves.items()
        if name not in diverged
    }
