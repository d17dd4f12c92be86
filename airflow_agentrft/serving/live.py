"""A live deployment as a rollout sees it, and one change to it. Endpoints and Nova deployments share these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from airflow_agentrft.jobs.job import Job
from airflow_agentrft.serving.ledger import Ledger

#: How often a task repeats a change to a resource that other tasks change too.
SHARED_TRIES = 5


@dataclass(frozen=True)
class Trial:
    """A copy of a model under a name that callers do not know."""

    resources: tuple[Job, ...]
    #: Says which run uses the trial, and for which `Release.model_id`. None while the trial is being deleted.
    claim: Ledger | None = None

    @property
    def busy(self) -> Job | None:
        return _first_busy(self.resources)


@dataclass(frozen=True)
class Live:
    #: The endpoint or deployment, and then its parts. Empty if it does not exist.
    resources: tuple[Job, ...] = ()
    #: None if it does not exist, or is being deleted.
    ledger: Ledger | None = None
    trial: Trial | None = field(default=None, kw_only=True)
    #: On AWS's clock.
    created_at: float = field(default=0.0, kw_only=True)

    @property
    def busy(self) -> Job | None:
        return _first_busy(self.resources)

    @property
    def changed_at(self) -> float:
        """On AWS's clock."""
        return max((each.modified_at.timestamp() for each in self.resources if each.modified_at), default=0.0)


def _first_busy(resources: tuple[Job, ...]) -> Job | None:
    return next((each for each in resources if not each.finished), None)


@dataclass(frozen=True)
class Change:
    verb: str
    kind: str
    name: str
    send: Callable[[], object]
    #: It deletes a resource that has failed. If this task set that resource up, the failure is the task's own.
    clears_failure: bool = False
    #: Tells it from other changes to the same resource.
    detail: str = ""
    #: How often it may be sent. Once is enough, unless other tasks change the same resource.
    tries: int = 1
    #: AWS makes it at once, so there is nothing to wait for.
    instant: bool = False

    @property
    def key(self) -> str:
        return f"{'delete' if self.verb == 'Deleting' else 'set'} {self.kind} {self.name} {self.detail}".rstrip()

    def is_undone(self, requested: list[str]) -> bool:
        own_failure = self.clears_failure and f"set {self.kind} {self.name}" in requested
        return own_failure or requested.count(self.key) >= self.tries
