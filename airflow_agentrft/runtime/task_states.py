"""Asks Airflow what state a task instance is in, from its worker or its trigger."""

from __future__ import annotations

import logging
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_agentrft.jobs.job import Job
    from airflow_agentrft.runtime.task_xcoms import TaskXComs

log = logging.getLogger(__name__)

#: States that only a person's action leaves a task in while its job runs. None is a cleared task.
_GIVEN_UP = {None, "failed", "success", "skipped", "upstream_failed", "removed", "restarting"}
#: A new try wipes its XComs and then adopts its job. This many looks, a poll apart, give it time to.
_LOOKS_FOR_ADOPTION = 6


def read_state(task: TaskXComs) -> str | None:
    """A deleted task reads as `removed`. A trigger has no public way to ask, so this uses a private call."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = RuntimeTaskInstance.get_task_states(
        task.dag_id, map_index=task.map_index, task_ids=[task.task_id], run_ids=[task.run_id]
    )
    key = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
    state: str | None = states[task.run_id][key] if states else "removed"
    return state


def read_states(dag_id: str, run_id: str, task_ids: list[str]) -> dict[tuple[str, int], str | None]:
    """By task id and map index, the state of every instance of these tasks."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    found = RuntimeTaskInstance.get_task_states(dag_id, task_ids=task_ids, run_ids=[run_id]).get(run_id, {})
    states = {}
    for key, state in found.items():  # A mapped instance is named `<task id>_<index>`, and an id may itself end so.
        task_id, _, index = (key, "", "-1") if key in task_ids else key.rpartition("_")
        states[task_id, int(index)] = state
    return states


def given_up(task: TaskXComs) -> bool:
    """Whether the task was marked, cleared or deleted. In doubt it was not: a healthy job must not be stopped."""
    try:
        return read_state(task) in _GIVEN_UP
    except Exception as error:
        log.warning("Could not read the task's state: %r", error)
        return False


def dropped_job(task: TaskXComs, job: Job, poll_interval: float) -> bool:
    """Whether the task has let go of the job whose trigger was just cancelled. In doubt it has not.

    Airflow cancels a trigger after a mark, a clear or a delete, but also when another triggerer has taken it over.
    """
    try:
        for _ in range(_LOOKS_FOR_ADOPTION):
            if (answer := _has_dropped(task, job)) is not None:
                return answer
            time.sleep(poll_interval)
        return _has_dropped(task, job) is not False
    except Exception as error:
        log.warning("Could not read the task's state: %r", error)
        return False


def _has_dropped(task: TaskXComs, job: Job) -> bool | None:
    """None while the task is at work and names no job."""
    state = read_state(task)
    if state in {"scheduled", "queued"}:
        # A cleared task stays here while its pool is full. So does one that another triggerer's copy of this trigger
        # woke, but then the job has ended, or is past its deadline, or that copy left a note.
        return not task.was_handed_back(job)
    if state in {"running", "deferred"}:
        # The same ids may by now belong to a cleared task's new try, or to a run that was deleted and made again.
        current = task.job_arn()
        return None if current is None else current != job.arn
    return state in _GIVEN_UP
