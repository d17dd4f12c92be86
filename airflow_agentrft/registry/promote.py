"""Sets a package's status, unless that would undo a later decision or put a model in use that has not earned it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError, QualityGateError
from airflow_agentrft.registry import packages
from airflow_agentrft.registry.origin import JOB_PROPERTY, job_of
from airflow_agentrft.registry.packages import APPROVED, PENDING, REJECTED, Json
from airflow_agentrft.registry.verdict import Premise
from airflow_agentrft.registry.writer import Writer

log = logging.getLogger(__name__)


class OverruledError(Exception):
    """Someone has decided otherwise, and that decision stands."""


@dataclass
class Promotion:
    """:param premises: What the gates that passed the package took to be in use.
    :param automatic: A pipeline chose the package, not a person, so a rejection of it stands.
    """

    aws: AwsClients
    writer: Writer
    package_arn: str
    status: str
    scores: Mapping[str, Any] | None = None
    description: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    premises: Sequence[Premise] = ()
    automatic: bool = False

    def __post_init__(self) -> None:
        self._sagemaker = self.aws.client("sagemaker")
        self.group = str(packages.group_of(self.package_arn))
        self.premises = [each for each in self.premises if each.is_about(self.package_arn)]
        # "found" is the status before the first try. "phase" goes from "read" through "writing" to "done".
        state = self.writer.recall()
        self._state = state if (state.get("package"), state.get("status")) == (self.package_arn, self.status) else {}

    def apply(self) -> bool:
        """False if the package was as wanted already."""
        changed = packages.update_package(self._sagemaker, self.package_arn, self._plan)
        if self._state["phase"] == "writing" and self.status == APPROVED:
            self._look_again()
        self._note(phase="done")
        return changed

    def _note(self, **news: Any) -> None:
        self._state = {**self._state, "package": self.package_arn, "status": self.status, **news}
        self.writer.remember(**self._state)

    def _plan(self, package: Json) -> Json:
        current = package.get("ModelApprovalStatus")
        if not self._state:
            self._note(phase="read", found=current)
        entries = {**self.metadata, **self.writer.run_entries(), **self.writer.marked(package, self.status)}
        if current != self.status:
            self._respect_decisions(package)
            if self.status == APPROVED:
                entries |= self._check_origin(package)
                self._check_premises()
            self._note(phase="writing")
        return packages.changes(package, self.status, entries, self.scores, self.description)

    def _respect_decisions(self, package: Json) -> None:
        current = package.get("ModelApprovalStatus")
        written = self._state["phase"] == "done" or self.writer.has_written(package, self.status)
        if written or (current in (APPROVED, REJECTED) and current != self._state["found"]):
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

    def _check_premises(self) -> None:
        if self.premises and (refusal := self._refusal(packages.model_in_use(self._sagemaker, self.group))):
            raise refusal

    def _look_again(self) -> None:
        """SageMaker has no compare-and-set, so another promotion may have come between the check and the write.

        Of two that collide, the higher version gives way: it is the one that would displace the other unjudged.
        """
        version = packages.version_of(self.package_arn)
        if not self.premises or any(p.package and packages.version_of(p.package) > version for p in self.premises):
            return
        approved = packages.approved_packages(self._sagemaker, self.group)
        displaced = next((arn for arn in approved if packages.version_of(arn) < version), None)
        if refusal := self._refusal(displaced):
            log.warning("The registry changed while %s was being approved. Withdrawing the approval.", self.package_arn)
            packages.update_package(self._sagemaker, self.package_arn, self._withdrawal)
            self._note(phase="read")
            raise refusal

    def _withdrawal(self, package: Json) -> Json:
        if package.get("ModelApprovalStatus") != APPROVED or not self.writer.has_written(package, APPROVED):
            return {}
        return packages.changes(
            package,
            REJECTED if self._state["found"] == REJECTED else PENDING,
            self.writer.unmarked(package, APPROVED),
            description="The approval was withdrawn, since the model in use changed at the same moment.",
        )

    def _refusal(self, in_use: str | None) -> QualityGateError | None:
        stale = next((premise for premise in self.premises if premise.package != in_use), None)
        if stale is None:
            return None
        judged = f"compared {self.package_arn} with {stale.package}"
        if stale.package is None:
            judged = f"passed {self.package_arn} as a first model, with none in use to beat"
        fix = f"Clear {stale.task_id} and what is downstream of it, to compare with the model in use."
        if stale.task_id is None:
            fix = "Give the gate that model's scores as its baseline, and clear the gate and what is downstream of it."
        return QualityGateError(f"The gate {judged}, but {in_use or 'nothing'} is in use now. {fix}")
