"""Sets a package's status, unless that would undo a later decision or rely on an outdated comparison."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.formats import Json
from airflow_agentrft.registry import packages, turns
from airflow_agentrft.registry.origin.job import JOB_PROPERTY, job_of
from airflow_agentrft.registry.packages import APPROVED, PENDING, REJECTED
from airflow_agentrft.registry.verdict import ExpectedInUse
from airflow_agentrft.registry.writer import RegistryWrite, Writer

log = logging.getLogger(__name__)


class OverruledError(Exception):
    """Someone else has set the package's status, so the promotion is skipped."""


@dataclass
class Promotion:
    """:param expected_in_use: What the gates that passed the package compared it with.
    :param automatic: A pipeline chose the package, not a person, so a rejection of it stands.
    """

    aws: AwsClients
    writer: Writer
    package_arn: str
    status: str
    scores: Mapping[str, Any] | None = None
    description: str | None = None
    metadata: Mapping[str, str | None] = field(default_factory=dict)
    expected_in_use: Sequence[ExpectedInUse] = ()
    automatic: bool = False

    def __post_init__(self) -> None:
        self._sagemaker = self.aws.client("sagemaker")
        self.group = str(packages.group_of(self.package_arn))
        self.expected_in_use = [each for each in self.expected_in_use if each.applies_to(self.package_arn)]
        earlier = self.writer.recall()
        is_same = earlier and (earlier.package, earlier.status) == (self.package_arn, self.status)
        self._is_new = not is_same
        #: The entry that names the job which made the package. None until that job has been checked.
        self._origin: dict[str, str] | None = None
        #: Whether the package had the wanted status before this try. Known once `apply` has returned.
        self.had_status = False
        self._state = earlier if earlier and is_same else RegistryWrite(self.package_arn, self.status)

    def apply(self) -> bool:
        """False if the package was as wanted already."""
        with self._turn():
            changed = packages.update_package(self._sagemaker, self.package_arn, self._plan)
        if self._state.phase == "writing" and self.status == APPROVED:
            self._withdraw_if_overtaken()
        self._save_phase("done")
        return changed

    def _save_phase(self, phase: Literal["read", "writing", "done"]) -> None:
        self._state = replace(self._state, phase=phase)
        self.writer.remember(self._state)

    def _turn(self) -> AbstractContextManager[None]:
        """Only an approval that relies on a comparison takes a turn. One that is refused anyway writes no flag."""
        if self.status != APPROVED or not self.expected_in_use:
            return nullcontext()
        self._check(packages.describe_package(self._sagemaker, self.package_arn))
        if self.had_status:
            return nullcontext()
        in_use = self.expected_in_use[0].package
        return turns.turn(self._sagemaker, self.package_arn, above=packages.version_of(in_use) if in_use else 0)

    def _check(self, package: Json) -> None:
        """Raises if the package must not get the status."""
        current = package.get("ModelApprovalStatus")
        self.had_status = current == self.status
        if self._is_new:
            self._is_new, self._state = False, replace(self._state, found=current)
            self._save_phase("read")
        if self.had_status:
            return
        self._respect_decisions(package)
        if self.status == APPROVED:
            if self._origin is None:
                self._origin = self._check_origin(package)
            self._check_model_in_use()

    def _plan(self, package: Json) -> Json:
        self._check(package)
        entries = {**self.metadata, **self.writer.run_entries(), **self.writer.marked(package, self.status)}
        entries |= {turns.FLAG_PROPERTY: None, **(self._origin or {})}
        if self.status == APPROVED and not self.automatic and not self.writer.has_written(package, APPROVED):
            entries[packages.FAILED_ON] = None  # A person's approval gives a package that failed another chance.
        if not self.had_status:
            self._save_phase("writing")
        return packages.changes(package, self.status, entries, self.scores, self.description)

    def _respect_decisions(self, package: Json) -> None:
        current = package.get("ModelApprovalStatus")
        written = self._state.phase == "done" or self.writer.has_written(package, self.status)
        if written or (current in (APPROVED, REJECTED) and current != self._state.found):
            raise OverruledError(
                f"{self.package_arn} was set to {current} after this task first ran, and that stands. "
                f"To make it {self.status} all the same, promote it in a new run."
            )
        if self.automatic and (current, self.status) == (REJECTED, APPROVED):
            raise OverruledError(
                f"{self.package_arn} has been rejected, and that stands. "
                f"To overrule it, set the package to {PENDING} and clear this task."
            )

    def _check_origin(self, package: Json) -> dict[str, str]:
        if (state := package.get("ModelPackageStatus")) != "Completed":
            raise InvalidInputError(f"{self.package_arn} is {state}, and only a Completed package can be approved.")
        job = job_of(self.aws, package)
        if job is None:
            log.info("No job that this connection can see made %s, so its origin is not checked.", self.package_arn)
            return {}
        if job.status == "Failed":
            raise InvalidInputError(
                f"{self.package_arn} was left behind by job {job.name}, which failed "
                f"({job.failure_reason or 'SageMaker gave no reason'}). Promote the package of a job that succeeded."
            )
        return {JOB_PROPERTY: job.arn}

    def _check_model_in_use(self) -> None:
        if self.expected_in_use and (refusal := self._refusal(packages.model_in_use(self._sagemaker, self.group))):
            raise refusal

    def _withdraw_if_overtaken(self) -> None:
        """A person's approval and a rollback take no turn, so either may have come between the check and the write.

        The package would then replace a model that it was never compared with.
        """
        version = packages.version_of(self.package_arn)
        expected = self.expected_in_use
        if not expected or any(each.package and packages.version_of(each.package) > version for each in expected):
            return
        approved = packages.approved_packages(self._sagemaker, self.group)
        lower = [arn for arn in approved if packages.version_of(arn) < version]
        displaced = packages.first_usable(self._sagemaker, lower)
        if refusal := self._refusal(displaced):
            log.warning("The registry changed while %s was being approved. Withdrawing the approval.", self.package_arn)
            packages.update_package(self._sagemaker, self.package_arn, self._withdrawal)
            self._save_phase("read")
            raise refusal

    def _withdrawal(self, package: Json) -> Json:
        if package.get("ModelApprovalStatus") != APPROVED or not self.writer.has_written(package, APPROVED):
            return {}
        return packages.changes(
            package,
            REJECTED if self._state.found == REJECTED else PENDING,
            self.writer.unmarked(package, APPROVED),
            description="The approval was withdrawn, since the model in use changed at the same moment.",
        )

    def _refusal(self, in_use: str | None) -> QualityGateError | None:
        stale = next((each for each in self.expected_in_use if each.package != in_use), None)
        return QualityGateError(stale.outdated(self.package_arn, in_use)) if stale else None
