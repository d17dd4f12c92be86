"""Validates the documents that the operators send against a JSON Schema of the Job API."""

import json
import logging
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError
from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.jobs.job import JobKind
from airflow_agentrft.jobs.requests.arguments import Arguments
from airflow_agentrft.jobs.requests.evaluation import agent_evaluation_step_args
from airflow_agentrft.jobs.requests.training import training_step_args

_REGION, _ACCOUNT = "us-west-2", "123456789012"
_OWN = f"arn:aws:sagemaker:{_REGION}:{_ACCOUNT}"
_REQUIRED_ARGUMENTS = {
    "model": f"arn:aws:sagemaker:{_REGION}:aws:hub-content/SageMakerPublicHub/Model/example/1.0.0",
    "agent_env": f"arn:aws:lambda:{_REGION}:{_ACCOUNT}:function:example",
    "role": f"arn:aws:iam::{_ACCOUNT}:role/example",
    "training_dataset": "s3://example/data.jsonl",
    "dataset": "s3://example/data.jsonl",
    "s3_output_path": "s3://example/output",
    "model_package_group": f"{_OWN}:model-package-group/models",
    "checkpoint_package_group": f"{_OWN}:model-package-group/checkpoints",
    "mlflow_resource_arn": f"{_OWN}:mlflow-app/app-EXAMPLE12345",
    "check_dataset": False,
}
_ALL_ARGUMENTS = _REQUIRED_ARGUMENTS | {
    "model": f"{_OWN}:model-package/models/1",
    "agent_env": f"arn:aws:bedrock-agentcore:{_REGION}:{_ACCOUNT}:runtime/example-0123456789",
    "validation_dataset": f"{_OWN}:hub-content/example/DataSet/example/1.0.0",
    "hyperparameters": {"sampling_max_tokens": 1024},
    "kms_key_id": f"arn:aws:kms:{_REGION}:{_ACCOUNT}:key/12345678-1234-1234-1234-123456789012",
    "networking": {"security_group_ids": ["sg-0123456789abcdef0"], "subnets": ["subnet-0123456789abcdef0"]},
    "mlflow_experiment_name": "example",
    "mlflow_run_name": "example",
    "max_runtime": 3600,
}


class _NoAccount(AwsClients):
    """Lets the operators' own code build documents for resources that do not exist. It sends nothing anywhere."""

    region = _REGION

    def client(self, service: str, *, single_try: bool = False, region: str | None = None) -> Any:
        return self

    def describe_model_package(self, **_: Any) -> dict[str, Any]:
        return {"InferenceSpecification": {"Containers": [{"BaseModel": {"HubContentName": "example"}}]}}

    def describe_hub_content(self, **_: Any) -> None:
        # A denied lookup is skipped.
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "Describe")

    describe_model_package_group = list_objects_v2 = describe_hub_content

    def get_partition_for_region(self, region: str) -> str:
        return "aws"


def objections(kind: JobKind, schema_text: str) -> list[str] | None:
    """The schema's errors for a minimal document and for one with every argument. None if the schema is unusable."""
    try:
        schema = json.loads(schema_text)
        if not isinstance(schema, dict):
            return None
        validator = validator_for(schema, default=Draft202012Validator)
        validator.check_schema(schema)
        check = validator(schema, registry=Registry())  # An empty registry fetches no reference.
        errors = [error for document in _documents(kind) for error in check.iter_errors(document)]
    except (json.JSONDecodeError, SchemaError, Unresolvable):
        return None
    return sorted({f"{error.json_path}: {error.message[:200]}" for error in errors})


def _documents(kind: JobKind) -> Iterator[dict[str, Any]]:
    aws = _NoAccount(None)
    aws.session = aws
    for given in (_REQUIRED_ARGUMENTS, _ALL_ARGUMENTS):
        arguments = Arguments(given, _REGION)
        logging.disable(logging.WARNING)  # About the skipped lookups.
        try:
            if kind == "AgentRFT":
                step_args = training_step_args(aws, arguments, "AgentRFT")
            else:
                step_args = agent_evaluation_step_args(aws, arguments)
        finally:
            logging.disable(logging.NOTSET)
        yield json.loads(step_args.wire_request("example", {})["JobConfigDocument"])
