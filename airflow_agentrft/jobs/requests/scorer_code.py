"""Tells which code scores an evaluation. An ARN or a URI is not enough, since what it names can be replaced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_absent
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.jobs.requests.evaluators import reference_of
from airflow_agentrft.jobs.requests.lookups import unless_denied
from airflow_agentrft.rendered import digest


@dataclass(frozen=True)
class ScorerCode:
    digest: str
    changed_at: datetime | None


def scorer_code(
    aws: AwsClients, evaluator_arn: str | None, agent: Mapping[str, Any], custom_metrics: str | None
) -> ScorerCode | None:
    """A scorer's or an agent's Lambda function, or a judge's own metrics. None if there is none, or it is unknown."""
    with unless_denied("reading the version of the scorer's code"):
        try:
            if custom_metrics:
                bucket, key = split_s3_uri(custom_metrics)
                file = aws.client("s3").head_object(Bucket=bucket, Key=key)
                return ScorerCode(file["ETag"].strip('"'), file["LastModified"])
            function = agent.get("CustomAgentLambdaConfig", {}).get("LambdaArn")
            if evaluator_arn:
                function = reference_of(aws, evaluator_arn)
            return _function_code(aws, function) if parse_arn(function, "lambda") else None
        except Exception as error:
            if not is_absent(error):
                raise
    return None


def _function_code(aws: AwsClients, arn: str) -> ScorerCode:
    settings = aws.client("lambda").get_function_configuration(FunctionName=arn)
    parts = [settings.get(name) for name in ("CodeSha256", "Handler", "Runtime", "Layers", "Environment")]
    changed_at = datetime.fromisoformat(settings["LastModified"]) if settings.get("LastModified") else None
    return ScorerCode(digest(parts)[:16], changed_at)
