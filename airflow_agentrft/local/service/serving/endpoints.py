"""SageMaker's endpoints. A rolled-back update leaves one `InService`, with its old config and a `FailureReason`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_agentrft.local.service.account import Account, operation
from airflow_agentrft.local.service.apis.packages import Package
from airflow_agentrft.local.service.apis.quotas import Quotas
from airflow_agentrft.local.service.errors import ApiError, invalid
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.serving.autoscaling import AutoScaling
from airflow_agentrft.local.service.serving.catalog import INSTANCES
from airflow_agentrft.local.service.serving.models import HostedModel, Models, instance_types
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome
from airflow_agentrft.local.service.serving.slow_api import SlowApi

_COUNTS = ("CurrentInstanceCount", "DesiredInstanceCount")
_NEW_DRIVER = "al2023-ami-sagemaker-inference-gpu-4-1"
_UNHEALTHY = "The primary container did not pass the ping health check. Please check CloudWatch logs."


@dataclass(eq=False, kw_only=True)
class Hosted:
    """What an endpoint and a component have in common."""

    name: str
    arn: str
    created_at: float
    modified_at: float = 0
    status: str = "Creating"
    failure_reason: str | None = None
    model: HostedModel | None = None

    @property
    def busy(self) -> bool:
        return self.status in ("Creating", "Updating", "Deleting")

    @property
    def answers(self) -> bool:
        """During an update, the old model keeps answering."""
        return self.status in ("InService", "Updating")


@dataclass(eq=False, kw_only=True)
class Component(Hosted):
    specifications: list[Json]
    base: "Component | None" = None
    adapter: Package | None = None
    #: None for an adapter.
    copies: int | None = None

    @property
    def package(self) -> Package | None:
        return self.model.package if self.model else self.adapter


@dataclass(eq=False, kw_only=True)
class Endpoint(Hosted):
    config: Json
    components: dict[str, Component] = field(default_factory=dict)

    @property
    def variant(self) -> Json:
        return dict(self.config["ProductionVariants"][0])

    @property
    def instance_type(self) -> str:
        return instance_types(self.variant)[0]

    @property
    def scaling_id(self) -> str:
        return f"endpoint/{self.name}/variant/{self.variant['VariantName']}"

    @property
    def instances(self) -> int:
        """SageMaker adds instances for the copies, within the variant's limits."""
        least = self.variant.get("ManagedInstanceScaling", {}).get("MinInstanceCount", 0)
        return max(least, self.variant.get("InitialInstanceCount", 1), min(self.instances_for(), self.max_instances))

    @property
    def max_instances(self) -> int:
        scaling, initial = self.variant.get("ManagedInstanceScaling", {}), self.variant.get("InitialInstanceCount", 1)
        return int(scaling.get("MaxInstanceCount", initial) if scaling.get("Status") == "ENABLED" else initial)

    def instances_for(self, more_gpus: float = 0) -> int:
        """How many instances the running copies need, after adding this many GPUs."""
        running = [each for each in self.components.values() if each.model]
        gpus = sum((gpus_of(each.specifications, self.instance_type) or 0) * (each.copies or 0) for each in running)
        return math.ceil((gpus + more_gpus) / INSTANCES.get(self.instance_type, (1, 0))[0])

    @property
    def serves(self) -> list[str]:
        """The packages that a caller can reach."""
        packages = [
            self.model and self.model.package,
            *(each.package for each in self.components.values() if each.answers),
        ]
        return [package.arn for package in packages if package and self.answers]


def gpus_of(specifications: list[Json], instance_type: str) -> float | None:
    """What a component reserves on this type of instance, or None if it has no specification for it."""
    fitting = [each for each in specifications if each.get("InstanceType", instance_type) == instance_type]
    needs = fitting[0].get("ComputeResourceRequirements", {}) if fitting else None
    return None if needs is None else float(needs.get("NumberOfAcceleratorDevicesRequired", 0))


class HostingApi(SlowApi):
    def set_status(self, resource: Hosted, status: str, reason: str | None = None) -> None:
        resource.status, resource.failure_reason, resource.modified_at = status, reason, self.account.now()

    def failure(
        self, outcome: DeploymentOutcome, request: Json, model: HostedModel | None, log_group: str
    ) -> str | None:
        """Why a change fails, if it does. Starts the container, as far as its log shows."""
        if outcome.failure == outcome.NO_CAPACITY:
            return outcome.failure
        if model:
            line = model.defect or outcome.failure or f"Loaded {model.description['ModelName']} (simulated)."
            self.account.cloud.storage.append_log(
                self.account.region, log_group, f"AllTraffic/{self.account.now()}", line
            )
        alarms = request.get("DeploymentConfig", {}).get("AutoRollbackConfiguration", {}).get("Alarms", ())
        if outcome.alarm and alarms:
            # Guess: the wording.
            return f"The deployment was rolled back, because the alarm {alarms[0]['AlarmName']} went off."
        return _UNHEALTHY if model and model.defect else outcome.failure


