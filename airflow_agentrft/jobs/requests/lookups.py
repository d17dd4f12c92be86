"""Turns the names in a task's arguments into ARNs. Nothing here creates anything."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from airflow_agentrft.aws.arns import Arn, check_arn, parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_absent, is_denied
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.techniques import Technique, technique_of_hub_alias

log = logging.getLogger(__name__)

PUBLIC_HUB = "SageMakerPublicHub"
#: As AWS documents them. The lists grow, so another region is only a warning.
REGIONS = ("us-east-1", "us-west-2", "eu-west-1", "ap-northeast-1")
NOVA_AND_AGENT_REGIONS = ("us-east-1", "us-west-2")
#: When it picks an MLflow app for an agent job, the SDK passes over apps older than this version.
_AGENT_MLFLOW = [3, 10]
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}")
_AGENT_RUNTIME_ID = re.compile(r"[a-zA-Z]\w{0,99}-[a-zA-Z0-9]{10}", re.ASCII)


@dataclass(frozen=True)
class Model:
    hub_id: str
    hub_name: str
    arn: str
    #: The hub's document. None if Airflow's role may not read it.
    document: dict[str, Any] | None
    source_package_arn: str | None = None
    source_technique: Technique | None = None

    @property
    def nova(self) -> bool:
        return "nova" in self.hub_id.lower()

    @property
    def gated(self) -> bool:
        return bool(self.document and self.document.get("GatedBucket"))


@contextmanager
def unless_denied(check: str) -> Iterator[None]:
    """The job's role may be able to read what Airflow's cannot, so a denied check only warns."""
    try:
        yield
    except Exception as error:
        if not is_denied(error):
            raise
        log.warning("Skipped %s, because Airflow's role was denied: %s", check, error_message(error))


@contextmanager
def must_exist(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_absent(error) or error_code(error) == "ValidationException":
            raise InvalidInputError(message) from error
        raise


@contextmanager
def _must_be_allowed(action: str, way_round: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_denied(error):
            raise InvalidInputError(f"Airflow's role lacks {action}. Allow it{way_round}.") from error
        raise


def resolve_licensed_model(aws: AwsClients, arguments: Arguments) -> tuple[Model, bool]:
    """The model, and whether its licence is accepted. A wrong model gives a blank one, so that other checks go on."""
    model = resolve_model(aws, arguments) or Model("", "", "", None)
    # A package exists only if the job that trained it accepted the base model's licence.
    accept_eula = arguments.flag("accept_eula") or model.source_package_arn is not None
    regions = NOVA_AND_AGENT_REGIONS if model.nova else REGIONS
    if model.hub_id and aws.region not in regions:
        log.warning(
            "AWS documents customizing %s only in %s, and may refuse it here.", model.hub_id, ", ".join(regions)
        )
    if model.gated and not accept_eula:
        arguments.problems.append(f"{model.hub_id} is gated. Read its licence, then set accept_eula=True.")
    return model, accept_eula


def resolve_model(aws: AwsClients, arguments: Arguments) -> Model | None:
    """From `model`, a hub id, a hub ARN or an earlier stage's package ARN, and `hub_name`."""
    model, hub = arguments.text("model", required=True), arguments.text("hub_name") or PUBLIC_HUB
    with arguments.problems.collect():
        if model and not model.startswith("arn:"):
            return _hub_model(aws, hub, model)
        if model and check_arn("model", model, aws.region, "hub model", "package") == "package":
            return _packaged_model(aws, hub, model)
        if arn := parse_arn(model):
            _, hub, _, hub_id, *version = arn.path
            return _hub_model(aws, hub, hub_id, version[0] if version else None, known_arn=model)
    return None


def _hub_model(
    aws: AwsClients, hub: str, hub_id: str, version: str | None = None, known_arn: str | None = None
) -> Model:
    if not _NAME.fullmatch(hub_id):
        raise InvalidInputError(
            f"model must be a hub id such as openai-reasoning-gpt-oss-20b, or an ARN, not {hub_id!r}."
        )
    missing = (
        f"model: {hub} has no model {hub_id!r} in {aws.region}. List its models with: "
        f"aws sagemaker list-hub-contents --hub-name {hub} --hub-content-type Model"
    )
    with unless_denied("the checks of the model and its recipe"), must_exist(missing):
        reply = aws.client("sagemaker").describe_hub_content(
            HubName=hub,
            HubContentType="Model",
            HubContentName=hub_id,
            **({"HubContentVersion": version} if version else {}),
        )
        return Model(hub_id, hub, reply["HubContentArn"], json.loads(reply["HubContentDocument"]))
    owner = "aws" if hub == PUBLIC_HUB else None
    resource = "/".join(filter(None, ["hub-content", hub, "Model", hub_id, version]))
    return Model(hub_id, hub, known_arn or _own_arn(aws, resource, owner), None)


