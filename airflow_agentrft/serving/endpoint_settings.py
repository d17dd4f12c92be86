"""What a task asks of an endpoint, and what the endpoint has now. A plan keeps whatever the task does not name."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint_state import LiveEndpoint, models_by_instance, served_release
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.packages import TrainedModel

#: The fields of a description that no request takes, or that name the resource.
_DESCRIBED_ONLY = {
    "ResponseMetadata",
    "CreationTime",
    "EndpointConfigName",
    "EndpointConfigArn",
    "ModelName",
    "ModelArn",
    "DeploymentRecommendation",
}


@dataclass(frozen=True)
class EndpointSettings:
    """`DeployEndpointOperator`'s arguments, checked. An empty one keeps what the endpoint has."""

    name: str
    #: A package's ARN, or the hub's id of a base model.
    model: str
    role: str | None = None
    adapter_name: str | None = None
    instance_types: Sequence[str] = ()
    has_alarms: bool = False
    allow_downtime: bool = False
    take_over: bool = False
    copies: int | None = None
    networking: Json | None = None
    kms_key_id: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    #: None removes a variable.
    environment: dict[str, str | None] = field(default_factory=dict)
    request_overrides: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Current:
    """The definitions behind a live endpoint, as the requests that would create them again."""

    config: Json = field(default_factory=dict)
    #: The name and the request of the model that each instance type runs.
    models: dict[str, tuple[str, Json]] = field(default_factory=dict)
    served: Release | None = None
    #: The served package, whose hosting config tells the hub's settings from a person's. None if it is unreadable.
    trained: TrainedModel | None = None

    @property
    def variant(self) -> Json:
        return dict(next(iter(self.config.get("ProductionVariants", ())), {}))

    @classmethod
    def read(cls, aws: AwsClients, live: LiveEndpoint, component: str) -> Current:
        if live.config is None:
            return cls()
        calls = SageMakerCalls(aws)
        if (config := calls.if_exists("describe_endpoint_config", EndpointConfigName=live.config)) is None:
            raise InvalidInputError(
                f"The config {live.config} of {live.resources[0].name} has been deleted, so its settings are unknown "
                "and AWS will not update it. Create a config of that name again, or delete the endpoint."
            )
        models = {
            instance: (name, as_request(model))
            for instance, name in models_by_instance(live, config["ProductionVariants"][0]).items()
            if (model := calls.if_exists("describe_model", ModelName=name))
        }
        served, trained = served_release(calls, live, component), None
        if served and not live.shared:
            with suppress(InvalidInputError):
                trained = TrainedModel.read(aws, served.package)
        return cls(as_request(config), models, served, trained)


def as_request(description: Json) -> Json:
    """A model or a config with every field that AWS describes, also those that this code has never heard of."""
    request = {key: value for key, value in description.items() if key not in _DESCRIBED_ONLY}
    if "PrimaryContainer" in request:
        request["Containers"] = [request.pop("PrimaryContainer")]
    return request
