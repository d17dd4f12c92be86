"""Serves a custom Nova model in Bedrock, behind a deployment whose ARN stays while its model is swapped."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.jobs.apis.serving import CUSTOM_DEPLOYMENTS, CUSTOM_MODELS
from airflow_agentrft.rendered import digest
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.calls import BedrockCalls, Json
from airflow_agentrft.serving.ledger import Ledger, Release
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, failure_from_aws
from airflow_agentrft.serving.rollout import Change, Live, Rollout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveDeployment(Live):
    model_arn: str | None = None


def look_at_deployment(calls: BedrockCalls, name: str) -> LiveDeployment:
    if (reply := CUSTOM_DEPLOYMENTS.find(calls, name)) is None:
        return LiveDeployment()
    state = CUSTOM_DEPLOYMENTS.read(name, reply)
    if (tags := calls.tags_of(state.arn)) is None:
        return LiveDeployment()
    if not ledger.is_ours(tags, name):
        raise InvalidInputError(
            f"The Bedrock deployment {name} exists and lacks the tag {ledger.OWNER_TAG}, so something else made it "
            "and it is left alone. Use another name, or delete that deployment yourself."
        )
    return LiveDeployment((state,), Ledger.read(tags), reply["modelArn"])


class NovaRollout(Rollout[LiveDeployment]):
    def __init__(
        self,
        aws: AwsClients,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None = None,
        keep: int | None = None,
    ) -> None:
        """With no `keep`, only models that never passed are pruned."""
        super().__init__(record, save, smoke_test)
        self._calls, self._keep = BedrockCalls(aws), keep

    @property
    def unfinished(self) -> str:
        return f"The Bedrock deployment {self.name} may serve an untested model. Clear this task to go on."

    def look(self) -> LiveDeployment:
        live = look_at_deployment(self._calls, self.name)
        self.arn = live.resources[0].arn if live.resources else None
        return live

    def result(self, release: Release) -> Json:
        return {"model_package_arn": release.package, "model_id": self.arn}

    def tag(self, live: LiveDeployment, tags: Mapping[str, str]) -> None:
        self._calls("tag_resource", resourceARN=live.resources[0].arn, tags=self._calls.tag_list(tags))

    def prepare(self) -> Busy | None:
        (request,) = self.record.requests["create_custom_model"]
        name = request["modelName"]
        model, key = CUSTOM_MODELS.describe(self._calls, name), f"set {CUSTOM_MODELS.kind} {name}"
        if model.arn and model.status != "Failed":
            return None if model.finished else Busy.on(model)
        if key in self.record.requested:
            raise failure_from_aws(f"The custom model {name} is {model.secondary_status}", model.failure_reason)
        if model.arn:
            self._calls("delete_custom_model", modelIdentifier=model.arn)
        self._calls("create_custom_model", **request, clientRequestToken=self._token(name))
        self.note_request(key)
        return Busy(CUSTOM_MODELS.kind, name, f"Creating the custom model {name}.")

    def next_change(self, live: LiveDeployment, goal: Release | None) -> Change | None:
        change = partial(Change, kind=CUSTOM_DEPLOYMENTS.kind, name=self.name)
        call = partial(self._calls, customModelDeploymentIdentifier=self.arn)
        if live.resources and (goal is None or live.resources[0].status == "Failed"):
            return change("Deleting", send=partial(call, "delete_custom_model_deployment"), clears_failure=True)
        if goal is None:
            return None
        model_arn = self._calls("get_custom_model", modelIdentifier=goal.models[0])["modelArn"]
        if not live.resources:
            return change("Creating", send=partial(self._create, model_arn))
        if live.model_arn != model_arn:
            return change("Updating", send=partial(call, "update_custom_model_deployment", modelArn=model_arn))
        return None

    def explain(self, live: LiveDeployment, change: Change) -> DeploymentError:
        if not live.resources:
            return DeploymentFailedError(f"{self.name} was deleted while this task deployed to it.")
        what = "did not take the new model" if change.verb == "Updating" else f"is {live.resources[0].secondary_status}"
        return failure_from_aws(f"The deployment {self.name} {what}", live.resources[0].failure_reason)

    def prune(self) -> None:
        # Listed before the look, so that what a later run creates after its claim is never among them.
        models = self._calls.listing("list_custom_models", "modelSummaries", nameContains=names.stem(self.name))
        live = self.look()
        if live.busy or (live.ledger and not live.ledger.settled):
            return
        passed = live.ledger.passed if live.ledger else ()
        kept = passed[: self._keep]
        if stale := ledger.tags_of_releases(passed[len(kept) :]):
            self._calls("untag_resource", resourceARN=self.arn, tagKeys=stale)
        needed = {release.models[0] for release in kept}
        for model in models:
            name, arn = model["modelName"], model["modelArn"]
            # With no deployment yet there is nowhere to claim, so a model that is being created may be another run's.
            unused = name not in needed and arn != live.model_arn and model.get("modelStatus") != "Creating"
            if unused and names.is_derived(self.name, name) and ledger.is_ours(self._calls.tags_of(arn), self.name):
                log.info("Deleting the custom model %s.", name)
                self._calls.if_exists("delete_custom_model", modelIdentifier=arn)

    def _create(self, model_arn: str) -> None:
        self._calls(
            "create_custom_model_deployment",
            modelDeploymentName=self.name,
            modelArn=model_arn,
            tags=self._calls.tag_list(ledger.owner_tags(self.name) | self.claim),
            clientRequestToken=self._token(model_arn),
        )

    def _token(self, subject: str) -> str:
        """The same when a call is repeated, but new when the task starts afresh and the old resource is gone."""
        return digest([subject, self.record.started_at, self.record.attempt])
