"""Serves a model package on a SageMaker endpoint."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_agentrft import rendered
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.cost.prices import NoPriceError, dollars
from airflow_agentrft.operators.aws import SkipsInPlan
from airflow_agentrft.operators.deploy import DeployOperator, own_tags, vpc_config
from airflow_agentrft.operators.deployment import DeploymentOperator
from airflow_agentrft.runtime.compat.task_sdk import redact
from airflow_agentrft.serving import names
from airflow_agentrft.serving.endpoint_deployment import plan_deletion, plan_deployment, rollout_of
from airflow_agentrft.serving.endpoint_settings import EndpointSettings
from airflow_agentrft.serving.procedure import DeploymentRecord, Procedure

if TYPE_CHECKING:
    from airflow.sdk import Context

MAX_ALARMS = 10
MAX_INSTANCE_TYPES = 5
_HOURS_A_MONTH = 730


class DeployEndpointOperator(DeployOperator):
    """Serve a package on a SageMaker endpoint, which the task creates or updates in place.

    The smoke test runs on a trial endpoint, so callers get the package only after it has passed. Each argument that is
    None keeps the endpoint's current setting.

    Returns `model_package_arn`, `endpoint_name` and `inference_component_name`, which is None for Nova. Each key is
    also an XCom, and goes into the outlets' events.

    The XCom `agentrft_deployment` is pushed after a failure too. It has `model_package_arn`, `serving_package_arn`, a
    `note` and a `state`: `planned`, `deploying`, `serving`, `going_back`, `failed`, `smoke_test_failed`, `deleting`,
    `deleted`, or `unfinished` if the task ended before it had restored the earlier model.

    :param model: A package's ARN, or a base model's id.
    :param endpoint_name: The name that callers use.
    :param adapter_name: Serve the package as one of many LoRA adapters on the endpoint's base model.
    :param instance_type: A type for which SageMaker's hub has a hosting config of this model, or a list of up to five
        for AWS to try in order. A new endpoint gets the hub's default, which is often large.
    :param copies: How many copies of the model run, each on its own instance. A new endpoint has one. If
        ``MaxInstanceCount`` would leave no room for an update, it is raised to twice this number.
    :param networking: ``{"security_group_ids": [...], "subnets": [...]}``.
    :param kms_key_id: The key that encrypts the instances' volumes.
    :param tags: Up to 20 tags to add to the endpoint, or to the adapter. No tag is ever removed.
    :param environment: Variables for the model's container. A value of None removes the variable.
    :param request_overrides: Merged into the CreateEndpointConfig request, as in ``{"DataCaptureConfig": {...}}`` or
        ``{"ProductionVariants": [{...}]}``. The key ``Specification`` goes to the inference component instead. A value
        of None removes the setting.
    :param alarms: The names of up to ten CloudWatch alarms. AWS rolls an update back if one goes off during it, or
        within five minutes after a batch of copies is replaced.
    :param allow_downtime: Delete and recreate the inference component if AWS cannot update it in place. This also
        allows an update when the earlier model's weights are gone.
    """

    template_fields: Sequence[str] = (
        *DeployOperator.template_fields,
        "endpoint_name",
        "adapter_name",
        "instance_type",
        "copies",
        "networking",
        "kms_key_id",
        "tags",
        "environment",
        "request_overrides",
        "alarms",
        "allow_downtime",
    )

    def __init__(
        self,
        *,
        endpoint_name: Any,
        adapter_name: Any = None,
        instance_type: Any = None,
        copies: Any = None,
        networking: Any = None,
        kms_key_id: Any = None,
        tags: Any = None,
        environment: Any = None,
        request_overrides: Any = None,
        alarms: Any = None,
        allow_downtime: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.endpoint_name = endpoint_name
        self.adapter_name = adapter_name
        # A template that renders to None must not come to mean the whole endpoint.
        self._names_an_adapter = adapter_name is not None
        self.instance_type = instance_type
        self.copies = copies
        self.networking = networking
        self.kms_key_id = kms_key_id
        self.tags = tags
        self.environment = environment
        self.request_overrides = request_overrides
        self.alarms = alarms
        self.allow_downtime = allow_downtime

    def _arguments(self) -> Json:
        optional: dict[str, Callable[[], Any]] = {
            "adapter_name": lambda: self._names_an_adapter and names.adapter_name(self.adapter_name),
            "copies": lambda: None if rendered.is_empty(self.copies) else rendered.whole_number("copies", self.copies),
            "networking": lambda: vpc_config(self.networking, self.hook.aws.region),
            "kms_key_id": lambda: rendered.text("kms_key_id", self.kms_key_id),
            "tags": lambda: own_tags(self.tags),
            "environment": lambda: _environment(self.environment),
            "request_overrides": lambda: _overrides(self.request_overrides),
        }
        return self._checked_arguments(
            optional,
            name=lambda: names.endpoint_name(self.endpoint_name),
            instance_types=lambda: _at_most(MAX_INSTANCE_TYPES, "instance_type", rendered.names(self.instance_type)),
            has_alarms=lambda: bool(self._alarm_names()),
            allow_downtime=lambda: rendered.flag("allow_downtime", self.allow_downtime),
        )

    def _plan(self, arguments: Json) -> DeploymentRecord:
        record = plan_deployment(self.hook.aws, EndpointSettings(**arguments))
        record.usd_per_hour, notes = self._costs(record)
        for note in notes.values():
            self.log.info("%s", note)
        return record

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        settings = EndpointSettings(**self._arguments())
        return rollout_of(
            self.hook.aws, record, save, self._smoke_test(), settings=settings, alarms=self._alarm_names()
        )

    def _shown_plan(self, record: DeploymentRecord) -> Json:
        assert record.release
        base = record.hosting and record.hosting.base
        components = (base.components if base else {}) | record.release.components
        return redact(record.requests | ({"components": components} if components else {}) | self._costs(record)[1])

    def _alarm_names(self) -> list[str]:
        # An alarm's name may hold commas, so text is one name unless it spells a list.
        alarms = rendered.literal(self.alarms)
        return _at_most(MAX_ALARMS, "alarms", rendered.names(alarms if isinstance(alarms, list | tuple) else [alarms]))

    def _costs(self, record: DeploymentRecord) -> tuple[float | None, dict[str, str]]:
        """The endpoint's price an hour, and a sentence each on the endpoint's cost and on the trial's."""
        hosting = record.hosting
        hosted = hosting and (hosting.base or record.release)
        assert hosting
        assert hosted
        instances, types = hosting.first_copies, " or ".join(hosted.instance_types)
        try:
            # The most expensive, since AWS chooses among the types.
            hourly = max(self.hook.price_list.of_hosting(each).hourly or 0 for each in hosted.instance_types)
        except NoPriceError as error:
            total, each_hour = None, "an unknown price"
            cost = f"The endpoint's price is unknown ({error}). It is billed"
        else:
            total, each_hour = hourly * instances, f"about {dollars(hourly)} an hour"
            cost = f"The endpoint costs about {dollars(total)} an hour ({dollars(total * _HOURS_A_MONTH)} a month)"
        trial = f"A new model is tested on a private endpoint of one {types}, at {each_hour} until its test ends."
        if self._smoke_test() is None:
            trial = "There is no smoke_test, so there is no trial."
        if record.adapter or (
            len(hosted.components) > 1 and hosted.components.keys() <= hosting.found_components.keys()
        ):
            trial = (
                "The trial is one more adapter on the base, which needs no instance." if self._smoke_test() else trial
            )
        else:
            spare = hosting.found_config is not None
            trial += f" The quota for {types} endpoints must have room for {instances + spare}."
        return total, {
            "cost": f"{cost} until it is deleted. max_cost and max_run_cost do not cover endpoints.",
            "trial": trial,
        }


