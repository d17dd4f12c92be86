"""What the service's account holds, and the ways in which a test adds to it without a call to AWS."""

import json
from collections.abc import Iterable

from airflow_agentrft.local.service.account import Account, SomeApi
from airflow_agentrft.local.service.apis.hub import Hubs
from airflow_agentrft.local.service.apis.packages import Package, Registry, trained_package
from airflow_agentrft.local.service.catalog.judges import judge_list
from airflow_agentrft.local.service.catalog.recipes import recipe_files
from airflow_agentrft.local.service.cloud import Cloud
from airflow_agentrft.local.service.errors import LocalServiceError
from airflow_agentrft.local.service.http.wire import Json
from airflow_agentrft.local.service.jobs.outcomes import Answers, check_quality
from airflow_agentrft.local.service.samples import Samples, as_jsonl, sample_data
from airflow_agentrft.local.service.served_apis import SERVED_APIS
from airflow_agentrft.local.service.serving.catalog import serving_files
from airflow_agentrft.local.service.serving.custom_models import CustomModels
from airflow_agentrft.local.service.serving.endpoints import Endpoints
from airflow_agentrft.local.service.serving.imports import Imports
from airflow_agentrft.local.service.storage import bucket_and_key


class Contents(Cloud, Samples):
    """The base of `LocalService`."""

    def __init__(self, region: str) -> None:
        Cloud.__init__(self, {name: code for kind in SERVED_APIS for name, code in kind.quota_codes.items()})
        Samples.__init__(self, region)
        self._accounts: dict[str, Account] = {}

    def account(self, region: str | None = None) -> Account:
        region = region or self.region
        with self.changed:
            if region not in self._accounts:
                self._accounts[region] = Account(self, region)
            return self._accounts[region]

    def api(self, kind: type[SomeApi]) -> SomeApi:
        """The state behind a group of operations, in the service's own region."""
        return self.account().api(kind)

    @property
    def registry(self) -> Registry:
        return self.api(Registry)

    @property
    def endpoints(self) -> Endpoints:
        """The endpoints by name. `service.endpoints["support"].serves` lists the packages that callers reach."""
        return self.api(Endpoints)

    @property
    def imports(self) -> Imports:
        return self.api(Imports)

    @property
    def custom_models(self) -> CustomModels:
        return self.api(CustomModels)

    def put(self, uri: str, content: bytes | str | Iterable[Json] = b"") -> str:
        """Write an S3 object, creating its bucket. Rows are written as JSONL. Returns the URI."""
        content = content.encode() if isinstance(content, str) else content
        self.storage.put(uri, content if isinstance(content, bytes) else as_jsonl(content))
        return uri

    def read(self, uri: str) -> bytes:
        """The content of an S3 object."""
        content = self.storage.get(uri)
        if content is None:
            raise LocalServiceError(f"There is no object {uri}. Under that prefix: {self.storage.under(uri)[:10]}")
        return content

    def create_role(self, name: str, trusts: Iterable[str] = ("sagemaker", "job.sagemaker")) -> str:
        """Create an IAM role that these services may assume, such as `lambda`. Returns its ARN."""
        return self.storage.create_role(name, [f"{service}.amazonaws.com" for service in trusts])

    def create_group(self, name: str, *, restricted: bool = False) -> str:
        """Create a model package group. Returns its ARN. With `restricted`, AWS manages its storage, as for Nova."""
        managed = {"ManagedConfiguration": {"ManagedStorageType": "Restricted"}} if restricted else {}
        with self.changed:
            reply = self.registry.create_model_package_group({"ModelPackageGroupName": name, **managed})
        return str(reply["ModelPackageGroupArn"])

    def add_package(
        self,
        group: str | None = None,
        *,
        model: str | None = None,
        approval: str | None = None,
        quality: float = 0.5,
        answers: Answers | None = None,
        merged: bool = True,
    ) -> str:
        """Add a model package, as if an earlier job had trained it. Returns its ARN.

        `Outcome` explains `quality` and `answers`. With `merged=False`, the package holds only a LoRA adapter.
        """
        check_quality(quality)
        with self.changed:
            holder, model = self.registry.group(group or self.group), model or self.model
            folder = f"{holder.description['ModelPackageGroupName']}-{holder.last_version + 1}"
            fields = trained_package(f"{self.output_path}/earlier/{folder}/model/", model, "earlier", "Simulated")
            package = self.registry.add(holder, fields | ({"ModelApprovalStatus": approval} if approval else {}))
            package.quality, package.answers = quality, answers
        for uri, content in serving_files(package.uri, model, {}, lora=True, merge=merged).items():
            self.put(uri, content)
        return package.arn

    def add_dataset(self, name: str, uri: str) -> str:
        """Register S3 data in the hub, as the SageMaker SDK does. Returns the dataset's ARN."""
        bucket, key = bucket_and_key(uri)
        return self._register("DataSet", name, {"DatasetS3Bucket": bucket, "DatasetS3Prefix": key})

    def add_evaluator(self, name: str, reference: str) -> str:
        """Register a reward Lambda's ARN, or a judge prompt's S3 URI. Returns the evaluator's ARN."""
        content = {"Reference": reference, "EvaluatorType": "RewardPrompt" if "://" in reference else "RewardFunction"}
        return self._register("JsonDoc", name, {"SubType": "AWS/Evaluator", "JsonContent": json.dumps(content)})

    def packages(self, group: str | None = None) -> list[Package]:
        """The packages of a group, oldest first. The default is the sample `group`."""
        with self.changed:
            return list(self.registry.group(group or self.group).packages.values())

    def _register(self, content_type: str, name: str, document: Json) -> str:
        with self.changed:
            hubs = self.api(Hubs)
            content = {"HubName": hubs.registry(), "HubContentType": content_type, "HubContentName": name}
            content |= {"DocumentSchemaVersion": "2.0.0", "HubContentDocument": json.dumps(document)}
            return str(hubs.import_hub_content(content)["HubContentArn"])

    def _seed(self) -> None:
        for uri, content in recipe_files().items():
            self.put(uri, content)
        self.put(*judge_list(self.region))
        for name, uri in self.datasets.items():
            self.put(uri, sample_data(name))
        trusted = [f"{service}.amazonaws.com" for service in ("sagemaker", "job.sagemaker", "lambda", "bedrock")]
        self.storage.create_role(self.role_arn.rpartition("/")[2], trusted, allows="*")
        self.create_group(self.group)
        self.create_group(self.checkpoint_group)
