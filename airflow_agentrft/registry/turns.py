"""Lets one promotion at a time check the model in use and replace it.

SageMaker has no conditional write. So a promotion first flags its own package, and then looks for flags on the other
candidates. Of two promotions at the same moment, at least one sees the other's flag, and waits.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.results.scores import finite
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.packages import APPROVED, REJECTED, version_of

log = logging.getLogger(__name__)

#: Holds the time at which the flag was set, in epoch seconds.
FLAG_PROPERTY = "agentrft:promoting-since"
#: A turn takes a few calls. After this long, its worker is taken to be dead and its flag is ignored.
TURN_SECONDS = 120.0
_POLL_SECONDS = 1.0


@contextmanager
def turn(sagemaker: Any, package_arn: str, *, above: int) -> Iterator[None]:
    """Waits until no other candidate is being promoted. The update that approves the package must remove the flag.

    :param above: The version in use. Approving a lower one changes nothing, so those are not waited for.
    """
    try:
        _set_flag(sagemaker, package_arn, time.time())
        while rivals := _flagged(sagemaker, _other_candidates(sagemaker, package_arn, above)):
            log.info("Waiting for the promotion of %s.", ", ".join(rivals))
            # The higher version gives way, so that two promotions never wait for each other.
            if min(map(version_of, rivals)) < version_of(package_arn):
                _set_flag(sagemaker, package_arn, None)
            while rivals := _flagged(sagemaker, rivals):
                time.sleep(_POLL_SECONDS)
            _set_flag(sagemaker, package_arn, time.time())
        yield
    except Exception:
        with suppress(Exception):  # The first error says more, and the flag expires by itself.
            _set_flag(sagemaker, package_arn, None)
        raise


def _other_candidates(sagemaker: Any, package_arn: str, above: int) -> list[str]:
    return [
        summary["ModelPackageArn"]
        for summary in packages.list_packages(sagemaker, str(packages.group_of(package_arn)))
        if summary["ModelPackageVersion"] > above
        and summary["ModelPackageVersion"] != version_of(package_arn)
        and summary.get("ModelApprovalStatus") not in (APPROVED, REJECTED)
    ]


def _flagged(sagemaker: Any, arns: Iterable[str]) -> list[str]:
    flagged = []
    for arn in arns:
        with suppress(InvalidInputError):  # It has been deleted.
            since = finite(packages.properties_of(packages.describe_package(sagemaker, arn)).get(FLAG_PROPERTY))
            if since is not None and abs(time.time() - since) < TURN_SECONDS:
                flagged.append(arn)
    return flagged


def _set_flag(sagemaker: Any, package_arn: str, since: float | None) -> None:
    def plan(package: Json) -> Json:
        return packages.changes(package, None, {FLAG_PROPERTY: None if since is None else f"{since:.3f}"})

    packages.update_package(sagemaker, package_arn, plan)
