"""Checks a deployment before it changes anything. A check that fails raises an error that names the fix."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_agentrft.aws.clients import AwsClients, service_model
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import COMPONENTS
from airflow_agentrft.serving import autoscaling, hosting_configs, ledger, names
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint_changes import COPIES_FOR_ALARMS, VARIANT
from airflow_agentrft.serving.endpoint_settings import Current, EndpointSettings
from airflow_agentrft.serving.endpoint_state import ADAPTER_TAG, LiveEndpoint, instance_types
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.packages import TrainedModel

#: Weights that only AWS can list.
_AWS_BUCKETS = ("s3://jumpstart-", "s3://customer-escrow-")


@dataclass
class EndpointChecks:
    aws: AwsClients
    settings: EndpointSettings
    model: TrainedModel
    live: LiveEndpoint
    current: Current

    @property
    def takes_over(self) -> bool:
        """A base model may replace a rejected package, as a lookup's `fallback` does when none is approved."""
        trained = self.current.trained
        return self.settings.take_over or (self.model.is_base and trained is not None and trained.rejected)

    def before_plan(self) -> None:
        """Checks that the task is meant for this endpoint."""
        name, adapter, live, served = self.settings.name, self.settings.adapter_name, self.live, self.current.served
        if live.tags and bool(adapter) != bool(live.shared):
            has, fix = ("named adapters", "Set adapter_name") if live.shared else ("one model", "Remove adapter_name")
            raise InvalidInputError(f"{name} serves {has}. {fix}, or use another endpoint_name.")
        if live.shared not in {None, names.base_component(name, self.model.base)}:
            raise InvalidInputError(
                f"The adapters on {name} share another base model than {self.model.base}. Use another endpoint_name."
            )
        earlier = served or (live.ledger and live.ledger.last_passed)
        if adapter and self.model.is_base and live.ledger:
            raise InvalidInputError(
                f"{name} has an adapter for {adapter}, which the base model cannot replace under the same name. "
                "Deploy a package, or remove the adapter with DeleteEndpointOperator."
            )
        if not self.takes_over:
            for each in (earlier, live.ledger and live.ledger.last_passed):
                address = f"{name}'s adapter {adapter}" if adapter else name
                ledger.check_group(address, each.package if each else None, self.model.arn)
        if self.model.is_base and self.model.hub_document.get("HostingEulaUri") and not self._licence_accepted:
            raise InvalidInputError(
                f"{self.model.base} has a licence, which this task cannot accept for you. Deploy a package that was "
                "trained from it first."
            )
        if self.current.config and ("ModelName" in self.current.variant) != self.model.nova:
            raise InvalidInputError(
                f"{name} serves {earlier.package if earlier else 'another kind of model'}, and AWS cannot switch an "
                "endpoint between Nova and open weights: only one of them is called by a component's name. Use another "
                "endpoint_name, or delete this endpoint first."
            )

    @property
    def _licence_accepted(self) -> bool:
        trained = self.current.trained
        return bool(self.live.shared) or (trained is not None and trained.base == self.model.base)

    def after_plan(self, release: Release, config: Json) -> None:
        """Checks that every step can succeed, and can be undone."""
        _check_shape("CreateEndpointConfig", config)
        for name, specifications in release.components.items():
            request = {"InferenceComponentName": name, "EndpointName": "any", "Specification": specifications[0]}
            _check_shape("CreateInferenceComponent", request)
            self._name_is_free(name)
        variant = config["ProductionVariants"][0]
        if self.settings.adapter_name:
            self._base_stays(release)
        elif (served := self.current.served) and not self.live.runs(release):
            replaced = served.components.keys() != release.components.keys()
            if replaced:
                self._can_replace(served, release)
            self._way_back_exists(served, required=replaced)
            if not replaced:
                self._room_for_update(release, variant)
        if self.current.config and instance_types(variant) != instance_types(self.current.variant):
            self._not_scaled(autoscaling.of_variant(self.settings.name, VARIANT), "change its instance type")

    def _name_is_free(self, name: str) -> None:
        own = self.live.components.get(name)
        if own is None:
            found = COMPONENTS.find(SageMakerCalls(self.aws), name)
            # If it is on this endpoint but not in our snapshot, a parallel task has just created it.
            elsewhere = found and found["EndpointName"].lower() != self.settings.name.lower()
            taken = name in self.live.foreign_components or bool(elsewhere)
        else:
            taken = own.tags.get(ADAPTER_TAG) not in {None, self.settings.adapter_name}
        if taken:
            raise InvalidInputError(
                f"The inference component {name} exists, and something else made it. Delete it, or use another name."
            )

    def _base_stays(self, release: Release) -> None:
        if (base := self.live.host) is None or base.failed:
            return
        if not base.matches(release.components[base.state.name]):
            raise InvalidInputError(
                f"This task's role, instance_type, environment, networking or request_overrides would change "
                f"{base.state.name}, on which every adapter of {self.settings.name} is loaded. Give the values that it "
                "has, change it by hand, or use another endpoint_name."
            )
        if not all(hosting_configs.loads_adapters(each["Containers"][0]) for _, each in self.current.models.values()):
            raise InvalidInputError(
                f"{base.state.name} was started without LoRA, so it might answer in the adapter's place. Turn LoRA on "
                "in its model's environment."
            )

    def _can_replace(self, served: Release, release: Release) -> None:
        name = self.settings.name
        if not self.settings.allow_downtime:
            raise InvalidInputError(
                f"{name} cannot go from {served.package} to {release.package} in place: an adapter cannot "
                "change its base model, nor replace or be replaced by a whole model. Set allow_downtime=True to "
                "replace the component under the same name, or use another endpoint_name."
            )
        if guests := [guest for guest, base in self.live.foreign_components.items() if base in served.components]:
            raise InvalidInputError(
                f"The model on {name} cannot be replaced while adapters that something else made are loaded on it: "
                f"{', '.join(guests)}. Delete those first."
            )
        if self.live.host:
            self._not_scaled(autoscaling.of_component(self.live.host.state.name), "delete it")

    def _not_scaled(self, resource: str, change: str) -> None:
        if autoscaling.targets(self.aws, resource):
            raise InvalidInputError(
                f"{resource} is registered for autoscaling, so AWS will not {change}. Run `aws application-autoscaling "
                "deregister-scalable-target` for it, and register it and its policies again after the deployment."
            )

    def _way_back_exists(self, served: Release, *, required: bool) -> None:
        """Where AWS updates in place, its own rollback still works, so `allow_downtime` accepts the risk."""
        if self.settings.allow_downtime and not required:
            return
        models = dict(self.current.models.values())
        containers = [each["Containers"][0] for each in models.values()]
        folders = [each.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri") for each in containers]
        folders += [each[0].get("Container", {}).get("ArtifactUrl") for each in served.components.values()]
        missing = [f"the model {name}" for name in served.models if name not in models]
        missing += [
            folder
            for folder in dict.fromkeys(folders)
            if folder
            and folder.endswith("/")
            and not folder.startswith(_AWS_BUCKETS)
            and not self.model.files_in(folder)
        ]
        if missing:
            way_out = "delete the endpoint first" if required else "set allow_downtime=True to go on without one"
            raise InvalidInputError(
                f"{self.settings.name} would have no way back to {served.package}, since {missing[0]} is gone. "
                f"Restore it, or {way_out}."
            )

    def _room_for_update(self, release: Release, variant: Json) -> None:
        host, scaling = self.live.host, variant.get("ManagedInstanceScaling", {})
        if host is None or host.matches(release.components[host.state.name]) or scaling.get("Status") != "ENABLED":
            return
        entry = hosting_configs.entry_for(hosting_configs.offered(self.model), release.instance_types[0])
        gpus, all_gpus = (
            each.get("ComputeResourceRequirements", {}).get("NumberOfAcceleratorDevicesRequired", 0)
            for each in (host.specifications[0], entry)
        )
        needed = max(host.copies or 0, COPIES_FOR_ALARMS if self.settings.has_alarms else 0) + 1
        # With smaller copies than the hub's, several may share an instance, and AWS decides.
        if gpus >= all_gpus and (limit := scaling.get("MaxInstanceCount", needed)) < needed:
            raise InvalidInputError(
                f"An update of {self.settings.name} needs {needed} instances, since the new model starts before the "
                f"old one ends, and its MaxInstanceCount is {limit}. Raise it by hand, or with request_overrides="
                f'{{"ProductionVariants": [{{"ManagedInstanceScaling": {{"MaxInstanceCount": {needed}}}}}]}}.'
            )


def _check_shape(operation: str, request: Json) -> None:
    from botocore.validate import ParamValidator

    report = ParamValidator().validate(request, service_model("sagemaker").operation_model(operation).input_shape)
    if report.has_errors():
        raise InvalidInputError(
            f"request_overrides does not fit {operation}. {report.generate_report()}\nIf default_args holds "
            "request_overrides for jobs, pass request_overrides=None to this task."
        )
