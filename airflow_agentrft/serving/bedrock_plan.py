"""Checks that Bedrock can take a package, and builds the request. The limits are those of Bedrock's user guide."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.apis.serving import CUSTOM_MODELS
from airflow_agentrft.serving import names
from airflow_agentrft.serving.bedrock_import import imported_models
from airflow_agentrft.serving.bedrock_nova import look_at_deployment
from airflow_agentrft.serving.calls import BedrockCalls
from airflow_agentrft.serving.endpoint_state import users_tags
from airflow_agentrft.serving.ledger import SOURCE_TAG, Release, check_group, owner_tags
from airflow_agentrft.serving.packages import TrainedModel
from airflow_agentrft.serving.procedure import DeploymentRecord, Kind

IMPORT_REGIONS = ("us-east-1", "us-east-2", "us-west-2", "eu-central-1")
#: Reported by others, and not checked: a custom Nova model is served on demand only here.
NOVA_REGION = GPT_OSS_REGION = "us-east-1"
#: The classes in `config.json`, and what people call them.
ARCHITECTURES = {
    "LlamaForCausalLM": "Llama 2 to 3.3",
    "MllamaForConditionalGeneration": "Mllama",
    "MistralForCausalLM": "Mistral",
    "MixtralForCausalLM": "Mixtral",
    "T5ForConditionalGeneration": "Flan",
    "GPTBigCodeForCausalLM": "GPTBigCode",
    "Qwen2ForCausalLM": "Qwen2 and 2.5",
    "Qwen2VLForConditionalGeneration": "Qwen2 VL",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2.5 VL",
    "Qwen3ForCausalLM": "Qwen3",
    "Qwen3MoeForCausalLM": "Qwen3 MoE",
    "GptOssForCausalLM": "GPT-OSS",
}
_MULTIMODAL = re.compile(r"Mllama|VL")
_MAX_GB, _MAX_MULTIMODAL_GB = 200, 100
_REQUIRED_FILES = ("tokenizer.json", "tokenizer_config.json")
_USE_AN_ENDPOINT = "serve it with DeployEndpointOperator."


@dataclass(frozen=True)
class BedrockSettings:
    """`DeployBedrockOperator`'s arguments, checked. An empty one keeps what the model that serves has."""

    name: str
    model: str
    role: str
    take_over: bool = False
    kms_key_id: str | None = None
    #: A VpcConfig as SageMaker spells it. Only an import uses it.
    networking: Json | None = None
    tags: dict[str, str] = field(default_factory=dict)


def plan_bedrock(aws: AwsClients, asked: BedrockSettings) -> DeploymentRecord:
    """Looks everything up and checks it. Changes nothing."""
    if not parse_arn(asked.model, "package"):
        raise InvalidInputError(
            f"{asked.model} is a base model, and this task deploys only trained packages. Call it by Bedrock's own "
            f"model id, or {_USE_AN_ENDPOINT}"
        )
    model = TrainedModel.read(aws, asked.model)
    request = _nova_request(model, asked.role) if model.nova else _import_request(model, asked.role)
    served = _served(aws, asked)
    if not asked.take_over:
        check_group(asked.name, served.model, model.arn)
    # A model's key cannot be changed, so asking for a key makes another model.
    name = names.derived(asked.name, [model.arn, asked.kms_key_id] if asked.kms_key_id else model.arn)
    tags = BedrockCalls.tag_list(served.tags | asked.tags | owner_tags(asked.name) | {SOURCE_TAG: model.arn})
    key, vpc = asked.kms_key_id or served.kms_key_id, asked.networking or served.networking
    if model.nova:
        method = "create_custom_model"
        request |= {"modelName": name, "modelTags": tags, "modelKmsKeyArn": key}
    else:
        method = "create_model_import_job"
        request |= {"importedModelName": name, "jobTags": tags, "importedModelTags": tags, "importedModelKmsKeyId": key}
        request["vpcConfig"] = vpc and {"subnetIds": vpc["Subnets"], "securityGroupIds": vpc["SecurityGroupIds"]}
    requests = {method: [{member: value for member, value in request.items() if value}]}
    kind: Kind = "nova" if model.nova else "import"
    return DeploymentRecord(
        kind,
        asked.name,
        Release(model.arn, [name]),
        requests,
        take_over=asked.take_over,
        made=False,
        served_before=served.model,
    )


