"""Inference components: a model on an endpoint's instance, or an adapter on such a model.

Guess: a rolled-back component is `InService` with its old specification, as an endpoint is; and most messages.
"""

import math

from airflow_agentrft.local.service.account import operation
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.serving.autoscaling import AutoScaling
from airflow_agentrft.local.service.serving.endpoints import (
    Component,
    Endpoint,
    Endpoints,
    HostingApi,
    driver_mismatch,
    gpus_of,
    misfit,
)
from airflow_agentrft.local.service.serving.models import HostedModel, Models
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome
from airflow_agentrft.local.service.serving.weights import has_file, package_at


class Components(HostingApi):
    @operation("sagemaker")
    def create_inference_component(self, params: Json) -> Json:
        name, endpoint = params["InferenceComponentName"], self.account.api(Endpoints)[params["EndpointName"]]
        arn, specifications = self.account.arn(f"inference-component/{name.lower()}"), _specifications(params)
        if any(each.name == name for _, each in self._all()):
            raise invalid(f'Cannot create already existing inference component "{arn}".')
        if "ModelName" in endpoint.variant:
            raise invalid(f"The endpoint {endpoint.name} hosts a model, and takes no inference components.")
        base = None
        if base_name := specifications[0].get("BaseInferenceComponentName"):
            base = endpoint.components.get(base_name)
            if base is None or base.status != "InService" or params.keys() & {"VariantName", "RuntimeConfig"}:
                raise invalid("An adapter needs a base in service on its endpoint, and takes no variant or copies.")
        elif params.get("VariantName") != endpoint.variant["VariantName"] or "RuntimeConfig" not in params:
            raise invalid("A component needs a RuntimeConfig, and the VariantName of its endpoint.")
        component = Component(
            name=name, arn=arn, created_at=self.account.now(), specifications=specifications, base=base
        )
        self._start(endpoint, component, specifications, params, "Creating")
        return {"InferenceComponentArn": arn}

    @operation("sagemaker")
    def update_inference_component(self, params: Json) -> Json:
        endpoint, component = self._find(params)
        if component.status != "InService":
            raise invalid(f'Cannot update inference component "{component.arn}", which is {component.status}.')
        only_scales = params.keys() == {"InferenceComponentName", "RuntimeConfig"}
        specifications = component.specifications if only_scales else _specifications(params)
        if component.base:
            if params.keys() & {"DeploymentConfig", "RuntimeConfig"} or specifications[0].keys() != {"Container"}:
                raise invalid("An adapter's update takes only its Container.")
            specifications = [component.specifications[0] | specifications[0]]
        elif policy := params.get("DeploymentConfig", {}).get("RollingUpdatePolicy"):
            batch, copies = policy["MaximumBatchSize"], component.copies or 0
            # A batch is whole copies, so half of one copy is all of it.
            size = batch["Value"] if batch["Type"] == "COPY_COUNT" else math.ceil(copies * batch["Value"] / 100)
            if not copies * 0.05 <= size <= copies * 0.5:
                raise invalid(f"MaximumBatchSize must be between 5% and 50% of the copy count, which is {copies}.")
        self._start(endpoint, component, specifications, params, "Updating")
        return {"InferenceComponentArn": component.arn}

    @operation("sagemaker")
    def update_inference_component_runtime_config(self, params: Json) -> Json:
        name = params["InferenceComponentName"]
        return self.update_inference_component(
            {"InferenceComponentName": name, "RuntimeConfig": params["DesiredRuntimeConfig"]}
        )

    @operation("sagemaker")
    def describe_inference_component(self, params: Json) -> Json:
        endpoint, component = self._find(params)
        first, *others = component.specifications
        held: Json = {"Specifications": component.specifications} if others else {"Specification": first}
        if component.copies is not None:
            held["RuntimeConfig"] = dict.fromkeys(("DesiredCopyCount", "CurrentCopyCount"), component.copies)
        return _summary(endpoint, component) | held | present({"FailureReason": component.failure_reason})

    @operation("sagemaker")
    def list_inference_components(self, params: Json) -> Json:
        summaries = [
            _summary(endpoint, component)
            for endpoint, component in self._all()
            if params.get("EndpointNameEquals", endpoint.name).lower() == endpoint.name.lower()
            and params.get("StatusEquals") in (None, component.status)
        ]
        return page_of_summaries(summaries, params, "InferenceComponents", "InferenceComponentName")

    @operation("sagemaker")
    def delete_inference_component(self, params: Json) -> Json:
        endpoint, component = self._find(params)
        if component.busy or endpoint.busy:
            raise invalid(f'Cannot delete inference component "{component.arn}" while it is in progress.')
        if any(each.base is component for each in endpoint.components.values()):
            raise invalid(f"{component.name} is a base inference component for one or more associated adapters.")

        self.account.api(AutoScaling).refuse_if_registered(f"inference-component/{component.name}")

        def end(_: DeploymentOutcome) -> None:
            del endpoint.components[component.name], self.account.tags[component.arn]

        self.set_status(component, "Deleting")
        self.begin("component", component.name, "Deleting", end)
        return {}

    def _all(self) -> list[tuple[Endpoint, Component]]:
        endpoints = self.account.api(Endpoints).by_name.values()
        return [(endpoint, component) for endpoint in endpoints for component in endpoint.components.values()]

    def _find(self, params: Json) -> tuple[Endpoint, Component]:
        name = params["InferenceComponentName"]
        if (found := next((pair for pair in self._all() if pair[1].name == name), None)) is None:
            raise invalid(f'Could not find inference component "{name}".')
        return found

    def _start(
        self, endpoint: Endpoint, component: Component, specifications: list[Json], request: Json, status: str
    ) -> None:
        if endpoint.status != "InService":
            raise invalid(f"The endpoint {endpoint.name} is {endpoint.status}, and must be InService.")
        model = None if component.base else self._model(endpoint, specifications)
        copies = request.get("RuntimeConfig", {}).get("CopyCount", component.copies)
        # The old copies run until a new one is up. Guess: with no policy AWS replaces them one at a time.
        more = (copies or 0) - (component.copies or 0) + (status == "Updating" and "RuntimeConfig" not in request)
        needed = endpoint.instances_for(more * (gpus_of(specifications, endpoint.instance_type) or 0))
        self.account.api(Endpoints).check_spare_instances(min(needed, endpoint.max_instances) - endpoint.instances)
        component.copies = copies if status == "Creating" else component.copies
        self.account.tag(component.arn, request.get("Tags", []))
        endpoint.components[component.name] = component

        def end(outcome: DeploymentOutcome) -> None:
            reason = self.failure(outcome, request, model, f"/aws/sagemaker/InferenceComponents/{component.name}")
            adapter = specifications[0].get("Container", {}).get("ArtifactUrl", "")
            if component.base:
                reason = reason or self._adapter_defect(component.base, adapter)
            else:
                reason = reason or misfit(specifications, endpoint.instance_type)
                reason = reason or driver_mismatch(model, endpoint.variant)
                if needed > endpoint.max_instances:
                    reason = reason or f"The endpoint has no free GPUs for {component.name}, and cannot scale out."
            if not reason:
                component.copies = copies
                component.specifications, component.model = specifications, model
                component.adapter = package_at(self.account, adapter)
            self.set_status(component, "Failed" if reason and status == "Creating" else "InService", reason)

        self.set_status(component, status)
        self.begin("component", component.name, status, end)

    def _model(self, endpoint: Endpoint, specifications: list[Json]) -> HostedModel:
        """The model that is specified for the endpoint's instance type."""
        if not all(each.keys() >= {"ModelName", "ComputeResourceRequirements"} for each in specifications):
            raise invalid("A specification needs a ModelName and ComputeResourceRequirements.")
        models = {
            each.get("InstanceType"): self.account.api(Models).model(each["ModelName"]) for each in specifications
        }
        model = models.get(endpoint.instance_type) or next(iter(models.values()))
        isolated = {bool(each.get("EnableNetworkIsolation")) for each in (model.description, endpoint.config)}
        if len(isolated) > 1:
            raise invalid("EnableNetworkIsolation must be the same for the model and the endpoint config.")
        return model

    def _adapter_defect(self, base: Component, uri: str) -> str | None:
        if not base.model or base.model.environment.get("OPTION_ENABLE_LORA") != "true":
            return "The base component was not started with LoRA enabled."
        return None if has_file(self.account, uri, "adapter_config.json") else f"There is no adapter at {uri}."


def _specifications(params: Json) -> list[Json]:
    if ("Specification" in params) == ("Specifications" in params):
        raise invalid("Give either Specification or Specifications.")
    specifications: list[Json] = params.get("Specifications") or [params["Specification"]]
    if specifications[1:] and not all("InstanceType" in each for each in specifications):
        raise invalid("Each of several Specifications needs an InstanceType.")
    return specifications


def _summary(endpoint: Endpoint, component: Component) -> Json:
    return {
        "InferenceComponentName": component.name,
        "InferenceComponentArn": component.arn,
        "InferenceComponentStatus": component.status,
        "EndpointName": endpoint.name,
        "EndpointArn": endpoint.arn,
        "VariantName": endpoint.variant["VariantName"],
        "CreationTime": component.created_at,
        "LastModifiedTime": component.modified_at,
    }
