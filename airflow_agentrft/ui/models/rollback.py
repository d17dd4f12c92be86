"""A rollback from the page. The request changes the registry, and a thread then waits for the endpoint."""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass, replace
from datetime import datetime
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import HTTPException

from airflow_agentrft.jobs.outcome import without_log
from airflow_agentrft.registry.endpoint_rollback import GroupRollback
from airflow_agentrft.registry.packages import group_of, version_of
from airflow_agentrft.runtime.compat import panel_store
from airflow_agentrft.runtime.group_use import GroupUse
from airflow_agentrft.serving.inventory import Deployment
from airflow_agentrft.ui import readings
from airflow_agentrft.ui.actions import as_http_errors, describe_error
from airflow_agentrft.ui.models.groups import Group, May, account_of
from airflow_agentrft.ui.models.versions import Standing

log = logging.getLogger(__name__)

#: How much longer than other pages the confirmation waits for AWS, since it cannot refresh.
PLANNING_SECONDS = 15.0
EVENT = "agentrft_rollback"
REFUSED, FAILED, MOVED = (f"{EVENT}_{outcome}" for outcome in ("refused", "failed", "endpoint_moved"))


@dataclass(frozen=True)
class Choice:
    """What the user has picked. A version of None is the last that served well."""

    to: str | None = None
    #: An endpoint's name, or `endpoint/adapter`.
    address: str | None = None

    @property
    def endpoint(self) -> str | None:
        return self.address.partition("/")[0] if self.address else None


@dataclass(frozen=True)
class Details:
    """What an entry in the audit log holds."""

    group: str
    target: str | None = None
    rejects: tuple[str, ...] = ()
    endpoint: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class LastRollback:
    event: str
    user: str
    at: datetime
    details: Details

    def is_open(self, standing: Standing) -> bool:
        """Whether the page should still report it: it is under way, or it failed and nobody has finished it since."""
        in_use, details = standing.in_use.value, self.details
        if self.event == MOVED or in_use is None:
            return False
        if in_use.arn != details.target:
            return self.event == FAILED and in_use.arn in details.rejects
        return any(each.address == details.endpoint for each in standing.differing)


def furthest_ahead(deployments: list[Deployment]) -> str | None:
    """The address that a rollback moves by default. After it has moved, a repeat picks the next."""

    def version(deployment: Deployment) -> int:
        return version_of(str(deployment.package)) if group_of(deployment.package) else 0

    return max(deployments, key=version).address if deployments else None


def plan(group: Group, choice: Choice, may_edit: May) -> tuple[GroupUse, GroupRollback]:
    """Reads AWS afresh, and changes nothing."""
    try:
        use = group.use_for_rollback(choice.endpoint, may_edit)
    except PermissionError as error:
        raise HTTPException(HTTPStatus.FORBIDDEN, str(error)) from None
    adapter = (choice.address or "").partition("/")[2] or None
    with as_http_errors():
        return use, GroupRollback.plan(account_of(use).hook().aws, group.arn, choice.to, choice.endpoint, adapter)


def carry_out(group: Group, choice: Choice, confirmed: str, user: str, may_edit: May) -> None:
    """:param confirmed: The fingerprint of the plan that the user saw."""
    dag_id, details = group.uses[0].dag_id, Details(group.arn, endpoint=choice.address)
    try:
        use, rollback = plan(group, choice, may_edit)
        if rollback.fingerprint != confirmed:
            detail = "The group or its endpoint has changed since this page was opened, so nothing was rolled back."
            raise HTTPException(HTTPStatus.CONFLICT, f"{detail} Open the rollback again.")
        with as_http_errors():
            # A model may take longer to answer its trial than a page may wait.
            rollback = replace(rollback, aws=account_of(use).hook(patient=True).aws)
    except HTTPException as error:
        _audit(dag_id, REFUSED, user, replace(details, reason=error.detail))
        raise
    by, registry = f"{user} in the Airflow UI", rollback.registry
    details = replace(details, target=registry.target, rejects=tuple(registry.reject))
    # Before the first change, so that a crash cannot leave a change without an entry.
    _audit(use.dag_id, EVENT, user, details if rollback.move else replace(details, endpoint=None))
    try:
        with as_http_errors():
            rollback.reject_packages(by)
    except HTTPException as error:
        _audit(use.dag_id, FAILED, user, replace(details, reason=error.detail))
        raise HTTPException(error.status_code, f"{error.detail} Open the rollback again to finish it.") from error
    finally:
        readings.forget()
    if rollback.move:
        arguments = (rollback, by, use.dag_id, user, details)
        threading.Thread(target=_move_endpoint, args=arguments, name=EVENT, daemon=True).start()


def last_rollback(group: Group) -> LastRollback | None:
    """From the audit log, which all the API server's processes share."""
    dag_ids = {use.dag_id for use in group.all_uses}
    if (entry := panel_store.last_audit_entry(dag_ids, (EVENT, FAILED, MOVED), f'"{group.arn}"')) is None:
        return None
    event, user, at, details = entry
    return LastRollback(event, user, at, msgspec.json.decode(details, type=Details))


def _move_endpoint(rollback: GroupRollback, by: str, dag_id: str, user: str, details: Details) -> None:
    try:
        rollback.move_endpoint(by)
    except Exception as error:
        log.warning("The rollback of %s failed: %r", details.endpoint, error)
        event, details = FAILED, replace(details, reason=without_log(describe_error(error)))
    else:
        event = MOVED
    readings.forget()
    _audit(dag_id, event, user, details)


def _audit(dag_id: str, event: str, user: str, details: Details) -> None:
    entry: dict[str, Any] = {key: value for key, value in msgspec.to_builtins(details).items() if value}
    panel_store.add_dag_audit_entry(dag_id, event, user, entry)
