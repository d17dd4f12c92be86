"""Finds a package's weights and its recipe."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from airflow_agentrft.aws.arns import parse_arn
from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_absent, is_denied
from airflow_agentrft.aws.s3 import split_s3_uri
from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.requests.lookups import PUBLIC_HUB
from airflow_agentrft.rendered import text
from airflow_agentrft.serving.calls import Calls

#: Under the package's prefix, in the order of the search.
_WHOLE_MODEL_FOLDERS = ("checkpoints/hf_merged/", "checkpoints/hf/", "")
_ADAPTER_FOLDERS = ("checkpoints/hf/", "")
_HUB_ID = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9-]{0,62}")


def package_or_base(model: Any, region: str) -> str:
    """The argument `model`, checked: a package's ARN, or the hub's id of a base model."""
    given = text("model", model) or ""
    if _HUB_ID.fullmatch(given):
        return given
    if (arn := parse_arn(given, "package")) is None:
        raise InvalidInputError(
            f"model must be a model package's ARN, such as the .output of a LatestModelOperator, not {model!r}."
        )
    if arn.region != region:
        raise InvalidInputError(f"model is in {arn.region}, but the task runs in {region}. Set region_name.")
    return str(arn)


def hub_weights(document: Json) -> str | None:
    """Where AWS keeps a base model's weights."""
    return f"{document['HostingArtifactUri'].rstrip('/')}/" if "HostingArtifactUri" in document else None


@dataclass
class TrainedModel:
    aws: AwsClients
    #: For a base model, the hub's id.
    arn: str
    #: The hub's id and version of the model that it was trained from.
    base: str
    base_version: str | None
    recipe: str
    #: Ends in a slash. Empty if the weights are in AWS's own storage.
    prefix: str
    restricted: bool
    rejected: bool = False

    @classmethod
    def read(cls, aws: AwsClients, arn: str) -> TrainedModel:
        if not arn.startswith("arn:"):
            return cls._of_hub(aws, arn)
        with _looking_up(f"The model package {arn}", "sagemaker:DescribeModelPackage"):
            package = Calls(aws, "sagemaker")("describe_model_package", ModelPackageName=arn)
        container = (package.get("InferenceSpecification", {}).get("Containers") or [{}])[0]
        base = container.get("BaseModel", {})
        if not base.get("HubContentName"):
            raise InvalidInputError(f"{arn} names no base model. Use a package that a customization job made.")
        if (status := package.get("ModelPackageStatus")) != "Completed":
            raise InvalidInputError(f"{arn} is {status}, and only a Completed package can be served.")
        uri = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri", "")
        return cls(
            aws,
            arn,
            base["HubContentName"],
            base.get("HubContentVersion"),
            base.get("RecipeName", ""),
            uri and f"{uri.rstrip('/')}/",
            restricted=package.get("ManagedStorageType") == "Restricted",
            rejected=package.get("ModelApprovalStatus") == "Rejected",
        )

    @classmethod
    def _of_hub(cls, aws: AwsClients, hub_id: str) -> TrainedModel:
        model = cls(aws, hub_id, hub_id, None, "", "", restricted=False)
        if not _HUB_ID.fullmatch(hub_id) or model.nova or not model.whole_model:
            raise InvalidInputError(f"The hub has no open weights of {hub_id} to serve. Use a package's ARN.")
        return model

    @property
    def is_base(self) -> bool:
        return self.arn == self.base

    @property
    def nova(self) -> bool:
        return "nova" in self.base.lower()

    @cached_property
    def hub_document(self) -> Json:
        """At the version that the package was trained from, so that an update of the hub changes no endpoint."""
        content = {"HubName": PUBLIC_HUB, "HubContentType": "Model", "HubContentName": self.base}
        version = {"HubContentVersion": self.base_version} if self.base_version else {}
        with _looking_up(f"The hub's model {self.base} {self.base_version or ''}", "sagemaker:DescribeHubContent"):
            reply = Calls(self.aws, "sagemaker")("describe_hub_content", **content, **version)
        return dict(json.loads(reply["HubContentDocument"]))

    @cached_property
    def whole_model(self) -> str | None:
        """The folder of the merged or fully tuned weights."""
        if self.is_base:
            return hub_weights(self.hub_document)
        return self._folder_with("config.json", _WHOLE_MODEL_FOLDERS)

    @cached_property
    def adapter(self) -> str | None:
        return self._folder_with("adapter_config.json", _ADAPTER_FOLDERS)

    @cached_property
    def escrow(self) -> str:
        """Where AWS keeps a Nova model's weights. The job's manifest, beside its model folder, names the place."""
        manifest = f"{self.prefix.removesuffix('model/')}output/manifest.json"
        if not (uri := self.read_json(manifest).get("checkpoint_s3_bucket")):
            raise InvalidInputError(f"{manifest} names no checkpoint_s3_bucket, so {self.arn} has no weights to serve.")
        return f"{str(uri).rstrip('/')}/"

    def files_in(self, folder: str) -> dict[str, int]:
        """The size of each file, by name."""
        bucket, key = split_s3_uri(folder)
        with _looking_up(folder, "s3:ListBucket"):
            found = Calls(self.aws, "s3").listing(
                "list_objects_v2", "Contents", Bucket=bucket, Prefix=key, Delimiter="/"
            )
        return {entry["Key"].removeprefix(key): entry["Size"] for entry in found}

    def read_json(self, uri: str) -> Json:
        bucket, key = split_s3_uri(uri)
        with _looking_up(uri, "s3:GetObject"):
            content = self.aws.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError) as error:
            raise InvalidInputError(f"{uri} is not a JSON object ({error}). Restore it, or train again.") from None

    def _folder_with(self, file: str, folders: tuple[str, ...]) -> str | None:
        candidates = [self.prefix + folder for folder in folders] if self.prefix else []
        return next((folder for folder in candidates if file in self.files_in(folder)), None)


@contextmanager
def _looking_up(what: str, permission: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_denied(error):
            raise InvalidInputError(f"{what} cannot be read. Allow Airflow's role {permission}.") from error
        if is_absent(error) or error_code(error) in {"NoSuchKey", "NoSuchBucket"}:
            raise InvalidInputError(
                f"{what} was not found ({error_message(error)}). Check the package, the region and the connection."
            ) from error
        raise
