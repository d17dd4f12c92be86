"""Plans a deployment to an endpoint, and picks the procedure that carries it out. Operators and commands start here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.serving import names
from airflow_agentrft.serving.adapters import AdapterRollout
from airflow_agentrft.serving.calls import SageMakerCalls
from airflow_agentrft.serving.endpoint import EndpointRollout
from airflow_agentrft.serving.endpoint_changes import COPIES_TAG, check_nothing_foreign
from airflow_agentrft.serving.endpoint_checks import EndpointChecks
from airflow_agentrft.serving.endpoint_plan import EndpointPlan
from airflow_agentrft.serving.endpoint_settings import Current, EndpointSettings
from airflow_agentrft.serving.endpoint_state import LiveEndpoint, look_at_adapter, look_at_endpoint, users_tags
from airflow_agentrft.serving.ledger import Release
from airflow_agentrft.serving.packages import TrainedModel
from airflow_agentrft.serving.procedure import DeploymentRecord, Hosting


def plan_deployment(aws: AwsClients, settings: EndpointSettings, model: TrainedModel | None = None) -> DeploymentRecord:
    """Looks everything up and checks it. Changes nothing."""
    name, adapter = settings.name, settings.adapter_name
    model = model or TrainedModel.read(aws, settings.model)
    live, own = _look(aws, name, adapter), names.adapter(name, adapter) if adapter else names.component(name)
    current = Current.read(aws, live, own)
    checks = EndpointChecks(aws, settings, model, live, current)
    checks.before_plan()
    plan = EndpointPlan(name, model, settings.role or _live_role(name, current), settings, current)
    release, requests = plan.build(live)
    (config,) = requests["create_endpoint_config"]
    checks.after_plan(release, config)
    host = live.host
    hosting = Hosting(
        live.config,
        {name: each.specifications for name, each in live.components.items()},
        copies=settings.copies,
        first_copies=settings.copies or (int(host.tags.get(COPIES_TAG, host.copies or 1)) if host else 1),
        tags=settings.tags,
        kept_tags=users_tags(live.components[own].tags) if own in live.components else {},
    )
    if adapter:
        components = dict(release.components)
        adapters = {own: components.pop(own)} if own in components else {}
        hosting.base = replace(release, package=model.base, components=components)
        release = Release(release.package, [], components=adapters)
    else:
        hosting.trial, trial_config = plan.trial(release, config)
        requests["create_endpoint_config"].append(trial_config)
    return DeploymentRecord(
        "endpoint",
        name,
        release,
        requests,
        adapter=adapter,
        take_over=checks.takes_over,
        made=False,
        hosting=hosting,
        served_before=current.served.package if current.served else None,
    )


def plan_deletion(aws: AwsClients, name: str, adapter_name: str | None = None) -> DeploymentRecord:
    live = _look(aws, name, adapter_name)
    if adapter_name and live.tags and not live.shared:
        raise InvalidInputError(
            f"{name} serves one model, and has no named adapters. Remove adapter_name to delete it."
        )
    check_nothing_foreign(names.adapter(name, adapter_name) if adapter_name else name, live)
    return DeploymentRecord("endpoint", name, release=None, adapter=adapter_name)


def rollout_of(
    aws: AwsClients,
    record: DeploymentRecord,
    save: Callable[[DeploymentRecord], None],
    smoke_test: Callable[[Json], None] | None = None,
    *,
    settings: EndpointSettings | None = None,
    alarms: Sequence[str] = (),
) -> EndpointRollout:
    """:param settings: Those of the record's plan. A deletion and the way back need none."""
    plan = partial(plan_deployment, aws, settings) if settings else None
    return (AdapterRollout if record.adapter else EndpointRollout)(aws, record, save, smoke_test, alarms, plan)


def _look(aws: AwsClients, name: str, adapter_name: str | None) -> LiveEndpoint:
    calls = SageMakerCalls(aws)
    return look_at_adapter(calls, name, adapter_name) if adapter_name else look_at_endpoint(calls, name)


def _live_role(name: str, current: Current) -> str:
    for definition in (*(request for _, request in current.models.values()), current.config):
        if role := definition.get("ExecutionRoleArn"):
            return str(role)
    raise InvalidInputError(f"There is no endpoint {name} to take the role from. Deploy to it from a DAG first.")
