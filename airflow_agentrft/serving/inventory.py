"""Lists our deployments, and what each one serves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.serving import ledger
from airflow_agentrft.serving.bedrock_import import imported_models
from airflow_agentrft.serving.bedrock_nova import look_at_deployment
from airflow_agentrft.serving.bedrock_plan import IMPORT_REGIONS, NOVA_REGION
from airflow_agentrft.serving.calls import BedrockCalls, Json, SageMakerCalls
from airflow_agentrft.serving.endpoint_state import look_at_endpoint
from airflow_agentrft.serving.rollout import Live

#: `untested` means that it is in service with something that has not passed there.
State = Literal["serving", "changing", "untested", "failed"]


@dataclass(frozen=True)
class Deployment:
    """One address that callers use: an endpoint, one of its adapters, or a name in Bedrock."""

    kind: Literal["endpoint", "bedrock"]
    name: str
    arn: str
    state: State
    #: The package that has passed and answers now. For a base model it is the hub's id.
    package: str | None
    #: The other packages that have passed and are kept to go back to, each with the ARN that holds it.
    kept: dict[str, str] = field(default_factory=dict)
    adapter_name: str | None = None

    @property
    def address(self) -> str:
        return f"{self.name}/{self.adapter_name}" if self.adapter_name else self.name


def deployments(aws: AwsClients) -> Iterator[Deployment]:
    """No listing filters by tag, so this reads the tags of each endpoint and of each model in Bedrock."""
    yield from endpoints(aws)
    if aws.region in IMPORT_REGIONS:
        yield from _imports(BedrockCalls(aws))
    if aws.region == NOVA_REGION:
        yield from _nova_deployments(BedrockCalls(aws))


def deployments_of(aws: AwsClients, package: str) -> list[Json]:
    """Those on which the package has passed. The state is `serving`, `kept` to go back to, or `changing`."""
    found = []
    for each in deployments(aws):
        if package == each.package or package in each.kept:
            serves = package == each.package and each.state == "serving"
            state = "changing" if each.state == "changing" else "serving" if serves else "kept"
            entry = {"kind": each.kind, "name": each.name, "arn": each.kept.get(package, each.arn), "state": state}
            found.append(entry | ({"adapter_name": each.adapter_name} if each.adapter_name else {}))
    return found


def endpoints(aws: AwsClients) -> Iterator[Deployment]:
    calls = SageMakerCalls(aws)
    for summary in calls.listing("list_endpoints", "Endpoints"):
        if ledger.is_ours(calls.tags_of(summary["EndpointArn"]), summary["EndpointName"]):
            yield from on_endpoint(aws, summary["EndpointName"])


def on_endpoint(aws: AwsClients, name: str) -> Iterator[Deployment]:
    live = look_at_endpoint(SageMakerCalls(aws), name)
    passed = live.ledger.passed if live.ledger else ()
    yield from _deployment("endpoint", name, live, next((each.package for each in passed if live.runs(each)), None))


def _nova_deployments(calls: BedrockCalls) -> Iterator[Deployment]:
    for summary in calls.listing("list_custom_model_deployments", "modelDeploymentSummaries"):
        name = summary["customModelDeploymentName"]
        if ledger.is_ours(calls.tags_of(summary["customModelDeploymentArn"]), name):
            live = look_at_deployment(calls, name)
            model_tags = live.model_arn and calls.tags_of(live.model_arn)
            yield from _deployment("bedrock", name, live, (model_tags or {}).get(ledger.SOURCE_TAG))


def _imports(calls: BedrockCalls) -> Iterator[Deployment]:
    listed = calls.listing("list_imported_models", "modelSummaries")
    owners = {(calls.tags_of(summary["modelArn"]) or {}).get(ledger.OWNER_TAG) for summary in listed}
    for name in sorted(filter(None, owners)):
        if passed := [model for model in imported_models(calls, name) if model.passed_at]:
            kept = {str(model.package): model.arn for model in passed[1:]}
            yield Deployment("bedrock", name, passed[0].arn, "serving", passed[0].package, kept)


def _deployment(
    kind: Literal["endpoint", "bedrock"], name: str, live: Live, running: str | None
) -> Iterator[Deployment]:
    """Nothing if the deployment has gone since it was listed."""
    if not live.resources:
        return
    arn, passed = live.resources[0].arn, [each.package for each in live.ledger.passed] if live.ledger else []
    package = running if running in passed else None
    state: State = "serving" if package else "untested"
    if live.busy:
        state = "changing"
    elif any(each.status != "Completed" for each in live.resources):
        state = "failed"
    yield Deployment(kind, name, arn, state, package, {each: arn for each in passed if each != package})
