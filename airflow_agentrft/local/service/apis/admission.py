"""What both create calls check before they accept a job.

AWS is known to check the role, the model, the recipe and the data. Guess: every message here.
"""

import json

from airflow_agentrft.local.service.account import Account
from airflow_agentrft.local.service.apis.hub import Hubs
from airflow_agentrft.local.service.apis.mlflow_apps import MlflowApps
from airflow_agentrft.local.service.apis.packages import Package, Registry
from airflow_agentrft.local.service.catalog.recipes import MODELS, Recipe
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.wire import Json


def check_role(account: Account, arn: str, principal: str) -> None:
    actions = ["sts:AssumeRole", *(["sts:TagSession"] if principal == "job.sagemaker.amazonaws.com" else [])]
    if not all(account.cloud.storage.role_trusts(arn, principal, action) for action in actions):
        raise invalid(
            f"Could not assume role {arn}. Please ensure that the role exists and trusts '{principal}' with"
            f" {' and '.join(actions)}."
        )


def check_output(account: Account, uri: str) -> str:
    if not account.cloud.storage.has_bucket(uri):
        raise invalid(f"The bucket of the output path {uri} does not exist.")
    return uri.rstrip("/")


def check_mlflow(account: Account, config: Json) -> Json:
    if config and account.api(MlflowApps).workspace(config["MlflowResourceArn"]) is None:
        raise invalid(f"MLflow resource {config['MlflowResourceArn']} does not exist.")
    return config


def resolve_channels(account: Account, inputs: list[Json]) -> dict[str, str]:
    channels = {}
    for channel in inputs:
        name, source = channel["ChannelName"], channel["DataSource"]
        if name in channels:
            raise invalid(f"Channel {name} is given twice.")
        if "DatasetSource" in source:
            dataset = json.loads(
                account.api(Hubs).by_arn(source["DatasetSource"]["DatasetArn"], "DataSet")["HubContentDocument"]
            )
            uri = f"s3://{dataset.get('DatasetS3Bucket')}/{dataset.get('DatasetS3Prefix')}"
        elif "S3DataSource" in source:
            uri = source["S3DataSource"]["S3Uri"]
        else:
            raise invalid(f"Channel {name} needs an S3DataSource or a DatasetSource.")
        if not account.cloud.storage.under(uri):
            raise invalid(f'No S3 objects found under S3 URL "{uri}" given in input data source.')
        channels[name] = uri
    return channels


def resolve_model(account: Account, config: Json, source_arn: str | None) -> tuple[str, Package | None]:
    """The base model's id, and the package that the job starts from. Guess: any pair of techniques may be chained."""
    content = account.api(Hubs).by_arn(config["BaseModelArn"], "Model")
    name = content["HubContentName"]
    if name not in MODELS:
        raise invalid(f"The local service has no recipes for {name}. It knows {', '.join(MODELS)}.")
    if json.loads(content["HubContentDocument"]).get("GatedBucket") and not config.get("AcceptEula"):
        raise invalid(f"Model {name} requires accepting its end-user license agreement. Set AcceptEula to true.")
    source = account.api(Registry).package(source_arn) if source_arn else None
    if source and source.base_model != name:
        raise invalid(f"Model package {source.arn} was trained from {source.base_model}, not from {name}.")
    return name, source


def find_recipe(model: str, technique: str, *, lora: bool = True, sequence_length: str | None = None) -> Recipe:
    for recipe in MODELS[model].recipes:
        if (recipe.technique, recipe.lora) == (technique, lora) and sequence_length in (None, recipe.sequence_length):
            return recipe
    length = f", sequence length {sequence_length}" if sequence_length else ""
    raise invalid(
        f"No recipe found for model {model} with technique {technique}, {'LORA' if lora else 'full'}{length}."
    )


def fill_hyperparameters(recipe: Recipe, given: dict[str, str]) -> dict[str, str]:
    """Guess: the service fills in defaults, refuses a value outside its spec, and ignores a name it does not know."""
    spec = recipe.spec
    given = {name: value for name, value in given.items() if value != ""}
    for name, value in given.items():
        if name in spec and not _fits(spec[name], value):
            rules = {key: rule for key, rule in spec[name].items() if key in ("type", "min", "max", "enum")}
            raise invalid(f"Hyperparameter {name} has the invalid value {value!r}. It must fit {json.dumps(rules)}.")
    return {name: str(rules["default"]) for name, rules in spec.items() if rules["default"] != ""} | given


def _fits(rules: Json, text: str) -> bool:
    if rules["type"] == "string":
        return text in rules.get("enum", [text])
    if rules["type"] == "boolean":
        return text.lower() in ("true", "false")
    try:
        if rules["type"] == "array":
            return isinstance(json.loads(text), list)
        value = int(text) if rules["type"] == "integer" else float(text)
    except ValueError:
        return False
    return bool(rules.get("min", value) <= value <= rules.get("max", value) and value in rules.get("enum", [value]))
