"""Hubs: the public one with its models, and private ones with datasets and evaluators."""

import base64
import hashlib
import json

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.catalog.recipes import MODELS, VERSION
from airflow_agentrft.local.service.errors import ApiError, invalid, not_found
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.serving.catalog import with_hosting
from airflow_agentrft.local.service.storage import ACCOUNT

PUBLIC_HUB = "SageMakerPublicHub"
_MODEL_DOCUMENTS = {name: json.dumps(with_hosting(name, model.document())) for name, model in MODELS.items()}


class Hubs(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self._hubs: dict[str, Json] = {}
        self._versions: dict[tuple[str, str, str], dict[str, Json]] = {}
        self.create_hub({"HubName": PUBLIC_HUB})
        for name, template in _MODEL_DOCUMENTS.items():
            document = template.replace("{region}", account.region)
            self._add(
                {"HubName": PUBLIC_HUB, "HubContentType": "Model", "HubContentName": name}
                | {"HubContentVersion": VERSION, "DocumentSchemaVersion": "2.4.0", "HubContentDocument": document}
            )

    def registry(self) -> str:
        """The name of the hub in which the SageMaker SDK keeps datasets and evaluators. Creates it if need be."""
        digest = hashlib.sha256(f"AiRegistry-{self.account.region}-{ACCOUNT}".encode()).digest()
        name = base64.b32encode(digest).decode().rstrip("=")
        if name not in self._hubs:
            self.create_hub({"HubName": name})
        return name

    def by_arn(self, arn: str, content_type: str) -> Json:
        """Content that a job request names."""
        parts = arn.split("/")[1:]
        if len(parts) in (3, 4) and parts[1] == content_type and arn.startswith(self._arn(parts[0], "hub-content/")):
            versions = self._versions.get((parts[0], parts[1], parts[2]), {})
            # The service is said to take a model's latest version whatever the ARN says.
            wanted = parts[3] if len(parts) == 4 and content_type != "Model" else _latest(versions)
            if wanted in versions:
                return versions[wanted]
        raise invalid(f"There is no hub content of type {content_type} in {self.account.region} with the ARN {arn}.")

    @operation("sagemaker")
    def create_hub(self, params: Json) -> Json:
        name = params["HubName"]
        if name in self._hubs:
            raise ApiError("ResourceInUse", f"Hub {name} already exists.")
        now, arn = self.account.now(), self._arn(name, f"hub/{name}")
        self._hubs[name] = params | {
            "HubArn": arn,
            "HubStatus": "InService",
            "CreationTime": now,
            "LastModifiedTime": now,
        }
        return {"HubArn": arn}

    @operation("sagemaker")
    def describe_hub(self, params: Json) -> Json:
        name = params["HubName"].rpartition("/")[2]
        if name not in self._hubs:
            raise not_found(f"Hub with name {name} does not exist.")
        return self._hubs[name]

    @operation("sagemaker")
    def import_hub_content(self, params: Json) -> Json:
        if self.describe_hub(params)["HubName"] == PUBLIC_HUB:
            raise invalid("Content cannot be imported into the public hub.")
        try:
            is_object = isinstance(json.loads(params["HubContentDocument"]), dict)
        except ValueError:
            is_object = False
        if not is_object:
            raise invalid("HubContentDocument is not a JSON object.")
        return self._add(params)

    @operation("sagemaker")
    def describe_hub_content(self, params: Json) -> Json:
        versions = self._versions.get(self._key(params), {})
        version = params.get("HubContentVersion") or _latest(versions)
        if version not in versions:
            raise not_found(f"Hub content with name {params['HubContentName']} does not exist.")
        return versions[version]

    @operation("sagemaker")
    def list_hub_contents(self, params: Json) -> Json:
        wanted = self.describe_hub(params)["HubName"], params["HubContentType"]
        return _listing([found[_latest(found)] for key, found in self._versions.items() if key[:2] == wanted], params)

    @operation("sagemaker")
    def list_hub_content_versions(self, params: Json) -> Json:
        self.describe_hub_content(params)
        return _listing(list(self._versions[self._key(params)].values()), params)

    @operation("sagemaker")
    def delete_hub_content(self, params: Json) -> Json:
        self.describe_hub_content(params)
        versions = self._versions[self._key(params)]
        del versions[params["HubContentVersion"]]
        if not versions:
            del self._versions[self._key(params)]
        return {}

    def _add(self, params: Json) -> Json:
        hub, content_type, name = key = self._key(params)
        self.account.check_tags(params.get("Tags", []))
        versions = self._versions.setdefault(key, {})
        version = params.get("HubContentVersion") or f"{int(_latest(versions).split('.')[0]) + 1}.0.0"
        if version in versions:
            raise ApiError("ResourceInUse", f"Hub content {name} already has a version {version}.")
        arns = {
            "HubArn": self._hubs[hub]["HubArn"],
            "HubContentArn": self._arn(hub, f"hub-content/{hub}/{content_type}/{name}/{version}"),
        }
        now = self.account.now()
        state = {"HubContentVersion": version, "HubContentStatus": "Available", "CreationTime": now}
        versions[version] = params | arns | state | {"HubName": hub, "LastModifiedTime": now}
        self.account.tag(arns["HubContentArn"], versions[version].pop("Tags", []))
        return arns

    def _key(self, params: Json) -> tuple[str, str, str]:
        return self.describe_hub(params)["HubName"], params["HubContentType"], params["HubContentName"]

    def _arn(self, hub: str, resource: str) -> str:
        return f"arn:aws:sagemaker:{self.account.region}:{'aws' if hub == PUBLIC_HUB else ACCOUNT}:{resource}"


def _latest(versions: dict[str, Json]) -> str:
    return max(versions, key=lambda version: [int(n) for n in version.split(".") if n.isdigit()], default="0.0.0")


def _listing(contents: list[Json], params: Json) -> Json:
    left_out = ("HubContentDocument", "HubContentMarkdown", "HubName", "HubArn", "LastModifiedTime")
    summaries = [{key: value for key, value in content.items() if key not in left_out} for content in contents]
    return page_of_summaries(summaries, params, "HubContentSummaries", "HubContentName")