class Endpoints(HostingApi):
    quota_codes: ClassVar[Mapping[str, str | None]] = {"endpoint instances": None}

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.by_name: dict[str, Endpoint] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(list(self.by_name))

    def __getitem__(self, name: str) -> Endpoint:
        if name.lower() not in self.by_name:
            raise invalid(f'Could not find endpoint "{name}".')
        return self.by_name[name.lower()]

    def check_spare_instances(self, more: int) -> None:
        """An update also needs spare quota, since the new instances start before the old ones end."""
        limit = self.account.api(Quotas).limit("endpoint instances")
        used = sum(each.instances for each in self.by_name.values() if each.status != "Failed")
        if more > 0 and used + more > limit:
            raise ApiError(
                "ResourceLimitExceeded",
                f"The account-level service limit 'instances for endpoint usage' is {limit} Instances, with current "
                f"utilization of {used} Instances and a request delta of {more} Instances.",
            )

    @operation("sagemaker")
    def create_endpoint(self, params: Json) -> Json:
        name = params["EndpointName"]
        arn = self.account.arn(f"endpoint/{name.lower()}")
        if name.lower() in self.by_name:
            raise invalid(f'Cannot create already existing endpoint "{arn}".')
        config = self.account.api(Models).visible_config(params["EndpointConfigName"])
        endpoint = Endpoint(name=name, arn=arn, created_at=self.account.now(), config=config)
        self._start(endpoint, config, params, "Creating")
        return {"EndpointArn": arn}

    @operation("sagemaker")
    def update_endpoint(self, params: Json) -> Json:
        endpoint, config = self._at_rest(params), self.account.api(Models).config(params["EndpointConfigName"])
        variant = config["ProductionVariants"][0]
        if endpoint.status == "Failed":
            raise invalid(f'Cannot update failed endpoint "{endpoint.arn}".')
        self.account.api(Models).config(endpoint.config["EndpointConfigName"])
        if config["EndpointConfigName"] == endpoint.config["EndpointConfigName"]:
            raise invalid("Cannot update endpoint with the currently in use endpoint configuration.")
        if variant["VariantName"] != endpoint.variant["VariantName"]:
            raise invalid("An update must keep the name of the variant.")
        if ("ModelName" in variant) != ("ModelName" in endpoint.variant):
            raise invalid("An endpoint cannot switch between models and inference components.")
        if instance_types(variant) != instance_types(endpoint.variant):
            self.account.api(AutoScaling).refuse_if_registered(endpoint.scaling_id)
        self._start(endpoint, config, params, "Updating")
        return {"EndpointArn": endpoint.arn}

    @operation("sagemaker")
    def describe_endpoint(self, params: Json) -> Json:
        endpoint = self[params["EndpointName"]]
        variant = {"VariantName": endpoint.variant["VariantName"], **dict.fromkeys(_COUNTS, endpoint.instances)}
        details = {
            "EndpointConfigName": endpoint.config["EndpointConfigName"],
            "FailureReason": endpoint.failure_reason,
        }
        return _summary(endpoint) | present(details) | ({"ProductionVariants": [variant]} if endpoint.answers else {})

    @operation("sagemaker")
    def list_endpoints(self, params: Json) -> Json:
        return page_of_summaries([*map(_summary, self.by_name.values())], params, "Endpoints", "EndpointName")

    @operation("sagemaker")
    def delete_endpoint(self, params: Json) -> Json:
        endpoint = self._at_rest(params)
        if endpoint.components:
            raise invalid(f'Cannot delete endpoint "{endpoint.arn}" while it has inference components.')

        def end(_: DeploymentOutcome) -> None:
            del self.by_name[endpoint.name.lower()], self.account.tags[endpoint.arn]

        self.set_status(endpoint, "Deleting")
        self.begin("endpoint", endpoint.name, "Deleting", end)
        return {}

    def _at_rest(self, params: Json) -> Endpoint:
        endpoint = self[params["EndpointName"]]
        if endpoint.busy or any(each.busy for each in endpoint.components.values()):
            raise invalid(f'Cannot update in-progress endpoint "{endpoint.arn}".')
        return endpoint

    def _start(self, endpoint: Endpoint, config: Json, request: Json, status: str) -> None:
        variant = config["ProductionVariants"][0]
        model = self.account.api(Models).model(variant["ModelName"]) if "ModelName" in variant else None
        self.check_spare_instances(max(variant.get("InitialInstanceCount", 1), endpoint.instances))
        self.account.tag(endpoint.arn, request.get("Tags", []))
        self.by_name[endpoint.name.lower()] = endpoint

        def end(outcome: DeploymentOutcome) -> None:
            reason = self.failure(outcome, request, model, f"/aws/sagemaker/Endpoints/{endpoint.name}")
            reason = reason or driver_mismatch(model, variant)
            for each in endpoint.components.values():
                reason = reason or (None if each.base else misfit(each.specifications, instance_types(variant)[0]))
            if not reason:
                endpoint.config, endpoint.model = config, model
            self.set_status(endpoint, "Failed" if reason and status == "Creating" else "InService", reason)

        self.set_status(endpoint, status)
        self.begin("endpoint", endpoint.name, status, end)


def driver_mismatch(model: HostedModel | None, variant: Json) -> str | None:
    """CUDA 13 starts only on the newest driver. Guess: the wording."""
    if model and "cu130" in model.description["Containers"][0]["Image"]:
        return None if variant.get("InferenceAmiVersion") == _NEW_DRIVER else "CannotStartContainerError."
    return None


def misfit(specifications: list[Json], instance_type: str) -> str | None:
    gpus = gpus_of(specifications, instance_type)
    memory = max(each["ComputeResourceRequirements"]["MinMemoryRequiredInMb"] for each in specifications)
    # Guess: the memory that a component may reserve. It is known to be far less than the instance has.
    if gpus is None or gpus > INSTANCES.get(instance_type, (0, 0))[0] or memory > 65536:
        return "There is not enough hardware resources on the instances for this endpoint."
    return None


def _summary(endpoint: Endpoint) -> Json:
    return {
        "EndpointName": endpoint.name,
        "EndpointArn": endpoint.arn,
        "EndpointStatus": endpoint.status,
        "CreationTime": endpoint.created_at,
        "LastModifiedTime": endpoint.modified_at,
    }