def _packaged_model(aws: AwsClients, hub: str, arn: str) -> Model:
    with (
        _must_be_allowed("sagemaker:DescribeModelPackage", ": the request needs the package's base model"),
        must_exist(f"The model package {arn} does not exist. Check the ARN, and the account of the connection."),
    ):
        package = aws.client("sagemaker").describe_model_package(ModelPackageName=arn)
    containers = package.get("InferenceSpecification", {}).get("Containers") or [{}]
    base = containers[0].get("BaseModel", {})
    if not base.get("HubContentName"):
        raise InvalidInputError(f"model: {arn} names no base model. Use a package that a customization job made.")
    # A package does not record its technique, but the name of its recipe holds the hub's word for it.
    words = re.findall(r"[a-z]+", base.get("RecipeName", "").lower())
    technique = next(filter(None, map(technique_of_hub_alias, words)), None)
    model = _base_model(aws, hub, base["HubContentName"], base.get("HubContentVersion"))
    return replace(model, source_package_arn=arn, source_technique=technique)


def _base_model(aws: AwsClients, hub: str, hub_id: str, version: str | None) -> Model:
    """The version that a package was trained from. A newer one may have other weights, which its adapter never saw."""
    try:
        return _hub_model(aws, hub, hub_id, version)
    except InvalidInputError:
        newest = _hub_model(aws, hub, hub_id)
    log.warning(
        "%s no longer has version %s of %s, the package's base. The job names %s.", hub, version, hub_id, newest.arn
    )
    return newest


def resolve_group(aws: AwsClients, arguments: Arguments, name: str, *, restricted: bool = False) -> str | None:
    """A package group's ARN. `restricted` is for Nova's AgentRFT jobs, whose weights stay in AWS's storage."""
    if (group := arguments.text(name, required=True)) is None:
        return None
    with arguments.problems.collect():
        if is_arn := group.startswith("arn:"):
            check_arn(name, group, aws.region, "group")
        elif not _NAME.fullmatch(group):
            raise InvalidInputError(f"{name} must be an ARN, or up to 63 letters, digits and hyphens, not {group!r}.")
        short = group.rpartition("/")[2]
        create = f"aws sagemaker create-model-package-group --region {aws.region} --model-package-group-name {short}"
        create += " --managed-configuration ManagedStorageType=Restricted" if restricted else ""
        with (
            unless_denied(f"the check of {name}"),
            must_exist(f"{name} {group!r} does not exist. Create it: {create}"),
        ):
            reply = aws.client("sagemaker").describe_model_package_group(ModelPackageGroupName=group)
            if restricted and reply.get("ManagedConfiguration", {}).get("ManagedStorageType") != "Restricted":
                log.warning(
                    "Nova needs restricted storage, which %s does not report. Make one that has: %s", group, create
                )
            return str(reply["ModelPackageGroupArn"])
        return group if is_arn else _own_arn(aws, f"model-package-group/{group}")
    return None


def resolve_mlflow(aws: AwsClients, arguments: Arguments, *, apps_only: bool = False) -> dict[str, str] | None:
    """An MlflowConfig. With no ARN given, the account's default app or its first ready one, as the SDK chooses."""
    if arguments.text("mlflow_resource_arn"):
        arn = arguments.arn("mlflow_resource_arn", "mlflow app", *([] if apps_only else ["mlflow server"]))
    elif (arn := _default_mlflow_app(aws, _AGENT_MLFLOW if apps_only else [])) is None:
        log.warning("No MLflow app was found, so the job logs no metrics. Create one, or set mlflow_resource_arn.")
    config = {
        "MlflowResourceArn": arn,
        "MlflowExperimentName": arguments.text("mlflow_experiment_name"),
        "MlflowRunName": arguments.text("mlflow_run_name"),
    }
    return {key: value for key, value in config.items() if value} if arn else None


