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

#: Amounts that differ by less than this many dollars are equal.
ROUNDING = 1e-6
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
    #: For a job without `max_run_cost`, the epoch seconds just before it was created.
    admitted_at: float | None = None
    #: The steps that earlier jobs took, if this one goes on from their checkpoint.
    steps_before: int = 0
    #: As of the last Describe. None until the job is seen to exist.
    cost: JobCost | None = None
    #: The final amount that counts against the caps. None until the job has ended and has a price.
    settled: float | None = None
    #: It is part of the budget Variable's key, so that old Variables can be found without reading them.
    named_on: str = field(default_factory=today)

    @property
    def most(self) -> float:
        """The high estimate. Infinite if nothing bounds it."""
        return math.inf if self.estimate is None or self.estimate.high is None else self.estimate.high

    @property
    def has_runtime_limit(self) -> bool:
        """Whether SageMaker itself can hold the job to an allowance."""
        return isinstance(self.price, Price) and bool(self.price.hourly) and api_of(self.kind).has_runtime_limit

    @property
    def assured(self) -> float | None:
        """The dollars that the job can spend before the cap may stop it. Logs and XComs call this its allowance."""
        return None if self.allowance is None else self.allowance * self._share_assured

    @property
    def _share_assured(self) -> float:
        """Less than one for AgentRFT, which may have to be judged by its logged tokens at their highest price."""
        if isinstance(self.price, str) or not api_of(self.kind).logs_step_tokens:
            return 1.0
        lowest, highest = _logged_token_usd(self.price)
        return lowest / highest if lowest else 1.0

    @property
    def why_unknown(self) -> str:
        return self.price if isinstance(self.price, str) else "AWS reports no amount, and it has no high estimate."

    def need(self, *, watched: bool = True) -> float:
        """The smallest allowance that the job starts with. It is never stopped before it has used that much.

        AWS tells the tokens of an SFT job or an evaluation only at its end, and a stop would leave nothing. So such a
        job needs its high estimate. So does one that nothing would stop. An hourly job needs its likely time. AgentRFT
        needs only its low estimate, since a stop keeps its model.
        """
        hourly, keeps_model = isinstance(self.price, Price) and self.price.hourly, api_of(self.kind).stop_keeps_model
        if self.estimate is None or not (self.has_runtime_limit or (watched and (hourly or keeps_model))):
            return self.most
        if keeps_model:
            return self.estimate.low / self._share_assured
        return max(self.estimate.low, self.estimate.typical or 0.0)

    def updated(self, job: Job, prices: PriceList, logged: Sequence[Point] = ()) -> Charge:
        price = price_or_reason(prices, job) if isinstance(self.price, str) else self.price
        charge = replace(self, price=price, cost=cost_of(job, price))
        return replace(charge, settled=charge.used(job, datetime.now(UTC), logged)) if job.finished else charge

    def reusing(self, job: Job) -> Charge:
        cost = replace(cost_of(job, self.price), usd=0.0, unknown=None, reused=True)
        return replace(self, cost=cost, settled=0.0)

    def without_job(self) -> Charge:
        """Settle a job that AWS does not have. If it was deleted before we saw it end, it counts at its worst."""
        if self.cost is None:
            return replace(self, settled=0.0)
        cost = replace(self.cost, unknown="The job was deleted before its cost was read.")
        return replace(self, cost=cost, settled=self._worst)

    def used(self, job: Job, now: datetime, logged: Sequence[Point] = ()) -> float | None:
        """The dollars so far: as billed, or else a high estimate from its progress. None if nothing tells.

        :param logged: The tokens that an AgentRFT job has logged for each step.
        """
        if isinstance(price := self.price, str):
            return None
        billed = billed_usd(job, price)
        if job.finished and billed is not None:
            return billed
        if price.hourly is not None:
            return price.hourly * _seconds_billed(job, now) / 3600
        _, per_logged = _logged_token_usd(price)
        counts = [point.value for point in logged if math.isfinite(point.value)]
        if billed:
            return billed + max(0, sum(counts) - job.billed_token_counts.get("train", 0)) * per_logged
        step = job.progress.step if job.progress else 0
        if counts:
            # The latest step's tokens may be logged in a moment. Any before it are missing.
            missing = max(0, step - logged[-1].step - (not job.finished))
            return (sum(counts) + missing * max(counts)) * per_logged
        return self._by_steps(job, step)

    @property
    def _worst(self) -> float | None:
        worst = min(self.most, math.inf if self.allowance is None else self.allowance)
        return worst if worst < math.inf else None

    def _by_steps(self, job: Job, step: int) -> float | None:
        per_step = self.estimate.high_per_step if self.estimate else None
        # A job that broke off before its first step is counted as one step. For any other, no step means no news.
        broke_off = job.status != "Completed" and not any(each.status == "Training" for each in job.transitions)
        if per_step is None or (job.finished and not step and not (broke_off and job.transitions)):
            return self._worst if job.finished else 0.0
        steps = step - self.steps_before
        if job.finished:
            return max(1, steps) * per_step
        # Leave out the latest step if its tokens may still be logged, since the estimate for a step is very high.
        return max(0, steps - api_of(job.kind).logs_step_tokens) * per_step

    def stop_reason(self, used: float) -> str:
        return f"{_REASON_START}the job has used about {dollars(used)} of its {dollars(self.allowance)}; {self.limit}"


def is_cap_reason(stop_reason: str | None) -> bool:
    return (stop_reason or "").startswith(_REASON_START)


def _logged_token_usd(price: Price) -> tuple[float, float]:
    """The lowest and the highest. A job logs the tokens that it trains on. Each was also prefilled or sampled."""
    lowest, highest = sorted(tokens_usd({"train": 1, kind: 1}, price) for kind in ("prefill", "sample"))
    return lowest, highest


def _seconds_billed(job: Job, now: datetime) -> float:
    """In recorded jobs the bill starts with the status Downloading."""
    starts = [each.started_at for each in job.transitions if each.status not in _BEFORE_BILLING]
    start = next(iter(starts), None) if job.transitions else job.created_at
    return max(0.0, ((job.ended_at or now) - start).total_seconds()) if start else 0.0
