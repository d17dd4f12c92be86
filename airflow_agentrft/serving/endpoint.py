"""The changes that take a SageMaker endpoint from what it is to a release, or to nothing."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import DeploymentError, DeploymentFailedError
from airflow_agentrft.jobs.apis.serving import COMPONENTS, ENDPOINTS
from airflow_agentrft.serving import ledger, names
from airflow_agentrft.serving.calls import Json, SageMakerCalls
from airflow_agentrft.serving.container_log import container_log
from airflow_agentrft.serving.endpoint_plan import VARIANT
from airflow_agentrft.serving.endpoint_state import LiveEndpoint, base_of, look_at_endpoint
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.procedure import DeploymentRecord, failure_from_aws
from airflow_agentrft.serving.rollout import RELEASES_KEPT, Change, Rollout

log = logging.getLogger(__name__)

#: How long AWS watches the alarms once the new model has traffic.
BAKE_SECONDS = 300
#: For each create that holds no instance: boto3's noun, and the API's.
_DEFINITIONS = {"create_model": ("model", "Model"), "create_endpoint_config": ("endpoint_config", "EndpointConfig")}


class EndpointRollout(Rollout[LiveEndpoint]):
    def __init__(
        self,
        aws: AwsClients,
        record: DeploymentRecord,
        save: Callable[[DeploymentRecord], None],
        smoke_test: Callable[[Json], None] | None = None,
        alarms: Sequence[str] = (),
    ) -> None:
        super().__init__(record, save, smoke_test)
        self._aws, self._calls, self._alarms = aws, SageMakerCalls(aws), alarms

    @property
    def unfinished(self) -> str:
        return (
            f"The endpoint {self.name} may be half-made, and bills while it exists. Clear this task to go on, or "
            "remove the endpoint with DeleteEndpointOperator."
        )

    def look(self) -> LiveEndpoint:
        release = self.record.release
        live = look_at_endpoint(self._calls, self.name, release.components if release else ())
        self.arn = live.resources[0].arn if live.resources else None
        return live

    def result(self, release: Release) -> Json:
        component = names.component(self.name) if release.components else None
        return {"model_package_arn": release.package, "endpoint_name": self.name, "inference_component_name": component}

    def tag(self, live: LiveEndpoint, tags: Mapping[str, str]) -> None:
        self._calls("add_tags", ResourceArn=live.resources[0].arn, Tags=self._calls.tag_list(tags))

    def prepare(self) -> None:
        from botocore.exceptions import ClientError

        for method, (noun, field) in _DEFINITIONS.items():
            for request in self.record.requests.get(method, ()):
                name = {f"{field}Name": request[f"{field}Name"]}
                try:
                    if not self._calls.if_exists(f"describe_{noun}", **name):
                        self._calls(method, **request)
                except ClientError:
                    # Another run may have got in first. The name is a digest, so what it made is the same.
                    if not self._calls.if_exists(f"describe_{noun}", **name):
                        raise

    def next_change(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        if not live.resources:
            return self._create_endpoint(goal) if goal else None
        if goal is None or live.resources[0].secondary_status == "Failed":  # A failed endpoint can only be deleted.
            return self._removal(live)
        if change := self._delete_component(live, goal):
            return change
        changes = [self._update_endpoint(live, goal), self._set_component(live, goal)]
        # A component must fit its instance at every step, so it shrinks before the instance does.
        if _size(goal.components) < _size({name: each.specifications for name, each in live.components.items()}):
            changes.reverse()
        return next(filter(None, changes), None)

    def explain(self, live: LiveEndpoint, change: Change) -> DeploymentError:
        # What failed may be the endpoint under the component, or the base under the adapter.
        failed = (each for each in live.resources if each.status == "Failed")
        named = (each for each in live.resources if (each.kind, each.name) == (change.kind, change.name))
        if (state := next(failed, None) or next(named, None)) is None:
            return DeploymentFailedError(f"{change.name} was deleted while this task deployed to it.")
        what = f"{state.name} is {state.secondary_status}"
        if change.verb == "Updating" and state.status == "Completed":
            what = f"AWS rolled the update of {state.name} back"
        elif change.key in self.record.requested and change.verb == "Deleting":
            what = f"{change.name} could not be deleted"
        hosts = [name for name, each in live.components.items() if not each.base]
        return failure_from_aws(what, state.failure_reason, container_log(self._aws, self.name, hosts))

    def prune(self) -> None:
        # Listed before the look, so that what a later run creates after its claim is never among them.
        candidates = [
            (noun, field, summary)
            for noun, field in reversed(_DEFINITIONS.values())
            for summary in self._calls.listing(f"list_{noun}s", f"{field}s", NameContains=names.stem(self.name))
            if names.is_derived(self.name, summary[f"{field}Name"])
        ]
        live = self.look()
        if live.resources and (live.busy or not live.ledger or not live.ledger.settled):
            return
        passed = live.ledger.passed if live.ledger else ()
        needed = {
            live.config,
            *(spec.get("ModelName") for each in live.components.values() for spec in each.specifications),
        }
        needed |= {name for release in passed[:RELEASES_KEPT] for name in (release.config, *release.models)}
        if stale := ledger.tags_of_releases(passed[RELEASES_KEPT:]):
            self._calls("delete_tags", ResourceArn=self.arn, TagKeys=stale)
        for noun, field, summary in candidates:
            name = summary[f"{field}Name"]
            if name not in needed and ledger.is_ours(self._calls.tags_of(summary[f"{field}Arn"]), self.name):
                log.info("Deleting the %s %s.", noun.replace("_", " "), name)
                self._calls.if_exists(f"delete_{noun}", **{f"{field}Name": name})

    def _create_endpoint(self, goal: Release) -> Change:
        tags = self._calls.tag_list(ledger.owner_tags(self.name) | self.claim)
        return self._on_endpoint("Creating", "create_endpoint", EndpointConfigName=goal.config, Tags=tags)

    def _update_endpoint(self, live: LiveEndpoint, goal: Release) -> Change | None:
        if live.config == goal.config and live.resources[0].status == "Completed":
            return None
        request: Json = {"EndpointConfigName": goal.config, "RetainAllVariantProperties": True}
        if not goal.components:
            # One instance cannot be split into a canary or a batch.
            routing = {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": self._bake_seconds}
            policy = {"BlueGreenUpdatePolicy": {"TrafficRoutingConfiguration": routing}}
            request["DeploymentConfig"] = policy | self._auto_rollback
        return self._on_endpoint("Updating", "update_endpoint", **request)

    def _removal(self, live: LiveEndpoint) -> Change:
        if live.foreign_components:
            raise DeploymentFailedError(
                f"{self.name} cannot be deleted while it holds inference components that something else made: "
                f"{', '.join(live.foreign_components)}. Delete those first."
            )
        if change := self._delete_component(live, None):
            return change
        send = partial(self._calls, "delete_endpoint", EndpointName=self.name)
        return Change("Deleting", ENDPOINTS.kind, self.name, send, clears_failure=True)

    def _delete_component(self, live: LiveEndpoint, goal: Release | None) -> Change | None:
        """Deletes one that has failed, or that cannot be updated to the goal. An adapter goes before its base."""
        wanted = goal.components if goal else {}
        doomed = {
            name
            for name, each in live.components.items()
            if each.failed or name not in wanted or each.base != base_of(wanted[name])
        }
        adapters = [name for name, each in live.components.items() if each.base and {name, each.base} & doomed]
        if (name := next(iter(adapters or sorted(doomed)), None)) is None:
            return None
        send = partial(self._calls, "delete_inference_component", InferenceComponentName=name)
        return Change("Deleting", COMPONENTS.kind, name, send, clears_failure=True)

    def _set_component(self, live: LiveEndpoint, goal: Release) -> Change | None:
        for name, specifications in sorted(goal.components.items(), key=lambda item: bool(base_of(item[1]))):
            if name in live.components and live.components[name].holds(specifications):
                continue
            request: Json = {"InferenceComponentName": name}
            request |= (
                {"Specifications": specifications} if specifications[1:] else {"Specification": specifications[0]}
            )
            adapter = base_of(specifications)
            if name not in live.components:
                request |= {"EndpointName": self.name, "Tags": self._calls.tag_list(ledger.owner_tags(self.name))}
                request |= {} if adapter else {"VariantName": VARIANT, "RuntimeConfig": {"CopyCount": 1}}
                return Change(
                    "Creating", COMPONENTS.kind, name, partial(self._calls, "create_inference_component", **request)
                )
            if adapter:
                request["Specification"] = {"Container": specifications[0]["Container"]}
            else:
                # The largest batch that AWS allows.
                batch = {"Type": "CAPACITY_PERCENT", "Value": 50}
                policy = {"MaximumBatchSize": batch, "WaitIntervalInSeconds": self._bake_seconds}
                request["DeploymentConfig"] = {"RollingUpdatePolicy": policy} | self._auto_rollback
            return Change(
                "Updating", COMPONENTS.kind, name, partial(self._calls, "update_inference_component", **request)
            )
        return None

    def _on_endpoint(self, verb: str, method: str, **request: object) -> Change:
        return Change(verb, ENDPOINTS.kind, self.name, partial(self._calls, method, EndpointName=self.name, **request))

    @property
    def _auto_rollback(self) -> Json:
        """The way back has none: an alarm that the new model set off would undo it."""
        alarms = [] if self.record.failure else [{"AlarmName": name} for name in self._alarms]
        return {"AutoRollbackConfiguration": {"Alarms": alarms}} if alarms else {}

    @property
    def _bake_seconds(self) -> int:
        return BAKE_SECONDS if self._auto_rollback else 0


def _size(components: Mapping[str, list[Json]]) -> tuple[float, float]:
    """The GPUs and CPUs that the largest component reserves."""
    needs = [each.get("ComputeResourceRequirements", {}) for specs in components.values() for each in specs]
    sizes = [
        (each.get("NumberOfAcceleratorDevicesRequired", 0), each.get("NumberOfCpuCoresRequired", 0)) for each in needs
    ]
    return max(sizes, default=(0, 0))
