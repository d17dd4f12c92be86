"""Turns a model into the requests that put it on a SageMaker endpoint. It only reads from AWS.

Every request starts from the one behind the live endpoint, and changes only what the model or the task calls for.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.requests.step_args import merged
from airflow_agentrft.serving import hosting_configs, names
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint_changes import COPIES_FOR_ALARMS, VARIANT
from airflow_agentrft.serving.endpoint_settings import Current, EndpointSettings
from airflow_agentrft.serving.endpoint_state import LiveEndpoint, instance_types
from airflow_agentrft.serving.ledger import SOURCE_TAG, Release, owner_tags
from airflow_agentrft.serving.packages import TrainedModel, hub_weights

#: The hub's figure can exceed what a component may reserve. The reservation is no limit on what it uses.
_MEMORY_MB = 1024
_GPUS, _CPUS = "NumberOfAcceleratorDevicesRequired", "NumberOfCpuCoresRequired"
#: Merged weights are tens of gigabytes.
_STARTUP = {"ModelDataDownloadTimeoutInSeconds": 1800, "ContainerStartupHealthCheckTimeoutInSeconds": 1800}
#: CUDA 13 needs this AMI's driver, on which a CUDA 12 image has been seen to hang.
_CUDA_13_AMI = "al2023-ami-sagemaker-inference-gpu-4-1"
#: A component takes all of its instance's GPUs, and an update starts the new copy before it ends the old.
_DEFAULT_SCALING: Json = {"Status": "ENABLED", "MinInstanceCount": 1, "MaxInstanceCount": 2}
_WEIGHT_FIELDS = {"ModelDataSource", "ModelDataUrl", "ModelPackageName"}
#: A trial drops these: its calls must stay out of the captured data, and it must answer synchronously.
_NOT_FOR_A_TRIAL = {"DataCaptureConfig", "ShadowProductionVariants", "AsyncInferenceConfig"}
_MERGED = 'hyperparameters={"merge_weights": True}'


@dataclass
class EndpointPlan:
    name: str
    model: TrainedModel
    role: str
    settings: EndpointSettings
    current: Current

    def build(self, live: LiveEndpoint) -> tuple[Release, dict[str, list[Json]]]:
        """The release, with its base if it is an adapter, and the requests for the definitions that are new."""
        on_base = self._on_base(live)
        models = {instance: self._model(instance, on_base=on_base) for instance in self._entries}
        model_names = {instance: name for instance, (name, _) in models.items()}
        config = self._config(models)
        config_name = live.config if config == self.current.config else names.derived(self.name, config)
        components = {} if self.model.nova else self._components(live, model_names, on_base=on_base)
        distinct, kept = dict(models.values()), dict(self.current.models.values())
        source = {} if on_base else {SOURCE_TAG: self.model.arn}
        requests = {
            "create_model": [
                {"ModelName": name, **request, "Tags": self._tags(source)}
                for name, request in distinct.items()
                if name not in kept
            ],
            "create_endpoint_config": [{"EndpointConfigName": config_name, **config, "Tags": self._tags({})}],
        }
        return Release(self.model.arn, list(distinct), config_name, list(models), components), requests

    def trial(self, release: Release, config: Json) -> tuple[Release, Json]:
        """The release on a private endpoint of one instance, with the same network and key, and that one's config."""
        trial = names.trial(self.name)
        variant = config["ProductionVariants"][0] | {"InitialInstanceCount": 1}
        variant.pop("ManagedInstanceScaling", None)
        request = {key: value for key, value in config.items() if key not in _NOT_FOR_A_TRIAL}
        request["ProductionVariants"] = [variant]
        request["EndpointConfigName"] = names.derived(self.name, request)
        base = names.base_component(trial, self.model.base)
        components = {
            names.component(trial) if name == names.component(self.name) else base: [
                each | ({"BaseInferenceComponentName": base} if "BaseInferenceComponentName" in each else {})
                for each in specifications
            ]
            for name, specifications in release.components.items()
        }
        private = Release(
            release.package, release.models, request["EndpointConfigName"], release.instance_types, components
        )
        return private, request

    def _tags(self, own: dict[str, str]) -> list[Json]:
        return SageMakerCalls.tag_list(self.settings.tags | owner_tags(self.name) | own)

    @property
    def _same_base(self) -> bool:
        return self.current.trained is None or self.current.trained.base == self.model.base

    @cached_property
    def _entries(self) -> dict[str, Json]:
        """The hub's hosting config for each instance type that the endpoint will have."""
        offered = hosting_configs.offered(self.model, for_adapters=bool(self.settings.adapter_name))
        kept, named = instance_types(self.current.variant), self.settings.instance_types
        # A type that a person chose stays, whatever the hub offers, unless the base model changes.
        usable = [*offered, *(kept if self._same_base else ())]
        if unknown := [each for each in named if each not in usable]:
            raise InvalidInputError(
                f"The hub has no hosting config for {self.model.base} on {', '.join(unknown)}. "
                f"Leave instance_type out, or use: {', '.join(offered)}."
            )
        chosen = named or [each for each in kept if each in usable] or [next(iter(offered))]
        return {each: hosting_configs.entry_for(offered, each) for each in chosen}

    def _on_base(self, live: LiveEndpoint) -> bool:
        """Whether to serve the adapter on its base. The whole model is preferred, unless the base runs already."""
        model, settings = self.model, self.settings
        if model.nova and not settings.adapter_name:
            return False
        loads_adapters = "HostingArtifactUri" in model.hub_document and all(
            map(hosting_configs.loads_adapters, self._entries.values())
        )
        runs_base = names.base_component(self.name, model.base) in live.components
        if settings.adapter_name:
            if model.nova or not loads_adapters or not (model.is_base or model.adapter):
                raise InvalidInputError(
                    f"{model.arn} cannot be one of many adapters: that takes open weights, trained with LoRA, and a "
                    "hosting config that loads adapters. Leave adapter_name out, and give it an endpoint of its own."
                )
            if settings.has_alarms:
                raise InvalidInputError("alarms cannot roll an adapter back. Remove alarms or adapter_name.")
            return True
        if model.whole_model and not (runs_base and loads_adapters and model.adapter and not settings.has_alarms):
            return False
        if not model.adapter:
            raise InvalidInputError(
                f"{model.arn} has no weights: {model.prefix or 'it names no S3 folder'} holds neither "
                "checkpoints/hf_merged/config.json nor checkpoints/hf/adapter_config.json. Were they deleted?"
            )
        only_adapter = f"{model.arn} holds only a LoRA adapter, and"
        if not loads_adapters:
            raise InvalidInputError(f"{only_adapter} its hosting config loads none. Train with {_MERGED}.")
        if settings.has_alarms:
            # Guess: AWS applies no deployment policy to an adapter. Alarms that guard nothing must not be accepted.
            raise InvalidInputError(
                f"{only_adapter} alarms cannot roll an adapter back. Train with {_MERGED}, or remove alarms."
            )
        return True

    def _model(self, instance: str, *, on_base: bool) -> tuple[str, Json]:
        """The model's name and request. It keeps the live model's name if nothing about it changes."""
        current, weights = self.current, self._weights(on_base)
        old_instance = instance if instance in current.models else next(iter(current.models), instance)
        old_name, old = current.models.get(old_instance, ("", {}))
        container = dict(old.get("Containers", [{}])[0])
        same_package = current.served is not None and current.served.package == self.model.arn
        same_weights = (on_base or same_package) and _location(container) == _location(weights)
        stays = bool(old) and old_instance == instance and (same_weights or bool(self.settings.adapter_name))
        if not stays:
            entry = self._entries[instance]
            wanted = entry if on_base or self.model.nova else hosting_configs.without_lora(entry)
            image, variables = hosting_configs.with_edits(wanted, container, self._old_entry(old_instance))
            container = {key: value for key, value in container.items() if key not in _WEIGHT_FIELDS}
            container |= {"Image": image, "Environment": variables, **weights}
        if self.settings.environment:
            container["Environment"] = merged(container.get("Environment", {}), self.settings.environment)
        request = old | {"Containers": [container], "ExecutionRoleArn": self.role}
        # A component's model must agree with the endpoint's config about the network.
        if vpc := self.settings.networking or (None if stays else current.config.get("VpcConfig")):
            request["VpcConfig"] = vpc
        if self.model.nova or (self._isolated and not stays):
            request["EnableNetworkIsolation"] = True
        if stays and request == old:
            return old_name, old
        return names.derived(self.name, [request, None if on_base else self.model.arn]), request

    @property
    def _isolated(self) -> bool:
        return bool((self.current.config | self.settings.request_overrides).get("EnableNetworkIsolation"))

    def _old_entry(self, instance: str) -> Json:
        """The hosting config from which the live model was made, as far as that can be known."""
        offered = hosting_configs.offered(self.current.trained or self.model)
        return hosting_configs.entry_for(offered, instance)

    def _weights(self, on_base: bool) -> Json:
        model, source = self.model, {"S3DataType": "S3Prefix", "CompressionType": "None"}
        if model.nova and model.restricted:
            return {"ModelPackageName": model.arn}
        folder = model.escrow if model.nova else None if on_base else model.whole_model
        document = model.hub_document
        if folder and folder != hub_weights(document):
            return {"ModelDataSource": {"S3DataSource": source | {"S3Uri": folder}}}
        # A package exists only because its job accepted the base model's licence.
        gated = document.get("HostingEulaUri") or document.get("GatedBucket")
        licence = {"ModelAccessConfig": {"AcceptEula": True}} if gated else {}
        return {"ModelDataSource": {"S3DataSource": {**source, "S3Uri": hub_weights(document), **licence}}}

    def _config(self, models: dict[str, tuple[str, Json]]) -> Json:
        settings, config = self.settings, dict(self.current.config)
        if not self.model.nova:
            config = config or {"EnableNetworkIsolation": False}
            config["ExecutionRoleArn"] = self.role
            config |= {"VpcConfig": settings.networking} if settings.networking else {}
        config |= {"KmsKeyId": settings.kms_key_id} if settings.kms_key_id else {}
        overrides = {key: value for key, value in settings.request_overrides.items() if key != "Specification"}
        (variant_overrides,) = overrides.pop("ProductionVariants", [{}])
        others = config.get("ProductionVariants", [])[1:]
        config["ProductionVariants"] = [merged(self._variant(models), variant_overrides), *others]
        return dict(merged(config, overrides))

    def _variant(self, models: dict[str, tuple[str, Json]]) -> Json:
        old, copies, nova = self.current.variant, self.settings.copies, self.model.nova
        variant = dict(old) or {"VariantName": VARIANT, "InitialInstanceCount": copies or 1}
        (first, (first_model, _)), *others = models.items()
        if instance_types(old) != list(models) or (nova and others):
            variant = {key: value for key, value in variant.items() if key not in {"InstanceType", "InstancePools"}}
            pools = [
                {"InstanceType": instance, "Priority": priority}
                | ({"ModelNameOverride": name} if nova and name != first_model else {})
                for priority, (instance, (name, _)) in enumerate(models.items(), 1)
            ]
            variant |= {"InstancePools": pools} if others else {"InstanceType": first}
        was, will_be = (
            any(hosting_configs.needs_cuda_13(each["Containers"][0]["Image"]) for _, each in group.values())
            for group in (self.current.models, models)
        )
        if will_be and not was:
            variant["InferenceAmiVersion"] = _CUDA_13_AMI
        elif was and not will_be and variant.get("InferenceAmiVersion") == _CUDA_13_AMI:
            del variant["InferenceAmiVersion"]
        if nova:
            return variant | {"ModelName": first_model} | ({"InitialInstanceCount": copies} if copies else {})
        scaling = old.get("ManagedInstanceScaling") if old else _DEFAULT_SCALING
        # The upper limit costs nothing. It is raised for `copies`, and for `alarms` unless a person has set it.
        if scaling and copies and scaling.get("MaxInstanceCount", 0) <= copies:
            scaling = scaling | {"MaxInstanceCount": 2 * copies}
        if scaling == _DEFAULT_SCALING and self.settings.has_alarms:
            scaling = scaling | {"MaxInstanceCount": COPIES_FOR_ALARMS + 1}
        return variant | ({"ManagedInstanceScaling": scaling} if scaling else {})

    def _components(self, live: LiveEndpoint, model_names: dict[str, str], *, on_base: bool) -> dict[str, list[Json]]:
        specifications = [self._specification(live, *each, on_base=on_base) for each in model_names.items()]
        if all(each == specifications[0] for each in specifications):
            specifications = specifications[:1]
        else:
            # The environment sets the tensor-parallel degree, so a model does not fit another number of GPUs.
            pairs = zip(model_names, specifications, strict=True)
            specifications = [{"InstanceType": instance, **each} for instance, each in pairs]
        own, adapter_name = names.component(self.name), self.settings.adapter_name
        if not on_base:
            return {own: specifications}
        base = names.base_component(self.name, self.model.base)
        if not self.model.adapter:
            return {base: specifications}
        own = names.adapter(self.name, adapter_name) if adapter_name else own
        old = live.components[own].specifications[0] if own in live.components else {}
        container = (old.get("Container", {}) if "BaseInferenceComponentName" in old else {}) | {
            "ArtifactUrl": self.model.adapter
        }
        return {base: specifications, own: [{"BaseInferenceComponentName": base, "Container": container}]}

    def _specification(self, live: LiveEndpoint, instance: str, model_name: str, *, on_base: bool) -> Json:
        needs = self._entries[instance].get("ComputeResourceRequirements", {})
        compute = {key: float(needs[key]) for key in (_CPUS, _GPUS) if key in needs}
        old_ones = live.host.specifications if live.host else [{}]
        old = next((each for each in old_ones if each.get("InstanceType") == instance), old_ones[0])
        specification = {key: value for key, value in old.items() if key not in {"InstanceType", "Container"}}
        if not (old and instance in self.current.models and self._same_base):
            specification["ComputeResourceRequirements"] = compute | {"MinMemoryRequiredInMb": _MEMORY_MB}
        if not on_base and old.get("ModelName") != model_name:
            specification.setdefault("StartupParameters", _STARTUP)
        specification["ModelName"] = model_name
        return dict(merged(specification, self.settings.request_overrides.get("Specification", {})))


def _location(container: Json) -> object:
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    return container.get("ModelPackageName") or source.get("S3Uri")
