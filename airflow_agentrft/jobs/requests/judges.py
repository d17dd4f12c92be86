"""Checks what an evaluation's judge is given. The judge's job runs second, so a mistake would waste the first."""

from __future__ import annotations

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message
from airflow_agentrft.aws.s3 import encrypted_with, split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.jobs.requests.arguments import Arguments, listed_name
from airflow_agentrft.jobs.requests.lookups import read_file, unless_denied
from airflow_agentrft.jobs.requests.recipes import Spec

log = logging.getLogger(__name__)

#: Bedrock's limit on the records of one evaluation.
MAX_ROWS = 1000
_MAX_RATINGS = 10

_JUDGE_LIST = "fmhMetadata/supported-llmaj-judge-models.json"


def judge_problems(aws: AwsClients, judge: str) -> list[str]:
    """AWS's list of judges keeps models that Bedrock has retired, so both are asked. Neither has to answer."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        listing = aws.client("s3").get_object(Bucket=f"jumpstart-cache-prod-{aws.region}", Key=_JUDGE_LIST)
        judges = [entry["model_id"] for entry in json.load(listing["Body"])["supported_judge_models"]]
        if judges and judge not in judges:
            return [f"evaluator_model must be one of {', '.join(judges)} in {aws.region}, not {judge!r}."]
    except (BotoCoreError, ClientError, ValueError, KeyError, TypeError) as error:
        log.warning("Skipped the check of evaluator_model against AWS's list of judges: %s", error_message(error))
    try:
        details = aws.client("bedrock").get_foundation_model(modelIdentifier=judge)["modelDetails"]
    except (BotoCoreError, ClientError) as error:
        if error_code(error) in {"ResourceNotFoundException", "ValidationException"}:
            return [f"evaluator_model: Bedrock has no model {judge!r} in {aws.region}. Choose another judge."]
        log.warning("Skipped the check that evaluator_model is still in service: %s", error_message(error))
        return []
    retired = details.get("modelLifecycle", {}).get("endOfLifeTime")
    if retired and retired <= datetime.now(UTC):
        return [f"evaluator_model: Bedrock retired {judge} on {retired:%Y-%m-%d}. Choose another judge."]
    return []


def builtin_metrics(arguments: Arguments, spec: Spec | None) -> list[str]:
    known = (spec or {}).get("llmaj_metrics", {}).get("enum")
    names = []
    for given in rendered.names(arguments.given.get("builtin_metrics")):
        name = given[len("builtin.") :] if given.lower().startswith("builtin.") else given
        with arguments.problems.collect():
            names.append(listed_name("builtin_metrics", name, known) if known else name)
    return list(dict.fromkeys(names))


def custom_metrics(aws: AwsClients, arguments: Arguments) -> str | None:
    """The URI of the file of metric definitions, or of a UTF-8 copy if it was saved with a byte order mark."""
    if (uri := arguments.s3_uri("custom_metrics")) is None:
        return None
    with arguments.problems.collect(), unless_denied("the check of custom_metrics"):
        content = read_file(aws, "custom_metrics", uri)
        definitions = _definitions(uri, content)
        if json.detect_encoding(content) != "utf-8":
            return _clean_copy(aws, arguments, definitions)
    return uri


def metric_names(aws: AwsClients, uri: str) -> list[str]:
    definitions = _definitions(uri, read_file(aws, "custom_metrics", uri))
    return [str(entry["customMetricDefinition"]["name"]) for entry in definitions]


def _definitions(uri: str, content: bytes) -> list[Any]:
    try:
        definitions = json.loads(content)
    except ValueError as error:
        raise InvalidInputError(f"custom_metrics: {uri} is not JSON in UTF-8 ({error}). Fix the file.") from None
    if not (isinstance(definitions, list) and definitions and all(map(_is_definition, definitions))):
        raise InvalidInputError(
            f'custom_metrics: {uri} must hold a list of {{"customMetricDefinition": {{"name": ..., '
            '"instructions": ...}}.'
        )
    for metric in (entry["customMetricDefinition"] for entry in definitions):
        if not re.search(r"{{\s*prediction\s*}}", str(metric["instructions"])):
            raise InvalidInputError(
                f"custom_metrics: {uri} does not show the judge the answer for {metric['name']!r}. "
                "Put {{prediction}} in its instructions."
            )
        if not _is_numeric_scale(metric.get("ratingScale")):
            raise InvalidInputError(
                f"custom_metrics: {uri} has no numeric ratingScale for {metric['name']!r}, so the judge would give no "
                'score. Add a list of 1 to 10 ratings such as {"definition": "Polite", "value": {"floatValue": 1}}.'
            )
    return definitions


def _is_numeric_scale(scale: Any) -> bool:
    """Bedrock also takes a metric without one, but then computes no mean."""

    def is_rating(rating: Any) -> bool:
        match rating:
            case {"definition": str(), "value": {"floatValue": int() | float()}}:
                return True
        return False

    return isinstance(scale, list) and 0 < len(scale) <= _MAX_RATINGS and all(map(is_rating, scale))


def _is_definition(entry: Any) -> bool:
    definition = entry.get("customMetricDefinition") if isinstance(entry, dict) else None
    return isinstance(definition, dict) and all(definition.get(key) for key in ("name", "instructions"))


def _clean_copy(aws: AwsClients, arguments: Arguments, definitions: list[Any]) -> str:
    output = (arguments.s3_uri("s3_output_path", required=True) or "").rstrip("/")
    uri = f"{output}/custom-metrics/{rendered.digest(definitions)[:16]}.json"
    if not arguments.flag("plan_only") and not arguments.problems:
        bucket, key = split_s3_uri(uri)
        encryption = encrypted_with(arguments.text("kms_key_id"))
        aws.client("s3").put_object(Bucket=bucket, Key=key, Body=json.dumps(definitions).encode(), **encryption)
    log.info("custom_metrics is not plain UTF-8, so the judge reads a copy: %s", uri)
    return uri
