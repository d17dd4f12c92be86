"""What a task remembers about its job between tries. Each method is one transition of the table in architecture.md."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from airflow_agentrft.formats import Stored
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.submission.fingerprint import FROM_TEMPLATE_FIELDS, Fingerprint
from airflow_agentrft.jobs.submission.generation import TryCounters

STATE_KEY = "agentrft_job"

#: named: the job may or may not exist. deferred: a trigger watches it. running: it exists and only a worker, or
#: nobody, watches it. done: the task has acted on its outcome.
Phase = Literal["named", "deferred", "running", "done"]


@dataclass(frozen=True)
class Record(Stored):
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
    #: We stopped the job in order to be rid of it.
    abandoned: bool = False
    #: We stopped the job in order to keep its model.
    stop_reason: str | None = None
    checkpoint: str | None = None
    #: The digest of the request and data that `name` holds, for `reuse`.
    label: str = ""
    #: The finished stages of a task that runs several jobs in a row.
    earlier: list[Job] = field(default_factory=list)
    #: Kept only while waiting for a slot, to spare each wake-up the lookups and the dataset check.
    step_args: dict[str, Any] | None = None
    fingerprint_scheme: int = FROM_TEMPLATE_FIELDS
    #: Airflow's counters in the latest try of this generation.
    counters: TryCounters | None = None
    #: Every job that the task has named, over all its tries and clears. The current one is among them.
    charges: list[Charge] = field(default_factory=list)
    #: The job is another task's, or an earlier try's, with the same request and data.
    reused: bool = False

    @property
    def charge(self) -> Charge:
        known = next((each for each in self.charges if each.name == self.name), None)
        return known or Charge(self.name, self.kind, self.region, self.aws_conn_id)

    def charged(self, charge: Charge) -> Record:
        by_name = {each.name: each for each in (*self.charges, charge)}
        return replace(self, charges=list(by_name.values()))

    def name_kept(self, generation: int) -> Record:
        """A later try will create the job that an earlier one only named."""
        return replace(self, generation=generation, abandoned=False, step_args=None)

    def seen_at(self, counters: TryCounters) -> Record:
        return replace(self, counters=counters)

    def queued(self, step_args: dict[str, Any] | None) -> Record:
        return replace(self, step_args=step_args)

    def creating(self, aws_conn_id: str | None) -> Record:
        """The connection may have been corrected since the name was chosen."""
        return replace(self, aws_conn_id=aws_conn_id)

    def without_checkpoint(self) -> Record:
        return replace(self, checkpoint=None).charged(replace(self.charge, steps_before=0))

    def adopted(self, generation: int) -> Record:
        return replace(self, generation=generation, phase="running", abandoned=False, step_args=None)

    def watched(self, *, by_trigger: bool, deadline: float | None) -> Record:
        return replace(self, phase="deferred" if by_trigger else "running", deadline=deadline, step_args=None)

    def unwatched(self) -> Record:
        """The try ends without the job's result, so the next one must adopt the job even after a clear."""
        return replace(self, phase="running")

    def abandoning(self) -> Record:
        return replace(self, abandoned=True)

    def kept(self, stop_reason: str | None) -> Record:
        return replace(self, stop_reason=stop_reason)

    def done(self) -> Record:
        return replace(self, phase="done")

    def refingerprinted(self, fingerprint: Fingerprint) -> Record:
        return replace(self, fingerprint=fingerprint.of_work_in(self.region), fingerprint_scheme=fingerprint.scheme)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        record = super().from_json(stored)
        if record.charges:
            return record
        # Release 0.1 kept no charges, and forgot all jobs but these.
        earlier = [replace(record.charge, name=job.name, kind=job.kind) for job in record.earlier]
        return replace(record, charges=[*earlier, record.charge])
