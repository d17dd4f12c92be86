"""The next call that takes one SageMaker endpoint towards a release, or towards nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_message, is_absent
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import DeploymentFailedError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import COMPONENTS, ENDPOINTS
from airflow_agentrft.serving import autoscaling
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint_state import Component, LiveEndpoint, base_of
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.live import SHARED_TRIES, Change

#: An update must keep the variant's name.
VARIANT = "AllTraffic"
#: How long AWS watches the alarms once the new model has traffic.
BAKE_SECONDS = 300
#: Alarms need a rolling update, whose batch may be at most half of the copies.
COPIES_FOR_ALARMS = 2
#: On a component that has extra copies for an update: how many it had, so that any later run can restore them.
COPIES_TAG = "agentrft:copies-before"
#: How long a new config may stay invisible to the call that uses it.
_CONFIG_LAG_SECONDS = 60


@dataclass
class EndpointChanges:
    aws: AwsClients
    name: str
    #: Creates the config of this name, unless it exists.
    ensure_config: Callable[[str], None]
    #: The tags with which the endpoint and its components are created.
    endpoint_tags: Mapping[str, str] = field(default_factory=dict)
    component_tags: Mapping[str, str] = field(default_factory=dict)
    alarms: Sequence[str] = ()
    #: None keeps the copies that there are.
    copies: int | None = None
    first_copies: int = 1
    #: Whether a removal deregisters scaling targets. A trial has none.
    scaled: bool = True

    @cached_property
    def _calls(self) -> SageMakerCalls:
        return SageMakerCalls(self.aws)

    def towards(self, live: LiveEndpoint, goal: Release, *, undoing: bool = False) -> Change | None:
        if not live.resources:
            tags = self._calls.tag_list(self.endpoint_tags)
            return self._with_config("Creating", "create_endpoint", goal, Tags=tags)
        if live.resources[0].secondary_status == "Failed":  # A failed endpoint can only be deleted.
            return self.removal(live)
        if change := self._delete_unusable_components(live, goal):
            return change
        changes = [self._update_endpoint(live, goal), self.set_components(live, goal)]
        # A component must fit its instance at every step, so it shrinks before the instance does.
        # On the way back it also goes first, while the config still has the room that the way there needed.
        wanted, now = (
            _size(goal.components),
            _size({name: each.specifications for name, each in live.components.items()}),
        )
        if wanted < now or (undoing and wanted == now):
            changes.reverse()
        return next(filter(None, changes), None) or self._set_copies(live)

    def removal(self, live: LiveEndpoint) -> Change | None:
        if not live.resources:
            return None
        check_nothing_foreign(self.name, live)
        if change := self._delete_unusable_components(live, None):
            return change

        def send() -> None:
            if self.scaled:
                autoscaling.deregister(self.aws, autoscaling.of_variant(self.name, VARIANT))
            self._calls("delete_endpoint", EndpointName=self.name)

        return Change("Deleting", ENDPOINTS.kind, self.name, send, clears_failure=True)

    def set_components(self, live: LiveEndpoint, goal: Release) -> Change | None:
        """Creates or updates one. A base comes before its adapter."""
        for name, specifications in sorted(goal.components.items(), key=lambda item: bool(base_of(item[1]))):
            if name not in live.components:
                return self.create_component(name, specifications)
            if not live.components[name].matches(specifications):
                return self._update_component(live.components[name], specifications)
        return None

    def create_component(self, name: str, specifications: list[Json]) -> Change:
        request = _specified(specifications) | {"Tags": self._calls.tag_list(self.component_tags)}
        if not base_of(specifications):
            request |= {"VariantName": VARIANT, "RuntimeConfig": {"CopyCount": self.first_copies}}
        create = partial(self._calls, "create_inference_component", InferenceComponentName=name, EndpointName=self.name)
        return Change("Creating", COMPONENTS.kind, name, partial(create, **request))

    def delete_components(self, names: Sequence[str], *, scaled: bool = False) -> Change:
        """All in one step, so that 250 adapters need no 250 waits. With `scaled`, their scaling targets go too."""

        def send() -> None:
            for name in names:
                if scaled:
                    autoscaling.deregister(self.aws, autoscaling.of_component(name))
                self._calls("delete_inference_component", InferenceComponentName=name)

        return Change("Deleting", COMPONENTS.kind, names[-1], send, clears_failure=True)

    def add_tags(self, arn: str, present: Mapping[str, str], wanted: Mapping[str, str]) -> Change | None:
        if wanted.items() <= present.items():
            return None
        send = partial(self._calls, "add_tags", ResourceArn=arn, Tags=self._calls.tag_list(wanted))
        return Change("Tagging", ENDPOINTS.kind, self.name, send, detail="tags", tries=SHARED_TRIES, instant=True)

    def _delete_unusable_components(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        """Deletes those that have failed or cannot be updated to the goal. Adapters go before their base."""
        wanted = goal.components if goal else {}
        doomed = {
            name
            for name, each in live.components.items()
            if each.failed or name not in wanted or each.base != base_of(wanted[name])
        }
        if adapters := [name for name, each in live.components.items() if each.base and {name, each.base} & doomed]:
            return self.delete_components(adapters)
        return self.delete_components([min(doomed)], scaled=self.scaled and goal is None) if doomed else None

    def _update_endpoint(self, live: LiveEndpoint, goal: Release) -> Change | None:
        if live.config == goal.config and live.resources[0].status == "Completed":
            return None
        # Counts and weights that autoscaling or a person has set stay. The new config says what is captured.
        from_config = ["DataCaptureConfig", *(["DesiredInstanceCount"] if self.copies and not goal.components else [])]
        request: Json = {
            "RetainAllVariantProperties": True,
            "ExcludeRetainedVariantProperties": [{"VariantPropertyType": each} for each in from_config],
        }
        if self.alarms and not goal.components:
            # One instance cannot be split into a canary or a batch.
            routing = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": BAKE_SECONDS}
            policy = {"BlueGreenUpdatePolicy": {"TrafficRoutingConfiguration": routing}}
            request["DeploymentConfig"] = policy | self._auto_rollback
        return self._with_config("Updating", "update_endpoint", goal, **request)

    def _with_config(self, verb: str, method: str, goal: Release, **request: object) -> Change:
        call = partial(self._calls, method, EndpointName=self.name, EndpointConfigName=goal.config, **request)

        def lags(error: BaseException) -> bool:
            named = is_absent(error) and str(goal.config) in error_message(error)
            return named and bool(self._calls.if_exists("describe_endpoint_config", EndpointConfigName=goal.config))

        def send() -> None:
            self.ensure_config(str(goal.config))
            retry_transient(call, _CONFIG_LAG_SECONDS, when=lags)

        return Change(verb, ENDPOINTS.kind, self.name, send)

    def _update_component(self, component: Component, specifications: list[Json]) -> Change:
        request = _specified(specifications)
        if component.base:
            request = {"Specification": {"Container": specifications[0]["Container"]}}
        elif self.alarms:
            if (copies := component.copies or 0) < COPIES_FOR_ALARMS:
                return self._add_copies_for_alarms(component)
            batch = {"Type": "COPY_COUNT", "Value": math.ceil(copies / 20)}  # The smallest that AWS allows is 5%.
            policy = {"MaximumBatchSize": batch, "WaitIntervalInSeconds": BAKE_SECONDS}
            request["DeploymentConfig"] = {"RollingUpdatePolicy": policy} | self._auto_rollback
        return Change("Updating", COMPONENTS.kind, component.state.name, self._updater(component, **request))

    def _add_copies_for_alarms(self, component: Component) -> Change:
        note = self.add_tags(component.state.arn, component.tags, {COPIES_TAG: str(component.copies or 0)})
        return note or self._scale(component, COPIES_FOR_ALARMS)

    def _set_copies(self, live: LiveEndpoint) -> Change | None:
        if (host := live.host) is None:
            return None
        wanted = self.copies
        if wanted is None and COPIES_TAG in host.tags and host.copies == COPIES_FOR_ALARMS:
            wanted = int(host.tags[COPIES_TAG])
        if wanted is not None and wanted != host.copies:
            return self._scale(host, wanted)
        if COPIES_TAG not in host.tags:
            return None
        send = partial(self._calls, "delete_tags", ResourceArn=host.state.arn, TagKeys=[COPIES_TAG])
        return Change("Tagging", COMPONENTS.kind, host.state.name, send, detail="tags", instant=True)

    def _scale(self, component: Component, copies: int) -> Change:
        send = self._updater(component, RuntimeConfig={"CopyCount": copies})
        return Change("Scaling", COMPONENTS.kind, component.state.name, send, detail=f"to {copies} copies")

    def _updater(self, component: Component, **request: object) -> Callable[[], Json]:
        name = component.state.name
        return partial(self._calls, "update_inference_component", InferenceComponentName=name, **request)

    @property
    def _auto_rollback(self) -> Json:
        return {"AutoRollbackConfiguration": {"Alarms": [{"AlarmName": name} for name in self.alarms]}}


def check_nothing_foreign(name: str, live: LiveEndpoint) -> None:
    if live.foreign_components:
        raise DeploymentFailedError(
            f"{name} cannot be deleted while it holds inference components that something else made: "
            f"{', '.join(live.foreign_components)}. Delete those first."
        )


def _specified(specifications: list[Json]) -> Json:
    return {"Specifications": specifications} if specifications[1:] else {"Specification": specifications[0]}


def _size(components: Mapping[str, list[Json]]) -> tuple[float, float]:
    """The GPUs and CPUs that the largest component reserves."""
    needs = [each.get("ComputeResourceRequirements", {}) for specs in components.values() for each in specs]
    sizes = [
        (each.get("NumberOfAcceleratorDevicesRequired", 0), each.get("NumberOfCpuCoresRequired", 0)) for each in needs
    ]
    return max(sizes, default=(0, 0))
