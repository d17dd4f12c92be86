"""Deploys and calls reward Lambdas. A deployed one is never changed: other code gets another function."""

import base64
import hashlib
import json
import logging
import re
from dataclasses import dataclass
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_absent, is_denied
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.evaluators.package import HANDLER, RUNTIME, Package
from airflow_agentrft.evaluators.protocol import Invoke, reply_of
from airflow_agentrft.rendered import digest

log = logging.getLogger(__name__)

# AWS's managed policy for customization jobs lets them call only functions with "SageMaker" in the name.
NAME_PREFIX = "SageMaker-reward-"
# A function that is new, or was idle for weeks, refuses calls until Lambda has prepared it.
_NOT_READY = ("ResourceConflictException", "ResourceNotReadyException")
_READY_SECONDS = 300


@dataclass(frozen=True)
class Function:
    arn: str
    timeout: int
    #: Changes with anything that could change a score.
    digest: str


def content_of(package: Package, *, role: str, timeout: int, memory: int) -> str:
    return digest([package.digest, role, timeout, memory])


def deploy(aws: AwsClients, name: str, package: Package, *, role: str, timeout: int, memory: int) -> Function:
    content = content_of(package, role=role, timeout=timeout, memory=memory)
    # Not a published version of one function: the SageMaker SDK does not take an ARN with a qualifier for a Lambda.
    # A trainer reads the form of the reply from the name's end.
    function_name = f"{NAME_PREFIX}{name[:25]}-{content[:16]}-{package.form}"
    if (found := _describe(aws, function_name)) is None:
        settings = {"Role": role, "Timeout": timeout, "MemorySize": memory, "Runtime": RUNTIME, "Handler": HANDLER}
        found = _create(aws, function_name, package.as_zip(), settings)
    elif found["CodeSha256"] not in found.get("Description", ""):
        raise InvalidInputError(
            f"The Lambda {function_name} was edited after it was registered, so it no longer runs this code. Once no"
            f" job uses it, delete it and clear this task: aws lambda delete-function --function-name {function_name}"
        )
    return Function(found["FunctionArn"], timeout, content)


def existing(aws: AwsClients, arn: str) -> Function:
    if (found := _describe(aws, arn)) is None:
        raise InvalidInputError(f"There is no Lambda {arn}. Check lambda_arn, and the account of the connection.")
    return Function(arn, found["Timeout"], digest([arn, _code_of(found)]))


def pinned(aws: AwsClients, arn: str) -> Function:
    """The numbered version that `arn` stands for now. Nobody can change that, as they can a name or an alias."""
    function = existing(aws, arn)
    name = re.sub(r"(:function:[^:]+):.*", r"\1", arn)
    if (version := _describe(aws, arn)["Version"]) == "$LATEST":
        try:
            # If nothing has changed since the last version, Lambda returns that one.
            version = aws.client("lambda").publish_version(FunctionName=name)["Version"]
        except Exception as error:
            if not is_denied(error):
                raise
            log.warning(
                "If you update %s, running jobs will call the new code. Allow lambda:PublishVersion to pin it.", arn
            )
            return function
    return existing(aws, f"{name}:{version}")


def _code_of(configuration: Any) -> str:
    return digest([configuration.get(name) for name in ("CodeSha256", "Handler", "Runtime", "Layers", "Environment")])


def invoker(aws: AwsClients, function: Function) -> Invoke:
    from botocore.config import Config

    # botocore would otherwise give up before a slow function does, and call it again.
    patient = Config(read_timeout=function.timeout + 30)
    config = aws.config.merge(patient) if aws.config else patient
    client = AwsClients(aws.session, verify=aws.verify, config=config, endpoint_for=aws.endpoint_for).client("lambda")

    def invoke(event: object) -> Any:
        reply = retry_transient(
            lambda: client.invoke(FunctionName=function.arn, Payload=json.dumps(event).encode()),
            _READY_SECONDS,
            when=lambda error: error_code(error) in _NOT_READY,
        )
        return reply_of(reply["Payload"].read(), failed="FunctionError" in reply)

    return invoke


def _describe(aws: AwsClients, name: str) -> Any:
    try:
        return aws.client("lambda").get_function_configuration(FunctionName=name)
    except Exception as error:
        if is_absent(error):
            return None
        raise


def _create(aws: AwsClients, name: str, code: bytes, settings: dict[str, Any]) -> Any:
    client, sha256 = aws.client("lambda"), base64.b64encode(hashlib.sha256(code).digest()).decode()
    description = f"Registered by airflow-agentrft, with the code {sha256}. Do not edit."
    try:
        created = client.create_function(FunctionName=name, Code={"ZipFile": code}, Description=description, **settings)
    except Exception as error:
        if error_code(error) == "ResourceConflictException":  # Another task or a repeated call made it.
            return client.get_function_configuration(FunctionName=name)
        if error_code(error) == "InvalidParameterValueException":
            hint = " lambda_role must exist and trust lambda.amazonaws.com." * ("role" in error_message(error))
            raise InvalidInputError(f"Lambda refused the function: {error_message(error)}{hint}") from error
        raise
    log.info("Created the Lambda %s (%s, %.0f KiB)", name, RUNTIME, len(code) / 1024)
    return created
