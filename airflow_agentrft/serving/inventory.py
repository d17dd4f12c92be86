"""Lists our deployments, and what each one serves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import ENDPOINTS
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.serving import bedrock_nova, ledger, names
from airflow_agentrft.serving.bedrock_import import imported_models
from airflow_agentrft.serving.bedrock_plan import IMPORT_REGIONS, NOVA_REGION
from airflow_agentrft.serving.calls import BedrockCalls, SageMakerCalls
from airflow_agentrft.serving.endpoint_state import (
    LiveEndpoint,
    instance_types,
    look_at_adapter,
    look_at_endpoint,
    served_release,
)
from airflow_agentrft.serving.ledger import Ledger, Release

Kind = Literal["endpoint", "bedrock"]
#: `untested` holds something that has not passed there. `shared` is the base under named adapters, and `trial` is a
#: private copy on which a model is being tested.
State = Literal["serving", "changing", "untested", "failed", "shared", "trial"]


@dataclass(frozen=True)
class Deployment:
    """One address: an endpoint, one of its adapters, a name in Bedrock, or a trial."""

    kind: Kind
    name: str
    arn: str
    state: State
    #: What its callers get: a package's ARN, or the hub's id of a base model.
    package: str | None = None
    #: Since when that serves, and by which DAG run. None if unknown.
    since: datetime | None = None
    run: str | None = None
    #: The packages that have passed there, latest first, each with the ARN that holds it.
    passed: dict[str, str] = field(default_factory=dict)
    adapter_name: str | None = None
    #: The inference component that callers name.
    component: str | None = None
    #: The run that is bringing another model here, or that died on the way.
    pending_run: str | None = None

    @property
    def address(self) -> str:
        return f"{self.name}/{self.adapter_name}" if self.adapter_name else self.name


def deployments(aws: AwsClients) -> Iterator[Deployment]:
    """No listing filters by tag, so this reads the tags of each endpoint and of each model in Bedrock."""
    calls = SageMakerCalls(aws)
    listed = calls.listing("list_endpoints", "Endpoints")
    for name in _owners({each["EndpointName"]: calls.tags_of(each["EndpointArn"]) for each in listed}):
        yield from on_endpoint(aws, name)
    if aws.region in IMPORT_REGIONS:
        yield from _imports(BedrockCalls(aws))
    if aws.region == NOVA_REGION:
        yield from _nova_deployments(BedrockCalls(aws))


def deployments_of(aws: AwsClients, package: str) -> list[Json]:
    """Those on which the package has passed. The state is `serving`, `kept` to go back to, or `changing`."""
    found = []
    for each in deployments(aws):
        if package in each.passed:
            serves = package == each.package and each.state == "serving"
            state = "changing" if each.state == "changing" else "serving" if serves else "kept"
            entry = {"kind": each.kind, "name": each.name, "arn": each.passed[package], "state": state}
            found.append(entry | ({"adapter_name": each.adapter_name} if each.adapter_name else {}))
    return found


def on_endpoint(aws: AwsClients, name: str, adapter_name: str | None = None) -> Iterator[Deployment]:
    """The endpoint, then its named adapters, then its trials. With `adapter_name`, the other adapters are not read."""
    calls = SageMakerCalls(aws)
    live = look_at_adapter(calls, name, adapter_name) if adapter_name else look_at_endpoint(calls, name)
    trials = [live.trial.resources[0]] if live.trial else []
    if live.shared:
        yield from _shared_endpoint(calls, name, live)
        own = [live.shared, *(each.state.name for each in live.adapters.values())]
        trials += [each.state for component, each in live.components.items() if component not in own]
    elif live.resources:
        component = names.component(name)
        found = _deployment("endpoint", name, live.resources, live.ledger, served_release(calls, live, component))
        yield replace(found, component=component if component in live.components else None)
    yield from (Deployment("endpoint", each.name, each.arn, "trial") for each in trials)


def instances_of(aws: AwsClients, deployment: Deployment) -> dict[str, int] | None:
    """How many of each type an endpoint runs now. None for an adapter, and in Bedrock."""
    if ":endpoint/" not in deployment.arn or deployment.adapter_name:
        return None
    calls, counts = SageMakerCalls(aws), Counter[str]()
    endpoint = ENDPOINTS.find(calls, deployment.name) or {}
    for variant in endpoint.get("ProductionVariants", ()):
        if pools := variant.get("InstancePools"):
            counts.update({pool["InstanceType"]: pool.get("CurrentInstanceCount", 0) for pool in pools})
            continue
        config = calls.if_exists("describe_endpoint_config", EndpointConfigName=endpoint["EndpointConfigName"]) or {}
        planned = {each["VariantName"]: each for each in config.get("ProductionVariants", ())}
        kinds = " or ".join(instance_types(planned.get(variant["VariantName"], {}))) or "unknown"
        counts[kinds] += variant.get("CurrentInstanceCount", 0)
    return dict(+counts)


def _shared_endpoint(calls: SageMakerCalls, name: str, live: LiveEndpoint) -> Iterator[Deployment]:
    base = (live.resources[0], *([live.host.state] if live.host else []))
    found = _deployment("endpoint", name, base, None, None)
    yield replace(found, state="shared" if found.state == "untested" else found.state, component=live.shared)
    for adapter_name, adapter in sorted(live.adapters.items()):
        book, component = adapter.ledger, adapter.state.name
        served = served_release(calls, replace(live, ledger=book), component)
        found = _deployment("endpoint", name, (*base, adapter.state), book, served)
        yield replace(found, adapter_name=adapter_name, component=component)


def _nova_deployments(calls: BedrockCalls) -> Iterator[Deployment]:
    listed = calls.listing("list_custom_model_deployments", "modelDeploymentSummaries")
    tags = {each["customModelDeploymentName"]: calls.tags_of(each["customModelDeploymentArn"]) for each in listed}
    for name in _owners(tags):
        live = bedrock_nova.look_at_deployment(calls, name)
        if live.resources:
            yield _deployment("bedrock", name, live.resources, live.ledger, bedrock_nova.served_release(calls, live))
        if live.trial:
            yield Deployment("bedrock", live.trial.resources[0].name, live.trial.resources[0].arn, "trial")


def _imports(calls: BedrockCalls) -> Iterator[Deployment]:
    listed = calls.listing("list_imported_models", "modelSummaries")
    owners = {(calls.tags_of(summary["modelArn"]) or {}).get(ledger.OWNER_TAG) for summary in listed}
    for name in sorted(filter(None, owners)):
        models = imported_models(calls, name)
        if passed := [model for model in models if model.passed_at]:
            first, held = passed[0], {str(model.package): model.arn for model in passed[::-1]}
            since, run = _time(first.passed_at), Ledger.read(first.tags).passed_by or None
            yield Deployment(
                "bedrock", name, first.arn, "serving", first.package, since, run, dict(reversed(held.items()))
            )
        yield from (Deployment("bedrock", model.name, model.arn, "trial") for model in models if not model.passed_at)


def _owners(tags_by_name: dict[str, dict[str, str] | None]) -> list[str]:
    """The names of our deployments, also of one that so far has only its trial."""
    ours = {name.lower(): name for name, tags in tags_by_name.items() if ledger.is_ours(tags, name)}
    for name, tags in tags_by_name.items():
        if (owner := (tags or {}).get(ledger.OWNER_TAG)) and name == names.trial(owner):
            ours.setdefault(owner, owner)
    return sorted(ours.values())


def _deployment(
    kind: Kind, name: str, resources: tuple[Job, ...], book: Ledger | None, served: Release | None
) -> Deployment:
    book, arn, package = book or Ledger(), resources[0].arn, served.package if served else None
    passed = dict.fromkeys((each.package for each in book.passed), arn)
    state: State = "serving" if package in passed else "untested"
    if not all(each.finished for each in resources):
        state = "changing"
    elif any(each.status != "Completed" for each in resources):
        state = "failed"
    found = Deployment(kind, name, arn, state, package, passed=passed, pending_run=None if book.settled else book.run)
    if book.last_passed and book.last_passed.package == package:
        return replace(found, since=_time(book.passed_at), run=book.passed_by or None)
    return found


def _time(epoch_seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(epoch_seconds, UTC) if epoch_seconds else None
