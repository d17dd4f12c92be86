"""One task's spending: it prices each request, creates jobs only within the caps, and records what they cost."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Protocol

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import CostCapBusyError, CostCapError
from airflow_agentrft.jobs.cost.accounting import CAVEAT, JobCost, TaskCost
from airflow_agentrft.jobs.cost.caps import CapGuard, Caps
from airflow_agentrft.jobs.cost.charges import ROUNDING, Charge
from airflow_agentrft.jobs.cost.estimates import estimate
from airflow_agentrft.jobs.cost.prices import NoPriceError, PriceList, dollars
from airflow_agentrft.jobs.cost.run_budget import Others, RunBudget
from airflow_agentrft.jobs.cost.unchecked_data import measure
from airflow_agentrft.jobs.job import DEFAULT_RUNTIME, Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.workload import Workload
from airflow_agentrft.jobs.results.metrics import MetricsUnavailableError, MlflowClient
from airflow_agentrft.stopping import Point

log = logging.getLogger(__name__)

_ANSWERS = "inference_data_s3_path"
_NO_PRICE = "No job was created, because the task has a cost cap and the job's price is unknown."


class StoredCharges(Protocol):
    @property
    def charges(self) -> Sequence[Charge]:
        """One for each job that the task has named, over all its tries and clears."""

    @property
    def charge(self) -> Charge:
        """That of the current job."""

    @property
    def phase(self) -> str:
        """It is "named" until the current job is known to exist."""


class ChargeStore(Protocol):
    """Keeps a task's charges between tries."""

    aws: AwsClients
    aws_conn_id: str | None
    retry_seconds: float

    @property
    def record(self) -> StoredCharges | None:
        """None until the task has named a job."""

    def save_charge(self, charge: Charge) -> None: ...


