"""What is known about one job. `LocalJob` moves it through its statuses, and a back end reports into it."""

import itertools
import threading

from airflow_agentrft.local.service.account import Account
from airflow_agentrft.local.service.jobs.metric_names import local_only
from airflow_agentrft.local.service.jobs.outcomes import Outcome
from airflow_agentrft.local.service.jobs.spec import JobSpec
from airflow_agentrft.local.service.mlflow_server import Run

_NUMBERS = itertools.count()


class JobState:
    """A `bare` job is one added in bulk: it has no runtime cap, and writes no log and no files."""

    def __init__(
        self, account: Account, spec: JobSpec, outcome: Outcome, *, label: str, bare: bool, age: float
    ) -> None:
        self.account, self.spec, self.outcome, self.bare = account, spec, outcome, bare
        self.name, self.kind, self.request, self.document = spec.name, spec.kind, spec.request, spec.document
        self.arn = account.arn(f"{spec.namespace}/{spec.name}")
        self.number = next(_NUMBERS)
        self.label = label
        self.status, self.secondary_status = "InProgress", "Starting"
        self.created = self.modified = round(account.now() - age, 3)
        self.transitions: list[tuple[str, float]] = [("Starting", self.created)]
        self.ended: float | None = None
        self.failure_reason: str | None = None
        self.package_arn: str | None = None
        self.stop_calls = 0
        self.first_step = spec.source.step + 1 if self.resumes and spec.source else 1
        self.current_step = self.first_step - 1
        self.total_steps = self.steps_per_epoch = 0
        self.tokens: dict[str, int] = {}
        self.metrics: dict[str, list[tuple[int, float]]] = {}
        self.mlflow_run: Run | None = None
        self.interrupted: threading.Event | None = None

    def __repr__(self) -> str:
        return f"<{self.kind} job {self.name}: {self.status}>"

    @property
    def running(self) -> bool:
        """Whether it holds a quota slot, as it does while `Stopping`."""
        return self.ended is None

    @property
    def started(self) -> bool:
        """False only for the moment in which a held job is not yet ready to be stepped."""
        return self.secondary_status not in (("Starting", "Pending", "Downloading") if self.outcome.hold else ())

    @property
    def resumes(self) -> bool:
        return self.kind == "AgentRFT" and self.spec.source is not None and self.spec.source.is_checkpoint

    @property
    def local_only_metrics(self) -> list[str]:
        """The names that it has reported, and that the same job on AWS is not known to report."""
        return local_only(self.spec, list(self.metrics))

    @property
    def tags(self) -> dict[str, str]:
        """The job's tags."""
        return dict(self.account.tags.get(self.arn, {}))

    def log(self, line: str) -> None:
        """Add a line to its CloudWatch log."""
        if self.spec.in_job_api:
            group, stream = f"/aws/sagemaker/Job/{self.kind}", f"{self.name}/main"
        else:
            group, stream = "/aws/sagemaker/TrainingJobs", f"{self.name}/algo-1-{int(self.created)}"
        self.account.cloud.storage.append_log(self.account.region, group, stream, line)
