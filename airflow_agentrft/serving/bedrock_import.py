"""Imports open weights into Bedrock. An import cannot be updated, so each package gets an ARN of its own.

Callers learn that ARN only from a task that succeeds, so the model is tested in private.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import IMPORTS
from airflow_agentrft.rendered import digest
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.calls import BedrockCalls
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, LookAgain, Procedure, failure_from_aws

log = logging.getLogger(__name__)

#: The start, in epoch seconds, of the last task in which the model passed. The model with the latest time serves.
PASSED_TAG = "agentrft:passed-at"
#: The code, in Service Quotas, of the number of imported models in a region.
MODELS_QUOTA = "L-45B04988"


@dataclass(frozen=True)
class ImportedModel:
    name: str
    arn: str
    package: str | None
    created_at: float
    passed_at: float | None
    tags: dict[str, str]


def imported_models(calls: BedrockCalls, name: str) -> list[ImportedModel]:
    """Our models under this name: first the one that serves, then others that have passed, then untested ones."""
    models = []
    for each in calls.listing("list_imported_models", "modelSummaries", nameContains=names.stem(name)):
        tags = calls.tags_of(each["modelArn"]) if names.is_derived(name, each["modelName"]) else None
        if tags and ledger.is_ours(tags, name):
            passed_at = float(tags[PASSED_TAG]) if PASSED_TAG in tags else None
            package, created_at = tags.get(ledger.SOURCE_TAG), each["creationTime"].timestamp()
            models.append(ImportedModel(each["modelName"], each["modelArn"], package, created_at, passed_at, tags))
    return sorted(models, key=lambda model: (model.passed_at or 0, model.created_at), reverse=True)


def running_imports(calls: BedrockCalls, name: str) -> list[Json]:
    """The summaries of the jobs that are importing a model under this name."""
    filters = {"nameContains": names.stem(name), "statusEquals": "InProgress"}
    jobs = calls.listing("list_model_import_jobs", "modelImportJobSummaries", **filters)
    return [job for job in jobs if names.is_derived(name, job["jobName"].rpartition("-")[0])]


def wait_to_delete(job: Json) -> Busy:
    return Busy(IMPORTS.kind, job["jobName"], f"The import {job['jobName']} cannot be stopped. Waiting to delete it.")


def delete_imported(calls: BedrockCalls, model: ImportedModel) -> None:
    log.info("Deleting the imported model %s, of %s.", model.name, model.package)
    calls.if_exists("delete_imported_model", modelIdentifier=model.arn)


class Import(Procedure[list[ImportedModel]]):
    def __init__(
        self,
        aws: AwsClients,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None = None,
        keep: int = 2,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """`tags` are those that the task asks for."""
        super().__init__(record, save)
        assert record.release
        self._calls, self._smoke_test, self._keep, self._tags = BedrockCalls(aws), smoke_test, keep, dict(tags or {})
        self._package, (self._model_name,) = record.release.package, record.release.models

    @property
    def unfinished(self) -> str:
        return (
            f"An import cannot be stopped, so the model {self._model_name} may still appear, untested. Clear this "
            "task to go on with it. A later deployment, or DeleteBedrockOperator, deletes it."
        )

    def look(self) -> list[ImportedModel]:
        return imported_models(self._calls, self.record.name)

    def go_forward(self, seen: list[ImportedModel]) -> Busy | Json:
        model, started_at = self._own(seen), self.record.started_at
        if seen and model is not seen[0] and (seen[0].passed_at or 0) >= started_at:
            raise DeploymentFailedError(f"A later run has taken {self.record.name} over.")
        if seen and seen[0].passed_at and not self.record.take_over:
            self._check_group(seen[0])
        if model is None:
            return self._import(seen)
        self.arn = model.arn
        result = {"model_package_arn": self._package, "model_id": model.arn}
        if not self.record.passed:
            if self._smoke_test:
                self._smoke_test(result)
            self.record.passed = True
            self.save()
        if model is not seen[0] or model.passed_at is None:
            self.check_wanted()
            self._tag(model, {PASSED_TAG: repr(started_at)} | ledger.passed_by_tags(self.record.run))
            raise LookAgain
        if not self._tags.items() <= model.tags.items():
            self._tag(model, self._tags)
        try:
            self._prune(seen, self._keep, untested_before=model.created_at)
        except Exception as error:
            log.warning("Could not prune the old imports. The next deployment will: %s", error)
        self.serving = self._package
        return result

    def go_back(self, seen: list[ImportedModel]) -> Busy | str:
        """Deletes the untested model. The earlier one has served all along."""
        for job in running_imports(self._calls, self.record.name):
            if job["jobName"].startswith(self._model_name):
                return wait_to_delete(job)
        if self.look() != seen:  # The import ended between the two listings.
            raise LookAgain
        if (model := self._own(seen)) and model.passed_at is None:
            delete_imported(self._calls, model)
            self.arn = None
        earlier = next((each for each in seen if each.passed_at), None)
        self.serving = earlier.package if earlier else None
        return f"{earlier.arn} still serves {earlier.package}." if earlier else "No model serves under this name."

    def _check_group(self, serving: ImportedModel) -> None:
        """The plan has checked this too, but another run may have deployed since."""
        try:
            ledger.check_group(self.record.name, serving.package, self._package)
        except InvalidInputError as error:
            raise DeploymentFailedError(str(error)) from None

    def _tag(self, model: ImportedModel, tags: Mapping[str, str]) -> None:
        self._calls("tag_resource", resourceARN=model.arn, tags=self._calls.tag_list(tags))

    def _own(self, seen: list[ImportedModel]) -> ImportedModel | None:
        return next((model for model in seen if model.name == self._model_name), None)

    def _import(self, seen: list[ImportedModel]) -> Busy:
        for name in self.record.requested:
            job = IMPORTS.describe(self._calls, name)
            if not job.finished:
                return Busy.on(job)
            if job.status == "Failed":
                raise failure_from_aws(f"The import {name} failed", job.failure_reason)
            if self.look() != seen:
                raise LookAgain
            raise DeploymentError(f"The model of the import {name} was deleted before it could be tested.")
        jobs = self._jobs(nameContains=self._model_name)
        if running := next((job["jobName"] for job in jobs if job["status"] == "InProgress"), None):
            self.note_request(running)
            return Busy(IMPORTS.kind, running, f"Waiting for the import {running}.")
        if self.look() != seen:  # An import of this package ended between the two listings.
            raise LookAgain
        # Bedrock keeps an import job for good, so importing a package again needs a new name.
        return self._create(f"{self._model_name}-{len(jobs) + 1}", seen)

    def _create(self, name: str, seen: list[ImportedModel]) -> Busy:
        (request,) = self.record.requests["create_model_import_job"]
        # Looked at before the call, so that an import which ends just after a refusal still explains it.
        ahead = self._jobs(statusEquals="InProgress")
        try:
            self._calls("create_model_import_job", **request, jobName=name, clientRequestToken=digest([name, request]))
        except Exception as error:
            if error_code(error) != "ServiceQuotaExceededException":
                raise
            if ahead := ahead or self._jobs(statusEquals="InProgress"):
                other = ahead[0]["jobName"]
                return Busy(IMPORTS.kind, other, f"Waiting for a slot of the account's quota, which {other} holds.")
            if self._prune(seen, max(1, self._keep - 1)):
                raise LookAgain from None
            raise DeploymentFailedError(
                f"Bedrock has no room for another imported model ({error_message(error)}). Delete one, lower keep, "
                f"or raise the quota {MODELS_QUOTA} in Service Quotas."
            ) from error
        self.note_request(name)
        return Busy(IMPORTS.kind, name, f"Importing {self._package} as {self._model_name}.")

    def _jobs(self, **filters: str) -> list[Json]:
        return self._calls.listing("list_model_import_jobs", "modelImportJobSummaries", **filters)

    def _prune(self, seen: list[ImportedModel], keep: int, untested_before: float = float("inf")) -> bool:
        """An untested model that is newer than `untested_before` is a later run's, which is about to test it."""
        doomed = [model for model in seen if model.passed_at][keep:]
        doomed += [model for model in seen if not model.passed_at and model.created_at < untested_before]
        for model in doomed:
            delete_imported(self._calls, model)
        return bool(doomed)