@dataclass
class TaskAccount:
    """A job goes through `quote`, `admit`, `guard` and `update`, in that order."""

    store: ChargeStore
    prices: PriceList
    budget: RunBudget
    #: Raises on a bad value, so it is called only where that cannot block a finished job's result.
    caps: Callable[[], Caps]
    #: Whether any task of the DAG has `max_run_cost`. If so, every job of the run is entered in the budget.
    run_is_capped: bool
    #: Why nothing could stop the job in time. Empty if the trigger can.
    unwatched: str
    #: Finds out what the run's other tasks need.
    others: Callable[[], Others]
    #: What the job that was last quoted is expected to cost at least.
    least_planned: float = 0.0
    #: The allowance that it needs.
    needed_by_planned: float = 0.0

    def quote(self, step_args: StepArgs, workload: Workload, *, reused: bool = False, jobs: int = 1) -> Charge:
        """Price and estimate a request. Raises if there is a cap and the job cannot fit within it.

        :param jobs: How many jobs of about this size the task has yet to run, this one included.
        """
        caps, job = self.caps(), step_args.as_job()
        charge = Charge("", job.kind, self.store.aws.region, self.store.aws_conn_id)
        if reused:
            return charge
        try:
            price = self.prices.of_job(job)
        except NoPriceError as error:
            if caps:
                raise (CostCapBusyError if error.transient else CostCapError)(f"{_NO_PRICE} {error}") from None
            log.info("The job's cost is unknown. %s", error)
            return replace(charge, price=str(error))
        if caps and workload.rows is None and price.hourly is None and not step_args.api.stop_keeps_model:
            workload = self._measured(job, workload)
        expected = estimate(job, workload, price)
        log.info("Estimated cost: %s The price is %s. %s", expected, price, CAVEAT)
        charge = replace(charge, price=price, estimate=expected)
        self.needed_by_planned = charge.need()
        # An hourly job gets the time that it needs whatever comes later, so only the rest is sure to be left.
        self.least_planned = self.needed_by_planned if caps and charge.has_runtime_limit else expected.low
        if caps:
            if step_args.api.logs_step_tokens and not self.unwatched:
                self.unwatched = _why_unreadable(self.store.aws, job)
            # This comes before an old job is stopped to make way for the new one.
            first = (jobs - 1) * expected.low
            spent_in_run = self.spent_in_run() if caps.max_run_cost else 0.0
            self._refuse_if_short(replace(caps, spent=self._spent() + first), charge, spent_in_run + first)
        return charge

    def spent_in_run(self) -> float:
        return self.budget.usage(parallel_tasks=self.caps().others.parallel_tasks).spent

    def admit(self, step_args: StepArgs) -> StepArgs:
        """Give the named job its allowance. Returns the request, with a shorter runtime limit if need be.

        Raises `CostCapBusyError` if the job must wait for others to end, and `CostCapError` if that would not help.
        """
        caps, charge = self.caps(), replace(self._current, allowance=None, limit="", runtime=None)
        if caps.max_run_cost is None:
            charge = replace(charge, admitted_at=time.time())
            self._enter_in_budget(charge)  # It gets no share of the run's cap, but what it spends counts.
        if not caps:
            self.store.save_charge(charge)
            return step_args
        if isinstance(charge.price, str):
            raise CostCapError(f"{_NO_PRICE} {charge.price}")
        self._settle_earlier_jobs()
        for earlier in self._charges:
            if earlier.settled:  # It may be from before the run had a cap.
                self._enter_in_budget(earlier)
        charge = self._with_allowance(replace(caps, spent=self._spent(but=charge.name)), charge)
        log.info("The job may use %s: %s.", dollars(charge.assured), charge.limit)
        if charge.assured != charge.allowance:
            log.info("It may go on to %s if AWS reports its billed tokens while it runs.", dollars(charge.allowance))
        if seconds := _runtime_limit(charge):
            if seconds < (step_args.as_job().max_runtime or DEFAULT_RUNTIME):
                log.info("SageMaker will stop it after %s s.", f"{seconds:,}")
                step_args = step_args.overridden(step_args.api.runtime_limit(seconds))
                charge = replace(charge, runtime=seconds)
        elif charge.most > (charge.allowance or 0.0) + ROUNDING:
            log.warning("The job may need more than %s. It is stopped if it does.", dollars(charge.allowance))
        self.store.save_charge(charge)
        return step_args

    def guard(self, job: Job) -> CapGuard | None:
        """What the trigger needs to stop the job at its cap. None if there is no cap, or if SageMaker enforces it."""
        caps, charge = self.caps(), self._current
        if not caps:
            return None
        if isinstance(charge.price, str):
            log.warning("Job %s is already running, and the cost cap cannot stop it. %s", job.name, charge.price)
            return None
        caps = replace(caps, spent=sum(each.settled or 0.0 for each in self._charges if each.name != job.name))
        seconds = _runtime_limit(replace(charge, allowance=min(charge.allowance or 0.0, caps.left_to_task)))
        enforced = seconds and (job.max_runtime or charge.runtime or math.inf) <= seconds
        return None if enforced else CapGuard(self._sharing(caps, charge), charge)

    def update(self, job: Job, logged: Sequence[Point] = ()) -> None:
        """Record the cost of the current job, and of earlier ones that have ended since."""
        if self._current.settled is None:
            self.store.save_charge(charge := self._current.updated(job, self.prices, logged))
            # While a capped job runs, its trigger may raise the allowance in the budget. Do not overwrite that.
            if job.finished or charge.allowance is None:
                self._enter_in_budget(charge)
        self._settle_earlier_jobs()

    def stop_reason(self, job: Job, logged: Sequence[Point]) -> str | None:
        """Why a stopped job was stopped, if it had reached its allowance."""
        charge = self._current
        used = charge.used(job, datetime.now(UTC), logged)
        if charge.allowance is None or used is None:
            return None
        reached = charge.runtime is not None if job.hit_runtime_cap else used > charge.allowance + ROUNDING
        return charge.stop_reason(used) if reached else None

    def cost(self, planned: Charge | None = None) -> TaskCost | None:
        """From what is stored, without calling AWS. None if the task has neither named nor `planned` a job."""
        record = self.store.record
        if (last := planned or (record.charge if record else None)) is None:
            return None
        jobs, caps = job_costs(record) if record else [], self.caps()
        expected = last.estimate.summary() if last.estimate else None
        return TaskCost(jobs, caps.max_cost, caps.max_run_cost, last.assured, expected)

    def log_costs(self) -> None:
        costs = [charge.cost for charge in self._charges if charge.cost]
        for cost in costs:
            note = "It was reused." if cost.reused else cost.unknown or f"The price is {cost.price}."
            log.info("Cost of job %s: %s. %s", cost.name, dollars(cost.usd), note)
        if costs:
            log.info("%s", CAVEAT)

    @property
    def _charges(self) -> Sequence[Charge]:
        return self.store.record.charges if self.store.record else ()

    @property
    def _current(self) -> Charge:
        assert self.store.record is not None
        return self.store.record.charge

    def _measured(self, job: Job, workload: Workload) -> Workload:
        """A judge's second job reads the first one's answers, and has no channel."""
        data = job.inputs.get("train") or job.inputs.get("evaluation") or job.hyperparameters.get(_ANSWERS)
        found = measure(self.store.aws, data) if data else None
        return replace(found, defaults=workload.defaults) if found else workload

    def _refuse_if_short(self, caps: Caps, charge: Charge, spent_in_run: float) -> None:
        if problem := caps.shortfall(charge, spent_in_run, unwatched=self.unwatched):
            raise CostCapError(f"No job was created. {problem}")

    def _sharing(self, caps: Caps, charge: Charge) -> Caps:
        """With the other tasks' needs, which matter only to a job that can use more than it needs."""
        if caps.max_run_cost is None or charge.need(watched=not self.unwatched) >= charge.most:
            return caps
        return replace(caps, others=self.others())

    def _with_allowance(self, caps: Caps, charge: Charge) -> Charge:
        self._refuse_if_short(caps, charge, 0.0)
        if caps.max_run_cost is not None:
            self.budget.delete_old_entries()
        need = charge.need(watched=not self.unwatched)
        least, most = max(need, 2 * ROUNDING), max(charge.most, 2 * ROUNDING)  # A free job also needs more than zero.
        allowed = self._sharing(caps, charge).allow(charge, self.budget, at_least=least, at_most=most)
        if (allowed.allowance or 0.0) < least - ROUNDING:
            self._refuse_if_short(caps, charge, self.budget.usage(charge, caps.others.parallel_tasks, exact=True).spent)
            raise CostCapBusyError(
                f"The job needs {dollars(need)}, and {dollars(allowed.allowance)} is free: {allowed.limit}."
            )
        return allowed

    def _spent(self, but: str = "") -> float:
        """What the task's jobs have used so far, leaving out the job named `but`."""
        spent = 0.0
        for charge in (each for each in self._charges if each.name != but):
            used = charge.settled
            if used is None:
                charge, job = self._look_up(charge)
                used = charge.used(job, datetime.now(UTC)) if job else charge.without_job().settled
            if used is None:
                raise CostCapError(f"The cap covers job {charge.name}, whose cost is unknown. {charge.why_unknown}")
            spent += used
        return spent

    def _settle_earlier_jobs(self) -> None:
        for charge in [each for each in self._charges if each.name != self._current.name and each.settled is None]:
            charge, job = self._look_up(charge)
            self.store.save_charge(charge := charge if job else charge.without_job())
            self._enter_in_budget(charge)

    def _enter_in_budget(self, charge: Charge) -> None:
        if self.run_is_capped:
            self.budget.enter(charge)

    def _look_up(self, charge: Charge) -> tuple[Charge, Job | None]:
        return retry_transient(lambda: self.budget.look_up(charge), self.store.retry_seconds)


