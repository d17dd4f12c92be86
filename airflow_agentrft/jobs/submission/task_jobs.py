"""The one list of a task's jobs, over all its tries and clears. The caps, later stages, panel and links all read it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.job import ENDED_STATUSES, Job

#: Where a task without a record keeps the list: a sensor. Release 0.2's operators also kept a part of theirs here.
JOBS_KEY = "agentrft_tries"
#: Airflow warns of a stored value from 64 KB.
_MAX_REASON = 500


@dataclass(frozen=True)
class TaskJob:
    """A job that the task has named or watched, as a worker last saw it."""

    name: str
    #: None if the task only watched the job.
    charge: Charge | None = None
    #: The whole job, kept only while it is a finished stage that the task's current job builds on.
    stage: Job | None = None
    #: The tries that had the job. Empty, like the fields below, until it is seen to exist.
    tries: tuple[int, ...] = ()
    arn: str = ""
    status: str = "Unknown"
    #: Why it failed or was stopped.
    reason: str | None = None
    step: int = 0
    #: The model or checkpoint that it started from.
    source: str | None = None
    checkpoint: str | None = None
    package: str | None = None
    has_mlflow: bool = False

    @property
    def finished(self) -> bool:
        return self.status in ENDED_STATUSES

    def seen_as(self, job: Job, try_number: int | None = None, stop_reason: str | None = None) -> TaskJob:
        reason = job.failure_reason or stop_reason or self.reason
        return replace(
            self,
            tries=tuple(sorted({*self.tries, try_number})) if try_number else self.tries,
            arn=job.arn,
            status=job.status,
            reason=reason and reason[:_MAX_REASON],
            step=job.progress.step if job.progress else 0,
            source=job.source_model_package_arn or job.base_model_arn,
            checkpoint=job.resumable_checkpoint_arn,
            package=job.output_model_package_arn if job.makes_model and job.status != "Failed" else None,
            has_mlflow=bool(job.mlflow and job.mlflow.resource_arn),
        )


@dataclass(frozen=True)
class TaskJobs(Stored):
    stored_name = "list of a task's jobs"
    stored_version = 2

    #: Oldest first, each once.
    jobs: tuple[TaskJob, ...] = ()

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        """Release 0.2 listed a job once for each try that had it."""
        if version > 1:
            return value
        by_name: dict[str, Json] = {}
        for job in value.get("jobs", ()):
            tries = by_name.get(job.get("name"), {}).get("tries", [])
            by_name[job.get("name")] = job | {"tries": [*tries, job.get("try_number")]}
        return value | {"jobs": list(by_name.values())}

    @property
    def seen(self) -> list[TaskJob]:
        """The jobs that some try has had."""
        return [each for each in self.jobs if each.tries]

    def named(self, name: str) -> TaskJob:
        """A blank entry if the job is not listed."""
        return next((each for each in self.jobs if each.name == name), TaskJob(name))

    def last_of(self, try_number: int) -> TaskJob | None:
        return next((each for each in reversed(self.jobs) if try_number in each.tries), None)

    def continued_by(self, job: Job) -> list[TaskJob]:
        """The jobs whose work `job` goes on with from their checkpoints, the latest first."""
        chain, source = [], job.source_model_package_arn
        for each in reversed(self.jobs):
            if source and each.checkpoint == source and each.arn != job.arn and each.source != source:
                chain.append(each)
                source = each.source
        return chain

    def updated(self, *jobs: TaskJob) -> tuple[TaskJob, ...]:
        """The list with these entries added. Each replaces any entry of the same name."""
        return tuple({each.name: each for each in (*self.jobs, *jobs)}.values())

    def having_seen(self, job: Job, try_number: int | None = None, stop_reason: str | None = None) -> Self:
        """Update the job's entry. With `try_number`, also note that this try had the job."""
        return replace(self, jobs=self.updated(self.named(job.name).seen_as(job, try_number, stop_reason)))
