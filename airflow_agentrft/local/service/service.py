"""The class that a test uses to start the service, script it, and inspect what it was asked to do."""

import json
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Self, get_args
from urllib.request import getproxies, proxy_bypass

import botocore.session
from botocore.config import Config

from airflow_agentrft.errors import InvalidInputError
from airflow_agentrft.local.service.apis.job_table import JobTable
from airflow_agentrft.local.service.cloud import Script
from airflow_agentrft.local.service.contents import Contents
from airflow_agentrft.local.service.errors import LocalServiceError
from airflow_agentrft.local.service.http.faults import Call, Fault, FaultKind, RateLimiter
from airflow_agentrft.local.service.http.gateway import MLFLOW_PATH, Gateway, Route
from airflow_agentrft.local.service.http.wire import Server
from airflow_agentrft.local.service.jobs.backend import Backend
from airflow_agentrft.local.service.jobs.job import LocalJob
from airflow_agentrft.local.service.jobs.outcomes import KINDS, Outcome, check_kind
from airflow_agentrft.local.service.jobs.simulated import SimulatedBackend
from airflow_agentrft.local.service.jobs.spec import JobSpec
from airflow_agentrft.local.service.samples import Samples
from airflow_agentrft.local.service.served_apis import SERVED_APIS
from airflow_agentrft.local.service.serving.outcomes import DeploymentOutcome, check_deployment_kind
from airflow_agentrft.local.service.storage import Storage

_BULK_GROUP = "local-bulk"
_JOIN_SECONDS = 30


class LocalService(Contents):
    """SageMaker, Lambda, S3, STS, IAM, CloudWatch Logs and MLflow behind one loopback address. Use it with `with`.

    `backend` and the arguments after it are also attributes. A change to one lasts until the next `reset`.

    :param port: 0 picks a free one.
    :param region: Where the sample resources are. Other regions answer too, and start empty.
    :param mlflow: Also start a real MLflow server, which takes several seconds.
    :param backend: The object that runs each job. By default it simulates.
    :param step_seconds: The length of a simulated step.
    :param phase_seconds: The length of each other phase, such as `Pending` or `Stopping`.
    :param quotas: The limits to start with. See the attribute `quotas`.
    :param rate_limits: Throttle at AWS's request rates.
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
        super().__init__(region)
        self._port, self._with_mlflow = port, mlflow
        self._initial = backend or SimulatedBackend(), step_seconds, phase_seconds, dict(quotas or {}), rate_limits
        self._gateway = Gateway(self, self.account)
        for kind in SERVED_APIS:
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
        """Restore the initial state. This also empties moto's S3, IAM and logs, which the whole process shares."""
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
        """A boto3 client for this service. It does not retry, so that a test sees each fault."""
        return self._session.create_client(
            service,
            region or self.region,
            endpoint_url=self.url,
            aws_access_key_id=access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def mount(self, route: Route) -> Callable[[], None]:
        """Offer `route` each request that the service has no handler for. Returns a function that removes the route."""
        self._gateway.routes.append(route)
        return lambda: self._gateway.routes.remove(route)

    # Jobs

    def script(self, *outcomes: Outcome, name: str = "", kind: str | None = None) -> None:
        """Give one outcome each, in order, to the next jobs of this kind whose names contain `name`.

        `kind` is `SFT`, `DPO`, `RLVR`, `RLAIF`, `AgentRFT`, `Evaluation`, `AgentRFTEvaluation` or `Training`.
        """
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
        """The jobs that have not ended."""
        return [job for job in self.jobs if job.running]

    def job(self, name_or_arn: str) -> LocalJob:
        """The job with this name or ARN."""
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
        """Add held or completed jobs in bulk, created `age` seconds ago. They are not checked, and write no files."""
        request, held, jobs = self.sample_request(kind, prefix), Outcome(hold=True), []
        document = json.loads(request.get("JobConfigDocument", "{}"))
        name_field = "JobName" if "JobName" in request else "TrainingJobName"
        with self.changed:
            account = self.account()
            if _BULK_GROUP not in self.registry.groups:
                self.create_group(_BULK_GROUP)
            group = None if kind == "Training" or kind not in KINDS else self.registry.group(_BULK_GROUP)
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
        """Give one outcome each, in order, to the next creates or updates of this kind whose names contain `name`.

        `kind` is `endpoint`, `component`, `import`, `custom model` or `deployment`.
        """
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
        self._gateway.check_pattern(operation, service)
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
        """Make matching calls fail, until the result's `clear()` is called.

        :param fault: `throttle`, `expired_token`, `invalid_key` and `access_denied` return those errors.
            `server_error` returns a 500, `unavailable` a 503, and `malformed` a truncated body. `drop` closes the
            connection before the call takes effect, and `lost_reply` closes it afterwards.
        :param operation: AWS's name, or a pattern such as `Describe*`. A pattern covers only SageMaker by default.
        :param service: Another service, such as `s3`, `logs` or `mlflow`.
        :param job: Only calls about a job whose name contains this.
        :param access_key: Only calls that are signed with this key.
        :param times: End the fault after this many calls.
        :param seconds: End the fault after this long.
        """
        if fault not in get_args(FaultKind):
            raise InvalidInputError(f"There is no fault {fault!r}. Choose one of {', '.join(get_args(FaultKind))}.")
        injected = Fault(fault, operation, service, job, access_key, times, time.monotonic() + seconds)
        return self._arm(self._gateway.faults, injected)

    def before(self, operation: str, callback: Callable[[Call], object], *, times: int | None = None) -> Fault:
        """Call back before a matching call has any effect. The caller waits meanwhile; other calls do not."""
        return self._arm(self._gateway.before, Fault(callback, operation, times=times))

    def after(self, operation: str, callback: Callable[[Call], object], *, times: int | None = None) -> Fault:
        """Call back once a matching call has had its effect, but before its reply is sent."""
        return self._arm(self._gateway.after, Fault(callback, operation, times=times))

    def _arm(self, faults: list[Fault], fault: Fault) -> Fault:
        self._gateway.check_pattern(fault.operation, fault.services)
        faults.append(fault)
        return fault

    def _restore_settings(self) -> None:
        self._gateway.reset()
        self.job_script, self.deployment_script = Script(Outcome()), Script(DeploymentOutcome())
        Samples.__init__(self, self.region)
        self.backend, self.step_seconds, self.phase_seconds, quotas, self.rate_limits = self._initial
        self.quotas, self.clock_skew = quotas, 0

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
