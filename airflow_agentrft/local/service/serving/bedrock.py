"""What Bedrock's APIs share, and its calls about tags. Guess: every message, and that a token never expires."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.apis.packages import Package
from airflow_agentrft.local.service.errors import ApiError
from airflow_agentrft.local.service.http.paging import page
from airflow_agentrft.local.service.http.wire import Json, present
from airflow_agentrft.local.service.serving.slow_api import SlowApi


@dataclass(eq=False)
class BedrockResource:
    name: str
    arn: str
    #: What its Get call returns.
    description: Json
    package: Package | None = None
    #: How many more calls it refuses, as a model that is being loaded.
    cold_calls: int = 0


Resource = TypeVar("Resource", bound=BedrockResource)


def missing(identifier: str) -> ApiError:
    return ApiError("ResourceNotFoundException", f"The resource {identifier} was not found.", 404)


def conflict(message: str) -> ApiError:
    return ApiError("ConflictException", message)


def find(resources: Iterable[Resource], identifier: str) -> Resource:
    if (found := next((each for each in resources if identifier in (each.name, each.arn)), None)) is None:
        raise missing(identifier)
    return found


def listing(resources: list[BedrockResource], params: Json, field: str) -> Json:
    def keep(item: tuple[int, BedrockResource]) -> bool:
        status = item[1].description.get("status")
        return params.get("nameContains", "") in item[1].name and params.get("statusEquals", status) == status

    paging = {key[0].upper() + key[1:]: value for key, value in params.items()}
    found, token = page(list(enumerate(resources)), lambda item: (item[0],), paging, keep=keep)
    return {field: [each.description for _, each in found]} | present({"nextToken": token.get("NextToken")})


class BedrockApi(SlowApi):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        #: The ARN that each idempotency token has created.
        self.by_token: dict[str, str] = {}

    def new_arn(self, path: str, tags: list[Json], token: str | None = None) -> str:
        arn = self.account.arn(f"{path}/{secrets.token_hex(6)}", "bedrock")
        self.account.tag(arn, _capitalized(tags))
        if token:
            self.by_token[token] = arn
        return arn


class BedrockTags(Api):
    @operation("bedrock")
    def list_tags_for_resource(self, params: Json) -> Json:
        return {"tags": [{"key": key, "value": value} for key, value in self._tags(params).items()]}

    @operation("bedrock")
    def tag_resource(self, params: Json) -> Json:
        self._tags(params)
        self.account.tag(params["resourceARN"], _capitalized(params["tags"]))
        return {}

    @operation("bedrock")
    def untag_resource(self, params: Json) -> Json:
        for key in params["tagKeys"]:
            self._tags(params).pop(key, None)
        return {}

    def _tags(self, params: Json) -> dict[str, str]:
        if params["resourceARN"] not in self.account.tags:
            raise missing(params["resourceARN"])
        return self.account.tags[params["resourceARN"]]


def _capitalized(tags: list[Json]) -> list[Json]:
    return [{"Key": tag["key"], "Value": tag["value"]} for tag in tags]
