"""Asks Airflow what state a task instance is in, from a worker or a trigger."""

from __future__ import annotations

import logging
import time

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.submission.record import STATE_KEY, Record
from airflow_agentrft.jobs.task_instance import ENDED_STATES, TaskInstanceId
from airflow_agentrft.runtime.compat import task_sdk
from airflow_agentrft.runtime.task_store import latest_copy
from airflow_agentrft.runtime.task_xcoms import TaskXComs

log = logging.getLogger(__name__)

#: Stands for the state of a loop's iteration that has not ended, which Airflow tells only for the latest iteration.
UNFINISHED = "unfinished"
#: States that only a person's action leaves a task in while its job runs. None is a cleared task.
_GIVEN_UP = {*ENDED_STATES, None, "restarting"}
#: A new try starts without XComs and then adopts its job. This many looks, a poll apart, give it time to.
_LOOKS_FOR_ADOPTION = 6


def read_state(task: TaskInstanceId) -> str | None:
    """A deleted task reads as `removed`. In a loop, a trigger gets the state of the task's latest iteration."""
    found = task_sdk.latest_states(task.dag_id, task.run_id, [task.task_id], task.map_index)
    latest = found.get((task.task_id, task.map_index), "removed")
    if task.region_id is None or latest == "restarting":
        return latest
    ended = task_sdk.ended_in_loops(task.dag_id, task.run_id, {task.task_id})
    for each, state in ended.items():
        if task.is_mapped and (each.region_id, each.map_index) == (task.region_id, task.map_index):
            return state
        if not task.is_mapped and each.iteration == task.iteration:
            return state if each.region_id == task.region_id else "removed"
    # The latest iteration may map over fewer values than this one.
    exists = found or task_sdk.latest_states(task.dag_id, task.run_id, [task.task_id])
    return UNFINISHED if exists else "removed"


def given_up(task: TaskInstanceId) -> bool:
    """Whether the task was marked, cleared or deleted. False if unknown, so that a healthy job is not stopped."""
    try:
        return read_state(task) in _GIVEN_UP
    except Exception as error:
        _report_unreadable(error)
        return False


def dropped_job(xcoms: TaskXComs, job: Job, poll_interval: float) -> bool:
    """After a trigger was cancelled, whether its task no longer wants the job. False if that is unknown.

    Airflow cancels a trigger after a mark, a clear or a delete. Airflow 3.3 also does when another triggerer takes it.
    """
    try:
        for _ in range(_LOOKS_FOR_ADOPTION):
            if (answer := _has_dropped(xcoms, job)) is not None:
                return answer
            time.sleep(poll_interval)
        return _has_dropped(xcoms, job) is not False
    except Exception as error:
        _report_unreadable(error)
        return False


def _has_dropped(xcoms: TaskXComs, job: Job) -> bool | None:
    """None while the task is at work and names no job."""
    state = read_state(xcoms.task)
    try:
        if state in {"scheduled", "queued"}:
            # A cleared task stays here while its pool is full. So does one that another triggerer's copy of this
            # trigger woke, but then the job has ended, or is past its deadline, or that copy left a note.
            return not xcoms.was_handed_back(job)
        if state in {"running", "deferred"}:
            # The same ids may by now belong to a cleared task's new try, or to a run that was deleted and made again.
            current = xcoms.job_arn()
            return None if current is None else current != job.arn
    except Exception as error:
        if not task_sdk.is_about_a_replaced_try(error):
            raise
        # A new try that is at work deals with the job itself. In a loop, the one at work may be another iteration.
        return state in {"scheduled", "queued"} or xcoms.task.in_loop or _records_another_job(xcoms.task, job)
    return state in _GIVEN_UP


def _records_another_job(task: TaskInstanceId, job: Job) -> bool:
    """True if the run was deleted and made again under its id. The new task knows nothing of the old one's job."""
    stored = latest_copy(task, STATE_KEY)
    return bool(stored) and Record.from_json(stored).name != job.name


def _report_unreadable(error: Exception) -> None:
    if isinstance(error, ImportError | AttributeError | TypeError):
        log.error(
            "This version of Airflow lacks a call that the provider needs (%r), so clearing or marking a task does "
            "not stop its job. Run `agentrft doctor`.",
            error,
        )
    else:
        log.warning("Could not read the task's state: %r", error)
