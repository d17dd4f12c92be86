"""What a deployment waits for. To the poller each resource is a job, which ends when AWS has stopped changing it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.base import Call, JobApi
from airflow_agentrft.jobs.apis.replies import read_time
from airflow_agentrft.jobs.job import Job

DELETED = "Deleted"


class ResourceApi(JobApi):
    """AWS's own status becomes the secondary one. `Completed` does not mean success: a rollback ends that way too."""

    method: ClassVar[str]
    name_field: ClassVar[str]
    arn_field: ClassVar[str]
    status_field: ClassVar[str]
    reason_field: ClassVar[str]

    def describe(self, call: Call, name: str) -> Job:
        reply = self.find(call, name)
        return self.read(name, reply) if reply else Job(name, self.kind, "", "Completed", DELETED)

    def find(self, call: Call, name: str) -> Json | None:
        try:
            return call(self.method, **{self.name_field: name})
        except Exception as error:
            if is_absent(error):
                return None
            raise

    def read(self, name: str, reply: Json) -> Job:
        status = self.aws_status(reply)
        return Job(
            name,
            self.kind,
            reply[self.arn_field],
            self.status_of(status),
            status,
            failure_reason=reply.get(self.reason_field) or None,
            modified_at=read_time(reply.get("LastModifiedTime") or reply.get("lastUpdatedAt")),
        )

    def aws_status(self, reply: Json) -> str:
        return str(reply.get(self.status_field, "Unknown"))


class _SageMakerResource(ResourceApi):
    service = "sagemaker"
    reason_field = "FailureReason"
    statuses: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting"), "InProgress"),
        **dict.fromkeys(("OutOfService", "UpdateRollbackFailed"), "Failed"),
        "InService": "Completed",
    }


class Endpoints(_SageMakerResource):
    kind = rate_group = "Endpoint"
    method = "describe_endpoint"
    name_field, arn_field, status_field = "EndpointName", "EndpointArn", "EndpointStatus"


class InferenceComponents(_SageMakerResource):
    kind = rate_group = "InferenceComponent"
    method = "describe_inference_component"
    name_field, arn_field, status_field = "InferenceComponentName", "InferenceComponentArn", "InferenceComponentStatus"


class _BedrockResource(ResourceApi):
    service = rate_group = "bedrock"
    reason_field = "failureMessage"
    statuses: ClassVar[Mapping[str, str]] = {"Creating": "InProgress", "Updating": "InProgress", "Active": "Completed"}


class ModelImports(_BedrockResource):
    kind = "ModelImportJob"
    method = "get_model_import_job"
    name_field, arn_field, status_field = "jobIdentifier", "jobArn", "status"


class _NovaResource(_BedrockResource):
    list_method: ClassVar[str]
    list_field: ClassVar[str]
    listed_name_field: ClassVar[str]

    def find(self, call: Call, name: str) -> Json | None:
        """Bedrock gives the same error for an unknown name as for a bad request, so a listing tells them apart."""
        try:
            return super().find(call, name)
        except Exception as error:
            if error_code(error) != "ValidationException":
                raise
        paging: Json = {}
        while True:
            page = call(self.list_method, nameContains=name, **paging)
            for summary in page.get(self.list_field, ()):
                if summary[self.listed_name_field] == name:
                    return super().find(call, summary[self.arn_field])
            if not page.get("nextToken"):
                return None
            paging = {"nextToken": page["nextToken"]}


class CustomModels(_NovaResource):
    kind = "CustomModel"
    method = "get_custom_model"
    name_field, arn_field, status_field = "modelIdentifier", "modelArn", "modelStatus"
    list_method, list_field, listed_name_field = "list_custom_models", "modelSummaries", "modelName"


class CustomModelDeployments(_NovaResource):
    kind = "CustomModelDeployment"
    method = "get_custom_model_deployment"
    name_field, arn_field, status_field = "customModelDeploymentIdentifier", "customModelDeploymentArn", "status"
    list_method, list_field = "list_custom_model_deployments", "modelDeploymentSummaries"
    listed_name_field = "customModelDeploymentName"

    def aws_status(self, reply: Json) -> str:
        """A deployment stays Active while its model is swapped."""
        updating = reply.get("updateDetails", {}).get("updateStatus") == "Updating"
        return "Updating" if updating else super().aws_status(reply)


ENDPOINTS = Endpoints()
COMPONENTS = InferenceComponents()
IMPORTS = ModelImports()
CUSTOM_MODELS = CustomModels()
CUSTOM_DEPLOYMENTS = CustomModelDeployments()
SERVING_APIS = (ENDPOINTS, COMPONENTS, IMPORTS, CUSTOM_MODELS, CUSTOM_DEPLOYMENTS)
