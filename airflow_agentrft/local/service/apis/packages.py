"""Model package groups and their packages."""

from dataclasses import dataclass, field
from typing import Any

from airflow_agentrft.local.service.account import Account, Api, operation
from airflow_agentrft.local.service.catalog.recipes import VERSION
from airflow_agentrft.local.service.errors import invalid
from airflow_agentrft.local.service.http.paging import page_of_summaries
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.outcomes import Answers

_SUMMARY = (
    "ModelPackageGroupName",
    "ModelPackageVersion",
    "ModelPackageArn",
    "ModelPackageDescription",
    "CreationTime",
    "ModelPackageStatus",
    "ModelApprovalStatus",
    "ModelPackageRegistrationType",
)


@dataclass(slots=True, eq=False)
class Package:
    """`description` is what `DescribeModelPackage` returns; the rest is what only the service knows."""

    description: Json
    quality: float | None = None
    # The `LocalJob` that made it. Jobs depend on this module, so their type cannot be named here.
    job: Any = None
    step: int = 0
    answers: Answers | None = None

    @property
    def arn(self) -> str:
        return str(self.description["ModelPackageArn"])

    @property
    def approval(self) -> str | None:
        return self.description.get("ModelApprovalStatus")

    @property
    def base_model(self) -> str | None:
        name: str | None = self._container.get("BaseModel", {}).get("HubContentName")
        return name

    @property
    def is_checkpoint(self) -> bool:
        return bool(self._container.get("IsCheckpoint"))

    @property
    def uri(self) -> str:
        return str(self._container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri", ""))

    @property
    def _container(self) -> Json:
        container: Json = self.description.get("InferenceSpecification", {}).get("Containers", [{}])[0]
        return container


@dataclass(slots=True, eq=False)
class Group:
    description: Json
    packages: dict[int, Package] = field(default_factory=dict)
    last_version: int = 0

    @property
    def restricted(self) -> bool:
        return bool(self.description.get("ManagedConfiguration", {}).get("ManagedStorageType") == "Restricted")


def trained_package(uri: str, base_model: str, recipe: str, description: str, *, checkpoint: bool = False) -> Json:
    """A package as a job leaves it: logged, with no image and no approval status."""
    container = {
        "ModelDataSource": {"S3DataSource": {"S3Uri": uri, "S3DataType": "S3Prefix", "CompressionType": "None"}},
        "IsCheckpoint": checkpoint,
        "BaseModel": {"HubContentName": base_model, "HubContentVersion": VERSION, "RecipeName": recipe},
    }
    return {
        "ModelPackageRegistrationType": "Logged",
        "ModelPackageDescription": description,
        "InferenceSpecification": {"Containers": [container]},
    }


class Registry(Api):
    def __init__(self, account: Account) -> None:
        super().__init__(account)
        self.groups: dict[str, Group] = {}
        self._by_arn: dict[str, Package] = {}
        self._by_token: dict[str, Package] = {}

    def group(self, name_or_arn: str) -> Group:
        name = name_or_arn.removeprefix(self.account.arn("model-package-group/"))
        if name not in self.groups:
            # Guess: these calls declare no errors; moto answers ValidationException too.
            raise invalid(f"ModelPackageGroup {name_or_arn} does not exist.")
        return self.groups[name]

    def package(self, arn: str) -> Package:
        if arn not in self._by_arn:
            raise invalid(f"ModelPackage {arn} does not exist.")
        return self._by_arn[arn]

    def add(self, group: Group, fields: Json) -> Package:
        self.account.check_tags(fields.get("Tags", []))
        group.last_version += 1
        name = group.description["ModelPackageGroupName"]
        package = Package(
            fields
            | {
                "ModelPackageGroupName": name,
                "ModelPackageVersion": group.last_version,
                "ModelPackageArn": self.account.arn(f"model-package/{name}/{group.last_version}"),
                "CreationTime": self.account.now(),
                "ModelPackageStatus": "Completed",
                "ModelPackageStatusDetails": {"ValidationStatuses": [], "ImageScanStatuses": []},
                "CertifyForMarketplace": False,
            }
            | ({"ManagedStorageType": "Restricted"} if group.restricted else {})
        )
        group.packages[group.last_version] = self._by_arn[package.arn] = package
        self.account.tag(package.arn, package.description.pop("Tags", []))
        return package

    @operation("sagemaker")
    def create_model_package_group(self, params: Json) -> Json:
        name = params["ModelPackageGroupName"]
        arn = self.account.arn(f"model-package-group/{name}")
        if name in self.groups:
            raise invalid(f"Model Package Group already exists: {arn}")
        state = {
            "ModelPackageGroupArn": arn,
            "CreationTime": self.account.now(),
            "ModelPackageGroupStatus": "Completed",
        }
        self.account.tag(arn, params.get("Tags", []))
        self.groups[name] = Group({key: value for key, value in params.items() if key != "Tags"} | state)
        return {"ModelPackageGroupArn": arn}

    @operation("sagemaker")
    def describe_model_package_group(self, params: Json) -> Json:
        return self.group(params["ModelPackageGroupName"]).description | {"CreatedBy": {}}

    @operation("sagemaker")
    def delete_model_package_group(self, params: Json) -> Json:
        group = self.group(params["ModelPackageGroupName"])
        if group.packages:
            raise invalid("The group still contains model packages, so it cannot be deleted.")
        del self.groups[group.description["ModelPackageGroupName"]]
        del self.account.tags[group.description["ModelPackageGroupArn"]]
        return {}

    @operation("sagemaker")
    def list_model_package_groups(self, params: Json) -> Json:
        summaries = [group.description for group in self.groups.values()]
        return page_of_summaries(summaries, params, "ModelPackageGroupSummaryList", "ModelPackageGroupName")

    @operation("sagemaker")
    def create_model_package(self, params: Json) -> Json:
        if "ModelPackageGroupName" not in params:
            raise invalid("The local service keeps only versioned packages. Give a ModelPackageGroupName.")
        fields = dict(params)
        token = fields.pop("ClientToken", "")
        package = self._by_token.get(token) or self.add(self.group(params["ModelPackageGroupName"]), fields)
        if token:
            self._by_token[token] = package
        return {"ModelPackageArn": package.arn}

    @operation("sagemaker")
    def describe_model_package(self, params: Json) -> Json:
        return self.package(params["ModelPackageName"]).description

    @operation("sagemaker")
    def update_model_package(self, params: Json) -> Json:
        # Guess: a `Logged` package can be approved without first being made `Registered`.
        package, changes = self.package(params["ModelPackageArn"]), dict(params)
        changes.pop("ClientToken", None)
        added = changes.pop("CustomerMetadataProperties", {})
        metadata = package.description.get("CustomerMetadataProperties", {}) | added
        for key in changes.pop("CustomerMetadataPropertiesToRemove", []):
            metadata.pop(key, None)
        if len(metadata) > 50:
            raise invalid("A model package holds at most 50 customer metadata properties.")
        kept = {key: value for key, value in package.description.items() if key != "CustomerMetadataProperties"}
        package.description = kept | changes | {"LastModifiedTime": self.account.now()}
        if metadata:
            package.description["CustomerMetadataProperties"] = metadata
        return {"ModelPackageArn": package.arn}

    @operation("sagemaker")
    def delete_model_package(self, params: Json) -> Json:
        package = self.package(params["ModelPackageName"])
        group = self.group(package.description["ModelPackageGroupName"])
        del group.packages[package.description["ModelPackageVersion"]]
        del self._by_arn[package.arn], self.account.tags[package.arn]
        return {}

    @operation("sagemaker")
    def list_model_packages(self, params: Json) -> Json:
        if "ModelPackageGroupName" in params:
            packages = list(self.group(params["ModelPackageGroupName"]).packages.values())
        else:
            packages = (
                [] if params.get("ModelPackageType", "Unversioned") == "Unversioned" else [*self._by_arn.values()]
            )
        summaries = [
            {key: package.description[key] for key in _SUMMARY if key in package.description}
            for package in packages
            if params.get("ModelApprovalStatus") in (None, package.approval)
        ]
        return page_of_summaries(summaries, params, "ModelPackageSummaryList", "ModelPackageGroupName")
