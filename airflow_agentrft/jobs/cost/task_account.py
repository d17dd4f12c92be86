"""A task's money: it prices each request, lets a job be created only within the caps, and keeps the account."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.errors import CostCapBusyError, CostCapError
from airflow_agentrft.formats import StoredFormat
from airflow_agentrft.jobs.cost.accounting import CAVEAT, total
from airflow_agentrft.jobs.cost.caps import Caps, Guard
from airflow_agentrft.jobs.cost.charges import Charge
from airflow_agentrft.jobs.cost.estimates import DEFAULT_RUNTIME, Estimate, estimate
from airflow_agentrft.jobs.cost.prices import NoPriceError, Price, PriceList, dollars
from airflow_agentrft.jobs.cost.run_budget import RunBudget
from airflow_agentrft.jobs.job import TRAINING_JOB, Job
from airflow_agentrft.jobs.requests.step_args import StepArgs
from airflow_agentrft.jobs.submission.submit import Plan, Submission

log = logging.getLogger(__name__)

COST_KEY = "cost"
COST_FORMAT = StoredFormat("cost")
_ROUNDING = 1e-6
_HOW_TO_FIT = "No job was created. Raise the cap and clear the task, or ask for less work."


@dataclass
class Spending:
    submission: Submission
    prices: PriceList
    budget: RunBudget
    #: Raises on a bad value, so it is called only where that cannot block a finished job's result.
    caps: Callable[[], Caps]
    #: Whether any task of the DAG has `max_run_cost`. Every job of the run then goes into its budget.
    counts_for_run: bool
    #: Whether the task waits for its job.
    watched: bool

    def quote(self, plan: Plan) -> Charge:
        """Log what the planned job will cost. Raises if there is a cap, and the job cannot be kept within it."""
        submission, caps, job = self.submission, self.caps(), _as_job(plan.step_args)
        charge = Charge("", job.kind, submission.aws.region, submission.aws_conn_id)
        if plan.reused:
            return charge
        try:
            price = self.prices.of_job(job)
        except NoPriceError as error:
            if caps:
                refusal = CostCapBusyError if error.passing else CostCapError
                raise refusal(f"The task has a cost cap, so it creates no job of unknown cost. {error}") from None
            log.info("The job's cost is unknown. %s", error)
            return replace(charge, price=str(error))
        expected = estimate(job, plan.workload, price)
        log.info("Estimated cost: %s The price is %s. %s", expected, price, CAVEAT)
        if caps:
            self._check_room(caps, expected)
        return replace(charge, price=price, estimate=expected)

    def admit(self, step_args: StepArgs) -> StepArgs:
        """Give the named job its allowance. Returns the request to send, with a runtime limit if that can hold it."""
        caps, charge = self.caps(), replace(self.submission.current.charge, allowance=None, limit="", runtime=None)
        if self.counts_for_run and caps.max_run_cost is None:
            self.budget.note(charge)  # It claims nothing of the run's cap, but what it spends counts.
        if not caps:
            self._save(charge)
            return step_args
        if isinstance(price := charge.price, str):
            raise CostCapError(f"The task has a cost cap, so it creates no job of unknown cost. {price}")
        expected = charge.estimate or Estimate(0, None, "work of unknown size")
        self._settle_earlier()
        for earlier in self.submission.current.charges if self.counts_for_run else ():
            if earlier.settled:  # It may be from before the run had a cap.
                self.budget.note(earlier)
        charge = self._allow(replace(caps, spent=self._spent(but=charge.name)), charge, price, expected)
        log.info("The job may use %s: %s.", dollars(charge.allowance), charge.limit)
        seconds = _affordable_seconds(charge, price)
        if seconds and charge.kind == TRAINING_JOB:
            if seconds < (_as_job(step_args).max_runtime or DEFAULT_RUNTIME):
                log.info("SageMaker will stop it after %s s.", f"{seconds:,}")
                if (expected.typical or 0.0) > (charge.allowance or 0.0):
                    log.warning("That is probably too soon, and a job that is stopped may leave no model.")
                step_args = step_args.overridden({"StoppingCondition": {"MaxRuntimeInSeconds": seconds}})
                charge = replace(charge, runtime=seconds)
        elif expected.high is None or expected.high > (charge.allowance or 0.0) + _ROUNDING:
            self._warn_of_excess(charge, step_args)
        self._save(charge)
        return step_args

    def guard(self, job: Job) -> Guard | None:
        """None if there is no cap, or if SageMaker enforces it."""
        caps, charge = self.caps(), self.submission.current.charge
        if not caps:
            return None
        if isinstance(charge.price, str):
            log.warning("Job %s runs already, and cannot be held to the cost cap. %s", job.name, charge.price)
            return None
        earlier = [each.settled or 0.0 for each in self.submission.current.charges if each.name != job.name]
        caps = replace(caps, spent=sum(earlier))
        allowance = min(charge.allowance or 0.0, caps.left_to_task)
        seconds = _affordable_seconds(replace(charge, allowance=allowance), charge.price)
        enforced = seconds and (job.max_runtime or charge.runtime or math.inf) <= seconds
        return None if enforced else Guard(caps, charge)

    def see(self, job: Job) -> None:
        """Bring the account up to date with the current job, and with earlier ones that have ended since."""
        charge = self.submission.current.charge
        if charge.settled is None:
            charge = self._save(charge.seen(job, self.prices))
            # The entry of a job that runs under a cap is left alone, since its trigger may have claimed more.
            if self.counts_for_run and (job.finished or charge.allowance is None):
                self.budget.note(charge)
        self._settle_earlier()

    def stop_reason(self, job: Job) -> str | None:
        """Set if a job that was stopped had reached its allowance."""
        charge = self.submission.current.charge
        used = charge.used(job, datetime.now(UTC))
        if charge.allowance is None or used is None:
            return None
        reached = charge.runtime is not None if job.hit_runtime_cap else used >= charge.allowance
        return charge.stop_reason(used) if reached else None

    def report(self, planned: Charge | None = None) -> dict[str, Any]:
        """The XCom `cost`. It calls nothing."""
        record, caps = self.submission.record, self.caps()
        charges = record.charges if record else []
        current = planned or (record and record.charge)
        costs = [charge.cost for charge in charges if charge.cost]
        amounts = total(costs)
        unseen = {charge.name for charge in charges if charge.cost is None and charge.settled is None}
        if record and unseen - ({record.name} if record.phase == "named" else set()):
            amounts["usd"] = None
        details = {
            "max_cost": caps.max_cost,
            "max_run_cost": caps.max_run_cost,
            "allowance": current.allowance if current else None,
            "estimate": current.estimate.to_json() if current and current.estimate else None,
            "jobs": [cost.to_json() for cost in costs],
            "note": CAVEAT,
        }
        return COST_FORMAT.stamp(amounts | details)

    def _check_room(self, caps: Caps, expected: Estimate) -> None:
        """Counts only what is spent. This comes before a running job is stopped to make way for the new one."""
        caps = replace(caps, spent=self._spent())
        if not _fits(expected, caps.left_to_task):
            raise CostCapError(_too_dear(expected, caps.left_to_task, caps.task_limit))
        if caps.max_run_cost is not None:
            others = replace(self.budget.others(None), held=0.0)
            if not _fits(expected, left := caps.max_run_cost - others.spent):
                raise CostCapError(_too_dear(expected, left, others.describe(caps.max_run_cost)))

    def _allow(self, caps: Caps, charge: Charge, price: Price, expected: Estimate) -> Charge:
        high = math.inf if expected.high is None else expected.high
        held_by_aws = price.hourly is not None and charge.kind == TRAINING_JOB
        unguarded = not self.watched and not held_by_aws
        # An SFT or DPO job leaves nothing if it is stopped, so it takes enough to finish if it can.
        all_or_nothing = unguarded or (charge.kind == TRAINING_JOB and expected.high_per_step is not None)
        if caps.max_run_cost is not None:
            self.budget.prune()
        # A free job needs an allowance too, or it would count as having reached it.
        at_most, wanted = max(high, _ROUNDING), high if all_or_nothing else 0
        charge = caps.allow(charge, self.budget, at_most, at_least=expected.low, wanted=wanted)
        allowance = charge.allowance or 0.0
        if not _fits(expected, allowance):
            is_held = _fits(expected, caps.left_to_task) and self.budget.others(charge).held > 0
            raise (CostCapBusyError if is_held else CostCapError)(_too_dear(expected, allowance, charge.limit))
        if unguarded and high > allowance + _ROUNDING:
            raise CostCapError(
                f"The job may cost more than the {dollars(allowance)} that is left ({charge.limit}), and with "
                f"wait_for_completion=False nothing would stop it. Its estimate is {expected} {_HOW_TO_FIT}"
            )
        return charge

    def _warn_of_excess(self, charge: Charge, step_args: StepArgs) -> None:
        if step_args.purpose == "evaluation":
            then = "It can be stopped only if AWS reports its tokens while it runs."
        elif charge.kind == TRAINING_JOB and not (charge.estimate and charge.estimate.high_per_step):
            then = "Its steps are of unknown size, so it can be stopped only if AWS reports its tokens while it runs."
        else:
            then = "It is stopped if it does" + (", and then leaves no model." if charge.kind == TRAINING_JOB else ".")
        log.warning("The job may need more than %s. %s", dollars(charge.allowance), then)

    def _spent(self, but: str = "") -> float:
        spent, record = 0.0, self.submission.record
        for charge in (each for each in (record.charges if record else ()) if each.name != but):
            used = charge.settled
            if used is None:
                charge, job = self._refresh(charge)
                used = charge.used(job, datetime.now(UTC)) if job else charge.gone().settled
            if used is None:
                raise CostCapError(f"The cost cap covers job {charge.name}, whose cost is unknown. {charge.price}")
            spent += used
        return spent

    def _settle_earlier(self) -> None:
        record = self.submission.current
        for charge in [each for each in record.charges if each.name != record.name and each.settled is None]:
            charge, job = self._refresh(charge)
            charge = self._save(charge if job else charge.gone())
            if self.counts_for_run:
                self.budget.note(charge)

    def _refresh(self, charge: Charge) -> tuple[Charge, Job | None]:
        return retry_transient(lambda: self.budget.refresh(charge), self.submission.retry_seconds)

    def _save(self, charge: Charge) -> Charge:
        self.submission.save(self.submission.current.charged(charge))
        return charge


def _as_job(step_args: StepArgs) -> Job:
    """A Describe reply repeats the request, so one reader serves both."""
    return Job("", step_args.kind, "", "InProgress", **step_args.api.read_details(step_args.request))


def _affordable_seconds(charge: Charge, price: Price) -> int | None:
    if not price.hourly:
        return None
    return max(1, math.floor((charge.allowance or 0.0) / price.hourly * 3600 + _ROUNDING))


def _fits(expected: Estimate, left: float) -> bool:
    return left > 0 and expected.low <= left


def _too_dear(expected: Estimate, left: float, limit: str) -> str:
    return (
        f"The job would cost at least {dollars(expected.low)}, and {dollars(max(0.0, left))} is left: {limit}. "
        f"Its estimate is {expected} {_HOW_TO_FIT}"
    )
