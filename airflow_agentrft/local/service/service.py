"""The service as its user holds it: start it, script it, and look at what it was asked to do."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self, get_args
from urllib.request import getproxies, proxy_bypass

import botocore.session
from botocore.config import Config

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.account import SomeApi
from airflow_agentrft.local.service.apis.job_table import JobTable
from airflow_agentrft.local.service.apis.packages import Package, trained_package
from airflow_agentrft.local.service.catalog.judges import judge_list
from airflow_agentrft.local.service.catalog.recipes import recipe_files
from airflow_agentrft.local.service.cloud import Cloud, Script
from airflow_agentrft.local.service.errors import LocalServiceError
from airflow_agentrft.local.service.http.faults import Call, Fault, FaultKind, RateLimiter
from airflow_agentrft.local.service.http.gateway import MLFLOW_PATH, Gateway, Route
from airflow_agentrft.local.service.http.validation import job_categories
from airflow_agentrft.local.service.http.wire import Json, Server
from airflow_agentrft.local.service.jobs.backend import Backend
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.outcomes import KINDS, Answers, Outcome, check_kind, check_quality
from airflow_agentrft.local.service.jobs.simulated import SimulatedBackend
from airflow_agentrft.local.service.jobs.spec import JobSpec
from airflow_agentrft.local.service.samples import Samples, as_jsonl, sample_data
from airflow_agentrft.local.service.served_apis import REGISTERED, Apis, ServedAccount
from airflow_agentrft.local.service.serving.catalog import serving_files
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome, check_deployment_kind
from airflow_agentrft.local.service.storage import Storage, bucket_and_key

_BULK_GROUP = "local-bulk"
_JOIN_SECONDS = 30


class LocalService(Cloud, Samples, Apis):
    """SageMaker, Lambda, S3, STS, IAM, CloudWatch Logs and MLflow behind one loopback address. Use it with `with`.

    All arguments but the first three are also attributes, which can be changed at any time until the next `reset`.

    :param port: 0 picks a free one.
    :param region: where the sample resources are. Other regions answer too, and start empty.
    :param mlflow: also start a real MLflow server, which takes several seconds.
    :param backend: what does the jobs' work; by default a simulation.
    :param step_seconds: the length of a simulated step.
    :param phase_seconds: the length of each other phase, such as `Pending` or `Stopping`.
    :param quotas: concurrent jobs by kind: customization, evaluation, AgentRFT, AgentRFTEvaluation, training.
    :param rate_limits: throttle at AWS's request rates.
    """

    backend: Backend

    def __init__(
        self,
        *,
        port: int = 0,
        region: str = "us-west-2",
        mlflow: bool = False,
        backend: Backend | None = None,
        step_seconds: float = 0,
        phase_seconds: float = 0,
        quotas: Mapping[str, int] | None = None,
        rate_limits: bool = False,
    ) -> None:
        codes = {name: code for kind in REGISTERED for name, code in kind.quota_codes.items()}
        if unknown := [name for name in quotas or {} if name not in codes and name not in job_categories()]:
            raise InvalidInputError(f"There is no quota {unknown[0]!r}. Choose from {', '.join(codes)}.")
        Cloud.__init__(self)
        self.quota_names = {code: name for name, code in codes.items() if code}
        Samples.__init__(self, region)
        self._port, self._with_mlflow = port, mlflow
        self._initial = backend or SimulatedBackend(), step_seconds, phase_seconds, dict(quotas or {}), rate_limits
        self._accounts: dict[str, ServedAccount] = {}
        self._gateway = Gateway(self, self.account)
        for kind in REGISTERED:
            self._gateway.serve(kind)
        self._server: Server | None = None
        self._session = botocore.session.Session()
        self._restore_settings()

    def __enter__(self) -> Self:
        try:
            if self._with_mlflow:
                self.mlflow.launch()
            self.storage = Storage(self.region)
            self._seed()
            try:
                self._server = Server(self._port, self._gateway.answer)
            except (OSError, OverflowError) as error:
                raise LocalServiceError(f"Cannot listen on port {self._port}: {error}. Choose another.") from error
            self.url = f"http://127.0.0.1:{self._server.server_port}"
            if self._with_mlflow:
                self.mlflow.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_state()
        if self._server:
            self._server.close()
            self._server = None
        self.mlflow.stop()

    def reset(self) -> None:
        """Go back to how it started. This also empties moto, whose state the whole process shares."""
        self._drop_state()
        self._restore_settings()
        self.storage.reset()
        self.mlflow.reset()
        self._seed()

    @property
    def env(self) -> dict[str, str]:
        """Environment variables that point boto3 and the MLflow plugin at this service, with made-up keys."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
            "SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT": self.url + MLFLOW_PATH,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            **_past_any_proxy(),
        }

    def client(self, service: str = "sagemaker", *, access_key: str = "testing", region: str | None = None) -> Any:
        """A boto3 client for this service. It does not retry, so faults show."""
        return self._session.create_client(
            service,
            region or self.region,
            endpoint_url=self.url,
            aws_access_key_id=access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def mount(self, route: Route) -> Callable[[], None]:
        """Offer `route` each request that the service has no handler for. Returns what takes it off again."""
        self._gateway.routes.append(route)
        return lambda: self._gateway.routes.remove(route)

    def account(self, region: str | None = None) -> ServedAccount:
        region = region or self.region
        with self.changed:
            if region not in self._accounts:
                self._accounts[region] = ServedAccount(self, region)
            return self._accounts[region]

    def api(self, kind: type[SomeApi]) -> SomeApi:
        """The state behind a group of operations, in the service's own region."""
        return self.account().api(kind)

    # Resources

    def put(self, uri: str, content: bytes | str | Iterable[Json] = b"") -> str:
        """Write an S3 object, creating its bucket. Rows are written as JSONL. Returns the URI."""
        content = content.encode() if isinstance(content, str) else content
        self.storage.put(uri, content if isinstance(content, bytes) else as_jsonl(content))
        return uri

    def read(self, uri: str) -> bytes:
        content = self.storage.get(uri)
        if content is None:
            raise LocalServiceError(f"There is no object {uri}. Under that prefix: {self.storage.under(uri)[:10]}")
        return content

    def create_role(self, name: str, trusts: Iterable[str] = ("sagemaker", "job.sagemaker")) -> str:
        return self.storage.create_role(name, [f"{service}.amazonaws.com" for service in trusts])

    def create_group(self, name: str, *, restricted: bool = False) -> str:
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
        """A package as an earlier job would have left it. Returns its ARN.

        `Outcome` explains `quality` and `answers`. Unless it is `merged`, it holds only a LoRA adapter.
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
        with self.changed:
            return list(self.registry.group(group or self.group).packages.values())

    # Jobs

    def script(self, *outcomes: Outcome, name: str = "", kind: str | None = None) -> None:
        """Give one outcome each, in order, to the next jobs of this kind whose names contain `name`."""
        if kind is not None:
            check_kind(kind)
        with self.changed:
            self.job_script.add(*outcomes, name=name, kind=kind)

    @property
    def jobs(self) -> list[LocalJob]:
        """Every job that has not been deleted, in the order of creation."""
        with self.changed:
            jobs = [job for account in self._accounts.values() for job in account.api(JobTable).by_name.values()]
        return sorted(jobs, key=lambda job: job.number)

    @property
    def running(self) -> list[LocalJob]:
        return [job for job in self.jobs if job.running]

    def job(self, name_or_arn: str) -> LocalJob:
        name = name_or_arn.rpartition("/")[2]
        with self.changed:
            for account in self._accounts.values():
                for namespace in account.api(JobTable).listings:
                    if (job := account.api(JobTable).by_name.get((namespace, name))) and name_or_arn in (name, job.arn):
                        return job
        raise LocalServiceError(f"There is no job {name_or_arn}. The latest are {self.jobs[-5:]}.")

    def wait_for_job(
        self, name: str = "", *, kind: str | None = None, number: int = 1, timeout: float = 60
    ) -> LocalJob:
        """Wait until `number` jobs of this kind have `name` in their names, and return the last of those."""

        def matching() -> list[LocalJob]:
            return [job for job in self.jobs if name in job.name and kind in (None, job.kind) and job.started]

        with self.changed:
            if not self.changed.wait_for(lambda: len(matching()) >= number, timeout):
                raise TimeoutError(f"After {timeout} s there are only the jobs {self.jobs[-10:]}.")
            return matching()[number - 1]

    def add_jobs(
        self, count: int, kind: str = "SFT", *, prefix: str = "job", finished: bool = False, age: float = 0
    ) -> list[LocalJob]:
        """Add held or completed jobs, made `age` seconds ago, past all checks. They write no logs or files."""
        request, held, jobs = self.sample_request(kind, prefix), Outcome(hold=True), []
        document = json.loads(request.get("JobConfigDocument", "{}"))
        name_field = "JobName" if "JobName" in request else "TrainingJobName"
        with self.changed:
            account = self.account()
            if _BULK_GROUP not in account.registry.groups:
                self.create_group(_BULK_GROUP)
            group = None if kind == "Training" or kind not in KINDS else account.registry.group(_BULK_GROUP)
            for _ in range(count):
                name = f"{prefix}-{next(account.api(JobTable).serials):06d}"
                spec = JobSpec(name=name, kind=kind, request=request | {name_field: name}, output_path=self.output_path)
                spec.document, spec.base_model, spec.group = document, self.model, group
                job = LocalJob(account, spec, held, bare=True, age=age)
                account.api(JobTable).add(job)
                job.start()
                if finished:
                    job.complete()
                job.backdate()
                jobs.append(job)
        return jobs

    def script_deployment(self, *outcomes: DeploymentOutcome, name: str = "", kind: str | None = None) -> None:
        """Give one outcome each, in order, to the next creates or updates of this kind whose names contain `name`."""
        check_deployment_kind(kind)
        with self.changed:
            self.deployment_script.add(*outcomes, name=name, kind=kind)

    # Calls and faults

    @property
    def calls(self) -> list[Call]:
        """Every request so far. Clear the list to start counting afresh."""
        return self._gateway.calls

    def calls_to(self, operation: str, *, service: str = "*") -> list[Call]:
        """The calls whose operation matches a pattern such as `Describe*Job`."""
        calls = list(self.calls)
        return [call for call in calls if fnmatchcase(call.operation, operation) and fnmatchcase(call.service, service)]

    @property
    def rate_limits(self) -> bool:
        return self._gateway.limiter is not None

    @rate_limits.setter
    def rate_limits(self, on: bool) -> None:
        self._gateway.limiter = RateLimiter() if on else None

    def inject(
        self,
        fault: FaultKind,
        operation: str = "*",
        *,
        service: str | None = None,
        job: str | None = None,
        access_key: str | None = None,
        times: int | None = None,
        seconds: float = float("inf"),
    ) -> Fault:
        """Break matching calls: `times` of them, for `seconds`, or until the result's `clear()`.

        An `operation` with a wildcard covers only SageMaker unless `service` is given. `job` is part of a job's name.
        """
        if fault not in get_args(FaultKind):
            raise InvalidInputError(f"There is no fault {fault!r}. Choose one of {', '.join(get_args(FaultKind))}.")
        injected = Fault(fault, operation, service, job, access_key, times, time.monotonic() + seconds)
        self._gateway.faults.append(injected)
        return injected

    def before(self, operation: str, callback: Callable[[Call], object], *, times: int | None = None) -> Fault:
        """Call back before a matching call has any effect. The caller waits meanwhile; other calls do not."""
        self._gateway.before.append(hook := Fault(callback, operation, times=times))
        return hook

    def after(self, operation: str, callback: Callable[[Call], object], *, times: int | None = None) -> Fault:
        """Call back once a matching call has had its effect, but before its reply is sent."""
        self._gateway.after.append(hook := Fault(callback, operation, times=times))
        return hook

    def _register(self, content_type: str, name: str, document: Json) -> str:
        with self.changed:
            hubs = self.hubs
            content = {"HubName": hubs.registry(), "HubContentType": content_type, "HubContentName": name}
            content |= {"DocumentSchemaVersion": "2.0.0", "HubContentDocument": json.dumps(document)}
            return str(hubs.import_hub_content(content)["HubContentArn"])

    def _restore_settings(self) -> None:
        self._gateway.reset()
        self.job_script, self.deployment_script = Script(Outcome()), Script(DeploymentOutcome())
        Samples.__init__(self, self.region)
        self.backend, self.step_seconds, self.phase_seconds, quotas, self.rate_limits = self._initial
        self.quotas, self.clock_skew = dict(quotas), 0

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

    def _drop_state(self) -> None:
        with self.changed:
            jobs = self.jobs
            for job in jobs:
                job.abandon()
            accounts = list(self._accounts.values())
            self._accounts.clear()
            self.timers.clear()
            self.pending_changes.clear()
            self.changed.notify_all()
        for account in accounts:
            account.close()
        deadline = time.monotonic() + _JOIN_SECONDS
        for job in jobs:
            if job.thread:
                job.thread.join(max(0, deadline - time.monotonic()))


def _past_any_proxy() -> dict[str, str]:
    """boto3 sends even loopback calls to `HTTP_PROXY`. Of the two spellings, the lower-case one wins."""
    proxies = getproxies()
    if "http" not in proxies or proxy_bypass("127.0.0.1"):
        return {}
    return {"no_proxy": f"{proxies.get('no', '')},127.0.0.1".lstrip(",")}
