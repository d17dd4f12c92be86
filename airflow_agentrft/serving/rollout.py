"""Changes what serves behind one stable name: an endpoint, one of its adapters, or a Nova deployment in Bedrock.

The steps: claim the name, test the model on a private trial, delete the trial, switch callers over, record the release.
"""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NoReturn, TypeVar

from airflow_agentrft.aws.errors import is_transient
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving import ledger
from airflow_agentrft.serving.ledger import Ledger, Release
from airflow_agentrft.serving.live import SHARED_TRIES, Change, Live
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, LookAgain, Procedure

log = logging.getLogger(__name__)

#: The release that serves, and the one to go back to.
RELEASES_KEPT = 2


SomeLive = TypeVar("SomeLive", bound=Live)


class Rollout(Procedure[SomeLive]):
    """Overlapping runs coordinate through the deployment's tags, which `Ledger` reads.

    A run claims the deployment by writing its release there as the target. The run that started last wins, and the
    others fail. Before a first deployment there is nothing to tag, so the trial carries a claim too.

    :param smoke_test: Is given an address in the form of the task's result, and raises unless the model there passes.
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

    # What each kind of deployment provides.

    @abstractmethod
    def prepare(self) -> Busy | None:
        """Create the models that the new release needs, if they do not exist."""

    @abstractmethod
    def next_change(self, live: SomeLive, goal: Release | None) -> Change | None:
        """The next step to `goal` from a deployment at rest, or None if it is there. With no goal, delete it."""

    @abstractmethod
    def next_trial_change(self, live: SomeLive, goal: Release | None) -> Change | None:
        """The same for the trial."""

    @abstractmethod
    def holds(self, live: SomeLive, goal: Release) -> bool:
        """Whether callers get the goal's model already. It is then tested where it is."""

    @abstractmethod
    def as_served(self, live: SomeLive) -> Release | None:
        """What callers get from a deployment at rest, whoever put it there. None if they get nothing."""

    @abstractmethod
    def explain(self, live: SomeLive, change: Change) -> DeploymentError:
        """Why a change that AWS accepted has not come about."""

    @abstractmethod
    def tag(self, live: SomeLive, tags: Mapping[str, str]) -> None: ...

    @abstractmethod
    def tag_trial(self, live: SomeLive, tags: Mapping[str, str]) -> None: ...

    @abstractmethod
    def prune(self) -> None:
        """Delete our models that nothing uses and that are not among the releases to keep."""

    @abstractmethod
    def result(self, release: Release) -> Json: ...

    @abstractmethod
    def trial_address(self, live: SomeLive, goal: Release) -> Json: ...

    def nothing_serves(self, live: SomeLive) -> str:
        return f"Nothing served on {self.name} before, so it is gone and nothing of it bills."

    # Claiming the deployment.

    @property
    def target(self) -> str:
        return self.record.release.id if self.record.release else ledger.NOTHING

    @property
    def first_claim(self) -> dict[str, str]:
        """The tags with which the stable deployment is created."""
        return self._claim_for(self.target) | ledger.switch_tags(self.target)

    @property
    def trial_claim(self) -> dict[str, str]:
        """The tags with which the trial is created."""
        return self._trial_claim_for(self._trial_target)

    @property
    def _trial_target(self) -> str:
        return self.record.release.model_id if self.record.release else ledger.NOTHING

    def _claim_for(self, target: str) -> dict[str, str]:
        return ledger.claim_tags(target, self.record.started_at, self.record.run)

    def _trial_claim_for(self, target: str) -> dict[str, str]:
        return self._claim_for(target) | ledger.installation_tags(self.record.installation, self.record.run)

    def _is_later(self, claim: Ledger) -> bool:
        return claim.since > self.record.started_at

    def _claim(self, live: SomeLive) -> None:
        book, trial = live.ledger, live.trial and live.trial.claim
        for claim, target in ((book, self.target), (trial, self._trial_target)):
            if claim and claim.target != target and self._is_later(claim):
                raise DeploymentFailedError(f"A later run ({claim.run}) has taken {self.record.address} over.")
        if book and book.target != self.target:
            self._check_group(book)
            # Release 0.2 marked no switch, and our claim would hide that it left one half-way.
            inherited = ledger.switch_tags(ledger.UNTESTED if book.switching else ledger.LAST_PASSED)
            self.tag(live, self._claim_for(self.target) | (inherited if book.switched_to is None else {}))
            raise LookAgain
        if trial and trial.since < self.record.started_at:
            reusable = trial.target == self._trial_target
            self.tag_trial(live, self._trial_claim_for(trial.target if reusable else ledger.NOTHING))
            raise LookAgain

    def _check_group(self, book: Ledger) -> None:
        record = self.record
        if record.release and book.last_passed and not record.take_over:
            new = record.group or record.release.package
            try:
                # A base model that no lookup chose has no group, and may replace another base model.
                ledger.check_group(
                    record.address, book.owner if new.startswith("arn:") else book.last_passed.package, new
                )
            except InvalidInputError as error:
                raise DeploymentFailedError(str(error)) from None

    # The way forward.

    def go_forward(self, seen: SomeLive) -> Busy | Json:
        goal = self.record.release
        if goal and self.record.passed and not seen.busy and self.next_change(seen, goal) is None:
            self.check_still_wanted()
            return self.end_trial(seen) or self._commit(seen, goal)
        self._claim(seen)
        if goal is None:
            if wait := self.end_trial(seen) or self._move(seen, None):
                return wait
            self.prune()
            return {}
        if wait := self.prepare():
            return wait
        if seen.busy:
            return Busy.on(seen.busy)
        if self.record.passed or self._passed_in_another_run(seen, goal):
            if wait := self._switch(seen, goal):
                return wait
        elif self._smoke_test and not self.holds(seen, goal):
            if wait := self._set_up_trial(seen, goal):
                return wait
            self._test(seen, self.trial_address(seen, goal), lambda live: live.trial)
            return self._pass()
        self._test(seen, self.result(goal), lambda live: live.resources)
        return self._pass()

    def _passed_in_another_run(self, live: SomeLive, goal: Release) -> bool:
        """Whether another run has tested the goal and begun the switch. This run joins in, and tests afterwards."""
        trial = live.trial and live.trial.claim
        return bool(
            (live.ledger and live.ledger.switching and live.ledger.switched_to == goal.id)
            or (trial and trial.switched_to == goal.id)
        )

    def _set_up_trial(self, live: SomeLive, goal: Release) -> Busy | None:
        if live.trial and live.trial.busy:
            return Busy.on(live.trial.busy)
        if live.trial and live.trial.claim and live.trial.claim.target != goal.model_id:
            return self.end_trial(live)
        return self._send(live, self.next_trial_change(live, goal))

    def _test(self, live: SomeLive, address: Json, tested: Callable[[SomeLive], object]) -> None:
        """A verdict counts only if what was tested did not change meanwhile, or it might be about another package."""
        if self._smoke_test is None:
            return
        try:
            self._smoke_test(address)
        except DeploymentError:
            if tested(self.look()) == tested(live):
                raise
            raise LookAgain from None
        if tested(self.look()) != tested(live):
            raise LookAgain

    def _pass(self) -> NoReturn:
        self.record.passed = True
        self.save()
        raise LookAgain

    def _switch(self, live: SomeLive, goal: Release) -> Busy | None:
        """Deletes the trial first, since the update needs its share of the instance quota."""
        self.check_wanted()
        if live.ledger and (tags := self._tags_before_switch(live, live.ledger, goal)):
            self.tag(live, tags)
            raise LookAgain
        trial = live.trial and live.trial.claim
        if trial and trial.target == goal.model_id and trial.switched_to != goal.id:
            self.tag_trial(live, ledger.switch_tags(goal.id))
            raise LookAgain
        if wait := self._delete_trial(live):
            return wait
        if live.ledger is None and not self.record.made:
            self.record.made = True
            self.save()
        return self._move(live, goal)

    def _tags_before_switch(self, live: SomeLive, book: Ledger, goal: Release) -> dict[str, str]:
        """Records what serves now, including edits made by hand, so that a failed switch restores exactly that."""
        tags: dict[str, str] = {}
        if not book.switching or (not book.passed and book.switched_to != goal.id and not self._made(live)):
            served = self.as_served(live)
            if served and served not in (book.last_passed, goal):
                tags = ledger.passed_tags(served, _next_time(live, book))
        if (tags or book.last_passed != goal) and book.switched_to != goal.id:
            tags |= ledger.switch_tags(goal.id)
        return tags

    def _commit(self, live: SomeLive, goal: Release) -> Json:
        if (book := live.ledger) and (book.last_passed != goal or book.switching):
            tags = ledger.passed_tags(goal, _next_time(live, book)) | ledger.passed_by_tags(self.record.run)
            if not goal.package.startswith("arn:") and (owner := self.record.group or book.owner):
                tags |= ledger.fallback_tags(owner)
            self.tag(live, tags | ({} if book.switched_to == goal.id else ledger.switch_tags(goal.id)))
        self._tidy_up()
        self.serving = goal.package
        return self.result(goal)

    # The way back.

    def go_back(self, seen: SomeLive) -> Busy | str:
        if self.record.release is None:
            return self.unfinished
        if wait := self.end_trial(seen):
            return wait
        book, name = seen.ledger, self.record.address
        if book and not book.settled:
            if book.target != self.target or self.record.withdrawn:
                return f"{name} is left to the run {book.run}."
            self.tag(seen, ledger.withdrawal_tags())
            self.record.withdrawn = True
            self.save()
            raise LookAgain
        if wait := self._restore(seen):
            return wait
        self._tidy_up()
        if book is None:
            self.arn = None
            return self.nothing_serves(seen)
        if (served := book.last_passed if seen.busy else self.as_served(seen)) is None:
            return f"{name} served nothing before, and is left as it is. It bills until it is deleted."
        self.serving = served.package
        if served.package == self.record.release.package:
            return f"{name} served this package before, and still does."
        if book.target == served.id and self._is_later(book):
            return f"{name} serves a later run's package, {served.package}."
        return f"{name} serves the earlier package, {served.package}."

    def _restore(self, live: SomeLive) -> Busy | None:
        """Undoes a switch that has begun. After a failed trial there is none, and the deployment is not touched."""
        if (book := live.ledger) is None:
            return self._move(live, None)
        if not book.switching and not (book.switched_to is None and self.record.withdrawn):
            return None
        if live.busy:
            return Busy.on(live.busy)
        if not book.passed and not self._made(live) and self.as_served(live):
            return None  # A run that died put it there, and callers may rely on it.
        if wait := self._move(live, book.last_passed):
            return wait
        self.tag(live, ledger.switch_tags(ledger.LAST_PASSED))
        raise LookAgain

    def _made(self, live: SomeLive) -> bool:
        made = self.record.made
        return live.created_at >= self.record.started_at if made is None else made

    # Single steps.

    def end_trial(self, live: SomeLive) -> Busy | None:
        """Deletes the trial, unless it is a later run's."""
        claim = live.trial and live.trial.claim
        return None if claim and self._is_later(claim) else self._delete_trial(live)

    def _delete_trial(self, live: SomeLive) -> Busy | None:
        if live.trial is None:
            return None
        if live.trial.busy:
            return Busy.on(live.trial.busy)
        change = self.next_trial_change(live, None)
        # One task may delete several trials of one name: a stale one, its own, and one that another run made again.
        return self._send(live, change and replace(change, clears_failure=False, tries=SHARED_TRIES))

    def _move(self, live: SomeLive, goal: Release | None) -> Busy | None:
        return Busy.on(live.busy) if live.busy else self._send(live, self.next_change(live, goal))

    def _send(self, live: SomeLive, change: Change | None) -> Busy | None:
        if change is None:
            return None
        if change.is_undone(self.record.requested):
            raise self.explain(live, change)
        change.send()
        self.note_request(change.key)
        if change.instant:
            raise LookAgain
        return Busy(change.kind, change.name, f"{change.verb} {change.name}.")

    def _tidy_up(self) -> None:
        try:
            self.prune()
        except Exception as error:
            # What is left holds no instance, so it must not change the task's outcome.
            level = logging.INFO if is_transient(error) else logging.WARNING
            log.log(level, "Could not prune the old models of %s. The next deployment will: %s", self.name, error)


def _next_time(live: Live, book: Ledger) -> float:
    """A timestamp later than that of every release in the ledger, even if AWS has changed nothing since."""
    return max(live.changed_at, book.passed_at + 0.001)
