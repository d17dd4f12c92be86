"""The settings and machinery that all regions share."""

import secrets
import threading
from typing import Any, Generic, TypeVar

from airflow_agentrft.local.service.clock import Timers
from airflow_agentrft.local.service.jobs.outcomes import Outcome
from airflow_agentrft.local.service.mlflow_server import MlflowServer
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome, PendingChange
from airflow_agentrft.local.service.storage import Storage

Scripted = TypeVar("Scripted")


class Script(Generic[Scripted]):
    """Outcomes that a test has queued. Each goes to the next resource whose name and kind fit."""

    def __init__(self, default: Scripted) -> None:
        self.default = default
        self._queued: list[tuple[str, str | None, Scripted]] = []

    def add(self, *outcomes: Scripted, name: str = "", kind: str | None = None) -> None:
        self._queued += [(name, kind, outcome) for outcome in outcomes]

    def take(self, name: str, kind: str | None = None) -> Scripted:
        for position, (part_of_name, wanted_kind, outcome) in enumerate(self._queued):
            if part_of_name in name and wanted_kind in (None, kind):
                del self._queued[position]
                return outcome
        return self.default


class Cloud:
    """`changed` is the lock on all of the service's state, and is notified whenever a job changes."""

    url: str
    storage: Storage
    # A `Backend`. That type depends on jobs, which depend on this class, so `LocalService` declares it.
    backend: Any
    quotas: dict[str, int]
    #: The name of each quota by its code in Service Quotas.
    quota_names: dict[str, str]
    step_seconds: float
    phase_seconds: float
    clock_skew: float

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.secret_key = secrets.token_hex(20)
        self.timers = Timers()
        self.mlflow = MlflowServer()
        self.job_script = Script(Outcome())
        self.deployment_script = Script(DeploymentOutcome())
        #: The changes to endpoints and to Bedrock that are under way, the oldest first.
        self.pending_changes: list[PendingChange] = []

    @property
    def default_outcome(self) -> Outcome:
        return self.job_script.default

    @default_outcome.setter
    def default_outcome(self, outcome: Outcome) -> None:
        self.job_script.default = outcome
