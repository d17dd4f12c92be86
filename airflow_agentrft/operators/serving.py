"""Serves a model package on a SageMaker endpoint."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.cost.prices import NoPriceError
from airflow_agentrft.jobs.cost.products import HOUR
from airflow_agentrft.operators.deployment import DeploymentOperator, DeployOperator
from airflow_agentrft.serving import names
from airflow_agentrft.serving.calls import Json, SageMakerCalls
from airflow_agentrft.serving.endpoint import EndpointRollout
from airflow_agentrft.serving.endpoint_plan import MAX_INSTANCE_TYPES, EndpointPlan
from airflow_agentrft.serving.endpoint_state import look_at_endpoint
from airflow_agentrft.serving.packages import TrainedModel
from airflow_agentrft.serving.procedure import DeploymentRecord, Procedure

if TYPE_CHECKING:
    from airflow.sdk import Context

MAX_ALARMS = 10


class DeployEndpointOperator(DeployOperator):
    """Make a SageMaker endpoint serve a package: create it, update it in place, or find that it does already.

    Returns `model_package_arn`, `endpoint_name` and `inference_component_name`, which is None for Nova. If AWS rolls
    back or the smoke test fails, the task puts the earlier package back and then fails.

    :param endpoint_name: The name that callers use.
    :param instance_type: One of those in the hub's hosting configs, or a list for AWS to try in order. By default the
        endpoint keeps its own, and a new one gets the hub's default.
    :param alarms: CloudWatch alarms on which AWS rolls an update back.
    :param allow_downtime: Replace the inference component when AWS cannot update it in place.
    """

    template_fields: Sequence[str] = (
        *DeployOperator.template_fields,
        "endpoint_name",
        "instance_type",
        "alarms",
        "allow_downtime",
    )

    def __init__(
        self,
        *,
        endpoint_name: Any,
        instance_type: Any = None,
        alarms: Any = None,
        allow_downtime: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.endpoint_name = endpoint_name
        self.instance_type = instance_type
        self.alarms = alarms
        self.allow_downtime = allow_downtime

    def _arguments(self) -> Json:
        return self._checked(
            name=lambda: names.endpoint_name(self.endpoint_name),
            instance_types=lambda: _at_most(MAX_INSTANCE_TYPES, "instance_type", rendered.names(self.instance_type)),
            has_alarms=lambda: bool(self._alarm_names()),
            allow_downtime=lambda: rendered.flag("allow_downtime", self.allow_downtime),
        )

    def _plan(self, arguments: Json) -> DeploymentRecord:
        aws, name = self.hook.aws, arguments["name"]
        resolved: Json = arguments | {"model": TrainedModel.read(aws, arguments["model"])}
        release, requests = EndpointPlan(**resolved).build(look_at_endpoint(SageMakerCalls(aws), name))
        return DeploymentRecord(
            "endpoint", name, release, requests, usd_per_hour=self._log_prices(release.instance_types)
        )

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        return EndpointRollout(self.hook.aws, record, save, self._smoke_test(), self._alarm_names())

    def _alarm_names(self) -> list[str]:
        # An alarm's name may hold commas, so text is one name unless it spells a list.
        alarms = rendered.literal(self.alarms)
        return _at_most(MAX_ALARMS, "alarms", rendered.names(alarms if isinstance(alarms, list | tuple) else [alarms]))

    def _log_prices(self, instance_types: list[str]) -> float | None:
        """Returns the dearest, since AWS chooses among the types. None if one has no price."""
        hourly = []
        for instance in instance_types:
            try:
                price = self.hook.price_list.of_hosting(instance)
            except NoPriceError as error:
                self.log.info("The price of an hour of %s is unknown. %s", instance, error)
            else:
                self.log.info("%s costs an estimated %s until the endpoint is deleted.", instance, price)
                hourly.append(price.usd_per[HOUR])
        return max(hourly, default=None) if len(hourly) == len(instance_types) else None


class DeleteEndpointOperator(DeploymentOperator):
    """Delete an endpoint that `DeployEndpointOperator` made, with its components, configs and models.

    It waits until the endpoint is gone, and succeeds if it is gone already.

    :param endpoint_name: The endpoint's name.
    """

    template_fields: Sequence[str] = (*DeploymentOperator.template_fields, "endpoint_name")

    def __init__(self, *, endpoint_name: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.endpoint_name = endpoint_name

    def _arguments(self) -> Json:
        return {"name": names.endpoint_name(self.endpoint_name)}

    def _plan(self, arguments: Json) -> DeploymentRecord:
        look_at_endpoint(SageMakerCalls(self.hook.aws), arguments["name"])  # Refuses one that is not ours.
        return DeploymentRecord("endpoint", arguments["name"], release=None)

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        return EndpointRollout(self.hook.aws, record, save)

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> None:
        note = f"The endpoint {procedure.record.name} is gone."
        self.log.info("%s", note)
        self._show(context, procedure, "deleted", note)


def _at_most(limit: int, argument: str, values: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > limit:
        raise InvalidInputError(f"{argument} has {len(distinct)} entries, and AWS takes at most {limit}. Remove some.")
    return distinct
