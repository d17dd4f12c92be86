"""The XCom `cost`, and the sum of a run's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from airflow_agentrft.jobs.cost.accounting import billed_usd
from airflow_agentrft.jobs.cost.prices import Price
from airflow_agentrft.jobs.job import Job

if TYPE_CHECKING:
    from airflow_agentrft.ui.task_view import TaskView


@dataclass(frozen=True)
class Bill:
    """For one job."""

    arn: str
    #: None until the job has ended, or if it has no price. `unknown` then says why.
    usd: float | None = None
    unknown: str | None = None
    price: Price | None = None
    reused: bool = False
    billed_tokens: int | None = None
    billed_seconds: int | None = None
    #: What AWS has reported of a job that has not ended.
    usd_so_far: float = 0.0

    def as_of(self, job: Job | None) -> Bill:
        """Only a worker writes the XCom `cost`, so the job's snapshot can be newer."""
        if job is None or self.usd is not None:
            return self
        bill = replace(self, billed_tokens=job.billed_tokens, billed_seconds=job.billed_seconds)
        usd = billed_usd(job, self.price) if self.price else None
        return replace(bill, usd=usd) if job.finished else replace(bill, usd_so_far=usd or 0.0)


@dataclass(frozen=True)
class Estimate:
    low: float | None = None
    high: float | None = None
    #: What it rests on.
    text: str = ""


@dataclass(frozen=True)
class Cost:
    jobs: list[Bill] = field(default_factory=list)
    estimate: Estimate | None = None
    max_cost: float | None = None
    max_run_cost: float | None = None


@dataclass(frozen=True)
class Spending:
    #: Each job that the tasks paid for, once.
    bills: list[Bill]
    reused: int

    @classmethod
    def of(cls, views: Iterable[TaskView], latest: Mapping[str, Job] | None = None) -> Spending:
        """A sensor pays for nothing. A job that the XCom leaves out still counts, at an unknown price.

        `latest` holds, by ARN, snapshots that may be newer than the tasks' own.
        """
        paid: dict[str, Bill] = {}
        reused = set()
        for view in (each for each in views if not each.is_sensor):
            jobs = {view.job.arn: (latest or {}).get(view.job.arn, view.job)} if view.job else {}
            bills = {arn: Bill(arn) for arn in (*(tried.arn for tried in view.tries.jobs), *jobs)}
            bills |= {bill.arn: bill for bill in view.cost.jobs} if view.cost else {}
            paid |= {arn: bill.as_of(jobs.get(arn)) for arn, bill in bills.items() if not bill.reused}
            reused |= {arn for arn, bill in bills.items() if bill.reused}
        return cls(list(paid.values()), len(reused - paid.keys()))

    @property
    def known_usd(self) -> float:
        return sum(bill.usd or bill.usd_so_far for bill in self.bills)

    @property
    def unknown(self) -> list[Bill]:
        return [bill for bill in self.bills if bill.usd is None]

    @property
    def billed_tokens(self) -> int | None:
        return _total([bill.billed_tokens for bill in self.bills])

    @property
    def billed_seconds(self) -> int | None:
        return _total([bill.billed_seconds for bill in self.bills])


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
