"""Records on a package what its deployments found, so that the registry knows which models have served well."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from airflow_agentrft.formats import Json
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import FAILED_ON, PASSED_ON, places

log = logging.getLogger(__name__)


def place(kind: str, address: str) -> str:
    """How a package's metadata names a deployment: `endpoint:support`, `endpoint:shared/acme` or `bedrock:support`."""
    return f"{'endpoint' if kind == 'endpoint' else 'bedrock'}:{address.lower().replace(' ', '_')}"


def record_pass(sagemaker: Any, package_arn: str, where: str) -> None:
    """The package serves there now, which also ends an earlier failure in the same place."""

    def plan(package: Json) -> Json:
        passed, failed = places(package, PASSED_ON), places(package, FAILED_ON)
        if where in passed and where not in failed:
            return {}
        entries = {PASSED_ON: _joined([where, *passed]), FAILED_ON: _joined([each for each in failed if each != where])}
        return packages.changes(package, None, entries)

    packages.update_package(sagemaker, package_arn, plan)


def record_failure(sagemaker: Any, package_arn: str, where: str, serving: str | None) -> None:
    """The package failed its smoke test there, and `serving` is what answers in its place.

    A model that callers rely on is not taken out of use by a test alone. So nothing is recorded if the package still
    serves there, or if it has passed elsewhere and failed only on a new deployment, such as someone's preview.
    """
    from botocore.exceptions import ClientError

    def plan(package: Json) -> Json:
        if serving == package_arn or (serving is None and places(package, PASSED_ON)):
            log.warning("%s has passed before, so this failure does not take it out of use.", package_arn)
            return {}
        return packages.changes(package, None, {FAILED_ON: _joined([where, *places(package, FAILED_ON)])})

    packages.update_package(sagemaker, package_arn, plan)
    # After version 3 fails, version 2 is in use again, although version 1 may be the one that serves.
    with suppress(ClientError):  # A role that only deploys may not list the group.
        in_use = packages.model_in_use(sagemaker, str(packages.group_of(package_arn)))
        if in_use not in {None, serving, package_arn}:
            log.warning("The model in use is now %s, which %s does not serve. Run this DAG again.", in_use, where)


def _joined(latest_first: list[str]) -> str:
    """As many whole names as one value holds."""
    kept = list(dict.fromkeys(latest_first))
    while len(" ".join(kept)) > packages.MAX_VALUE_LENGTH:
        kept.pop()
    return " ".join(kept)
