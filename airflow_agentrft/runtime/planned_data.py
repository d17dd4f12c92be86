"""With `plan_only`, a data task writes nothing. It leaves the size of each file, for the plans downstream."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.runtime.kinds import TaskKind
from airflow_agentrft.runtime.upstream import Instance, RunReader, ancestors, as_written

if TYPE_CHECKING:
    from airflow.sdk import Context

log = logging.getLogger(__name__)

_KEY = "planned_data"
#: By URI.
Sizes = Mapping[str, Workload]


def push_unwritten(context: Context, sizes: Sizes) -> None:
    log.info("plan_only is set, so nothing was written. Only other plans can use %s.", ", ".join(sizes))
    context["ti"].xcom_push(_KEY, [[uri, asdict(size)] for uri, size in sizes.items()])


def unwritten_data(context: Context) -> Sizes:
    """The files that the tasks upstream have only planned."""
    tasks = ancestors(as_written(context["task"]), TaskKind.DATA) if context["task"].upstream_task_ids else []
    instances = RunReader(context).instances(*tasks) if tasks else []
    return {uri: size for each in instances for uri, size in planned_by(each).items()}


def planned_by(instance: Instance) -> Sizes:
    return {uri: Workload(**size) for uri, size in instance.pull(_KEY) or ()}