class DeleteEndpointOperator(DeploymentOperator, SkipsInPlan):
    """Delete an endpoint that `DeployEndpointOperator` created, and wait until it is gone. Returns nothing.

    This also deletes its components, trial endpoint, configs, models and autoscaling targets. The task succeeds if the
    endpoint is gone already, and fails if the endpoint has a component that something else created.

    :param endpoint_name: The endpoint's name.
    :param adapter_name: Delete only this adapter. The endpoint stays, and keeps billing.
    """

    template_fields: Sequence[str] = (*DeploymentOperator.template_fields, "endpoint_name", "adapter_name")

    def __init__(self, *, endpoint_name: Any, adapter_name: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.endpoint_name = endpoint_name
        self.adapter_name = adapter_name
        # A template that renders to None must not come to mean the whole endpoint.
        self._names_an_adapter = adapter_name is not None

    def _arguments(self) -> Json:
        adapter = {"adapter_name": names.adapter_name(self.adapter_name)} if self._names_an_adapter else {}
        return {"name": names.endpoint_name(self.endpoint_name), **adapter}

    def _plan(self, arguments: Json) -> DeploymentRecord:
        return plan_deletion(self.hook.aws, **arguments)

    def _procedure(self, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> Procedure[Any]:
        return rollout_of(self.hook.aws, record, save)

    def _deliver(self, context: Context, procedure: Procedure[Any], result: Json) -> None:
        record = procedure.record
        note = f"{record.address} is gone." if record.adapter else f"The endpoint {record.name} is gone."
        self.log.info("%s", note)
        self._show(context, procedure, "deleted", note)


def _with_removals(argument: str, value: Any) -> Json:
    """A mapping in which None, as opposed to a template that rendered empty, asks to remove a setting."""
    given = rendered.mapping(argument, value)
    return given | {key: None for key, entry in dict(rendered.literal(value) or {}).items() if entry is None}


def _environment(value: Any) -> dict[str, str | None]:
    # Containers read "true", and Python would write "True".
    return {
        key: entry if entry is None or isinstance(entry, str) else json.dumps(entry)
        for key, entry in _with_removals("environment", value).items()
    }


def _overrides(value: Any) -> Json:
    overrides = _with_removals("request_overrides", value)
    variants = overrides.get("ProductionVariants", [{}])
    if not (isinstance(variants, list) and len(variants) == 1 and isinstance(variants[0], dict)):
        raise InvalidInputError(
            "request_overrides: ProductionVariants must be a list of one dict, for the one variant."
        )
    if not isinstance(specification := overrides.get("Specification", {}), dict):
        raise InvalidInputError("request_overrides: Specification must be a dict.")
    reserved = {"EndpointConfigName", "Tags", "VariantName", "ModelName", "InstanceType", "InstancePools"}
    if named := sorted(reserved & {*overrides, *variants[0], *specification}):
        raise InvalidInputError(
            f"request_overrides cannot set {named[0]}, which comes from the task's other arguments."
        )
    return overrides


def _at_most(limit: int, argument: str, values: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > limit:
        raise InvalidInputError(f"{argument} has {len(distinct)} entries, and AWS takes at most {limit}. Remove some.")
    return distinct
