"""Remembers the data and the downstream tasks of the last run that did not skip, for `skip_if_unchanged`.

It is kept in an Airflow Variable. A task's state store and XComs belong to one run, and Airflow finds earlier runs
only by their logical dates, which manual and asset-triggered runs lack.
"""

from dataclasses import dataclass, replace
from typing import Any

from airflow.sdk import Variable

from airflow_agentrft.formats import Stored
from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.compat.task_sdk import enclosing_loop, identify, latest_states
from airflow_agentrft.runtime.kinds import TaskKind, is_kind
from airflow_agentrft.runtime.reporting import PLAN_KEY
from airflow_agentrft.runtime.upstream import Task

#: Airflow allows 250 characters in a Variable's key, and as many in a DAG's id alone.
_MAX_NAME = 200
_FAILED = ("failed", "upstream_failed")
_USES_A_MODEL = TaskKind.GATE | TaskKind.REVIEW | TaskKind.PROMOTION | TaskKind.DEPLOYMENT


@dataclass(frozen=True)
class LastData(Stored):
    stored_name = "record of the last prepared data"

    run_id: str
    rows_digest: str
    #: Release 0.2 stored neither of these.
    work_digest: str | None = None
    map_index: int | None = None


class LastRun:
    """The record of one task.

    :param subject: what tells a mapped instance from the others. Its index changes whenever the list does.
    """

    def __init__(self, ti: Any, subject: object, rows_digest: str, work_digest: str) -> None:
        me = identify(ti)
        self._ti = ti
        self._task = upstream.as_written(ti.task)
        self._now = LastData(me.run_id, rows_digest, work_digest, me.map_index)
        names = [me.dag_id, f"{me.task_id}:round{me.iteration}" if me.in_loop else me.task_id]
        self._key = _key([*names, digest(subject)[:16]] if me.is_mapped else names)
        self._key_by_index = _key([*names, str(me.map_index)]) if me.is_mapped else None

    def same_run(self) -> str | None:
        """The last run that went ahead, if it had these rows and this work, and has done it or is doing it."""
        now, last = self._now, _read(self._key) or _read(self._key_by_index)
        if last is None or last.run_id == now.run_id or last.rows_digest != now.rows_digest:
            return None
        if last.work_digest is None:  # From now on, a change of the work counts.
            last = replace(now, run_id=last.run_id)
            self._write(last)
        return last.run_id if last.work_digest == now.work_digest and self._uses_the_data(last) else None

    def claim(self) -> None:
        self._write(self._now)

    def _write(self, last: LastData) -> None:
        description = "What skip_if_unchanged compares with. Delete it to make the next run go ahead."
        Variable.set(self._key, last.to_json(), description=description, serialize_json=True)
        if _read(self._key_by_index):
            Variable.delete(str(self._key_by_index))

    def _uses_the_data(self, last: LastData) -> bool:
        me, ti, index = self._task, self._ti, -1 if last.map_index is None else last.map_index
        downstream = {task.task_id: task for task in _work_after(me)}
        states = latest_states(ti.dag_id, last.run_id, [me.task_id, *downstream])
        if states.get((me.task_id, index), "removed") in (*_FAILED, "skipped", "removed"):
            return False
        # A task that is mapped over this one's output has an instance for each instance that succeeded.
        passed = sorted(number for (name, number), state in states.items() if (name, state) == (me.task_id, "success"))
        own, shared = list[tuple[Task, str | None]](), list[tuple[Task, str | None]]()
        for task in downstream.values():
            its = {number: state for (name, number), state in states.items() if name == task.task_id}
            if index in its and not task.is_mapped and _group(task) == _group(me):
                own.append((task, its[index]))
            elif index in passed and index >= 0 and sorted(its) == list(range(len(passed))):
                own.append((task, its[passed.index(index)]))
            else:
                (shared if index >= 0 else own).extend((task, state) for state in its.values())
        # A task that waits for all instances is `upstream_failed` when any other one fails.
        jobs_shared = not own or any(is_kind(task, TaskKind.JOB) for task, _ in shared)
        if any(state == "failed" or (jobs_shared and state in _FAILED) for _, state in shared):
            return False
        if any(state in _FAILED for _, state in own):
            return False
        # When a run times out or is marked as failed, Airflow skips the tasks that have not ended.
        if ti.get_dr_count(dag_id=ti.dag_id, run_ids=[last.run_id], states=["failed"]) and any(
            state != "success" and (is_kind(task, TaskKind.JOB) or task.task_id in me.downstream_task_ids)
            for task, state in own or shared
        ):
            return False
        return not self._only_planned(last.run_id, list(downstream.values()))

    def _only_planned(self, run_id: str, downstream: list[Task]) -> bool:
        """A job task with `plan_only` skips, so its run succeeds without having used the data."""
        ti = self._ti
        plain = sorted(task.task_id for task in downstream if not enclosing_loop(task))
        if plain and any(ti.xcom_pull(task_ids=plain, key=PLAN_KEY, run_id=run_id)):
            return True
        # Airflow gives no XCom of another run's loop. A skipped task that may have had `plan_only` counts as planned.
        ids = [task.task_id for task in downstream if enclosing_loop(task) and upstream.argument(task, "plan_only")]
        return bool(ids and ti.get_ti_count(dag_id=ti.dag_id, run_ids=[run_id], task_ids=ids, states=["skipped"]))


def _work_after(data: Task) -> list[Task]:
    """The tasks downstream, except those that only act on a finished model. To mend one of those takes no new job."""
    downstream = data.get_flat_relatives(upstream=False)
    jobs = [task for task in downstream if is_kind(task, TaskKind.JOB | TaskKind.WAIT)]
    needed = set(data.downstream_task_ids)
    for job in jobs:
        needed |= {job.task_id, *job.get_flat_relative_ids(upstream=True)}
    later = {task.task_id for task in downstream if is_kind(task, _USES_A_MODEL)}
    for task in downstream:
        has_model = is_kind(task, TaskKind.JOB | TaskKind.WAIT) and not is_kind(task, TaskKind.EVALUATION)
        if is_kind(task, _USES_A_MODEL) or (has_model and upstream.argument(task, "wait_for_completion") is not False):
            later |= task.get_flat_relative_ids(upstream=False)
    return [task for task in downstream if task.task_id in needed or task.task_id not in later]


def _group(task: Task) -> str | None:
    """The id of the mapped group that the task is in, or the task's own if it is mapped."""
    group = task.get_closest_mapped_task_group()
    return str(task.task_id) if task.is_mapped else group and group.group_id


def _read(key: str | None) -> LastData | None:
    stored = Variable.get(key, default=None, deserialize_json=True) if key else None
    return None if stored is None else LastData.from_json(stored)


def _key(names: list[str]) -> str:
    name = ":".join(names)
    return f"agentrft_last_data:{name if len(name) <= _MAX_NAME else digest(names)}"