def job_costs(record: StoredCharges) -> list[JobCost]:
    """Leaves out the jobs that were named and never created."""
    not_created = record.charge if record.phase == "named" else None
    return [
        charge.cost or JobCost.unread(charge.name)
        for charge in record.charges
        if charge.cost or (charge.settled is None and charge != not_created)
    ]


def _why_unreadable(aws: AwsClients, job: Job) -> str:
    """AWS may report no tokens while a job runs, and then only MLflow tells them. Empty if that answers."""
    try:
        if job.mlflow and job.mlflow.resource_arn:
            MlflowClient.of(aws, job.mlflow.resource_arn).latest("0" * 32)  # No such run, but a denial comes first.
    except MetricsUnavailableError as error:
        cause = error.__cause__
        if isinstance(cause, PermissionError) or not str(cause).startswith("HTTP "):
            return f"The cap cannot follow the job's tokens, since MLflow cannot be read ({cause})."
    return ""


def _runtime_limit(charge: Charge) -> int | None:
    """The seconds that the allowance pays for. None if a runtime limit cannot enforce the allowance."""
    if isinstance(charge.price, str) or not (charge.price.hourly and charge.has_runtime_limit):
        return None
    return max(1, math.floor(((charge.allowance or 0.0) + ROUNDING) / charge.price.hourly * 3600))
