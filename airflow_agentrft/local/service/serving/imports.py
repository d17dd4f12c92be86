"""Bedrock's import of open weights. A job can be neither stopped nor deleted."""

import json
from collections.abc import Mapping
from typing import ClassVar

from airflow_agentrft.local.service.account import Account, operation
from airflow_agentrft.local.service.apis.admission import check_role
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.serving.bedrock import BedrockApi, BedrockResource, conflict, find, listing
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome
from airflow_agentrft.local.service.serving.weights import has_file, package_at

_REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-central-1")
_FAMILIES = ("Llama", "Mllama", "Mistral", "Mixtral", "T5", "GPTBigCode", "Qwen2", "Qwen3For", "Qwen3Moe")
#: AWS's defaults.
DEFAULT_QUOTAS = {"imported models": 3, "import jobs": 1}


class Imports(BedrockApi):
    quota_codes: ClassVar[Mapping[str, str | None]] = dict.fromkeys(DEFAULT_QUOTAS)

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.jobs: list[BedrockResource] = []
        self.models: list[BedrockResource] = []

    @operation("bedrock")
    def create_model_import_job(self, params: Json) -> Json:
        if self.account.region not in _REGIONS:
            raise ApiError("AccessDeniedException", "Your account is not authorized to invoke this operation.", 403)
        if (token := params.get("clientRequestToken")) in self.by_token:
            return {"jobArn": self.by_token[token]}
        check_role(self.account, params["roleArn"], "bedrock.amazonaws.com")
        name, running = params["jobName"], [job for job in self.jobs if job.description["status"] == "InProgress"]
        taken = [model.name for model in self.models] + [job.description["importedModelName"] for job in running]
        if any(job.name == name for job in self.jobs) or params["importedModelName"] in taken:
            raise conflict("The name of the job or of the model is in use.")
        for quota, used in {"import jobs": len(running), "imported models": len(taken)}.items():
            if used >= self.account.cloud.quotas.get(quota, DEFAULT_QUOTAS[quota]):
                raise ApiError("ServiceQuotaExceededException", f"Your account has reached its quota of {quota}.")
        arn = self.new_arn("model-import-job", params.get("jobTags", []), token)
        echoed = {key: params[key] for key in ("jobName", "importedModelName", "roleArn", "modelDataSource")}
        echoed |= present(
            {"vpcConfig": params.get("vpcConfig"), "importedModelKmsKeyArn": params.get("importedModelKmsKeyId")}
        )
        state = {"jobArn": arn, "status": "InProgress", "creationTime": self.account.now()}
        self.jobs.append(job := BedrockResource(name, arn, echoed | state))
        self.begin("import", name, "Creating", lambda outcome: self._end(job, params, outcome))
        return {"jobArn": arn}

    @operation("bedrock")
    def get_model_import_job(self, params: Json) -> Json:
        return find(self.jobs, params["jobIdentifier"]).description

    @operation("bedrock")
    def list_model_import_jobs(self, params: Json) -> Json:
        return listing(self.jobs, params, "modelImportJobSummaries")

    @operation("bedrock")
    def get_imported_model(self, params: Json) -> Json:
        return find(self.models, params["modelIdentifier"]).description

    @operation("bedrock")
    def list_imported_models(self, params: Json) -> Json:
        return listing(self.models, params, "modelSummaries")

    @operation("bedrock")
    def delete_imported_model(self, params: Json) -> Json:
        self.models.remove(model := find(self.models, params["modelIdentifier"]))
        del self.account.tags[model.arn]
        return {}

    def _end(self, job: BedrockResource, request: Json, outcome: DeploymentOutcome) -> None:
        uri, name = request["modelDataSource"]["s3DataSource"]["s3Uri"], request["importedModelName"]
        if reason := outcome.failure or self._defect(uri):
            job.description |= {"status": "Failed", "failureMessage": reason}
            return
        arn = self.new_arn("imported-model", request.get("importedModelTags", []))
        description = {"modelArn": arn, "modelName": name, "jobArn": job.arn, "creationTime": self.account.now()}
        description |= present({"modelKmsKeyArn": request.get("importedModelKmsKeyId")})
        self.models.append(BedrockResource(name, arn, description, package_at(self.account, uri), outcome.cold_start))
        job.description |= {"status": "Completed", "importedModelArn": arn}

    def _defect(self, uri: str) -> str | None:
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            if not has_file(self.account, uri, name):
                return f"Amazon Bedrock could not find the expected file {name}."
        config = json.loads(self.account.cloud.storage.get(f"{uri.rstrip('/')}/config.json") or b"{}")
        architecture = "".join(config.get("architectures", ()))
        families = (*_FAMILIES, "GptOss") if self.account.region == "us-east-1" else _FAMILIES
        return None if architecture.startswith(families) else f"The architecture {architecture} is not supported."
