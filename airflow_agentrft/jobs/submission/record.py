"""What a task remembers about its job between tries. Each transition checks the phase that it starts from."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from airflow_agentrft.errors import AgentRFTError, InvalidInputError
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.clears import TryCounters
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.submission.task_jobs import JOBS_KEY, TaskJobs
from airflow_agentrft.rendered import digest

STATE_KEY = "agentrft_job"

#: named: the job may or may not exist. deferred: a trigger watches it. running: it exists and only a worker, or
#: nobody, watches it. done: the task has acted on its outcome.
Phase = Literal["named", "deferred", "running", "done"]

#: Which arguments a fingerprint covers. Release 0.1 took the template fields.
FROM_TEMPLATE_FIELDS = 1
FROM_REQUEST_FIELDS = 2


@dataclass(frozen=True)
class Fingerprint:
    """Tells whether two tries of a task ask for the same job."""

    #: A digest of the arguments that describe the job.
    arguments: str
    scheme: int = FROM_REQUEST_FIELDS

    def in_region(self, region: str) -> str:
        return digest([self.arguments, region])


@dataclass(frozen=True, kw_only=True)
class Record(TaskJobs):
    """The task's jobs, and the state of the current one."""

    stored_name = "task state"

    name: str
    kind: JobKind
    #: Digest of the task's arguments. Looked-up values stay out: a recipe updated by AWS must not stop a healthy job.
    fingerprint: str
    #: Changes when the task is cleared, and not when it is retried.
    generation: int
    region: str
    aws_conn_id: str | None = None
    phase: Phase = "named"
    #: When `execution_timeout` runs out, in epoch seconds.
    deadline: float | None = None
    #: We stopped the job after a clear, a change or a timeout, and do not want its result.
    abandoned: bool = False
    #: Why a stop condition, a cap or the Stop button ended the job. The task still wants its model.
    stop_reason: str | None = None
    checkpoint: str | None = None
    #: The digest of the request and data that `name` holds, for `reuse`.
    label: str = ""
    #: Kept only while waiting for a slot, to spare each wake-up the lookups and the dataset check.
    step_args: dict[str, Any] | None = None
    #: Of the data as it was checked for `step_args`. Empty if it was not checked.
    data_version: str = ""
    fingerprint_scheme: int = FROM_TEMPLATE_FIELDS
    #: Airflow's counters in the latest try of this generation.
    counters: TryCounters | None = None
    #: The job is another task's, or an earlier try's, with the same request and data.
    reused: bool = False

    @property
    def charge(self) -> Charge:
        return self.named(self.name).charge or Charge(self.name, self.kind, self.region, self.aws_conn_id)

    @property
    def charges(self) -> list[Charge]:
        return [each.charge for each in self.jobs if each.charge]

    @property
    def earlier(self) -> list[Job]:
        """The finished stages of a task that runs several jobs in a row."""
        return [each.stage for each in self.jobs if each.stage]

    def charged(self, charge: Charge) -> Record:
        return replace(self, jobs=self.updated(replace(self.named(charge.name), charge=charge)))

    def building_on(self, stages: list[Job]) -> Record:
        by_name = {job.name: job for job in stages}
        return replace(self, jobs=tuple(replace(each, stage=by_name.get(each.name)) for each in self.jobs))

    def with_fingerprint(self, new: Fingerprint) -> Record:
        return replace(self, fingerprint=new.in_region(self.region), fingerprint_scheme=new.scheme)

    def seen_at(self, counters: TryCounters) -> Record:
        return replace(self, counters=counters)

    def name_kept(self, generation: int) -> Record:
        """A later try will create the job that an earlier one only named."""
        return replace(self._in("named"), generation=generation, abandoned=False, step_args=None)

    def queued(self, step_args: dict[str, Any] | None, data_version: str, deadline: float | None) -> Record:
        return replace(self._in("named"), step_args=step_args, data_version=data_version, deadline=deadline)

    def without_request(self) -> Record:
        """The request that waited is out of date, so the task builds and checks another."""
        return replace(self, step_args=None, data_version="")

    def creating(self, aws_conn_id: str | None) -> Record:
        """The connection may have been corrected since the name was chosen."""
        return replace(self._in("named"), aws_conn_id=aws_conn_id)

    def without_checkpoint(self) -> Record:
        return replace(self._in("named"), checkpoint=None).charged(replace(self.charge, steps_before=0))

    def adopted(self, generation: int) -> Record:
        """From any phase: this try takes the recorded job as its own."""
        return replace(self, generation=generation, phase="running", abandoned=False, step_args=None)

    def left_running(self) -> Record:
        """From any phase: the job's replacement was refused, so the next try must be able to adopt the job."""
        return replace(self, phase="running")

    def abandoning(self) -> Record:
        """From any phase: we are about to stop the job, and do not want its result."""
        return replace(self, abandoned=True)

    def watched(self, *, by_trigger: bool, deadline: float | None) -> Record:
        phase: Phase = "deferred" if by_trigger else "running"
        return replace(self._in("named", "running"), phase=phase, deadline=deadline, step_args=None)

    def unwatched(self) -> Record:
        """The try ends without the job's result, so the next one must adopt the job even after a clear."""
        return replace(self._in("deferred", "running"), phase="running")

    def stopped_for(self, stop_reason: str | None) -> Record:
        return replace(self._in("deferred", "running"), stop_reason=stop_reason)

    def done(self) -> Record:
        return replace(self._in("deferred", "running"), phase="done")

    def _in(self, *phases: Phase) -> Record:
        if self.phase not in phases:
            raise AgentRFTError(
                f"The record of job {self.name} is in phase {self.phase!r}, but this step needs "
                f"{' or '.join(map(repr, phases))}. If the task state {STATE_KEY!r} was not edited, report this as a "
                "bug. A retry finds the job again."
            )
        return self

    # Reading what earlier releases stored.

    def generation_at(self, now: TryCounters) -> int:
        """The task's generation in this try. Release 0.1 kept no counters, and used max_tries as the generation."""
        if self.counters is None:
            return now.max_tries
        return max(self.generation + 1, now.max_tries) if now.follows_a_clear(self.counters) else self.generation

    def with_new_fingerprint(self, old: Fingerprint, new: Fingerprint) -> Record:
        """Replace a fingerprint that release 0.1 took, if the arguments still match it."""
        return self.with_fingerprint(new) if self.fingerprint == old.in_region(self.region) else self

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        """Format 1 listed the finished stages apart from the charges. Release 0.1 kept no charges."""
        if version > 1:
            return value
        stages = {job.get("name"): job for job in value.get("earlier", ())}
        place = {key: value.get(key) for key in ("region", "aws_conn_id")}
        charges = value.get("charges") or [
            {"name": job.get("name"), "kind": job.get("kind"), **place} for job in (*stages.values(), value)
        ]
        jobs = [{"name": each.get("name"), "charge": each, "stage": stages.get(each.get("name"))} for each in charges]
        return value | {"jobs": jobs}


def load_record(get: Callable[[str], Any]) -> Record | None:
    """`get` reads one key of the task's stored state."""
    if not (stored := get(STATE_KEY)):
        return None
    record = Record.from_json(stored)
    if stored["version"] == 1:  # What the panel shows of each job was under a key of its own.
        with suppress(InvalidInputError):
            for seen in _watched_jobs(get).jobs:
                known = record.named(seen.name)
                record = replace(record, jobs=record.updated(replace(seen, charge=known.charge, stage=known.stage)))
    return record


def load_jobs(get: Callable[[str], Any]) -> TaskJobs:
    """The jobs of an operator or of a sensor."""
    return load_record(get) or _watched_jobs(get)


def _watched_jobs(get: Callable[[str], Any]) -> TaskJobs:
    return TaskJobs.from_json(stored) if (stored := get(JOBS_KEY)) else TaskJobs()
