"""Adopts a task's job or creates it. The worker may crash at any line without paying for a job twice."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Protocol, TypeVar

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.errors import error_code, error_message, is_denied, is_transient
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import (
    AgentRFTError,
    CostCapBusyError,
    JobNotFoundError,
    LostContactError,
    RequestRefusedError,
)
from airflow_agentrft.jobs.clears import TryCounters
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import DETACHED_TAG, Owner
from airflow_agentrft.jobs.requests.step_args import StepArgs, new_job_name
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.jobs.submission.decision import Decision, checkpoint_to_resume, decide
from airflow_agentrft.jobs.submission.record import STATE_KEY, Fingerprint, Record, load_record

log = logging.getLogger(__name__)
T = TypeVar("T")


class Store(Protocol):
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: Any) -> None: ...


@dataclass(frozen=True)
class Plan:
    step_args: StepArgs
    #: Goes into the job's name, where a later List can find it.
    label: str = ""
    #: With `reuse`, a completed job that had the same request and data.
    reused: Job | None = None
    workload: Workload = field(default_factory=Workload)
    #: The job's price and estimate, still without a name.
    charge: Charge | None = None


class JobTask(Protocol):
    """What the lifecycle asks of a task. `JobTaskOperator` implements it."""

    def check_options(self) -> None:
        """Raise on a bad value of an option that is read only after the job exists."""

    def fingerprint(self, scheme: int) -> Fingerprint: ...

    def stages(self) -> int:
        """How many jobs the task runs in a row."""

    def plan_job(self, earlier: list[Job]) -> Plan:
        """Look up, check and price the request, given the finished stages. It changes nothing."""

    def prepare_job(self, plan: Plan) -> Plan:
        """Make the changes that a checked request needs, such as an upload. It may be repeated."""

    def admit_job(self, step_args: StepArgs) -> StepArgs:
        """Called before each create call. Returns the request as held to the cost caps, or raises."""

    def job_name_prefix(self) -> str: ...

    def job_owner(self) -> Owner: ...

    def run_after(self) -> datetime:
        """The earliest time at which its DAG run could start."""

    def unwanted_job(self) -> str | None:
        """The name of a job without a record that the task's cancelled trigger has set out to stop."""

    def queues_first(self) -> bool:
        """Whether it waits for a turn even before its first create call, as the instances of a mapped task must."""

    def quota_seconds(self) -> float | None:
        """How long it may wait for a slot."""

    def resumes_after_clear(self) -> bool:
        """Whether a clear after a failed job goes on from that job's checkpoint."""

    def data_version(self, step_args: StepArgs) -> str:
        """A digest of the data that the request names. Empty if the task does not check its data."""

    def data_changed_since(self, earlier: list[Job]) -> bool:
        """Whether these finished stages read data that has been replaced since."""

    def inputs_changed_since(self, first_stage: Job) -> bool:
        """Whether the arguments now name another model or dataset than this finished job had."""

    def clients_of(self, record: Record) -> AwsClients:
        """Clients for the connection and region of an earlier try, which the arguments may no longer name."""


@dataclass(frozen=True)
class Draining:
    """The task's previous job is stopping. The new one starts when it has ended."""

    job: Job
    record: Record


@dataclass(frozen=True)
class NeedsSlot:
    """The job is named but not created. `refusal` is the quota's message; without one the task only awaits its turn."""

    step_args: StepArgs
    refusal: str | None = None
    #: The job waits for the run's budget, which running jobs have reserved, and not for the quota.
    for_money: bool = False


def out_of_reach(record: Record, problem: str) -> str:
    identity = f"the connection {record.aws_conn_id!r}" if record.aws_conn_id else "boto3's own identity"
    return (
        f"An earlier try may have created job {record.name} in {record.region} through {identity}, which {problem}. "
        "Restore that access, so that the task can tell whether the job runs. If you cannot, check in AWS that the job "
        f"has ended. Then start a new DAG run, or delete the task's stored state {STATE_KEY!r} together with its copy, "
        "the Variable agentrft_state_... whose description names this task."
    )


def _charged(record: Record, plan: Plan, steps_before: int = 0) -> Record:
    """The record with the plan's price and estimate for its job. A job that the task itself paid for stays as it is."""
    known = record.charge
    if plan.reused:
        return record if known in record.charges else record.charged(known.reusing(plan.reused))
    charge = replace(plan.charge or known, name=known.name, named_on=known.named_on)
    return record.charged(replace(charge, steps_before=steps_before or known.steps_before))


