"""One task's spending: it prices each request, creates jobs only within the caps, and records what they cost."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Protocol

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import CostCapBusyError, CostCapError
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.cost.accounting import CAVEAT, JobCost, TaskCost
from airflow_agentrft.jobs.cost.caps import CapGuard, Caps
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.estimates import DEFAULT_RUNTIME, Estimate, estimate
from airflow_agentrft.jobs.cost.prices import NoPriceError, Price, PriceList, dollars
from airflow_agentrft.jobs.cost.run_budget import RunBudget
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.requests.workload import Workload

log = logging.getLogger(__name__)

_ROUNDING = 1e-6
_NO_PRICE = "The task has a cost cap, so it creates no job of unknown cost."
_HOW_TO_FIT = "No job was created. Raise the cap and clear the task, or ask for less work."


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
    waits_for_job: bool

    def quote(self, step_args: StepArgs, workload: Workload, *, reused: bool = False) -> Charge:
        """Price and estimate a request. Raises if there is a cap and the job cannot fit within it."""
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
        expected = estimate(job, workload, price)
        log.info("Estimated cost: %s The price is %s. %s", expected, price, CAVEAT)
        if caps:
            self._refuse_if_already_spent(caps, expected)
        return replace(charge, price=price, estimate=expected)

    def admit(self, step_args: StepArgs) -> StepArgs:
        """Give the named job its allowance, or raise. Returns the request, with a shorter runtime limit if need be."""
        caps, charge = self.caps(), replace(self._current, allowance=None, limit="", runtime=None)
        if caps.max_run_cost is None:
            self._enter_in_budget(charge)  # It gets no share of the run's cap, but what it spends counts.
        if not caps:
            self.store.save_charge(charge)
            return step_args
        if isinstance(price := charge.price, str):
            raise CostCapError(f"{_NO_PRICE} {price}")
        expected = charge.estimate or Estimate(0, None, "work of unknown size")
        self._settle_earlier_jobs()
        for earlier in self._charges:
            if earlier.settled:  # It may be from before the run had a cap.
                self._enter_in_budget(earlier)
        charge = self._with_allowance(replace(caps, spent=self._spent(but=charge.name)), charge, price, expected)
        log.info("The job may use %s: %s.", dollars(charge.allowance), charge.limit)
        if seconds := _runtime_limit(charge, price):
            if seconds < (step_args.as_job().max_runtime or DEFAULT_RUNTIME):
                log.info("SageMaker will stop it after %s s.", f"{seconds:,}")
                if (expected.typical or 0.0) > (charge.allowance or 0.0):
                    log.warning("That is probably too soon, and a job that is stopped may leave no model.")
                step_args = step_args.overridden(step_args.api.runtime_limit(seconds))
                charge = replace(charge, runtime=seconds)
        elif expected.high is None or expected.high > (charge.allowance or 0.0) + _ROUNDING:
            log.warning("The job may need more than %s. %s", dollars(charge.allowance), _if_exceeded(charge, step_args))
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
        allowance = min(charge.allowance or 0.0, caps.left_to_task)
        seconds = _runtime_limit(replace(charge, allowance=allowance), charge.price)
        enforced = seconds and (job.max_runtime or charge.runtime or math.inf) <= seconds
        return None if enforced else CapGuard(caps, charge)

    def update(self, job: Job) -> None:
        """Record the cost of the current job, and of earlier ones that have ended since."""
        if self._current.settled is None:
            self.store.save_charge(charge := self._current.updated(job, self.prices))
            # While a capped job runs, its trigger may raise the allowance in the budget. Do not overwrite that.
            if job.finished or charge.allowance is None:
                self._enter_in_budget(charge)
        self._settle_earlier_jobs()

    def stop_reason(self, job: Job) -> str | None:
        """Why a stopped job was stopped, if it had reached its allowance."""
        charge = self._current
        used = charge.used(job, datetime.now(UTC))
        if charge.allowance is None or used is None:
            return None
        reached = charge.runtime is not None if job.hit_runtime_cap else used >= charge.allowance
        return charge.stop_reason(used) if reached else None

    def cost(self, planned: Charge | None = None) -> TaskCost | None:
        """From what is stored, without calling AWS. None if the task has neither named nor `planned` a job."""
        record = self.store.record
        if (last := planned or (record.charge if record else None)) is None:
            return None
        jobs, caps = job_costs(record) if record else [], self.caps()
        expected = last.estimate.summary() if last.estimate else None
        return TaskCost(jobs, caps.max_cost, caps.max_run_cost, last.allowance, expected)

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

    def _refuse_if_already_spent(self, caps: Caps, expected: Estimate) -> None:
        """Runs before an old job is stopped to make way for the new one. Other jobs' allowances do not count yet."""
        caps = replace(caps, spent=self._spent())
        if not _fits(expected, caps.left_to_task):
            raise CostCapError(_too_expensive(expected, caps.left_to_task, caps.task_limit))
        if caps.max_run_cost is not None:
            usage = replace(self.budget.usage(), reserved=0.0)
            if not _fits(expected, left := caps.max_run_cost - usage.spent):
                raise CostCapError(_too_expensive(expected, left, usage.describe(caps.max_run_cost)))

    def _with_allowance(self, caps: Caps, charge: Charge, price: Price, expected: Estimate) -> Charge:
        api, high = api_of(charge.kind), math.inf if expected.high is None else expected.high
        unstoppable = not self.waits_for_job and not (price.hourly is not None and api.has_runtime_limit)
        # Stopping an SFT or DPO job wastes all that it cost, so it asks for enough to finish.
        needs_all = unstoppable or (not api.stop_keeps_model and expected.high_per_step is not None)
        if caps.max_run_cost is not None:
            self.budget.delete_old_entries()
        # A free job needs an allowance above zero, or it would count as having reached it.
        at_most, wanted = max(high, _ROUNDING), high if needs_all else 0
        charge = caps.allow(charge, self.budget, at_least=expected.low, at_most=at_most, wanted=wanted)
        allowance = charge.allowance or 0.0
        if not _fits(expected, allowance):
            may_come_free = _fits(expected, caps.left_to_task) and self.budget.usage(charge).reserved > 0
            refusal = CostCapBusyError if may_come_free else CostCapError
            raise refusal(_too_expensive(expected, allowance, charge.limit))
        if unstoppable and high > allowance + _ROUNDING:
            raise CostCapError(
                f"The job may cost more than the {dollars(allowance)} that is left ({charge.limit}), and with "
                f"wait_for_completion=False nothing would stop it. Its estimate is {expected} {_HOW_TO_FIT}"
            )
        return charge

    def _spent(self, but: str = "") -> float:
        """What the task's jobs have used so far, leaving out the job named `but`."""
        spent = 0.0
        for charge in (each for each in self._charges if each.name != but):
            used = charge.settled
            if used is None:
                charge, job = self._look_up(charge)
                used = charge.used(job, datetime.now(UTC)) if job else charge.without_job().settled
            if used is None:
                raise CostCapError(f"The cost cap covers job {charge.name}, whose cost is unknown. {charge.price}")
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


def _runtime_limit(charge: Charge, price: Price) -> int | None:
    """The seconds that the allowance pays for. None if a runtime limit cannot enforce the allowance."""
    if not (price.hourly and api_of(charge.kind).has_runtime_limit):
        return None
    return max(1, math.floor((charge.allowance or 0.0) / price.hourly * 3600 + _ROUNDING))


def _if_exceeded(charge: Charge, step_args: StepArgs) -> str:
    if step_args.as_job().is_evaluation:
        return "It can be stopped only if AWS reports its tokens while it runs."
    if step_args.api.stop_keeps_model or not step_args.api.has_runtime_limit:
        return "It is stopped if it does."
    if charge.estimate and charge.estimate.high_per_step:
        return "It is stopped if it does, and then leaves no model."
    return "Its steps are of unknown size, so it can be stopped only if AWS reports its tokens while it runs."


def _fits(expected: Estimate, left: float) -> bool:
    return left > 0 and expected.low <= left


def _too_expensive(expected: Estimate, left: float, limit: str) -> str:
    return (
        f"The job would cost at least {dollars(expected.low)}, and {dollars(max(0.0, left))} is left: {limit}. "
        f"Its estimate is {expected} {_HOW_TO_FIT}"
    )
