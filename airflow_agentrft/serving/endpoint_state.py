"""Reads what a SageMaker endpoint is now."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import COMPONENTS, ENDPOINTS
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.serving import names
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.ledger import OWNER_TAG, SOURCE_TAG, Ledger, Release, is_ours
from airflow_agentrft.serving.live import Live, Trial

#: On an endpoint with named adapters: the component that they share.
SHARED_BASE_TAG = "agentrft:shared-base"
#: On a named adapter's component: its `adapter_name`.
ADAPTER_TAG = "agentrft:adapter"


@dataclass(frozen=True)
class Component:
    state: Job
    specifications: list[Json]
    #: None for an adapter.
    copies: int | None = None
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return self.state.status == "Failed"

    @property
    def base(self) -> str | None:
        return base_of(self.specifications)

    @property
    def ledger(self) -> Ledger:
        """A named adapter keeps its own, since an endpoint has room for only 50 tags."""
        return Ledger.read(self.tags)

    def holds(self, specifications: list[Json]) -> bool:
        """Whether it has the same models, or the same adapter."""
        return _contents(self.specifications) == _contents(specifications)

    def matches(self, specifications: list[Json]) -> bool:
        """Whether it also has every setting of these. AWS adds fields of its own, which do not count."""
        return self.holds(specifications) and all(
            any(_includes(own, wanted) for own in self.specifications) for wanted in specifications
        )


@dataclass(frozen=True)
class LiveEndpoint(Live):
    config: str | None = None
    #: Those that carry our tags, by name. The trial is not among them.
    components: dict[str, Component] = field(default_factory=dict)
    #: The others, each with its base if it is an adapter.
    foreign_components: dict[str, str | None] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)

    @property
    def shared(self) -> str | None:
        """The base component, if the endpoint serves named adapters."""
        return self.tags.get(SHARED_BASE_TAG)

    @property
    def adapters(self) -> dict[str, Component]:
        """By `adapter_name`."""
        return {each.tags[ADAPTER_TAG]: each for each in self.components.values() if ADAPTER_TAG in each.tags}

    @property
    def host(self) -> Component | None:
        """Our component that holds the GPUs."""
        return next((each for each in self.components.values() if not each.base), None)

    @property
    def copies(self) -> int | None:
        return self.host.copies if self.host else None

    def holds(self, release: Release) -> bool:
        """Whether its components have the release's models."""
        held = self.components
        return all(
            name in held and not held[name].failed and held[name].holds(wanted)
            for name, wanted in release.components.items()
        )

    def runs(self, release: Release) -> bool:
        return release.config in {self.config, None} and self.holds(release)


@dataclass(frozen=True)
class TrialEndpoint(Trial):
    endpoint: LiveEndpoint = field(default_factory=LiveEndpoint)


def base_of(specifications: list[Json]) -> str | None:
    """The component that loads this one, if this one is an adapter."""
    return next((each.get("BaseInferenceComponentName") for each in specifications), None)


def _contents(specifications: list[Json]) -> set[str | None]:
    return {
        each.get("Container", {}).get("ArtifactUrl") if "BaseInferenceComponentName" in each else each.get("ModelName")
        for each in specifications
    }


def _includes(whole: Any, part: Any) -> bool:
    if isinstance(whole, Mapping) and isinstance(part, Mapping):
        return all(_includes(whole.get(key), value) for key, value in part.items())
    return bool(whole == part)


def users_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if not key.startswith(("agentrft:", "aws:", SOURCE_TAG))}


def look_at_endpoint(calls: SageMakerCalls, name: str, expected: Iterable[str] = ()) -> LiveEndpoint:
    """With all of its components, and its trial.

    :param expected: Components to ask for by name, since a listing may lag behind a create.
    """
    trial_name = names.trial(name)
    live = _with_components(calls, _endpoint(calls, name, name), name, [*expected, trial_name], listed=True)
    private = _endpoint(calls, trial_name, name)
    if not private.resources:
        return _with_trial_adapter(live, trial_name)
    private = _with_components(calls, private, name, [names.component(trial_name)], listed=True)
    trial = TrialEndpoint(private.resources, private.ledger, private)
    return replace(_with_trial_adapter(live, trial_name), trial=trial)


def look_at_adapter(calls: SageMakerCalls, name: str, adapter_name: str) -> LiveEndpoint:
    """The endpoint with only its base and this adapter, whose ledger it has. The calls do not grow with the others."""
    own, trial_name = names.adapter(name, adapter_name), names.trial(name, adapter_name)
    live = _endpoint(calls, name, name)
    live = _with_components(calls, live, name, filter(None, [live.shared, own, trial_name]), listed=False)
    adapter = live.components.get(own)
    in_use = adapter and adapter.state.secondary_status != "Deleting"
    return replace(_with_trial_adapter(live, trial_name), ledger=adapter.ledger if adapter and in_use else None)


