"""What has become of a run's promotions and deployments. Their XComs say only how things stood when they ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.registry.packages import APPROVED, group_of, is_in, model_in_use, version_of
from airflow_agentrft.registry.verdict import Decision
from airflow_agentrft.runtime.compat import panel_store
from airflow_agentrft.runtime.compat.panel_links import Run
from airflow_agentrft.serving.inventory import Deployment
from airflow_agentrft.serving.status import DeploymentStatus
from airflow_agentrft.ui import readings, store
from airflow_agentrft.ui.models.groups import Group, May, account_of, visible_groups
from airflow_agentrft.ui.readings import Reader, Reading
from airflow_agentrft.ui.store import ServingRun
from airflow_agentrft.ui.task_view import TaskView

#: An older answer from AWS is shown as unknown.
_MAX_AGE_SECONDS = 3 * readings.FRESH_SECONDS


class Badge(NamedTuple):
    text: str
    tone: str


@dataclass(frozen=True)
class Now:
    """What AWS says about one task's package group, or its endpoint."""

    #: None if the task's connection is not known, so that AWS was not asked.
    group: Group | None = None
    reading: Reading[Any] = field(default_factory=Reading)
    #: AWS has answered recently, and after the task's last update. Otherwise `in_use` and `places` are empty.
    known: bool = False
    in_use: str | None = None
    #: Each with the run that put its model there, if the user may see that.
    places: list[tuple[Deployment, Run | None]] = field(default_factory=list)
    #: The other runs that have set out to deploy a promoted package.
    serving_runs: list[ServingRun] = field(default_factory=list)

    @property
    def is_changing(self) -> bool:
        """Whether the page should refresh soon."""
        return bool(self.group and not self.known) or any(not run.ended for run in self.serving_runs)

    def of_decision(self, decision: Decision) -> Badge | None:
        """Whether the package that the decision chose serves."""
        package = decision.model_package_arn
        if decision.approval_status != APPROVED:
            return None
        if not self.known:
            return Badge("Not in use" if decision.is_without_effect else "Not known to serve", "none")
        serving = [place.package == package and place.state != "failed" for place, _ in self.places]
        failed = any(run.failed for run in self.serving_runs[-1:])
        if self.in_use != package:
            if any(serving):
                return Badge("Still serves, but is not in use", "warning")
            if failed:
                return Badge("Its deployment failed", "failed")
            if _is_later(self.in_use, package):
                return Badge("Not in use" if decision.is_without_effect else "Replaced", "none")
            return Badge("No longer in use", "warning")
        if any(place.state == "changing" or place.pending_run for place, _ in self.places) and not failed:
            return Badge("Being deployed", "running")
        if any(serving):
            return Badge("Serving", "success") if all(serving) else Badge("Serves in some places", "warning")
        if failed:
            return Badge("Its deployment failed", "failed")
        if any(not run.ended for run in self.serving_runs):
            return Badge("Being deployed", "running")
        return Badge("Not serving", "warning") if self.places else Badge("Not deployed", "none")

    def of_late_rejection(self, package: str) -> Badge:
        """What has become of a package that a reviewer rejected after it had been approved."""
        if not self.known:
            return Badge("Answered too late", "warning")
        if self.in_use == package:
            return Badge("Still in use", "warning")
        if any(place.package == package for place, _ in self.places):
            return Badge("Still serves, but is not in use", "warning")
        return Badge("Not in use", "none")

    def of_deployment(self, view: TaskView, status: DeploymentStatus) -> Badge:
        if view.between_tries:
            return Badge("Will retry" if view.state == "up_for_retry" else "Waits to run again", "up_for_retry")
        if status.state == "unfinished" or (status.in_flight and view.ended):
            return Badge("Left unfinished", "warning")
        if status.state != "serving":
            tones = {"failed": "failed", "smoke_test_failed": "failed", "going_back": "warning"}
            tone = tones.get(status.state, "running" if status.in_flight else "none")
            return Badge(status.state.replace("_", " ").capitalize(), tone)
        if not self.known:
            return Badge("Deployed", "none")
        if not self.places:
            return Badge("Deleted since", "none")
        place, _ = self.places[0]
        if place.state in {"changing", "failed"}:
            return Badge("Being changed", "running") if place.state == "changing" else Badge("Out of service", "failed")
        if place.package == status.model_package_arn:
            return Badge("Serving", "success")
        if _is_later(status.model_package_arn, place.package):
            return Badge("Rolled back since", "warning")
        return Badge("Replaced", "none")


