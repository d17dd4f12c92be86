"""Rejects the model in use, so that an earlier one takes its place. A retry or a clear goes back no further."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import APPROVED, REJECTED, Json
from airflow_agentrft.registry.writer import RegistryWrite, Writer

log = logging.getLogger(__name__)

ROLLBACK_PROPERTY = "agentrft:rolled-back-by"


def roll_back(sagemaker: Any, writer: Writer, group: str, to: str | None) -> list[str]:
    """Reject the approved versions above `to`, by default only the highest. Returns them, lowest first.

    :param group: The group's ARN.
    :param to: A package's ARN or version.
    """
    state = writer.recall()
    if state and (state.group, state.to) == (group, to):
        to_reject = state.reject
    else:
        earlier = [] if state or to else writer.earlier_writes(sagemaker, group, REJECTED)
        to_reject = earlier or _above(packages.approved_packages(sagemaker, group), group, to)
        writer.remember(RegistryWrite(group=group, to=to, reject=to_reject))
    # The model in use goes last, so that no version in between is in use even for a moment.
    for arn in to_reject:
        packages.update_package(sagemaker, arn, partial(_rejection, writer))
    return to_reject


def _above(approved: list[str], group: str, to: str | None) -> list[str]:
    if to is None:
        if len(approved) < 2:
            raise InvalidInputError(
                f"{group} has {'only one' if approved else 'no'} approved package, so there is none to go back to. "
                "To leave nothing in use, reject a package with PromoteModelOperator."
            )
        return approved[:1]
    for position, arn in enumerate(approved):
        if to in (arn, str(packages.version_of(arn))):
            return approved[:position][::-1]
    versions = ", ".join(str(packages.version_of(arn)) for arn in approved) or "none"
    raise InvalidInputError(
        f"to must be the ARN or the version of an approved package of {group} (approved: {versions}), not {to!r}. "
        "To use another package, approve it first."
    )


def _rejection(writer: Writer, package: Json) -> Json:
    if package.get("ModelApprovalStatus") != APPROVED:
        return {}
    if writer.has_written(package, REJECTED):
        log.warning("%s was approved again after this task rejected it, and that stands.", package["ModelPackageArn"])
        return {}
    run = f"{writer.task.dag_id}/{writer.task.run_id}"
    entries = {ROLLBACK_PROPERTY: run, **writer.marked(package, REJECTED)}
    return packages.changes(package, REJECTED, entries, description=f"Rolled back by {run}"[:1024])
