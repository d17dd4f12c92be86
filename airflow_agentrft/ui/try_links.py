"""A task's links for the try that is selected. Airflow itself stores only those of the latest."""

from __future__ import annotations

from typing import Any

from airflow.serialization.definitions.operatorlink import XComOperatorLink

from airflow_agentrft.links import JOB_LINKS
from airflow_agentrft.runtime.task_xcoms import TaskXComs
from airflow_agentrft.ui import store


def link_of_try(name: str, operator: Any, ti_key: Any) -> str:
    link, task = next(each for each in JOB_LINKS if each.name == name), TaskXComs.of(ti_key)
    tries = store.read_tries(task)
    tried = tries.last_of(ti_key.try_number)
    if tries.jobs and tried is None:
        return ""
    is_latest = tried is None or tried is tries.jobs[-1]
    # The stored link comes first, since only a worker knows the group that is to receive the package.
    stored = XComOperatorLink(name, link.xcom_key).get_link(operator, ti_key=ti_key) if is_latest else ""
    return stored or (link.link_to(task, tried) if tried else "")
