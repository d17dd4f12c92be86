"""Deletes all that Bedrock holds under one name: imported models, a Nova deployment, its trial and its models."""

from __future__ import annotations

from collections.abc import Callable

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import CUSTOM_MODELS
from airflow_agentrft.serving.bedrock_import import delete_imported, imported_models, running_imports, wait_to_delete
from airflow_agentrft.serving.bedrock_nova import LiveDeployment, NovaRollout, custom_models
from airflow_agentrft.serving.bedrock_plan import NOVA_REGION
from airflow_agentrft.serving.procedure import Busy, DeploymentRecord


class BedrockDeletion(NovaRollout):
    """A rollout with no release deletes the Nova part. This adds the imports, and waits for what is being created."""

    def __init__(self, aws: AwsClients, record: DeploymentRecord, save: Callable[[DeploymentRecord], None]) -> None:
        super().__init__(aws, record, save)
        self._has_nova = aws.region == NOVA_REGION

    @property
    def unfinished(self) -> str:
        return f"Bedrock may still hold models under the name {self.name}, and bill for them. Clear this task to go on."

    def look(self) -> LiveDeployment:
        return super().look() if self._has_nova else LiveDeployment()

    def go_forward(self, seen: LiveDeployment) -> Busy | Json:
        if self._has_nova:
            for summary in custom_models(self._calls, self.name):
                if summary.get("modelStatus") == "Creating":
                    return Busy(CUSTOM_MODELS.kind, summary["modelName"], f"Waiting to delete {summary['modelName']}.")
            if isinstance(step := super().go_forward(seen), Busy):
                return step
        if jobs := running_imports(self._calls, self.name):
            return wait_to_delete(jobs[0])
        for model in imported_models(self._calls, self.name):
            delete_imported(self._calls, model)
        return {}
