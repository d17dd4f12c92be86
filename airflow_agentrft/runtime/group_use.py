"""Notes which package groups a DAG uses, and on which connection. The Models page shows a group to that DAG's readers.

The note is a Variable and not an XCom: it must outlive its run, and whoever may edit one DAG's XComs must not gain
another group or another connection by that.
"""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass
from typing import Any, Literal

from airflow.sdk import Variable

from airflow_agentrft.aws.arns import Arn, parse_arn
from airflow_agentrft.formats import Stored
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.rendered import digest, text
from airflow_agentrft.runtime.kinds import TaskKind, is_kind

log = logging.getLogger(__name__)

KEY_PREFIX = "agentrft_group_"

Role = Literal["decides", "deploys", "trains", "reads"]
#: The page reads a group on the connection of the first of these that it finds.
ROLES: dict[Role, TaskKind] = {
    "decides": TaskKind.PROMOTION | TaskKind.ROLLBACK,
    "deploys": TaskKind.DEPLOYMENT,
    "trains": TaskKind.JOB,
    "reads": TaskKind.LOOKUP,
}


@dataclass(frozen=True)
class GroupUse(Stored):
    stored_name = "note of a DAG's package group"

    dag_id: str
    #: Its ARN.
    group: str
    role: Role
    aws_conn_id: str | None
    #: The SageMaker endpoint that the DAG deploys to.
    endpoint: str | None = None

    def __post_init__(self) -> None:
        if not parse_arn(self.group, "group"):
            raise ValueError("it names no group")

    @property
    def arn(self) -> Arn:
        arn = parse_arn(self.group, "group")
        assert arn
        return arn

    @property
    def key(self) -> str:
        """Without the connection, so that a DAG's new connection replaces its old one."""
        return KEY_PREFIX + digest([self.dag_id, self.group.lower(), self.role, self.endpoint])[:16]


def note_use(task: Any) -> None:
    """For a task that has succeeded. Only the page depends on the note, so a failed write does not fail the task."""
    role = next((role for role, kinds in ROLES.items() if is_kind(task, kinds)), None)
    if role == "deploys":
        package = str(getattr(task, "model", None)).strip()
    else:
        package = task._lineage_job.output_model_package_arn if task._lineage_job else task._lineage_result
    if role is None or (group := group_of(package)) is None:
        return
    try:
        endpoint = text("endpoint_name", getattr(task, "endpoint_name", None))
        use = GroupUse(task.dag_id, group, role, task.hook.settings()["aws_conn_id"], endpoint and endpoint.lower())
        description = f"Shows {use.arn.path[1]} on the Models page, to the readers of {task.dag_id}."
        Variable.set(use.key, json.dumps(use.to_json()), description)
    except Exception as error:
        log.warning("Could not tell the Models page of %s: %r", group, error)
