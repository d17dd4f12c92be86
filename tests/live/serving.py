"""Deploys in an account with the provider's own procedures, waiting here in place of a triggerer."""

import time
from dataclasses import replace
from functools import partial

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList
from airflow_agentrft.serving.bedrock_deletion import BedrockDeletion
from airflow_agentrft.serving.bedrock_import import Import
from airflow_agentrft.serving.bedrock_nova import NovaRollout
from airflow_agentrft.serving.bedrock_plan import BedrockSettings, plan_bedrock
from airflow_agentrft.serving.calls import Calls, SageMakerCalls
from airflow_agentrft.serving.endpoint_deployment import plan_deletion, plan_deployment, rollout_of
from airflow_agentrft.serving.endpoint_settings import EndpointSettings
from airflow_agentrft.serving.endpoint_state import look_at_endpoint
from airflow_agentrft.serving.packages import TrainedModel
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord
from airflow_agentrft.serving.smoke_test import prompts_check, run_smoke_test
from tests.live.account import HOUR, eventually


class Deployments:
    def __init__(self, account, package):
        self.aws, self.name, self.settings, self.package = account.aws, account.name, account.settings, package
        self.folder = account.folder

    def smoke_test(self, deployment):
        run_smoke_test(self.aws, prompts_check(["What is 2 + 5?"]), deployment)

    def offer(self):
        """The instance type, and what the endpoint will cost, in words."""
        (instance,) = plan_deployment(self.aws, self._settings()).release.instance_types
        try:
            price = f"an estimated {PriceList(self.aws).of_hosting(instance)}"
        except NoPriceError:
            price = "an unknown price"
        return (
            instance,
            f"the endpoint {self.name} on {instance}, at {price}. Its trials and updates need a second instance",
        )

    def model(self):
        return TrainedModel.read(self.aws, self.package)

    def to_endpoint(self, model=None, *, trial=True, **settings):
        settings = self._settings(**settings)
        record = replace(plan_deployment(self.aws, settings, model), started_at=time.time())
        smoke_test = self.smoke_test if trial else None
        return self._finish(rollout_of(self.aws, record, lambda _: None, smoke_test, settings=settings))

    def look(self):
        return look_at_endpoint(SageMakerCalls(self.aws), self.name)

    def delete_endpoint(self):
        record = replace(plan_deletion(self.aws, self.name), started_at=time.time())
        self._finish(rollout_of(self.aws, record, lambda _: None))

    def to_bedrock(self, model_name=None):
        """With `model_name`, a Nova package becomes a second custom model, as a new package would."""
        record = plan_bedrock(self.aws, BedrockSettings(self.name, self.package, self.settings["bedrock_role"]))
        if model_name:
            record.requests["create_custom_model"][0]["modelName"] = record.release.models[0] = model_name
        record.started_at = time.time()
        kind = NovaRollout if record.kind == "nova" else Import
        return self._finish(kind(self.aws, record, lambda _: None, self.smoke_test, keep=1))

    def delete_from_bedrock(self):
        record = DeploymentRecord("nova", self.name, None, started_at=time.time())
        self._finish(BedrockDeletion(self.aws, record, lambda _: None))

    def _settings(self, **settings):
        instances = [self.settings["instance_type"]] if "instance_type" in self.settings else []
        return EndpointSettings(
            self.name, self.package, self.settings["role_arn"], instance_types=instances, **settings
        )

    def _finish(self, procedure):
        while isinstance(step := retry_transient(procedure.advance, 300), Busy):
            print(f"\n{step.note}")
            eventually(partial(self._is_at_rest, step), 2 * HOUR)
        return step

    def _is_at_rest(self, wait):
        api = api_of(wait.kind)
        return retry_transient(partial(api.describe, Calls(self.aws, api.service), wait.name), 300).finished
