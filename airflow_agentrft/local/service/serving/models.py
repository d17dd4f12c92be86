"""SageMaker's models and endpoint configs, which only describe what an endpoint is to run."""

from dataclasses import dataclass

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.apis.admission import check_role
from airflow_agentrft.local.service.apis.packages import Package, Registry
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.serving.weights import has_file, package_at


@dataclass(frozen=True)
class HostedModel:
    description: Json
    #: None for a base model.
    package: Package | None
    #: Why its container would not start.
    defect: str | None

    @property
    def environment(self) -> dict[str, str]:
        return dict(self.description["Containers"][0].get("Environment", {}))


def instance_types(variant: Json) -> list[str]:
    pools = sorted(variant.get("InstancePools", ()), key=lambda pool: pool["Priority"])
    return [pool["InstanceType"] for pool in pools] or [variant["InstanceType"]]


class Models(Api):
    """Guess: the messages, which follow those recorded for endpoints."""

    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.models: dict[str, HostedModel] = {}
        self.configs: dict[str, Json] = {}
        #: How many of the next CreateEndpoint calls do not see their config yet, as AWS warns that they may not.
        self.stale_reads = 0

    def model(self, name: str) -> HostedModel:
        if name not in self.models:
            raise invalid(f'Could not find model "{name}".')
        return self.models[name]

    def config(self, name: str) -> Json:
        if name not in self.configs:
            raise invalid(f'Could not find endpoint configuration "{name}".')
        return self.configs[name]

    def visible_config(self, name: str) -> Json:
        if self.stale_reads > 0:
            self.stale_reads -= 1
            raise invalid(f'Could not find endpoint configuration "{name}".')
        return self.config(name)

    @operation("sagemaker")
    def create_model(self, params: Json) -> Json:
        name = params["ModelName"]
        arn = self.account.arn(f"model/{name.lower()}")
        if name in self.models:
            raise invalid(f'Cannot create already existing model "{arn}".')
        check_role(self.account, params.get("ExecutionRoleArn", ""), "sagemaker.amazonaws.com")
        if "PrimaryContainer" in params and "Containers" not in params:
            params["Containers"] = [params.pop("PrimaryContainer")]
        if len(params.get("Containers", ())) != 1:
            raise invalid("The local service hosts models with one entry in Containers.")
        package, defect = self._weights(params["Containers"][0])
        self.account.tag(arn, params.pop("Tags", []))
        self.models[name] = HostedModel(params | {"ModelArn": arn, "CreationTime": self.account.now()}, package, defect)
        return {"ModelArn": arn}

    @operation("sagemaker")
    def describe_model(self, params: Json) -> Json:
        return self.model(params["ModelName"]).description

    @operation("sagemaker")
    def list_models(self, params: Json) -> Json:
        summaries = [_summary(model.description, "Model") for model in self.models.values()]
        return page_of_summaries(summaries, params, "Models", "ModelName")

    @operation("sagemaker")
    def delete_model(self, params: Json) -> Json:
        del self.account.tags[self.describe_model(params)["ModelArn"]], self.models[params["ModelName"]]
        return {}

    @operation("sagemaker")
    def create_endpoint_config(self, params: Json) -> Json:
        name = params["EndpointConfigName"]
        arn = self.account.arn(f"endpoint-config/{name.lower()}")
        if name in self.configs:
            raise invalid(f'Cannot create already existing endpoint configuration "{arn}".')
        variant, *others = params["ProductionVariants"]
        if others or ("InstanceType" in variant) == ("InstancePools" in variant):
            raise invalid("The local service takes one variant, with either InstanceType or InstancePools.")
        if ("ModelName" in variant) == ("ExecutionRoleArn" in params):
            raise invalid("Give either a ModelName in the variant, or an ExecutionRoleArn for inference components.")
        if "ModelName" in variant:
            self.model(variant["ModelName"])
        else:
            check_role(self.account, params["ExecutionRoleArn"], "sagemaker.amazonaws.com")
        self.account.tag(arn, params.pop("Tags", []))
        self.configs[name] = params | {"EndpointConfigArn": arn, "CreationTime": self.account.now()}
        return {"EndpointConfigArn": arn}

    @operation("sagemaker")
    def describe_endpoint_config(self, params: Json) -> Json:
        return self.config(params["EndpointConfigName"])

    @operation("sagemaker")
    def list_endpoint_configs(self, params: Json) -> Json:
        summaries = [_summary(config, "EndpointConfig") for config in self.configs.values()]
        return page_of_summaries(summaries, params, "EndpointConfigs", "EndpointConfigName")

    @operation("sagemaker")
    def delete_endpoint_config(self, params: Json) -> Json:
        arn = self.describe_endpoint_config(params)["EndpointConfigArn"]
        del self.account.tags[arn], self.configs[params["EndpointConfigName"]]
        return {}

    def _weights(self, container: Json) -> tuple[Package | None, str | None]:
        if "ModelPackageName" in container:
            return self.account.api(Registry).package(container["ModelPackageName"]), None
        source = container.get("ModelDataSource", {}).get("S3DataSource", {})
        uri = source.get("S3Uri", "")
        if not uri.endswith("/"):
            raise invalid("An uncompressed S3Prefix must end in a slash.")
        if uri.startswith("s3://jumpstart-private-") and not source.get("ModelAccessConfig", {}).get("AcceptEula"):
            raise invalid("This model is gated. Set ModelAccessConfig.AcceptEula to true.")
        if uri.startswith(("s3://jumpstart-", "s3://customer-escrow-")):
            return package_at(self.account, uri), None
        if not self.account.cloud.storage.under(uri):
            raise invalid(f"Could not find model data at {uri}.")
        defect = None if has_file(self.account, uri, "config.json") else f"OSError: {uri} has no config.json."
        return package_at(self.account, uri), defect


def _summary(description: Json, noun: str) -> Json:
    return {key: description[key] for key in (f"{noun}Name", f"{noun}Arn", "CreationTime")}
