"""Rejects the model in use, so that the last one that served well takes its place."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import APPROVED, FAILED_ON, PASSED_ON, REJECTED, places, version_of
from airflow_agentrft.registry.writer import RegistryWrite, Writer

log = logging.getLogger(__name__)

ROLLBACK_PROPERTY = "agentrft:rolled-back-by"
#: How many earlier versions to search for one that has served. Each costs a call, and some groups never serve.
_SEARCH_DEPTH = 20


@dataclass(frozen=True)
class Rollback:
    #: The package that will be in use.
    target: str
    #: The approved versions above it, in the order in which to reject them.
    reject: list[str]


def plan_rollback(sagemaker: Any, group: str, to: str | None, place: str | None = None) -> Rollback:
    """Changes nothing.

    :param group: The group's ARN.
    :param to: A package's ARN or version. By default, the last package before the model in use that served well.
    :param place: A deployment. A package that has served there comes before one that has served only elsewhere.
    """
    approved = packages.approved_packages(sagemaker, group)
    in_use = packages.first_usable(sagemaker, approved)
    if to is None:
        target = _last_good(sagemaker, group, approved[approved.index(in_use) + 1 :] if in_use else [], place)
    else:
        target = _named(sagemaker, group, approved, to)
    # The model in use goes last, so that no version in between is in use even for a moment.
    return Rollback(
        target, sorted(approved[: approved.index(target)], key=lambda arn: (arn == in_use, version_of(arn)))
    )


def roll_back(sagemaker: Any, writer: Writer, group: str, to: str | None) -> list[str]:
    """A task's rollback. A retry or a clear goes back no further. Returns the packages that it rejected."""
    state = writer.recall()
    if state and (state.group, state.to) == (group, to):
        to_reject = state.reject
    else:
        earlier = [] if state or to else writer.earlier_writes(sagemaker, group, REJECTED)
        to_reject = earlier or plan_rollback(sagemaker, group, to).reject
        writer.remember(RegistryWrite(group=group, to=to, reject=to_reject))
    for arn in to_reject:
        packages.update_package(sagemaker, arn, partial(_rejection_by_task, writer))
    return to_reject


def rejection(package: Json, by: str, entries: dict[str, str | None] | None = None) -> Json:
    """The update that rolls this package back, unless it is no longer approved."""
    if package.get("ModelApprovalStatus") != APPROVED:
        return {}
    entries = {ROLLBACK_PROPERTY: by, **(entries or {})}
    return packages.changes(package, REJECTED, entries, description=f"Rolled back by {by}"[:1024])


def follows_a_rollback(sagemaker: Any, group: str, in_use: str) -> bool:
    """Whether this package is in use because a higher version was rolled back."""
    return any(
        ROLLBACK_PROPERTY in packages.properties_of(packages.describe_package(sagemaker, each["ModelPackageArn"]))
        for each in packages.list_packages(sagemaker, group, REJECTED)
        if each["ModelPackageVersion"] > version_of(in_use)
    )


def _last_good(sagemaker: Any, group: str, earlier: list[str], place: str | None) -> str:
    """The highest that has served. If none has, the highest that has not failed."""
    elsewhere = None
    for arn in earlier[:_SEARCH_DEPTH]:
        package = packages.describe_package(sagemaker, arn)
        if places(package, PASSED_ON) and not places(package, FAILED_ON):
            if place is None or place in places(package, PASSED_ON):
                return arn
            elsewhere = elsewhere or arn
    if usable := elsewhere or packages.first_usable(sagemaker, earlier):
        return usable
    found = "has no earlier approved package"
    if earlier:
        found = "has earlier approved packages, but each failed its smoke test"
    raise InvalidInputError(
        f"{group} {found}, so there is none to go back to. "
        'To leave nothing in use, reject the package: use PromoteModelOperator with approval_status="Rejected", or '
        "SageMaker Studio. It keeps serving until you delete its deployment, or your serving DAG's LatestModelOperator "
        "falls back on a base model."
    )


def _named(sagemaker: Any, group: str, approved: list[str], to: str) -> str:
    target = next((arn for arn in approved if to in (arn, str(version_of(arn)))), None)
    if target is None:
        versions = ", ".join(str(version_of(arn)) for arn in approved) or "none"
        raise InvalidInputError(
            f"to must be the ARN or the version of an approved package of {group} (approved: {versions}), not {to!r}. "
            "To use another package, approve it first."
        )
    if failed := places(packages.describe_package(sagemaker, target), FAILED_ON):
        raise InvalidInputError(
            f"{target} failed its smoke test on {', '.join(failed)}. Go back to another version, or first approve "
            "this one again with PromoteModelOperator."
        )
    return target


def _rejection_by_task(writer: Writer, package: Json) -> Json:
    if package.get("ModelApprovalStatus") == APPROVED and writer.has_written(package, REJECTED):
        log.warning("%s was approved again after this task rejected it, and that stands.", package["ModelPackageArn"])
        return {}
    return rejection(package, f"{writer.task.dag_id}/{writer.task.run_id}", writer.marked(package, REJECTED))
