"""The loop behind every deployment: look at AWS, make one change, wait, and after a failure go back.

Each step is decided from what AWS shows then, so a task may be cut off anywhere and started again.
"""

from __future__ import annotations

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from airflow_agentrft.aws.errors import error_code, is_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, SmokeTestError
from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.clears import TryCounters
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import CONTAINER_LOG_HEADING
from airflow_agentrft.rendered import digest
from airflow_agentrft.serving.ledger import Release

log = logging.getLogger(__name__)

STATE_KEY = "agentrft_deployment"

Seen = TypeVar("Seen")
Kind = Literal["endpoint", "import", "nova"]
Cause = Literal["smoke_test", "lasting", "passing"]

_ERRORS: dict[Cause, type[DeploymentError]] = {
    "smoke_test": SmokeTestError,
    "lasting": DeploymentFailedError,
    "passing": DeploymentError,
}
# The first is recorded. Guess: the wording of the others.
_WORTH_A_RETRY = re.compile(r"InsufficientInstanceCapacity|insufficient capacity|internal (server )?error", re.I)


@dataclass
class Hosting:
    """What an endpoint's plan holds besides the release."""

    #: The endpoint's config and components when the plan was made. If someone edits them, it is made again.
    found_config: str | None = None
    found_components: dict[str, list[Json]] = field(default_factory=dict)
    #: The release as a private endpoint would hold it.
    trial: Release | None = None
    #: The endpoint and the base component that named adapters share.
    base: Release | None = None
    #: The copies that the task asks for, and those with which a component is created.
    copies: int | None = None
    first_copies: int = 1
    #: The tags that the task asks for, and those that a component which is replaced must get back.
    tags: dict[str, str] = field(default_factory=dict)
    kept_tags: dict[str, str] = field(default_factory=dict)
    #: Whether someone changed the endpoint's config while this task worked.
    edited: bool = False


@dataclass
class DeploymentRecord(Stored):
    """What a task remembers of its deployment between tries."""

    stored_name = "deployment's task state"

    kind: Kind
    name: str
    #: None when the task deletes the deployment.
    release: Release | None
    #: The create requests that the release needs, by boto3's method.
    requests: dict[str, list[Json]] = field(default_factory=dict)
    #: A digest of the task's arguments and of `counters`. A retry goes on only if the arguments are the same.
    fingerprint: str = ""
    started_at: float = 0.0
    run: str = ""
    usd_per_hour: float | None = None
    #: How often it has started afresh after a failure that was worth a retry.
    attempt: int = 0
    #: The changes that AWS has accepted. If one of them is due again, AWS has undone it.
    requested: list[str] = field(default_factory=list)
    passed: bool = False
    failure: tuple[Cause, str] | None = None
    withdrawn: bool = False
    #: Airflow's counters in the latest try. Release 0.2 kept none.
    counters: TryCounters | None = None
    #: The limit that ends the current wait, if any does. Release 0.2 kept none.
    limit: Literal["execution_timeout", "wait_timeout"] | None = None
    #: The task's `adapter_name`.
    adapter: str | None = None
    take_over: bool = False
    #: The package's approval status when the task began.
    approval: str | None = None
    #: Whether this task created what callers name, and so may delete it. Release 0.2 did not record it.
    made: bool | None = None
    hosting: Hosting | None = None
    #: The package that served when the plan was made.
    served_before: str | None = None
    #: For a base model, the ARN of the group whose lookup fell back on it.
    group: str | None = None
    #: False once a try has left AWS in a known state. Until then there may be a trial to delete.
    at_work: bool = True
    #: The Airflow to which `run` belongs. None for a deployment that a command started.
    installation: str | None = None

    def without_secrets(self) -> DeploymentRecord:
        """As it is stored. A SageMaker model's environment may hold secrets, and its request can be planned again."""
        return replace(self, requests={key: each for key, each in self.requests.items() if key != "create_model"})

    @property
    def address(self) -> str:
        """What callers name, for messages."""
        return f"{self.name}'s adapter {self.adapter}" if self.adapter else self.name

    def is_for(self, arguments: Json, region: str, now: TryCounters) -> bool:
        """Whether a try may go on with this record: the task was not cleared, and asks for the same."""
        then = self.counters or now
        return not now.follows_a_clear(then) and self.fingerprint == _fingerprint(arguments, region, then)

    def taken_up(self, arguments: Json, region: str, now: TryCounters) -> DeploymentRecord:
        return replace(self, fingerprint=_fingerprint(arguments, region, now), counters=now)


def _fingerprint(arguments: Json, region: str, counters: TryCounters) -> str:
    return digest([arguments, region, (counters.max_tries, counters.run_clears)])


