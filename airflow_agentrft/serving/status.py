"""The XCom through which a deploying task tells the panel, and later tasks, how it is doing."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from airflow_agentrft.errors import SmokeTestError
from airflow_agentrft.formats import Json, Stored, check_times
from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.serving.procedure import Procedure

STATUS_KEY = "agentrft_deployment"
#: Airflow 3.4 refuses a trigger's XComs once its task has been marked. The status then goes into such a Variable.
STATUS_VARIABLES = "agentrft_marked_"

#: After `failed` and `smoke_test_failed` the earlier model has been restored. After `unfinished` it has not.
State = Literal[
    "planned", "deploying", "serving", "going_back", "failed", "smoke_test_failed", "unfinished", "deleting", "deleted"
]


@dataclass(frozen=True)
class DeploymentStatus(Stored):
    stored_name = "deployment's status"

    kind: Literal["endpoint", "bedrock"]
    name: str
    state: State
    note: str
    updated_at: datetime
    region: str | None = None
    arn: str | None = None
    #: The package that the task deploys. None when it deletes.
    model_package_arn: str | None = None
    #: The package that serves, once the task has ended.
    serving_package_arn: str | None = None
    #: The package that served when the task began. Release 0.2 did not record it.
    served_before: str | None = None
    instance_types: list[str] = field(default_factory=list)
    components: list[str] = field(default_factory=list)
    usd_per_hour: float | None = None
    adapter_name: str | None = None
    #: False if the task found its package serving already.
    changed: bool = True

    def __post_init__(self) -> None:
        check_times(self.updated_at)

    @property
    def address(self) -> str:
        return f"{self.name}/{self.adapter_name}" if self.adapter_name else self.name

    @property
    def in_flight(self) -> bool:
        return self.state in {"deploying", "going_back", "deleting"}


def failed_state(procedure: Procedure[Any], error: BaseException) -> State:
    if not procedure.ended:
        return "unfinished"
    return "smoke_test_failed" if isinstance(error, SmokeTestError) else "failed"


def status_of(procedure: Procedure[Any], aws_settings: Json, state: State, note: str) -> DeploymentStatus:
    record, release = procedure.record, procedure.record.release
    hosted = (record.hosting and record.hosting.base) or release
    return DeploymentStatus(
        kind="endpoint" if record.kind == "endpoint" else "bedrock",
        name=record.name,
        state=state,
        note=without_log(note),
        region=aws_settings["region_name"],
        arn=procedure.arn,
        model_package_arn=release.package if release else None,
        serving_package_arn=procedure.serving,
        served_before=record.served_before,
        instance_types=hosted.instance_types if hosted else [],
        components=list(hosted.components | release.components) if hosted and release else [],
        adapter_name=record.adapter,
        usd_per_hour=record.usd_per_hour,
        changed=not release or record.served_before != release.package,
        updated_at=datetime.now(UTC),
    )
