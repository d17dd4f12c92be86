"""Custom Nova models in Bedrock, and the deployments that serve them on demand."""

from airflow_agentrft.local.service.account import Account, operation
from airflow_agentrft.local.service.apis.admission import check_role
from airflow_agentrft.local.service.apis.packages import Registry
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.serving.bedrock import BedrockApi, BedrockResource, conflict, find, listing
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome
from airflow_agentrft.local.service.serving.weights import package_at


class CustomModels(BedrockApi):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.models: list[BedrockResource] = []
        self.deployments: list[BedrockResource] = []

    @operation("bedrock")
    def create_custom_model(self, params: Json) -> Json:
        if (token := params.get("clientRequestToken")) in self.by_token:
            return {"modelArn": self.by_token[token]}
        name = params["modelName"]
        if any(model.name == name for model in self.models):
            raise conflict(f"A custom model named {name} exists.")
        if source := params.get("customModelDataSource"):
            package = self.account.api(Registry).package(source["modelPackageArnDataSource"]["modelPackageArn"])
        else:
            check_role(self.account, params.get("roleArn", ""), "bedrock.amazonaws.com")
            uri = params["modelSourceConfig"]["s3DataSource"]["s3Uri"]
            found = package_at(self.account, uri) if uri.startswith("s3://customer-escrow-") else None
            if found is None:
                raise invalid(f"{uri} holds no Nova checkpoint.")
            package = found
        arn = self.new_arn("custom-model/imported", params.get("modelTags", []), token)
        description = {
            "modelArn": arn,
            "modelName": name,
            "modelStatus": "Creating",
            "creationTime": self.account.now(),
            **present({"modelKmsKeyArn": params.get("modelKmsKeyArn")}),
        }
        self.models.append(BedrockResource(name, arn, description, package))
        self.begin("custom model", name, "Creating", lambda outcome: _created(description, "modelStatus", outcome))
        return {"modelArn": arn}

    @operation("bedrock")
    def get_custom_model(self, params: Json) -> Json:
        return _named(self.models, params["modelIdentifier"], "model").description

    @operation("bedrock")
    def list_custom_models(self, params: Json) -> Json:
        return listing(self.models, params, "modelSummaries")

    @operation("bedrock")
    def delete_custom_model(self, params: Json) -> Json:
        model = find(self.models, params["modelIdentifier"])
        if model.description["modelStatus"] == "Creating" or any(
            model.arn in _models_of(each) for each in self.deployments
        ):
            raise conflict(f"The model {model.name} is in use.")
        self.models.remove(model)
        del self.account.tags[model.arn]
        return {}

    @operation("bedrock")
    def create_custom_model_deployment(self, params: Json) -> Json:
        if (token := params.get("clientRequestToken")) in self.by_token:
            return {"customModelDeploymentArn": self.by_token[token]}
        name, model = params["modelDeploymentName"], self._active_model(params)
        if self.account.region != "us-east-1" or any(each.name == name for each in self.deployments):
            raise invalid(f"The deployment {name} exists, or this region has no on-demand deployments.")
        arn, now = self.new_arn("custom-model-deployment", params.get("tags", []), token), self.account.now()
        description = {"customModelDeploymentArn": arn, "modelDeploymentName": name, "customModelDeploymentName": name}
        description |= {"modelArn": model.arn, "status": "Creating", "createdAt": now, "lastUpdatedAt": now}
        self.deployments.append(BedrockResource(name, arn, description, model.package))
        self.begin("deployment", name, "Creating", lambda outcome: _created(description, "status", outcome))
        return {"customModelDeploymentArn": arn}

    @operation("bedrock")
    def get_custom_model_deployment(self, params: Json) -> Json:
        identifier = params["customModelDeploymentIdentifier"]
        return present(_named(self.deployments, identifier, "custom model deployment").description)

    @operation("bedrock")
    def list_custom_model_deployments(self, params: Json) -> Json:
        return listing(self.deployments, params, "modelDeploymentSummaries")

    @operation("bedrock")
    def update_custom_model_deployment(self, params: Json) -> Json:
        deployment, model = self._at_rest(params), self._active_model(params)
        description = deployment.description
        if description["status"] != "Active":
            raise invalid(f"The deployment {deployment.name} is not Active.")

        def end(outcome: DeploymentOutcome) -> None:
            description["updateDetails"]["updateStatus"] = "UpdateFailed" if outcome.failure else "UpdateCompleted"
            description.update(failureMessage=outcome.failure, lastUpdatedAt=self.account.now())
            if not outcome.failure:
                description["modelArn"], deployment.package = model.arn, model.package

        description["updateDetails"] = {"modelArn": model.arn, "updateStatus": "Updating"}
        self.begin("deployment", deployment.name, "Updating", end)
        return {"customModelDeploymentArn": deployment.arn}

    @operation("bedrock")
    def delete_custom_model_deployment(self, params: Json) -> Json:
        self.deployments.remove(deployment := self._at_rest(params))
        del self.account.tags[deployment.arn]
        return {}

    def _active_model(self, params: Json) -> BedrockResource:
        model = find(self.models, params["modelArn"])
        if model.description["modelStatus"] != "Active":
            raise invalid(f"The model {model.name} is not Active.")
        return model

    def _at_rest(self, params: Json) -> BedrockResource:
        deployment = find(self.deployments, params["customModelDeploymentIdentifier"])
        if deployment.description["status"] == "Creating" or len(_models_of(deployment)) > 1:
            raise conflict(f"The deployment {deployment.name} is being changed.")
        return deployment


def _named(resources: list[BedrockResource], identifier: str, what: str) -> BedrockResource:
    """As recorded, an unknown name gets a 400. Guess: an unknown ARN gets a 404."""
    if not identifier.startswith("arn:") and all(each.name != identifier for each in resources):
        raise invalid(f"The provided {what} identifier is invalid.")
    return find(resources, identifier)


def _created(description: Json, status_field: str, outcome: DeploymentOutcome) -> None:
    description |= (
        {status_field: "Failed", "failureMessage": outcome.failure} if outcome.failure else {status_field: "Active"}
    )


def _models_of(deployment: BedrockResource) -> list[str]:
    """The model that it serves, and the model that it is changing to."""
    update = deployment.description.get("updateDetails", {})
    return [
        deployment.description["modelArn"],
        *([update["modelArn"]] if update.get("updateStatus") == "Updating" else []),
    ]