def read(views: list[TaskView], may_read: May) -> dict[TaskInstanceId, Now]:
    """For each decision, deployment, and rejection that came after an approval. Other runs make no AWS call."""
    views = [view for view in views if view.decision or view.deployment or (view.review and view.review.remains)]
    groups = visible_groups(may_read) if views else []
    deadline = readings.patience()
    questions = [_Question(view, group, may_read) for view in views if (group := _group_of(view, groups))]
    return {view.task: Now() for view in views} | {each.view.task: each.answer(deadline) for each in questions}


class _Question:
    """Starts its reads when it is made, so that those of several tasks run side by side."""

    def __init__(self, view: TaskView, group: Group, may_read: May) -> None:
        self.view, self._group, self._may_read = view, group, may_read
        self._serving_runs = store.read_serving_runs(view, group.dag_ids, may_read)
        statuses = [*(status for run in self._serving_runs for status in run.statuses), view.deployment]
        news = [None if view.deployment else view.row.end_date, *(each.updated_at for each in statuses if each)]
        self._since = max(filter(None, news), default=datetime.min.replace(tzinfo=UTC))
        fresh = min(readings.FRESH_SECONDS, (datetime.now(UTC) - self._since).total_seconds())
        self._in_use: Reader[str | None] | None = None
        accounts = group.accounts("deploys")
        if status := view.deployment:
            own = [use for use in group.uses if use.dag_id == view.task.dag_id]
            own.sort(key=lambda use: (use.endpoint != status.name.lower(), use.role != "deploys"))
            accounts = [account_of(own[0])] if own else accounts
        else:
            self._in_use = group.account.read(_in_use, group.arn, fresh_seconds=fresh)
        self._places = [account.deployments(fresh) for account in accounts]

    def answer(self, deadline: float) -> Now:
        in_use = self._in_use.wait(deadline) if self._in_use else None
        places = [reader.wait(deadline) for reader in self._places]
        parts: list[Reading[Any]] = [*places, *filter(None, [in_use])]
        reading = Reading.together(parts)
        if not all(map(self._is_current, parts)):
            return Now(self._group, reading, serving_runs=self._serving_runs)
        found = {(each.arn, each.address): each for part in places for each in part.value or () if self._is_about(each)}
        with_runs = [(each, self._run_named(each.run)) for each in found.values()]
        return Now(self._group, reading, True, in_use.value if in_use else None, with_runs, self._serving_runs)

    def _is_current(self, reading: Reading[Any]) -> bool:
        if reading.error or reading.at is None:
            return False
        return reading.at >= self._since and (datetime.now(UTC) - reading.at).total_seconds() < _MAX_AGE_SECONDS

    def _is_about(self, place: Deployment) -> bool:
        if status := self.view.deployment:
            return (place.kind, place.address.lower()) == (
                status.kind,
                status.address.lower(),
            ) and place.state != "trial"
        return any(is_in(self._group.arn, package) for package in (place.package, *place.passed))

    def _run_named(self, name: str | None) -> Run | None:
        """A deployment's tag holds `dag/run`, or the name of a person who rolled back."""
        dag_id, _, run_id = (name or "").partition("/")
        return (
            Run(dag_id, run_id) if run_id and panel_store.run_state(dag_id, run_id) and self._may_read(dag_id) else None
        )


def _group_of(view: TaskView, groups: list[Group]) -> Group | None:
    """The task's group, among those that the user may see. An edited XCom thus cannot pick another connection."""
    packages: list[str | None] = []
    if view.decision:
        packages = [view.decision.model_package_arn, *(view.decision.rolled_back or ())]
    elif view.review:
        packages = [view.review.package]
    elif status := view.deployment:
        packages = [status.model_package_arn, status.served_before]
        if not any(packages) and status.kind == "endpoint":  # A deletion names only its endpoint.
            uses = ((group, use) for group in groups for use in group.uses)
            wanted = (status.name.lower(), status.region)
            found = {group.location: group for group, use in uses if (use.endpoint, use.arn.region) == wanted}
            # Two accounts can each have an endpoint of this name.
            return next(iter(found.values())) if len(found) == 1 else None
    return next((group for group in groups if any(is_in(group.arn, package) for package in packages)), None)


def _is_later(package: str | None, other: str | None) -> bool:
    same_group = group_of(package) and group_of(package) == group_of(other)
    return bool(same_group) and version_of(str(package)) > version_of(str(other))


def _in_use(hook: CustomizationHook, group: str) -> str | None:
    return model_in_use(hook.client("sagemaker"), group)