def _endpoint(calls: SageMakerCalls, name: str, owner: str) -> LiveEndpoint:
    if (reply := ENDPOINTS.find(calls, name)) is None:
        return LiveEndpoint()
    endpoint = ENDPOINTS.read(name, reply)
    if endpoint.secondary_status == "Deleting":
        return LiveEndpoint((endpoint,))
    if (tags := calls.tags_of(endpoint.arn)) is None:
        return LiveEndpoint()
    if not is_ours(tags, owner):
        raise InvalidInputError(
            f"The endpoint {name} exists and lacks the tag {OWNER_TAG}, so something else made it and it is left "
            "alone. Use another endpoint_name, or delete that endpoint yourself."
        )
    config, created_at = reply.get("EndpointConfigName"), reply["CreationTime"].timestamp()
    return LiveEndpoint((endpoint,), Ledger.read(tags), config, tags=tags, created_at=created_at)


def _with_components(
    calls: SageMakerCalls, live: LiveEndpoint, owner: str, expected: Iterable[str], *, listed: bool
) -> LiveEndpoint:
    if live.ledger is None:
        return live
    name, wanted = live.resources[0].name, set(expected)
    if listed:
        summaries = calls.listing("list_inference_components", "InferenceComponents", EndpointNameEquals=name)
        wanted |= {summary["InferenceComponentName"] for summary in summaries}
    ours, foreign = {}, {}
    for each in sorted(wanted):
        found = COMPONENTS.find(calls, each)
        if found is None or found["EndpointName"].lower() != name.lower():
            continue
        state = COMPONENTS.read(each, found)
        if (tags := calls.tags_of(state.arn)) is None:
            continue
        specifications = [_as_request(one) for one in found.get("Specifications") or [found.get("Specification", {})]]
        if is_ours(tags, owner):
            ours[each] = Component(state, specifications, found.get("RuntimeConfig", {}).get("DesiredCopyCount"), tags)
        else:
            foreign[each] = base_of(specifications)
    resources = (*live.resources, *(each.state for each in ours.values()))
    return replace(live, resources=resources, components=ours, foreign_components=foreign)


def _as_request(specification: Json) -> Json:
    """Without the image that AWS resolved, which no request takes."""
    container = {key: value for key, value in specification.get("Container", {}).items() if key != "DeployedImage"}
    rest = {key: value for key, value in specification.items() if key != "Container"}
    return rest | ({"Container": container} if container and "ModelName" not in rest else {})


def _with_trial_adapter(live: LiveEndpoint, trial_name: str) -> LiveEndpoint:
    if (trial := live.components.get(trial_name)) is None:
        return live
    claim = None if trial.state.secondary_status == "Deleting" else trial.ledger
    return replace(
        live,
        resources=tuple(each for each in live.resources if each is not trial.state),
        components={name: each for name, each in live.components.items() if each is not trial},
        trial=Trial((trial.state,), claim),
    )


def instance_types(variant: Json) -> list[str]:
    pools = sorted(variant.get("InstancePools", ()), key=lambda pool: pool["Priority"])
    return [pool["InstanceType"] for pool in pools] or list(filter(None, [variant.get("InstanceType")]))


def models_by_instance(live: LiveEndpoint, variant: Json) -> dict[str, str]:
    """The name of the model that each instance type runs."""
    if "ModelName" in variant:
        overrides = {pool["InstanceType"]: pool.get("ModelNameOverride") for pool in variant.get("InstancePools", ())}
        return {instance: overrides.get(instance) or variant["ModelName"] for instance in instance_types(variant)}
    return {
        instance: each["ModelName"]
        for instance in instance_types(variant)
        for each in (live.host.specifications if live.host else ())
        if "ModelName" in each and each.get("InstanceType", instance) == instance
    }


def served_release(calls: SageMakerCalls, live: LiveEndpoint, component: str) -> Release | None:
    """What callers of the endpoint, or of its `component`, get now. After an edit by hand the ledger differs."""
    if live.ledger is None or live.resources[0].secondary_status == "Failed":
        return None
    passed, own = live.ledger.passed, live.components.get(component)
    last = live.ledger.last_passed
    if last and live.runs(last) and all(live.components[name].matches(each) for name, each in last.components.items()):
        return last
    if own and own.failed:
        return None
    known = next((each.package for each in passed if each.components and live.holds(each)), None)
    folder = own and own.base and own.specifications[0]["Container"]["ArtifactUrl"]
    if live.shared:
        return Release(known or str(folder), [], components={component: own.specifications}) if own else None
    config = calls.if_exists("describe_endpoint_config", EndpointConfigName=live.config)
    variant = config["ProductionVariants"][0] if config else {}
    if own is None and "ModelName" not in variant:
        return None
    models = list(dict.fromkeys(models_by_instance(live, variant).values()))
    package = known or folder or _package_in(calls, models) or "a model that was set by hand"
    components = {name: each.specifications for name, each in live.components.items()}
    return Release(package, models, live.config, instance_types(variant), components)


def _package_in(calls: SageMakerCalls, models: list[str]) -> str | None:
    model = calls.if_exists("describe_model", ModelName=models[0]) if models else None
    return (calls.tags_of(model["ModelArn"]) or {}).get(SOURCE_TAG) if model else None
