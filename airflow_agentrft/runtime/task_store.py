"""A task's state store, with a copy in Variables that survives a clear.

Since Airflow 3.4, clearing a task in the UI or through the REST API deletes its stored state. Clearing all of a mapped
task, or a loop's gate, replaces task instances with new ones that have none. Without the copy such a task would forget
its job, and could pay for a second one.
"""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable

from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs import variables
from airflow_agentrft.jobs.submission.record import STATE_KEY
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.runtime.compat.task_sdk import identify

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)

KEY_PREFIX = "agentrft_state_"
_UNWANTED_KEY = "agentrft_unwanted_job"


@dataclass(frozen=True)
class StateCopy(Stored):
    """One stored value, and the try that wrote it."""

    stored_name = "copy of a task's state"

    value: Any
    run_after: str
    try_number: int
    #: How often any task of the run had been cleared.
    run_clears: int
    key: str
    #: The task instance's label, such as `sft#2[3]`.
    task: str

    def precedes(self, later: StateCopy) -> bool:
        """False for the copy of a deleted run whose id has been used again, since its counters start over."""
        has_moved_on = later.try_number > self.try_number or later.run_clears > self.run_clears
        return later.run_after == self.run_after and has_moved_on


def stored_in_run(context: Context, key: str) -> dict[str, Any]:
    """What each task instance of the run last stored under `key`, by its label."""
    names = sorted(Variable.keys(variables.run_prefix(KEY_PREFIX, identify(context["ti"]))))
    copies = [StateCopy.from_json(json.loads(text)) for name in names if (text := Variable.get(name, default=None))]
    run_after = str(context["dag_run"].run_after)
    return {copy.task: copy.value for copy in copies if (copy.key, copy.run_after) == (key, run_after)}


def latest_copy(task: TaskInstanceId, key: str) -> Any:
    """What the task instance stored last under `key`, or None. For a trigger, which cannot read the state store."""
    names = Variable.keys(variables.key_without_date(KEY_PREFIX, task, key))
    return StateCopy.from_json(json.loads(Variable.get(max(names)))).value if names else None


def note_unwanted_job(task: TaskInstanceId, name: str) -> None:
    """A trigger calls this before it stops a job. The next try would otherwise adopt one whose record has no copy."""
    try:
        if not latest_copy(task, STATE_KEY):
            key = variables.key_without_date(KEY_PREFIX, task, _UNWANTED_KEY) + variables.today()
            copy = StateCopy(name, "", 0, 0, _UNWANTED_KEY, task.label)
            Variable.set(key, json.dumps(copy.to_json()), f"Tells {task} not to adopt a job that is being stopped.")
    except Exception as error:
        log.warning("Could not note that job %s is being stopped: %r", name, error)


def unwanted_job(task: TaskInstanceId) -> str | None:
    name: str | None = latest_copy(task, _UNWANTED_KEY)
    return name


class TaskStore:
    """Use it in place of `context["task_state_store"]` for whatever must outlive a clear."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context["task_state_store"]
        self._task = identify(context["ti"])
        #: By key, the Variables that hold its copies, oldest first.
        self._copies: dict[str, list[str]] = {}

    def get(self, key: str) -> Any:
        if (value := self._store.get(key)) is not None or not (names := self._copies_of(key)):
            return value
        copy = StateCopy.from_json(json.loads(Variable.get(names[-1])))
        if not copy.precedes(self._copy(key, None)):
            self._delete_copies(key)
            return None
        log.info("Airflow has deleted the task's stored state %r. Restoring it from the Variable %s.", key, names[-1])
        self._store.set(key, copy.value)
        return copy.value

    def set(self, key: str, value: Any, **options: Any) -> None:
        """`options` go to Airflow's store. The copy is kept for 60 days, whatever they say."""
        # The state store comes first, because it refuses the writes of a try that has been cleared.
        self._store.set(key, value, **options)
        name = variables.key_without_date(KEY_PREFIX, self._task, key) + variables.today()
        # One instance of a mapped task is enough to tidy up, and listing every key in each would be slow.
        if not self._copies_of(key) and self._task.map_index <= 0:
            variables.delete_expired(Variable, KEY_PREFIX)
        about = f"A copy of the stored state {key!r} of {self._task}, which survives a clear."
        Variable.set(name, json.dumps(self._copy(key, value).to_json()), about)
        self._delete_copies(key, but=name)

    def _copy(self, key: str, value: Any) -> StateCopy:
        run = self._context["dag_run"]
        try_number, clears = self._context["ti"].try_number, run.clear_number or 0
        return StateCopy(value, str(run.run_after), try_number, clears, key, self._task.label)

    def _copies_of(self, key: str) -> list[str]:
        if key not in self._copies:
            self._copies[key] = sorted(Variable.keys(variables.key_without_date(KEY_PREFIX, self._task, key)))
        return self._copies[key]

    def _delete_copies(self, key: str, but: str | None = None) -> None:
        for name in self._copies_of(key):
            if name != but:
                Variable.delete(name)
        self._copies[key] = [but] if but else []
