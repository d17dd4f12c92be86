"""With `plan_only`, a task checks the account for itself and for the tasks downstream, which will be skipped."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from airflow_agentrft.aws.errors import error_message
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.runtime import upstream
from airflow_agentrft.runtime.needs.findings import Status
from airflow_agentrft.runtime.needs.tasks import TaskNeeds, uses_aws
from airflow_agentrft.runtime.preflight import LaterTask, bound_to_follow

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)


class _RunningTask(LaterTask):
    def value(self, name: str, default: Any = None) -> Any:
        """Airflow has rendered all its arguments."""
        return getattr(self.context["task"], name, default)


def check_plan(context: Context, *, skips: bool = True) -> None:
    """Raise for each need that the account fails. A check that cannot be made is logged, and fails nothing."""
    running, cache = upstream.as_written(context["task"]), dict[Hashable, Any]()
    tasks: list[LaterTask] = [_RunningTask(context, running, cache)]
    tasks += [LaterTask(context, task, cache) for task in bound_to_follow(running) if skips and uses_aws(task)]
    findings: dict[tuple[str, Status, str], str] = {}
    for later in tasks:
        for need in (needs := TaskNeeds(later, tasks)):
            try:
                status, message = needs.verdict(need)
            except Exception as error:
                status, message = "unchecked", error_message(error)
            findings.setdefault((need.name, status, message), later.task.task_id)
    for name, status, message in findings:
        log.log(logging.INFO if status == "ok" else logging.WARNING, "%s: %s: %s", status, name, message)
    if failed := [(task, name, message) for (name, status, message), task in findings.items() if status == "fail"]:
        raise InvalidInputError([f"Task {task} would fail ({name}). {message}" for task, name, message in failed])
