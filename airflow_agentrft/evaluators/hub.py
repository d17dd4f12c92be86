"""Registers an evaluator in the hub where the SageMaker SDK and Studio keep theirs, once for each content."""

import base64
import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from airflow_agentrft.aws.arns import Arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, is_absent
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import AgentRFTError, InvalidInputError

log = logging.getLogger(__name__)

EvaluatorType = Literal["RewardFunction", "RewardPrompt"]

_IMPORT_SECONDS = 300
#: The first number of a version that a plan would register. Registered versions count from 1.
PLANNED = "0."
_USABLE = ("Available", "Importing", "PendingImport")


class _StillImportingError(AgentRFTError):
    pass


def register(aws: AwsClients, name: str, kind: EvaluatorType, reference: str, digest: str) -> str:
    """The ARN of the version that holds this content. `reference` is a Lambda's ARN or a prompt's S3 URI."""
    client, content = aws.client("sagemaker"), _content(aws, name)
    versions, suffix = dict(_versions(client, content)), _suffix(digest)
    same = sorted((one for one in versions if one.endswith(suffix) and versions[one] in _USABLE), key=_count)
    version = same[0] if same else f"{max(map(_count, versions), default=0) + 1}{suffix}"
    if not same:
        if not versions:
            _create_hub(client, content["HubName"], _hub_title(aws))
        with _unless_it_exists():
            client.import_hub_content(**content, HubContentVersion=version, **_description(kind, reference))
    arn = retry_transient(
        lambda: _available(client.describe_hub_content(**content, HubContentVersion=version), reference),
        _IMPORT_SECONDS,
        when=lambda error: isinstance(error, _StillImportingError) or is_absent(error),
    )
    log.info("%s %s", "Nothing has changed since" if same else "Registered", arn)
    return arn


def planned(aws: AwsClients, name: str, digest: str) -> str:
    """An ARN for the tasks downstream to plan with. Nothing is created, and no job can use it."""
    path = "/".join([*_content(aws, name).values(), f"{PLANNED}{_suffix(digest)[1:]}"])
    partition = aws.session.get_partition_for_region(aws.region)
    log.info("plan_only is set, so the evaluator %s was checked but not registered.", name)
    return str(Arn(partition, "sagemaker", aws.region, aws.account, f"hub-content/{path}"))


def _hub_title(aws: AwsClients) -> str:
    return f"AiRegistry-{aws.region}-{aws.account}"


def _content(aws: AwsClients, name: str) -> dict[str, str]:
    hub = base64.b32encode(hashlib.sha256(_hub_title(aws).encode()).digest()).decode().rstrip("=")
    return {"HubName": hub, "HubContentType": "JsonDoc", "HubContentName": name}


def _suffix(digest: str) -> str:
    """A version's first number counts up, and these two come from the content.

    So tasks that register different code at once do not collide, and the number of a pruned version is not given to
    other code, which `reuse` would miss.
    """
    return ".{}.{}".format(*divmod(int(digest, 16) % 10**8, 10**4))


def _count(version: str) -> int:
    return int(version.partition(".")[0])


def _versions(client: Any, content: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each version with its status. botocore has no paginator for this call."""
    token: dict[str, str] = {}
    while True:
        try:
            page = client.list_hub_content_versions(**content, MaxResults=100, **token)
        except Exception as error:
            if is_absent(error):
                return
            raise
        yield from ((one["HubContentVersion"], one["HubContentStatus"]) for one in page["HubContentSummaries"])
        if not page.get("NextToken"):
            return
        token = {"NextToken": page["NextToken"]}


def _create_hub(client: Any, hub: str, title: str) -> None:
    try:
        client.describe_hub(HubName=hub)
    except Exception as error:
        if not is_absent(error):
            raise
        with _unless_it_exists():
            client.create_hub(HubName=hub, HubDisplayName=title, HubDescription="AI Registry Hub")


@contextmanager
def _unless_it_exists() -> Iterator[None]:
    """Another task may have created the same thing, or our own call was repeated."""
    try:
        yield
    except Exception as error:
        if error_code(error) != "ResourceInUse":
            raise


def _description(kind: EvaluatorType, reference: str) -> dict[str, Any]:
    """The document and keywords that the SDK writes. Studio lists evaluators by these keywords."""
    is_function = kind == "RewardFunction"
    document = {"SubType": "AWS/Evaluator", "JsonContent": json.dumps({"Reference": reference, "EvaluatorType": kind})}
    keywords = ["@subtype:aws/evaluator", f"@evaluatortype:{kind.lower()}"]
    keywords += ["@contenttype:byolambda", "method:lambda"] if is_function else ["@contenttype:byocode"]
    return {
        "DocumentSchemaVersion": "2.0.0",
        "HubContentDocument": json.dumps(document),
        "HubContentSearchKeywords": keywords,
    }


def _available(described: dict[str, Any], reference: str) -> str:
    arn, status = str(described["HubContentArn"]), described["HubContentStatus"]
    if status not in _USABLE:
        raise AgentRFTError(f"The evaluator {arn} is {status}. {described.get('FailureReason', '')}".strip())
    if status != "Available":
        raise _StillImportingError(f"The evaluator {arn} is still {status}. A retry waits for it again.")
    if json.loads(json.loads(described["HubContentDocument"]).get("JsonContent", "{}")).get("Reference") != reference:
        raise InvalidInputError(f"The evaluator {arn} exists, but does not point at {reference}. Use another name.")
    return arn
