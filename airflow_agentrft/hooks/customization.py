"""SageMaker customization jobs from `@task` code."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowNotFoundException

from airflow_agentrft import rendered
from airflow_agentrft.aws.clients import AwsClients, share_service_models
from airflow_agentrft.errors import ConnectionMissingError, InvalidInputError, JobFailedError, JobNotFoundError
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.following import looks, until_finished
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.outcome import raise_unless_succeeded
from airflow_agentrft.jobs.progress_log import ProgressLog
from airflow_agentrft.runtime import installation
from airflow_agentrft.runtime.compat import amazon

if TYPE_CHECKING:
    from airflow.sdk import Connection

    from airflow_agentrft.jobs.cost.prices import PriceList
    from airflow_agentrft.stopping import Point

DEFAULT_CONN_ID = "aws_default"


class CustomizationHook(BaseHook):
    """Reads, waits for and stops SageMaker jobs, and looks up the models that they made.

    Wherever a method takes ``job``, it accepts a `Job`, an ARN or a name. The hook's four arguments mean the same as on
    the operators.
    """

    def __init__(
        self,
        aws_conn_id: str | None = DEFAULT_CONN_ID,
        *,
        region_name: str | None = None,
        verify: bool | str | None = None,
        botocore_config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.aws_conn_id = rendered.text("aws_conn_id", aws_conn_id)
        self.region_name = rendered.text("region_name", region_name)
        self.verify = {"true": True, "false": False}.get(str(verify).lower(), rendered.text("verify", verify))
        self.botocore_config = rendered.mapping("botocore_config", botocore_config)

    @cached_property
    def connection(self) -> Connection | None:
        """None means boto3's own credential chain. Only the default connection may be absent."""
        if self.aws_conn_id is None:
            return None
        try:
            return self.get_connection(self.aws_conn_id)
        except AirflowNotFoundException:
            if self.aws_conn_id == DEFAULT_CONN_ID:
                return None
            raise ConnectionMissingError(
                f"The Airflow connection {self.aws_conn_id!r} was not found. Create it, or correct aws_conn_id."
            ) from None

    @cached_property
    def aws(self) -> AwsClients:
        from botocore.config import Config

        session, settings = amazon.session_and_settings(
            self.connection,
            region_name=self.region_name,
            verify=self.verify,
            botocore_config=Config(**self.botocore_config) if self.botocore_config else None,
        )
        if not session.region_name:
            raise InvalidInputError("No AWS region is set. Pass region_name, or add it to the connection's extra.")
        share_service_models(session)
        return AwsClients(
            session,
            verify=settings.verify,
            config=settings.botocore_config,
            endpoint_for=settings.get_service_endpoint_url,
        )

    def client(self, service: str) -> Any:
        """Return a boto3 client for any service, on this hook's connection."""
        return self.aws.client(service)

    def get_conn(self) -> Any:
        """Return a boto3 client for SageMaker."""
        return self.client("sagemaker")

    def settings(self) -> dict[str, Any]:
        """Arguments that give another process a hook with the same identity. They hold no secret."""
        if any(
            "@" in urlsplit(f"//{url.split('//')[-1]}").netloc
            for url in self.botocore_config.get("proxies", {}).values()
        ):
            raise InvalidInputError(
                "botocore_config holds a proxy password, which Airflow would store as plain text. "
                "Move `proxies` to `config_kwargs` in the connection's extra."
            )
        return {
            "aws_conn_id": self.aws_conn_id if self.connection else None,
            "region_name": self.aws.region,
            "verify": self.verify,
            "botocore_config": self.botocore_config,
        }

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> CustomizationHook:
        """The hook that `settings()` described, and never one with another identity."""
        hook = cls(**settings)
        try:
            found = hook.connection is not None or hook.aws_conn_id is None
        except ConnectionMissingError:
            found = False
        if not found:
            raise ConnectionMissingError(
                f"The Airflow connection {hook.aws_conn_id!r} exists on the worker but not in this process. "
                "Give the triggerer and the API server the same connections and secrets backend as the workers."
            )
        return hook

    @cached_property
    def _jobs(self) -> JobClient:
        return JobClient(self.client)

    def now(self) -> datetime:
        """Return the time on SageMaker's clock, which may differ from this machine's."""
        return self._jobs.now()

    def get_job(self, job: Job | str, kind: str | None = None) -> Job:
        """Return the job as it is now. ``kind`` is needed only if jobs of different kinds have the same name."""
        return self._jobs.attach(job.arn if isinstance(job, Job) else job, kind)

    def refresh(self, job: Job) -> Job:
        """Return a newer and complete snapshot of a job."""
        return self.get_job(job)

    def list_jobs(
        self,
        kind: str | None = None,
        *,
        status: str | None = None,
        name_contains: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        modified_after: datetime | None = None,
        modified_before: datetime | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Yield jobs, newest first, with only their names, statuses and times. `refresh` gets the other fields.

        ``kind`` is ``"TrainingJob"``, ``"AgentRFT"``, ``"AgentRFTEvaluation"``, or a technique such as ``"DPO"``. AWS
        cannot list by technique, so that costs one Describe call for each training job.
        """
        jobs = self._jobs.search(
            kind,
            status=status,
            name_contains=name_contains,
            created_after=created_after,
            created_before=created_before,
            modified_after=modified_after,
            modified_before=modified_before,
        )
        return islice(jobs, limit)

    def wait(
        self, job: Job | str, *, poll_interval: float = 5, timeout: float | timedelta | None = None, check: bool = True
    ) -> Job:
        """Block until the job ends, and return it. With ``check``, raise an error unless it succeeded.

        After ``timeout``, this raises `JobTimeoutError` and leaves the job running.
        """
        first = current = self.get_job(job)
        progress_log = ProgressLog(first)
        for current in until_finished(self._jobs, first, poll_interval, rendered.seconds("timeout", timeout)):
            for line in progress_log.news(current, self.now()):
                self.log.info("%s", line)
        if check:
            raise_unless_succeeded(self.aws, current)
        return current

    def stop(self, job: Job | str, kind: str | None = None) -> Job:
        """Ask SageMaker to stop the job, and return at once. A job that has ended is left alone."""
        current = self.get_job(job, kind)
        if current.status != "InProgress":
            return current
        self._jobs.stop(current.name, current.kind)
        return self.refresh(current)

    def delete(
        self, job: Job | str, *, wait: bool = False, poll_interval: float = 5, timeout: float | timedelta | None = None
    ) -> None:
        """Delete a finished job's record. Its model packages and its files in S3 stay."""
        known = job if isinstance(job, Job) else self.get_job(job)
        self._jobs.delete(known.name, known.kind)
        if not wait:
            return
        with suppress(JobNotFoundError):  # Which is what we wait for.
            for current in looks(self._jobs, known, poll_interval, rendered.seconds("timeout", timeout)):
                if current.status == "DeleteFailed":
                    raise JobFailedError(f"Job {known.name} could not be deleted: {current.failure_reason}")

    def get_metrics(self, job: Job | str, names: Iterable[str] | None = None) -> dict[str, list[Point]]:
        """Return each metric's points from MLflow. The dict is empty until the job has a run there."""
        from airflow_agentrft.jobs.results.history import mlflow_run_of

        if (source := mlflow_run_of(self.aws, self.get_job(job))) is None:
            return {}
        reader, run_id = source
        return reader.history(run_id, list(reader.latest(run_id) if names is None else names))

    def compare(
        self, baseline: Job | str, candidate: Job | str, by: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Compare two evaluations row by row. Name each by its job, its output folder or its ``rows_uri``.

        Returns a dict. ``rows`` is the number of rows compared. ``metrics`` gives each metric's ``baseline``,
        ``candidate``, ``gain`` and ``stderr``, and how many rows got ``better`` and ``worse``. ``slices`` gives the
        same for each value of the fields in ``by``.
        """
        from airflow_agentrft.registry.pairs import PairedRows

        before, after = (each.arn if isinstance(each, Job) else each for each in (baseline, candidate))
        return PairedRows.read(before, after, lambda: self.aws).summary(rendered.names(by))

    def lineage(self, package: str) -> dict[str, Any]:
        """Return a dict that says which data, code and jobs made a package, and who approved it."""
        from airflow_agentrft.registry.origin.lineage import lineage

        return lineage(self.aws, package, self.price_list)

    @cached_property
    def price_list(self) -> PriceList:
        from airflow_agentrft.jobs.cost.prices import PriceList

        folder = conf.get("agentrft", "price_cache", fallback=None)
        cache = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), folder).expanduser() if folder else None
        return PriceList(self.aws, conf.get("agentrft", "prices", fallback=None), cache)

    def run_cost(self, dag_id: str, run_id: str) -> dict[str, Any]:
        """Return what a DAG run's jobs in this region have cost, over all tries.

        In the dict, ``jobs`` has a row for each job and ``usd`` is the total. It is None if any job's cost is unknown.
        """
        from airflow_agentrft.jobs.cost.report import cost_report

        names = []
        with suppress(ImportError):  # Outside a task there is no Airflow to ask, and every Airflow's jobs count.
            names = installation.known_names()
        return cost_report(self.aws, self.price_list, dag_id=dag_id, run_id=run_id, installations=names)

    def get_mlflow_url(self, job: Job | str) -> str:
        """Return a presigned link to the job's MLflow run. It is a credential, so keep it out of logs and XComs."""
        from airflow_agentrft.jobs.results.metrics import presigned_url

        current = self.get_job(job)
        if not (run := current.mlflow) or not run.resource_arn:
            raise InvalidInputError(f"Job {current.name} does not log to MLflow. Set mlflow_resource_arn on the task.")
        return presigned_url(self.get_conn(), run.resource_arn, run.experiment_id, run.run_id)

    def chat(
        self,
        deployment: Mapping[str, Any] | str,
        messages: str | Sequence[Mapping[str, Any]],
        **options: Any,
    ) -> Any:
        """Send text or chat messages to a deployed model, and return its answer. This waits through a cold start.

        ``deployment`` is the output of a deploying task, an endpoint's name, ``"endpoint/adapter"``, or a Bedrock ARN.

        ``options`` are those of OpenAI's chat API, such as ``max_tokens``, ``temperature`` and ``tools``. The answer is
        text. With ``tools`` it is the whole message, with ``role``, ``content`` and ``tool_calls``.
        """
        from airflow_agentrft.serving.chat import chat

        return chat(self.aws, deployment, messages, **options)