@dataclass
class Submission:
    """Holds a task's record, and adopts or creates the job that it names. `Lifecycle` drives it."""

    task: JobTask
    store: Store
    aws: AwsClients
    aws_conn_id: str | None
    counters: TryCounters
    #: Seconds to keep trying through throttling and outages.
    retry_seconds: float
    record: Record | None = field(init=False)
    #: Changes when the task is cleared, and not when it is retried.
    generation: int = field(init=False)

    def __post_init__(self) -> None:
        self.record = record = load_record(self.store.get)
        self.generation = record.generation_at(self.counters) if record else self.counters.max_tries

    @property
    def current(self) -> Record:
        """The record, once a job has been named."""
        assert self.record is not None
        return self.record

    @property
    def cleared(self) -> bool:
        """Whether the task was cleared since the record was last written."""
        return self.record is not None and self.record.generation != self.generation

    def save(self, record: Record) -> Record:
        if record.generation == self.generation:
            record = record.seen_at(self.counters)
        if record != self.record:
            self.store.set(STATE_KEY, record.to_json())
            self.record = record
        return record

    def save_charge(self, charge: Charge) -> None:
        self.save(self.current.charged(charge))

    def advance(self, fingerprint: Fingerprint, *, has_turn: bool) -> Job | Draining | NeedsSlot:
        """Adopt the recorded job or create one. `has_turn` means that the task just woke from waiting for a slot."""
        record, old = self.record, self.recorded_job()
        decision = self._decide(old, fingerprint)
        if old and decision is Decision.ADOPT:
            log.info("Adopting job %s (%s), which this task started earlier.", old.name, old.status)
            self.save(self.current.adopted(self.generation))
            if not old.finished and self.task.job_owner().detached:
                self._mark_detached(old)
            return old
        earlier = record.earlier if record and decision is not Decision.RESTART_TASK else []
        if old and not old.finished:
            self._check_replacement(old, earlier)
            return self._drain(old)
        if record and decision is Decision.CREATE and has_turn and record.step_args:
            return self._create(StepArgs.from_json(record.step_args))

        starts_again = decision is Decision.RESTART_STAGE or self.cleared
        if earlier and starts_again and self.retrying(lambda: self.task.data_changed_since(earlier)):
            log.warning("The data has changed since job %s read it, so the task starts over.", earlier[0].name)
            earlier = []
        plan = self.retrying(lambda: self.task.prepare_job(self.task.plan_job(earlier)))
        # The name holds a digest of the data, for `reuse`. So it is kept only if the data has not changed since.
        if record and decision is Decision.CREATE and record.label == plan.label and not plan.reused:
            self.save(_charged(self.current.name_kept(self.generation), plan))
        else:
            self._name(plan, fingerprint, earlier, self._checkpoint(decision, old, plan), old)
        if plan.reused:
            log.info("Reusing job %s, which had the same request and the same data.", plan.reused.name)
            return plan.reused
        if self.task.queues_first() and not has_turn:
            return NeedsSlot(plan.step_args)
        return self._create(plan.step_args)

    def start_next_stage(self, finished: Job, fingerprint: Fingerprint) -> None:
        """Name the next job of a task that runs several in a row. `advance` then creates it."""
        earlier = [*self.current.earlier, finished]
        self._name(self.retrying(lambda: self.task.plan_job(earlier)), fingerprint, earlier, None, finished)

    def recorded_job(self) -> Job | None:
        record = self.record
        if record is None:
            return None
        try:
            return self.retrying(lambda: self._api_of(record).find(record.name, record.kind))
        except Exception as error:
            if is_denied(error):
                raise LostContactError(out_of_reach(record, f"is denied: {error_message(error)}")) from error
            raise

    def abandon(self) -> None:
        """Stop the recorded job, noting first that the stop is ours."""
        self.save(self.current.abandoning())
        self.stop()

    def stop(self) -> None:
        record = self.current
        try:
            self.retrying(lambda: self._api_of(record).stop(record.name, record.kind))
        except JobNotFoundError:
            log.info("Job %s does not exist, so there is nothing to stop.", record.name)

    def retrying(self, call: Callable[[], T]) -> T:
        return retry_transient(call, self.retry_seconds)

    def _decide(self, old: Job | None, fingerprint: Fingerprint) -> Decision:
        if self.record is None:
            return Decision.RESTART_TASK
        same_arguments = self.record.fingerprint == fingerprint.in_region(self.aws.region)
        return decide(
            self.record,
            old,
            same_arguments=same_arguments,
            cleared=self.cleared,
            resume=self.task.resumes_after_clear(),
        )

    def _check_replacement(self, old: Job, earlier: list[Job]) -> None:
        """Check the new request before the old job is stopped, so that a typo does not cost a running job."""
        if old.status != "InProgress" or self.current.abandoned:
            return
        try:
            self.retrying(lambda: self.task.plan_job(earlier))
        except Exception as error:
            self.save(self.current.left_running())
            if isinstance(error, AgentRFTError):
                note = f"Job {old.name} from an earlier try still runs. Undo the change and clear the task to adopt it."
                error.args = (f"{error}\n{note}",)
            raise

    def _mark_detached(self, job: Job) -> None:
        """Tag a job that this try will not wait for. Without the tag, it would look like an orphan."""
        request = {"ResourceArn": job.arn, "Tags": [{"Key": DETACHED_TAG, "Value": "true"}]}
        try:
            self.retrying(lambda: self._aws_of(self.current).client("sagemaker").add_tags(**request))
        except Exception as error:
            log.warning("Could not tag job %s as detached: %s", job.name, error_message(error))

    def _drain(self, old: Job) -> Draining:
        log.info("Job %s is from before this task was cleared, changed or timed out. Stopping it.", old.name)
        noted = self.save(self.current.abandoning())
        if old.status == "InProgress":
            self.stop()
        return Draining(old, noted)

    def _name(
        self, plan: Plan, fingerprint: Fingerprint, earlier: list[Job], checkpoint: str | None, old: Job | None = None
    ) -> None:
        record = Record(
            name=plan.reused.name if plan.reused else new_job_name(self.task.job_name_prefix(), plan.label),
            kind=plan.step_args.kind,
            fingerprint=fingerprint.in_region(self.aws.region),
            fingerprint_scheme=fingerprint.scheme,
            generation=self.generation,
            region=self.aws.region,
            aws_conn_id=self.aws_conn_id,
            checkpoint=checkpoint,
            label=plan.label,
            jobs=self.record.jobs if self.record else (),
            reused=plan.reused is not None,
        ).building_on(earlier)
        if old:  # It may have ended while no worker looked.
            record = record.having_seen(old)
        # A resumed job that failed before its first step reports none, and hands on the checkpoint that it was given.
        reported = old.progress.step if old and old.progress else 0
        record = _charged(record, plan, max(reported, self.current.charge.steps_before) if checkpoint else 0)
        self.save(record.adopted(self.generation) if plan.reused else record)

    def _create(self, step_args: StepArgs) -> Job | NeedsSlot:
        try:
            admitted = self.task.admit_job(step_args)
        except CostCapBusyError as busy:
            return NeedsSlot(step_args, str(busy), for_money=True)
        record = self.save(self.current.creating(self.aws_conn_id))
        api = JobClient(self.aws.client)
        tags = self.task.job_owner().tags(beside=[tag["Key"] for tag in step_args.request.get("Tags", ())])
        request = admitted.wire_request(record.name, tags, record.checkpoint)
        try:
            arn = self.retrying(lambda: api.create(record.kind, request))
        except Exception as error:
            # After a lost reply, the repeat is refused because of the job that the first call made.
            return self.recorded_job() or self._refused(error, step_args)
        log.info("Created job %s", arn)
        try:
            return api.describe(record.name, record.kind)
        except Exception as error:
            log.info("The new job cannot be described yet: %s", error)
            return Job(record.name, record.kind, arn, "InProgress", created_at=api.now())

    def _refused(self, error: Exception, step_args: StepArgs) -> Job | NeedsSlot:
        code = error_code(error)
        if code == "ResourceLimitExceeded":
            return NeedsSlot(step_args, error_message(error))
        if not code or code == "ResourceInUse" or is_transient(error):
            raise error
        if self.current.checkpoint and code == "ValidationException":
            log.warning("SageMaker refused to resume (%s). Training starts over.", error_message(error))
            self.save(self.current.without_checkpoint())
            return self._create(step_args)
        raise RequestRefusedError(
            f"SageMaker refused job {self.current.name}: {code}: {error_message(error)}"
        ) from error

    def _checkpoint(self, decision: Decision, old: Job | None, plan: Plan) -> str | None:
        if self.record is None or plan.reused:
            return None
        options = {"cleared": self.cleared, "resume": self.task.resumes_after_clear()}
        return checkpoint_to_resume(self.record, old, decision, label=plan.label, **options)

    def _api_of(self, record: Record) -> JobClient:
        return JobClient(self._aws_of(record).client)

    def _aws_of(self, record: Record) -> AwsClients:
        same = (record.aws_conn_id, record.region) == (self.aws_conn_id, self.aws.region)
        return self.aws if same else self.task.clients_of(record)
