"""What a task stores about one job's cost, and how much of its allowance the job has used."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.cost.accounting import JobCost, billed_usd, cost_of, price_or_reason, tokens_usd
from airflow_agentrft.jobs.cost.estimates import Estimate
from airflow_agentrft.jobs.cost.prices import Price, PriceList, dollars
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.variables import today
from airflow_agentrft.stopping import Point

_REASON_START = "cost cap: "
_BEFORE_BILLING = frozenset({"Starting", "Pending"})


@dataclass(frozen=True)
class Charge:
    """One job that a task has named. The job may not exist yet."""

    name: str
    kind: JobKind
    region: str
    aws_conn_id: str | None = None
    #: The price, or the reason why there is none.
    price: Price | str = "The price has not been looked up."
    estimate: Estimate | None = None
    #: The dollars that the caps leave to this job. None if there is no cap.
    allowance: float | None = None
    #: Explains the allowance in messages, such as "max_cost is $60.00".
    limit: str = ""
    #: The runtime limit in seconds, if the allowance has shortened it.
    runtime: int | None = None
    #: The steps that earlier jobs took, if this one goes on from their checkpoint.
    steps_before: int = 0
    #: As of the last Describe. None until the job is seen to exist.
    cost: JobCost | None = None
    #: The final amount that counts against the caps. None until the job has ended and has a price.
    settled: float | None = None
    #: It is part of the budget Variable's key, so that old Variables can be found without reading them.
    named_on: str = field(default_factory=today)

    def updated(self, job: Job, prices: PriceList) -> Charge:
        price = price_or_reason(prices, job) if isinstance(self.price, str) else self.price
        charge = replace(self, price=price, cost=cost_of(job, price))
        return replace(charge, settled=charge.used(job, datetime.now(UTC))) if job.finished else charge

    def reusing(self, job: Job) -> Charge:
        cost = replace(cost_of(job, self.price), usd=0.0, unknown=None, reused=True)
        return replace(self, cost=cost, settled=0.0)

    def without_job(self) -> Charge:
        """Settle a job that AWS does not have. If it was deleted before we saw it end, its whole allowance counts."""
        if self.cost is None:
            return replace(self, settled=0.0)
        cost = replace(self.cost, unknown="The job was deleted before its cost was read.")
        return replace(self, cost=cost, settled=self.allowance or 0.0)

    def used(self, job: Job, now: datetime, logged: Sequence[Point] = ()) -> float | None:
        """The dollars so far: as billed, or else a high estimate from its progress. None if there is no price.

        :param logged: The tokens that an AgentRFT job has logged for each step.
        """
        if isinstance(price := self.price, str):
            return None
        billed = billed_usd(job, price)
        if job.finished and billed is not None:
            return billed
        if price.hourly is not None:
            return price.hourly * _seconds_billed(job, now) / 3600
        # A job logs only the tokens that it trains on. Each was also prefilled or sampled, so add the higher price.
        per_logged = tokens_usd({"train": 1}, price) + max(
            tokens_usd({kind: 1}, price) for kind in ("prefill", "sample")
        )
        counts = [point.value for point in logged if math.isfinite(point.value)]
        if billed:
            return billed + max(0, sum(counts) - job.billed_token_counts.get("train", 0)) * per_logged
        step = job.progress.step if job.progress else 0
        if counts:
            return (sum(counts) + max(0, step - logged[-1].step) * max(counts)) * per_logged
        return self._by_steps(job, step)

    def _by_steps(self, job: Job, step: int) -> float:
        high, per_step = (self.estimate.high, self.estimate.high_per_step) if self.estimate else (None, None)
        # Leave out the latest step if its tokens may still be logged, since the estimate for a step is very high.
        pending = api_of(job.kind).logs_step_tokens and not job.finished
        if step and per_step is not None:
            return max(0, step - self.steps_before - pending) * per_step
        if job.status == "Completed":
            return min((usd for usd in (high, self.allowance) if usd is not None), default=0.0)
        return 0.0

    def stop_reason(self, used: float) -> str:
        return f"{_REASON_START}the job has used about {dollars(used)} of its {dollars(self.allowance)}; {self.limit}"


def is_cap_reason(stop_reason: str | None) -> bool:
    return (stop_reason or "").startswith(_REASON_START)


def _seconds_billed(job: Job, now: datetime) -> float:
    """In recorded jobs the bill starts with the status Downloading."""
    starts = [each.started_at for each in job.transitions if each.status not in _BEFORE_BILLING]
    start = next(iter(starts), None) if job.transitions else job.created_at
    return max(0.0, ((job.ended_at or now) - start).total_seconds()) if start else 0.0