def _default_mlflow_app(aws: AwsClients, least_version: list[int]) -> str | None:
    with unless_denied("looking for an MLflow app"):
        pages = aws.client("sagemaker").get_paginator("list_mlflow_apps").paginate()
        ready = [
            app for page in pages for app in page.get("Summaries", ()) if app.get("Status") in {"Created", "Updated"}
        ]
        if len(ready) > 1:
            defaults = aws.client("sagemaker").list_mlflow_apps(AccountDefaultStatus="ENABLED").get("Summaries", ())
            ready.sort(key=lambda app: app["Arn"] not in {default["Arn"] for default in defaults})
        ready.sort(key=lambda app: [*map(int, re.findall(r"\d+", app.get("MlflowVersion", "")))] < least_version)
        return str(ready[0]["Arn"]) if ready else None
    return None


def resolve_agent(aws: AwsClients, arguments: Arguments) -> dict[str, Any] | None:
    """An AgentConfig, from `agent_env` and `bedrock_agentcore_qualifier`."""
    if callable(arguments.given.get("agent_env")):
        arguments.problems.append(
            "agent_env takes the ARN of a deployed agent, not a function. Deploy it to Lambda or AgentCore first."
        )
        return None
    if (agent := arguments.text("agent_env", required=True)) is None:
        return None
    with arguments.problems.collect():
        if _AGENT_RUNTIME_ID.fullmatch(agent):
            with (
                _must_be_allowed("bedrock-agentcore:GetAgentRuntime", ", or give agent_env as an ARN"),
                must_exist(f"There is no AgentCore runtime {agent!r} in {aws.region}. Check agent_env."),
            ):
                agent = aws.client("bedrock-agentcore-control").get_agent_runtime(agentRuntimeId=agent)[
                    "agentRuntimeArn"
                ]
        if check_arn("agent_env", agent, aws.region, "agent runtime", "lambda") == "lambda":
            return {"CustomAgentLambdaConfig": {"LambdaArn": agent}}
        qualifier = arguments.text("bedrock_agentcore_qualifier") or "DEFAULT"
        return {"BedrockAgentCoreConfig": {"AgentRuntimeArn": agent, "Qualifier": qualifier}}
    return None


def resolve_output(aws: AwsClients, arguments: Arguments) -> str | None:
    """`s3_output_path`. A job may first write there at its end, when it has been paid for."""
    if (uri := arguments.s3_uri("s3_output_path", required=True)) is None:
        return None
    bucket, prefix = split_s3_uri(uri)
    try:
        aws.client("s3", single_try=True).list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except Exception as error:
        if error_code(error) == "NoSuchBucket":
            arguments.problems.append(f"s3_output_path: there is no bucket {bucket}. Check the name, or create it.")
        else:
            log.info("Skipped the check of s3_output_path: %s", error_message(error))
    return uri


def resolve_kms_arn(aws: AwsClients, arguments: Arguments) -> str | None:
    """The Job API takes only an ARN, where training jobs also take an id or an alias."""
    key = arguments.text("kms_key_id")
    if key is None or key.startswith("arn:"):
        return arguments.arn("kms_key_id", "kms key")
    return _own_arn(aws, key if key.startswith("alias/") else f"key/{key}", service="kms")


def dataset_location(aws: AwsClients, dataset: str) -> str | None:
    """Where a dataset's files are. None if it is registered and Airflow's role may not look it up."""
    if (arn := parse_arn(dataset, "dataset")) is None:
        return dataset
    _, hub, _, name, version = arn.path
    with unless_denied(f"the check of {dataset}"), must_exist(f"The dataset {dataset} does not exist. Check the ARN."):
        reply = aws.client("sagemaker").describe_hub_content(
            HubName=hub, HubContentType="DataSet", HubContentName=name, HubContentVersion=version
        )
        document = json.loads(reply["HubContentDocument"])
        if document.get("DatasetS3Bucket") and document.get("DatasetS3Prefix"):
            return f"s3://{document['DatasetS3Bucket']}/{document['DatasetS3Prefix']}"
    return None


def read_file(aws: AwsClients, argument: str, uri: str) -> bytes:
    """A small file that a job will read."""
    bucket, key = split_s3_uri(uri)
    try:
        if key:
            return bytes(aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    except Exception as error:
        if error_code(error) not in {"NoSuchKey", "NoSuchBucket"}:
            raise
    raise InvalidInputError(f"{argument}: there is no file {uri}. Check the URI.")


def _own_arn(aws: AwsClients, resource: str, account: str | None = None, service: str = "sagemaker") -> str:
    partition = aws.session.get_partition_for_region(aws.region)
    return str(Arn(partition, service, aws.region, account or aws.account, resource))
