"""The Airflow Variables that the provider keeps for a DAG run. Each key ends in a date, so that old ones can go."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Protocol

from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

#: A job runs for at most 28 days, and Airflow keeps its task's state for 30 more.
KEEP = timedelta(days=60)


class Variables(Protocol):
    def keys(self, prefix: str) -> Iterable[str]: ...
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: str, description: str) -> None: ...
    def delete(self, key: str) -> None: ...


def today() -> str:
    return f"{datetime.now(UTC):%Y%m%d}"


def run_prefix(family: str, task: TaskInstanceId) -> str:
    """What the keys of all of the run's tasks start with. `family` is a prefix such as `agentrft_budget_`."""
    return f"{family}{digest([task.dag_id, task.run_id])[:16]}_"


def key_without_date(family: str, task: TaskInstanceId, name: str) -> str:
    """A task instance that replaces another when a loop is rerun gets the same keys, as a cleared task does."""
    position = [task.task_id, task.map_index, *([task.iteration] if task.in_loop else [])]
    return f"{run_prefix(family, task)}{digest([position, name])[:16]}_"


def delete_expired(variables: Variables, family: str) -> None:
    """Delete the expired Variables of all runs. It never raises, since the next task will try again."""
    oldest = f"{datetime.now(UTC) - KEEP:%Y%m%d}"
    try:
        for key in variables.keys(family):
            if (ours := re.fullmatch(rf"{family}(?:[0-9a-f]{{16}}_){{2}}(?:.+_)?(\d{{8}})", key)) and ours[1] < oldest:
                variables.delete(key)
    except Exception as error:
        log.info("Old Variables %s... were not deleted: %r", family, error)
