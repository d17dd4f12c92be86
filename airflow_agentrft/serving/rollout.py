"""Changes what serves behind one stable name: a SageMaker endpoint, or a Nova deployment in Bedrock."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.serving import ledger
from airflow_agentrft.serving.calls import Json
from airflow_agentrft.serving.ledger import Ledger, Release
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, LookAgain, Procedure

log = logging.getLogger(__name__)

#: What serves, and the one to go back to.
RELEASES_KEPT = 2


@dataclass(frozen=True)
class Live:
    #: The endpoint or deployment, and then its parts. Empty if it does not exist.
    resources: tuple[Job, ...] = ()
    #: None if it does not exist, or is being deleted.
    ledger: Ledger | None = None

    @property
    def busy(self) -> Job | None:
        return next((each for each in self.resources if not each.finished), None)

    @property
    def changed_at(self) -> float:
        """On AWS's clock."""
        return max((each.modified_at.timestamp() for each in self.resources if each.modified_at), default=0.0)


@dataclass(frozen=True)
class Change:
    verb: str
    kind: str
    name: str
    send: Callable[[], object]
    #: It deletes a resource that has failed. If this task set that resource up, the failure is the task's own.
    clears_failure: bool = False

    @property
    def key(self) -> str:
        return f"{'delete' if self.verb == 'Deleting' else 'set'} {self.kind} {self.name}"

    def is_undone(self, requested: list[str]) -> bool:
        return self.key in requested or (self.clears_failure and f"set {self.kind} {self.name}" in requested)


SomeLive = TypeVar("SomeLive", bound=Live)


class Rollout(Procedure[SomeLive]):
    """Runs that overlap agree through the ledger: the one that started last sets the target, and the others give way.

    :param smoke_test: Is given the task's result, and raises unless the deployment passes.
    """

    def __init__(
        self,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None,
    ) -> None:
        super().__init__(record, save)
        self._smoke_test = smoke_test
        self.name = record.name

    @abstractmethod
    def prepare(self) -> Busy | None:
        """Create the models that the new release needs, if they do not exist."""

    @abstractmethod
    def next_change(self, live: SomeLive, goal: Release | None) -> Change | None:
        """The next step to `goal` from a deployment at rest, or None if it is there. With no goal, delete it."""

    @abstractmethod
    def explain(self, live: SomeLive, change: Change) -> DeploymentError:
        """Why a change that AWS accepted has not come about."""

    @abstractmethod
    def tag(self, live: SomeLive, tags: Mapping[str, str]) -> None: ...

    @abstractmethod
    def prune(self) -> None:
        """Delete our models that nothing uses and that are not among the releases to keep."""

    @abstractmethod
    def result(self, release: Release) -> Json: ...

    @property
    def target(self) -> str:
        return self.record.release.id if self.record.release else ledger.NOTHING

    @property
    def claim(self) -> dict[str, str]:
        return ledger.claim_tags(self.target, self.record.started_at, self.record.run)

    def go_forward(self, seen: SomeLive) -> Busy | Json:
        goal = self.record.release
        if self.record.passed and goal:
            return self._commit(seen, goal)
        if seen.ledger and seen.ledger.target != self.target:
            if seen.ledger.since > self.record.started_at:
                raise DeploymentFailedError(f"A later run ({seen.ledger.run}) has taken {self.name} over.")
            self.tag(seen, self.claim)
            raise LookAgain
        if wait := self.prepare() or self._move(seen, goal):
            return wait
        if goal is None:
            self.prune()
            return {}
        self._test(seen, goal)
        self.record.passed = True
        self.save()
        raise LookAgain

    def go_back(self, seen: SomeLive) -> Busy | str:
        if self.record.release is None:
            return self.unfinished
        earlier = seen.ledger.last_passed if seen.ledger else None
        if seen.ledger and not seen.ledger.settled:
            if seen.ledger.target != self.target or self.record.withdrawn:
                return f"{self.name} is left to the run {seen.ledger.run}."
            self.tag(seen, ledger.withdrawal_tags())
            self.record.withdrawn = True
            self.save()
            raise LookAgain
        if wait := self._move(seen, earlier):
            return wait
        self._tidy_up()
        if earlier is None:
            self.arn = None
            return f"Nothing served on {self.name} before, so it is gone and nothing of it bills."
        self.serving = earlier.package
        if earlier == self.record.release:
            return f"{self.name} served this package before, and still does."
        if seen.ledger and seen.ledger.target == earlier.id and seen.ledger.since > self.record.started_at:
            return f"{self.name} serves a later run's package, {earlier.package}."
        return f"{self.name} serves the earlier package, {earlier.package}."

    def _move(self, live: SomeLive, goal: Release | None) -> Busy | None:
        if live.busy:
            return Busy.on(live.busy)
        if (change := self.next_change(live, goal)) is None:
            return None
        if change.is_undone(self.record.requested):
            raise self.explain(live, change)
        change.send()
        self.note_request(change.key)
        return Busy(change.kind, change.name, f"{change.verb} {change.name}.")

    def _test(self, live: SomeLive, goal: Release) -> None:
        """A verdict counts only if the deployment did not change meanwhile, or it might be about another package."""
        if self._smoke_test is None:
            return
        try:
            self._smoke_test(self.result(goal))
        except DeploymentError:
            if self.look() == live:
                raise
            raise LookAgain from None
        if self.look() != live:
            raise LookAgain

    def _commit(self, live: SomeLive, goal: Release) -> Json:
        if live.ledger is None or live.busy or self.next_change(live, goal):
            self.record.passed = False
            raise LookAgain
        if live.ledger.last_passed != goal:
            self.tag(live, ledger.passed_tags(goal, live.changed_at))
        self._tidy_up()
        self.serving = goal.package
        return self.result(goal)

    def _tidy_up(self) -> None:
        try:
            self.prune()
        except Exception as error:
            # What is left holds no instance, so it must not change the task's outcome.
            level = logging.INFO if is_transient(error) else logging.WARNING
            log.log(level, "Could not prune the old models of %s. The next deployment will: %s", self.name, error)
