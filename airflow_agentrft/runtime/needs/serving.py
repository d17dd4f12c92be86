"""Checks of what a deployment needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.formats import Json
from airflow_agentrft.runtime.needs.findings import Check, Verdict
from airflow_agentrft.serving import names
from airflow_agentrft.serving.bedrock_import import MODELS_QUOTA
from airflow_agentrft.serving.bedrock_plan import IMPORT_REGIONS, NOVA_REGION
from airflow_agentrft.serving.calls import BedrockCalls, Calls
from airflow_agentrft.serving.inventory import on_endpoint


@dataclass
class ServingCheckup:
    aws: AwsClients
    endpoints: Sequence[str] = ()
    instance_types: Sequence[str] = ()
    bedrock: bool = False

    @property
    def principals(self) -> list[str]:
        """The services that assume the role."""
        hosting = ["sagemaker.amazonaws.com"] if self.endpoints or self.instance_types else []
        return hosting + (["bedrock.amazonaws.com"] if self.bedrock else [])

    def checks(self) -> Iterator[tuple[str, Check]]:
        yield from ((f"endpoint {name}", partial(self.endpoint, name)) for name in self.endpoints)
        yield from ((f"{each} quota", partial(self.instance_quota, each)) for each in self.instance_types)
        if self.bedrock:
            yield "Bedrock", self.imports

    def endpoint(self, name: str) -> Verdict:
        found = list(on_endpoint(self.aws, names.endpoint_name(name)))
        if not found:
            return "ok", "The name is free."
        fix = "It bills. Deploy to it again, or remove it with DeleteEndpointOperator."
        states = {each.state: each for each in reversed(found)}
        if each := states.get("changing"):
            return "warn", f"AWS is changing {each.address}. Run this again when that has ended."
        if each := states.get("failed"):
            return "fail", f"{each.address} is out of service. {fix}"
        if each := states.get("trial"):
            return "warn", f"The trial {each.name} was left behind, unless a task is still using it. {fix}"
        if each := states.get("untested"):
            run = f"the run {each.pending_run}" if each.pending_run else "a run"
            return "warn", f"{each.address} is half-made or untested, unless {run} is still at work. {fix}"
        return "ok", f"It serves {f'{len(found) - 1} named adapters' if 'shared' in states else found[0].package}."

    def instance_quota(self, instance_type: str) -> Verdict:
        name = f"{instance_type} for endpoint usage"
        if (quota := next((each for each in self._sagemaker_quotas if each["QuotaName"] == name), None)) is None:
            return "warn", f"Service Quotas lists no '{name}' in {self.aws.region}. Check the instance type."
        if quota["Value"] >= 2:
            return "ok", f"Up to {quota['Value']:,.0f} instances."
        fix = (
            "aws service-quotas request-service-quota-increase --service-code sagemaker "
            f"--quota-code {quota['QuotaCode']} --desired-value 2"
        )
        message = f"It is {quota['Value']:.0f}. An endpoint needs 1, and 2 during a trial or an update. Run: {fix}"
        return "warn" if quota["Value"] else "fail", message

    def imports(self) -> Verdict:
        if self.aws.region not in IMPORT_REGIONS:
            return "fail", f"Bedrock imports models only in {', '.join(IMPORT_REGIONS)}. Train in one of those."
        used = len(BedrockCalls(self.aws).listing("list_imported_models", "modelSummaries"))
        limit = next((each["Value"] for each in self._quotas("bedrock") if each["QuotaCode"] == MODELS_QUOTA), None)
        if limit is None:
            return "warn", f"Service Quotas has no value for {MODELS_QUOTA}, the number of imported models."
        room = f"{used} of {limit:,.0f} imported models are in use."
        if used >= limit:
            return "warn", f"{room} A task deletes only its own older imports. Delete one, or raise {MODELS_QUOTA}."
        return "ok", room + ("" if self.aws.region == NOVA_REGION else f" Nova and GPT-OSS need {NOVA_REGION}.")

    @cached_property
    def _sagemaker_quotas(self) -> list[Json]:
        """Each instance type has a code of its own, which only the whole list gives."""
        return self._quotas("sagemaker")

    def _quotas(self, service: str) -> list[Json]:
        request = {"ServiceCode": service, "PaginationConfig": {"PageSize": 100}}
        return Calls(self.aws, "service-quotas").listing("list_service_quotas", "Quotas", **request)
