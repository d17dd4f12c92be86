"""The settings and machinery that all regions share."""

import heapq
import itertools
import logging
import math
import secrets
import threading
import time
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, Generic, TypeVar

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.http.validation import job_categories
from airflow_agentrft.local.service.jobs.outcomes import Outcome
from airflow_agentrft.local.service.mlflow_server import MlflowServer
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome, PendingChange
from airflow_agentrft.local.service.storage import Storage

log = logging.getLogger(__name__)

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


class _Limits(UserDict[str, int]):
    """Quotas by name. A misspelt name raises, since it would otherwise limit nothing."""

    def __init__(self, known: Collection[str], limits: Mapping[str, int]) -> None:
        self._known = known
        super().__init__(limits)

    def __setitem__(self, name: str, limit: int) -> None:
        if name not in self._known and name not in job_categories():
            raise InvalidInputError(f"There is no quota {name!r}. Choose from {', '.join(self._known)}.")
        self.data[name] = limit


class Timers:
    """Delayed work on one thread, so that a waiting job needs no thread of its own."""

    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        if math.isinf(seconds):
            return
        with self._changed:
            heapq.heappush(self._due, (time.monotonic() + seconds, next(self._order), action))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="local-service-timers", daemon=True)
                self._thread.start()
            self._changed.notify()

    def clear(self) -> None:
        with self._changed:
            self._due.clear()
            self._changed.notify()

    def _run(self) -> None:
        while action := self._next():
            try:
                action()
            except Exception:
                log.exception("A timer of the local service failed")

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            while self._due:
                remaining = self._due[0][0] - time.monotonic()
                if remaining <= 0:
                    return heapq.heappop(self._due)[2]
                self._changed.wait(min(remaining, 3600))
            self._thread = None
            return None


class Cloud:
    """`changed` is the lock on all of the service's state, and is notified whenever a job changes."""

    url: str
    storage: Storage
    # A `Backend`. That type depends on jobs, which depend on this class, so `LocalService` declares it.
    backend: Any
    step_seconds: float
    phase_seconds: float
    clock_skew: float

    def __init__(self, quota_codes: Mapping[str, str | None]) -> None:
        #: Each quota's code in Service Quotas, by the quota's name.
        self.quota_codes = quota_codes
        self.changed = threading.Condition()
        self.secret_key = secrets.token_hex(20)
        self.timers = Timers()
        self.mlflow = MlflowServer()
        self.job_script = Script(Outcome())
        self.deployment_script = Script(DeploymentOutcome())
        #: The changes to endpoints and to Bedrock that are under way, the oldest first.
        self.pending_changes: list[PendingChange] = []

    @property
    def quotas(self) -> MutableMapping[str, int]:
        """Limits by name, such as `service.quotas["customization"] = 1`. Jobs and instances are unlimited by default.

        For concurrent jobs, the names are `customization`, `evaluation`, `AgentRFT`, `AgentRFTEvaluation` and
        `training`. For serving, they are `endpoint instances`, `imported models` and `import jobs`.
        """
        return self._quotas_set

    @quotas.setter
    def quotas(self, limits: Mapping[str, int]) -> None:
        self._quotas_set = _Limits(self.quota_codes, limits)

    @property
    def default_outcome(self) -> Outcome:
        """The outcome of every job that `script` does not cover."""
        return self.job_script.default

    @default_outcome.setter
    def default_outcome(self, outcome: Outcome) -> None:
        self.job_script.default = outcome
