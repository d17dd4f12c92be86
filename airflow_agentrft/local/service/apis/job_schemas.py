"""JSON Schemas of the Job API's documents.

Guess: AWS's text is unpublished. These follow its SDK, guide and samples, and refuse unknown keys.
"""

from airflow_agentrft.local.service.http.wire import Json

SCHEMA_VERSION = "1.0.0"

_TEXT = {"type": "string", "minLength": 1}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}


def _object(required: Json, optional: Json | None = None) -> Json:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def _arn(service: str, resource: str) -> Json:
    return {"type": "string", "pattern": rf"^arn:aws[a-z-]*:{service}:[a-z0-9-]+:(\d{{12}}|aws):{resource}.+"}


def _model(hyperparameters: Json) -> Json:
    optional = {"AcceptEula": {"type": "boolean"}, "MlflowConfig": _MLFLOW, "HyperParameters": hyperparameters}
    return _object({"BaseModelArn": _arn("sagemaker", "hub-content/")}, optional)


_PACKAGE, _GROUP = _arn("sagemaker", "model-package/"), _arn("sagemaker", "model-package-group/")
_MLFLOW = _object(
    {"MlflowResourceArn": _arn("sagemaker", "mlflow-app/")}, {"MlflowExperimentName": _TEXT, "MlflowRunName": _TEXT}
)
_AGENTS = {
    "BedrockAgentCoreConfig": _object({"AgentRuntimeArn": _arn("bedrock-agentcore", "runtime/")}, {"Qualifier": _TEXT}),
    "CustomAgentLambdaConfig": _object({"LambdaArn": _arn("lambda", "function:")}),
}
# An AWS sample reports that only these are taken, as flat strings: not the guide's nested form, nor the SDK's names.
_EVALUATION_SETTINGS = (
    *("eval_group_size", "pass_k_values", "success_threshold", "temperature", "sampling_top_p", "sampling_max_tokens"),
    *("rollout_timeout", "rollout_max_concurrency", "rollout_max_retries"),
)
_REQUIRED = {
    "AgentConfig": _object({}, _AGENTS) | {"minProperties": 1, "maxProperties": 1},
    "InputDataConfig": {"type": "array", "items": {"type": "object"}, "minItems": 1},
    "OutputDataConfig": _object(
        {"S3OutputPath": {"type": "string", "pattern": "^s3://"}}, {"KmsKeyArn": _TEXT, "MlflowConfig": _MLFLOW}
    ),
}
_OPTIONAL = {
    "VpcConfig": _object({"SecurityGroupIds": _TEXTS, "Subnets": _TEXTS}),
    "StoppingCondition": _object({"MaxRuntimeInSeconds": {"type": "integer", "minimum": 1}}),
}
_GROUPS = _object(
    {"OutputModelPackageGroupArn": _GROUP, "IntermediateCheckpointModelPackageGroupArn": _GROUP},
    {"InputModelPackageArn": _PACKAGE},
)

SCHEMAS = {
    "AgentRFT": _object(
        _REQUIRED
        | {
            "TrainingConfig": _model({"type": "object", "additionalProperties": {"type": "string"}}),
            "ModelPackageConfig": _GROUPS,
        },
        _OPTIONAL,
    ),
    "AgentRFTEvaluation": _object(
        _REQUIRED | {"EvaluationConfig": _model(_object({}, dict.fromkeys(_EVALUATION_SETTINGS, _TEXT)))},
        _OPTIONAL | {"ModelPackageConfig": _object({}, {"InputModelPackageArn": _PACKAGE})},
    ),
}