@dataclass(frozen=True)
class Busy:
    """A resource that AWS is changing. The procedure goes on when it has come to rest."""

    kind: str
    name: str
    note: str

    @classmethod
    def on(cls, busy: Job) -> Busy:
        return cls(busy.kind, busy.name, f"Waiting for {busy.name}, which is {busy.secondary_status}.")


class LookAgain(Exception):
    """Raised by a step to ask for a fresh snapshot of AWS."""


class Procedure(ABC, Generic[Seen]):
    """`Seen` is a snapshot of AWS, and two snapshots are equal if nothing has changed."""

    def __init__(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> None:
        self.record = record
        self._save = save
        #: The package that was last seen to serve, once the procedure has ended.
        self.serving: str | None = None
        #: The ARN of the endpoint, model or deployment, once it has been seen.
        self.arn: str | None = None
        #: Whether it left AWS in a known state, by succeeding or by going back.
        self.ended = False
        #: Called before callers get the model. It raises a `DeploymentError` if the package is no longer wanted.
        self.check_wanted: Callable[[], None] = lambda: None
        #: The same once AWS has made the switch, which can take an hour. An error then undoes the switch.
        self.check_still_wanted: Callable[[], None] = lambda: None

    @abstractmethod
    def look(self) -> Seen: ...

    @abstractmethod
    def go_forward(self, seen: Seen) -> Busy | Json:
        """A wait, or the task's result. Raises a `DeploymentError` to start going back."""

    @abstractmethod
    def go_back(self, seen: Seen) -> Busy | str:
        """A wait, or a sentence on what serves now."""

    @property
    @abstractmethod
    def unfinished(self) -> str:
        """What to tell the user if the task must end half-way."""

    def advance(self) -> Busy | Json:
        """Work until there is something to wait for, or a result. A failure is raised only after going back."""
        if self.record.failure is None:
            try:
                step: Busy | Json = self._act(self.go_forward)
            except DeploymentError as error:
                self.fail(error)
            else:
                self.ended = not isinstance(step, Busy)
                return step
        try:
            outcome = self._act(self.go_back)
        except DeploymentError as error:
            raise self._going_back_failed(error) from error
        if isinstance(outcome, Busy):
            return outcome
        assert self.record.failure
        cause, reason = self.record.failure
        if cause == "passing":  # The next try starts afresh.
            self.record.failure, self.record.requested = None, []
            self.record.withdrawn = self.record.passed = False
            self.record.attempt += 1
            self.save()
        self.ended = True
        raise _ERRORS[cause](f"{reason}\n{outcome}")

    def fail(self, error: DeploymentError) -> None:
        """Record the failure, so that `advance` goes back. Raises if going back is what failed."""
        if self.record.failure:
            raise self._going_back_failed(error)
        log.error("%s", error)
        cause = next(cause for cause, kind in _ERRORS.items() if isinstance(error, kind))
        self.record.failure, self.record.requested = (cause, str(error)), []
        self.save()

    def save(self) -> None:
        self._save(self.record)

    def note_request(self, key: str) -> None:
        """Call this after the request. A crash in between then repeats it, instead of looking like a rollback."""
        self.record.requested.append(key)
        self.save()

    def _going_back_failed(self, error: DeploymentError) -> DeploymentError:
        assert self.record.failure
        self.record.requested = []
        self.save()
        return DeploymentError(f"{self.record.failure[1]}\nGoing back failed too: {error}")

    def _act(self, step: Callable[[Seen], Any]) -> Any:
        """AWS refuses a change if another run got in first, in words that vary. So a refusal counts only if the same
        call meets it twice while nothing has changed."""
        from botocore.exceptions import ClientError

        refused: list[tuple[str, Seen]] = []
        while True:
            seen = self.look()
            try:
                return step(seen)
            except LookAgain:
                continue
            except ClientError as error:
                if is_transient(error):
                    raise
                if (error.operation_name, seen) in refused:
                    raise _refusal(error) from error
                refused = [each for each in refused if each[1] == seen] + [(error.operation_name, seen)]


def failure_from_aws(what: str, reason: str | None, log_lines: list[str] | None = None) -> DeploymentError:
    """Retryable if the reason is a lack of capacity, or a fault inside AWS."""
    message = f"{what}: {reason or 'AWS gave no reason.'}"
    if log_lines:
        message += CONTAINER_LOG_HEADING + "".join(f"\n  {line}" for event in log_lines for line in event.split("\n"))
    return (DeploymentError if _WORTH_A_RETRY.search(reason or "") else DeploymentFailedError)(message)


def _refusal(error: Exception) -> DeploymentFailedError:
    if error_code(error) not in {"ResourceLimitExceeded", "ServiceQuotaExceededException"}:
        return DeploymentFailedError(f"AWS refused. {error}")
    return DeploymentFailedError(
        f"AWS refused. {error} A trial and an update each need room for the old model and the new. Raise that quota in "
        "Service Quotas, or delete a deployment that you no longer use."
    )
