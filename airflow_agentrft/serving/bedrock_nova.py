"""Serves a custom Nova model in Bedrock, behind a deployment whose ARN stays while its model is swapped.

A new model is first tested behind a second deployment, whose ARN no caller knows.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import CUSTOM_DEPLOYMENTS, CUSTOM_MODELS
from airflow_agentrft.rendered import digest
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.calls import BedrockCalls
from airflow_agentrft.serving.endpoint_state import users_tags
from airflow_agentrft.serving.ledger import Ledger, Release
from airflow_agentrft.serving.live import Change, Live, Trial
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord, failure_from_aws
from airflow_agentrft.serving.rollout import Rollout

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LiveDeployment(Live):
    model_arn: str | None = None
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TrialDeployment(Trial):
    deployment: LiveDeployment = field(default_factory=LiveDeployment)


def look_at_deployment(calls: BedrockCalls, name: str) -> LiveDeployment:
    live, private = _deployment(calls, name, name), _deployment(calls, names.trial(name), name)
    return (
        replace(live, trial=TrialDeployment(private.resources, private.ledger, private)) if private.resources else live
    )


def _deployment(calls: BedrockCalls, name: str, owner: str) -> LiveDeployment:
    if (reply := CUSTOM_DEPLOYMENTS.find(calls, name)) is None:
        return LiveDeployment()
    state = CUSTOM_DEPLOYMENTS.read(name, reply)
    if (tags := calls.tags_of(state.arn)) is None:
        return LiveDeployment()
    if not ledger.is_ours(tags, owner):
        raise InvalidInputError(
            f"The Bedrock deployment {name} exists and lacks the tag {ledger.OWNER_TAG}, so something else made it "
            "and it is left alone. Use another name, or delete that deployment yourself."
        )
    return LiveDeployment(
        (state,), Ledger.read(tags), reply["modelArn"], tags, created_at=reply["createdAt"].timestamp()
    )


def served_release(calls: BedrockCalls, live: LiveDeployment) -> Release | None:
    """What callers get now, whoever put it there."""
    if live.model_arn is None or live.resources[0].status == "Failed":
        return None
    if (model := CUSTOM_MODELS.find(calls, live.model_arn)) is None:
        return None
    return Release((calls.tags_of(live.model_arn) or {}).get(ledger.SOURCE_TAG, live.model_arn), [model["modelName"]])


def custom_models(calls: BedrockCalls, name: str) -> list[Json]:
    """The summaries of our custom models under this name."""
    return [
        each
        for each in calls.listing("list_custom_models", "modelSummaries", nameContains=names.stem(name))
        if names.is_derived(name, each["modelName"]) and ledger.is_ours(calls.tags_of(each["modelArn"]), name)
    ]


class NovaRollout(Rollout[LiveDeployment]):
    def __init__(
        self,
        aws: AwsClients,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None = None,
        keep: int | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """With no `keep`, only models that never passed are pruned. `tags` are those that the task asks for."""
        super().__init__(record, save, smoke_test)
        self._calls, self._keep, self._tags = BedrockCalls(aws), keep, dict(tags or {})

    @property
    def unfinished(self) -> str:
        return (
            f"The Bedrock deployment {self.name}, or its trial {names.trial(self.name)}, may be half-made. Clear this "
            "task to go on, or remove both with DeleteBedrockOperator."
        )

    def look(self) -> LiveDeployment:
        live = look_at_deployment(self._calls, self.name)
        self.arn = live.resources[0].arn if live.resources else None
        return live

    def result(self, release: Release) -> Json:
        return {"model_package_arn": release.package, "model_id": self.arn}

    def trial_address(self, live: LiveDeployment, goal: Release) -> Json:
        return self.result(goal) | {"model_id": _trial_of(live).resources[0].arn}

    def tag(self, live: LiveDeployment, tags: Mapping[str, str]) -> None:
        self._calls("tag_resource", resourceARN=live.resources[0].arn, tags=self._calls.tag_list(tags))

    def tag_trial(self, live: LiveDeployment, tags: Mapping[str, str]) -> None:
        self.tag(_trial_of(live), tags)

    def holds(self, live: LiveDeployment, goal: Release) -> bool:
        return self.as_served(live) == goal

    def as_served(self, live: LiveDeployment) -> Release | None:
        return served_release(self._calls, live)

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
        if change := self._towards(self.name, live, goal, self._tags | self.first_claim):
            return change
        if goal and not self.record.failure and not self._tags.items() <= live.tags.items():
            return Change("Tagging", "tags of", self.name, partial(self.tag, live, self._tags), instant=True)
        return None

    def next_trial_change(self, live: LiveDeployment, goal: Release | None) -> Change | None:
        # The account's policies may demand tags, so the trial gets those of the deployment.
        tags = users_tags(live.tags) | self._tags | self.trial_claim
        return self._towards(names.trial(self.name), _trial_of(live), goal, tags)

    def _towards(self, name: str, live: LiveDeployment, goal: Release | None, tags: dict[str, str]) -> Change | None:
        """The next step for the deployment of this name, which is the callers' or the trial."""
        change = partial(Change, kind=CUSTOM_DEPLOYMENTS.kind, name=name)
        if live.resources:
            call = partial(self._calls, customModelDeploymentIdentifier=live.resources[0].arn)
            if goal is None or live.resources[0].status == "Failed":
                return change("Deleting", send=partial(call, "delete_custom_model_deployment"), clears_failure=True)
        if goal is None:
            return None
        if (model := CUSTOM_MODELS.find(self._calls, goal.models[0])) is None:
            raise DeploymentError(f"The custom model {goal.models[0]}, of {goal.package}, has been deleted.")
        if not live.resources:
            return change("Creating", send=partial(self._create, name, model["modelArn"], tags))
        if live.model_arn != model["modelArn"]:
            return change("Updating", send=partial(call, "update_custom_model_deployment", modelArn=model["modelArn"]))
        return None

    def explain(self, live: LiveDeployment, change: Change) -> DeploymentError:
        resources = (live if change.name == self.name else _trial_of(live)).resources
        if not resources:
            return DeploymentFailedError(f"{change.name} was deleted while this task deployed to it.")
        what = "did not take the new model" if change.verb == "Updating" else f"is {resources[0].secondary_status}"
        return failure_from_aws(f"The deployment {change.name} {what}", resources[0].failure_reason)

    def prune(self) -> None:
        # Listed before the look, so that what a later run creates after its claim is never among them.
        models = custom_models(self._calls, self.name)
        live = self.look()
        if live.busy or live.trial or (live.ledger and not live.ledger.settled):
            return
        passed = live.ledger.passed if live.ledger else ()
        kept = passed[: self._keep]
        if stale := ledger.tags_of_releases(passed[len(kept) :]):
            self._calls("untag_resource", resourceARN=self.arn, tagKeys=stale)
        needed = {release.models[0] for release in kept}
        for model in models:
            name, arn = model["modelName"], model["modelArn"]
            # With no deployment yet there is nowhere to claim, so a model that is being created may be another run's.
            if name not in needed and arn != live.model_arn and model.get("modelStatus") != "Creating":
                log.info("Deleting the custom model %s.", name)
                self._calls.if_exists("delete_custom_model", modelIdentifier=arn)

    def _create(self, name: str, model_arn: str, tags: dict[str, str]) -> None:
        self._calls(
            "create_custom_model_deployment",
            modelDeploymentName=name,
            modelArn=model_arn,
            tags=self._calls.tag_list(tags | ledger.owner_tags(self.name)),
            clientRequestToken=self._token(f"{name} {model_arn}"),
        )

    def _token(self, subject: str) -> str:
        """The same when a call is repeated, but new when the task starts afresh and the old resource is gone."""
        return digest([subject, self.record.started_at, self.record.attempt])


def _trial_of(live: LiveDeployment) -> LiveDeployment:
    return live.trial.deployment if isinstance(live.trial, TrialDeployment) else LiveDeployment()