def _served(aws: AwsClients, asked: BedrockSettings) -> BedrockSettings:
    """The settings of the model that serves under the name, whether it is a Nova model or an import."""
    calls, nothing = BedrockCalls(aws), BedrockSettings(asked.name, model="", role="")
    arn = look_at_deployment(calls, asked.name).model_arn if aws.region == NOVA_REGION else None
    if arn:
        tags, key = calls.tags_of(arn) or {}, (CUSTOM_MODELS.find(calls, arn) or {}).get("modelKmsKeyArn")
        return replace(nothing, model=tags.get(SOURCE_TAG, ""), kms_key_id=key, tags=users_tags(tags))
    if (imported := next((each for each in imported_models(calls, asked.name) if each.passed_at), None)) is None:
        return nothing
    described = calls("get_imported_model", modelIdentifier=imported.arn)
    vpc = (calls.if_exists("get_model_import_job", jobIdentifier=described["jobArn"]) or {}).get("vpcConfig")
    return replace(
        nothing,
        model=imported.package or "",
        kms_key_id=described.get("modelKmsKeyArn"),
        networking=vpc and {"Subnets": vpc["subnetIds"], "SecurityGroupIds": vpc["securityGroupIds"]},
        tags=users_tags(imported.tags),
    )


def _import_request(model: TrainedModel, role: str) -> Json:
    if (folder := model.whole_model) is None:
        raise InvalidInputError(
            f"Bedrock imports only whole models, and {model.prefix or model.arn} has no checkpoints/hf_merged/"
            f'config.json. Train without "merge_weights": False in hyperparameters, or {_USE_AN_ENDPOINT}'
        )
    architecture = next(iter(model.read_json(f"{folder}config.json").get("architectures") or ()), "unnamed")
    if problem := _import_problem(architecture, model.aws.region, model.files_in(folder)):
        raise InvalidInputError(f"{model.arn} cannot be imported. {problem}")
    return {"roleArn": role, "modelDataSource": {"s3DataSource": {"s3Uri": folder}}}


def _import_problem(architecture: str, region: str, files: dict[str, int]) -> str | None:
    if architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES.values())
        return (
            f"Its architecture is {architecture}, and Bedrock takes {known}. Train one of those, or {_USE_AN_ENDPOINT}"
        )
    regions = (GPT_OSS_REGION,) if architecture == "GptOssForCausalLM" else IMPORT_REGIONS
    if region not in regions:
        return (
            f"{ARCHITECTURES[architecture]} imports only in {', '.join(regions)}, and the package is in {region}. "
            f"Train it there, or {_USE_AN_ENDPOINT}"
        )
    missing = [name for name in _REQUIRED_FILES if name not in files]
    missing += [] if any(name.endswith(".safetensors") for name in files) else ["*.safetensors"]
    if missing:
        return f"Its weights lack {', '.join(missing)}. Restore them, or train again."
    size, limit = sum(files.values()) / 1e9, _MAX_MULTIMODAL_GB if _MULTIMODAL.search(architecture) else _MAX_GB
    if size >= limit:
        return f"It has {size:.0f} GB, and Bedrock takes less than {limit}. Train a smaller one, or {_USE_AN_ENDPOINT}"
    return None


def _nova_request(model: TrainedModel, role: str) -> Json:
    if model.aws.region != NOVA_REGION:
        raise InvalidInputError(
            f"Bedrock deploys a custom Nova model only in {NOVA_REGION}, and {model.arn} is in {model.aws.region}. "
            f"Train it there, or {_USE_AN_ENDPOINT}"
        )
    recipes = model.hub_document.get("RecipeCollection", ())
    if any(each.get("Name") == model.recipe and not each.get("Peft") for each in recipes):
        raise InvalidInputError(
            f"Bedrock serves no fully tuned Nova model on demand, and {model.arn} is one. "
            f'Train with training_type="LORA", or {_USE_AN_ENDPOINT}'
        )
    if model.restricted:
        return {"customModelDataSource": {"modelPackageArnDataSource": {"modelPackageArn": model.arn}}}
    return {"roleArn": role, "modelSourceConfig": {"s3DataSource": {"s3Uri": model.escrow}}}
