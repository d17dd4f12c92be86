"""The jobs of all of a task's tries. They are in its stored state, since Airflow wipes XComs when a try starts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.job import Job

TRIES_KEY = "agentrft_tries"
#: Together they keep the list under the 64 KB from which Airflow warns of a stored value.
MAX_JOBS, _MAX_REASON = 25, 1000


@dataclass(frozen=True)
class TriedJob:
    """A job as one try last saw it."""

    try_number: int
    name: str
    arn: str
    status: str
    #: Why it failed or was stopped.
    reason: str | None = None
    step: int = 0
    #: The model or checkpoint that it started from.
    source: str | None = None
    checkpoint: str | None = None
    package: str | None = None
    has_mlflow: bool = False

    @classmethod
    def of(cls, job: Job, try_number: int, stop_reason: str | None = None) -> TriedJob:
        reason = job.failure_reason or stop_reason
        return cls(
            try_number,
            job.name,
            job.arn,
            job.status,
            reason and reason[:_MAX_REASON],
            job.progress.step if job.progress else 0,
            job.source_model_package_arn or job.base_model_arn,
            job.resumable_checkpoint_arn,
            job.output_model_package_arn if job.makes_model and job.status != "Failed" else None,
            bool(job.mlflow and job.mlflow.resource_arn),
        )

    @property
    def finished(self) -> bool:
        return Job(self.name, "", self.arn, self.status).finished


@dataclass(frozen=True)
class Tries(Stored):
    stored_name = "list of a task's jobs"

    #: Oldest first. A job that a retry adopted is listed under both tries.
    jobs: tuple[TriedJob, ...] = ()

    def with_news(self, news: TriedJob) -> Tries:
        """Every try that had the job learns the news."""
        jobs = [replace(news, try_number=each.try_number) if each.arn == news.arn else each for each in self.jobs]
        return Tries(tuple(jobs if news in jobs else [*jobs, news])[-MAX_JOBS:])

    def last_of(self, try_number: int) -> TriedJob | None:
        return next((each for each in reversed(self.jobs) if each.try_number == try_number), None)

    def continued_by(self, job: Job) -> list[TriedJob]:
        """The jobs whose work `job` goes on with from their checkpoints, the latest first."""
        chain, source = [], job.source_model_package_arn
        for each in reversed(self.jobs):
            if source and each.checkpoint == source and each.arn != job.arn and each.source != source:
                chain.append(each)
                source = each.source
        return chain
