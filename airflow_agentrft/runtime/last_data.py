"""Remembers which DAG run last went ahead with which data, for `skip_if_unchanged`.

It is kept in an Airflow Variable. A task's state store and XComs belong to one run, and Airflow finds earlier runs
only by their logical dates, which manual and asset-triggered runs lack.
"""

from dataclasses import dataclass
from typing import Any

from airflow.sdk import Variable

from airflow_agentrft.formats import Stored
from airflow_agentrft.rendered import digest
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.compat.task_sdk import enclosing_loop, identify
from airflow_agentrft.runtime.reporting import PLAN_KEY

#: Airflow allows 250 characters in a Variable's key, and as many in a DAG's id alone.
_MAX_NAME = 200


@dataclass(frozen=True)
class LastData(Stored):
    stored_name = "record of the last prepared data"

    run_id: str
    rows_digest: str


def run_that_had(ti: Any, rows_digest: str) -> str | None:
    """The last run that went ahead, if it had these rows, and nothing in it failed or was only planned."""
    if (stored := Variable.get(_key(ti), default=None, deserialize_json=True)) is None:
        return None
    last = LastData.from_json(stored)
    run: dict[str, Any] = {"dag_id": ti.dag_id, "run_ids": [last.run_id]}
    if last.rows_digest != rows_digest or not ti.get_dr_count(states=["success"], **run):
        return None
    # Only a run's last tasks decide its state, so one that always runs, such as a message, hides a failed job.
    if ti.get_ti_count(states=["failed", "upstream_failed"], **run):
        return None
    return None if _only_planned(ti, last.run_id) else last.run_id


def _only_planned(ti: Any, run_id: str) -> bool:
    """A job task with `plan_only` skips, so its run succeeds without having used the data."""
    downstream = upstream.as_written(ti.task).get_flat_relatives(upstream=False)
    plain = sorted(task.task_id for task in downstream if not enclosing_loop(task))
    if plain and any(ti.xcom_pull(task_ids=plain, key=PLAN_KEY, run_id=run_id)):
        return True
    # Airflow gives no XCom of another run's loop. A skipped task that may have had `plan_only` counts as planned.
    looped = [task.task_id for task in downstream if enclosing_loop(task) and upstream.argument(task, "plan_only")]
    return bool(looped and ti.get_ti_count(dag_id=ti.dag_id, run_ids=[run_id], task_ids=looped, states=["skipped"]))


def remember(ti: Any, rows_digest: str) -> None:
    Variable.set(
        _key(ti),
        LastData(ti.run_id, rows_digest).to_json(),
        description="What skip_if_unchanged compares with. Delete it to make the next run go ahead.",
        serialize_json=True,
    )


def _key(ti: Any) -> str:
    task = identify(ti)
    in_round = f"{task.task_id}:round{task.iteration}" if task.in_loop else task.task_id
    names = [task.dag_id, in_round, *([str(task.map_index)] if task.is_mapped else [])]
    name = ":".join(names)
    return f"agentrft_last_data:{name if len(name) <= _MAX_NAME else digest(names)}"
