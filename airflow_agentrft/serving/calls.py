"""Calls to SageMaker and Bedrock, as every kind of deployment makes them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import is_absent
from airflow_agentrft.formats import Json


class Calls:
    """Calls a method of one service's client by name."""

    def __init__(self, aws: AwsClients, service: str) -> None:
        self._client = aws.client(service)

    def __call__(self, method: str, /, **request: Any) -> Json:
        reply: Json = getattr(self._client, method)(**request)
        if reply.keys() <= {"ResponseMetadata"} and method.startswith(("describe", "get")):
            from botocore.parsers import ResponseParserError

            # botocore reads a body that was cut short as an empty reply.
            raise ResponseParserError("AWS's reply was cut short")
        return reply

    def if_exists(self, method: str, /, **request: Any) -> Json | None:
        try:
            return self(method, **request)
        except Exception as error:
            if is_absent(error):
                return None
            raise

    def listing(self, method: str, field: str, /, **request: Any) -> list[Json]:
        pages = self._client.get_paginator(method).paginate(**request)
        return [entry for page in pages for entry in page.get(field, ())]


class SageMakerCalls(Calls):
    def __init__(self, aws: AwsClients) -> None:
        super().__init__(aws, "sagemaker")

    def tags_of(self, arn: str) -> dict[str, str] | None:
        """None if the resource is gone."""
        reply = self.if_exists("list_tags", ResourceArn=arn, MaxResults=100)  # A resource has at most 50.
        return None if reply is None else {tag["Key"]: tag["Value"] for tag in reply.get("Tags", ())}

    @staticmethod
    def tag_list(tags: Mapping[str, str]) -> list[Json]:
        return [{"Key": key, "Value": value} for key, value in tags.items()]


class BedrockCalls(Calls):
    def __init__(self, aws: AwsClients) -> None:
        super().__init__(aws, "bedrock")

    def tags_of(self, arn: str) -> dict[str, str] | None:
        """None if the resource is gone."""
        reply = self.if_exists("list_tags_for_resource", resourceARN=arn)
        return None if reply is None else {tag["key"]: tag["value"] for tag in reply.get("tags", ())}

    @staticmethod
    def tag_list(tags: Mapping[str, str]) -> list[Json]:
        return [{"key": key, "value": value} for key, value in tags.items()]
