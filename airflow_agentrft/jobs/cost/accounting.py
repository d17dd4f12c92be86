"""What jobs have cost: one job's bill, the total of several, and a task's XCom `cost`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from airflow_agentrft.formats import Json, Stored
from airflow_agentrft.jobs.cost.prices import NoPriceError, Price, PriceList
from airflow_agentrft.jobs.cost.products import MILLION_TOKENS, token_unit
from airflow_agentrft.jobs.job import Job

COST_KEY = "cost"
CAVEAT = (
    "Every figure is an estimate in US dollars, at list prices unless you configured your own. "
    "Judge models, Lambda functions, agents, storage and endpoints are left out."
)
#: A job that went through only these statuses never started, so it cost nothing.
_UNBILLED_STATUSES = frozenset({"Starting", "Pending", "Stopping", "Stopped", "Failed"})


@dataclass(frozen=True)
class JobCost:
    name: str
    arn: str
    technique: str | None
    status: str
    #: None if it is not known, and then `unknown` says why.
    usd: float | None
    unknown: str | None = None
    price: Price | None = None
    #: Another task paid for it.
    reused: bool = False
    billed_tokens: int | None = None
    billed_token_counts: dict[str, int] = field(default_factory=dict)
    billed_seconds: int | None = None
    #: What AWS has billed for a job that is still running.
    usd_so_far: float | None = None

    @classmethod
    def unread(cls, name: str, arn: str = "") -> JobCost:
        """A job that exists, or may, but whose cost nobody has looked up yet."""
        return cls(name, arn, None, "Unknown", None, "The job's cost has not been read yet.")

    def as_of(self, job: Job | None) -> JobCost:
        """The cost according to a newer snapshot of the job. The trigger updates snapshots, but not the XCom `cost`."""
        if job is None or self.usd is not None:
            return self
        cost = cost_of(job, self.price or "Its price is not known.")
        return cost if self.price else replace(cost, unknown=self.unknown)

    def to_json(self) -> Json:
        return dict(msgspec.to_builtins(self))


@dataclass(frozen=True)
class Total:
    """The cost of several jobs, such as a task's, a run's or a model's."""

    #: The jobs that were paid for.
    paid: list[JobCost]
    #: The number of jobs that were reused and paid for elsewhere.
    reused: int

    @classmethod
    def of(cls, costs: Iterable[JobCost]) -> Total:
        """A job that is listed twice counts once, by its last entry."""
        listed = list(costs)
        paid = {cost.name: cost for cost in listed if not cost.reused}
        return cls(list(paid.values()), len({cost.name for cost in listed} - paid.keys()))

    @property
    def usd(self) -> float | None:
        """None unless every job's cost is known, because a partial sum would be mistaken for the total."""
        return None if self.unknown else self.known_usd

    @property
    def unknown(self) -> list[JobCost]:
        return [cost for cost in self.paid if cost.usd is None]

    @property
    def known_usd(self) -> float:
        return round(sum((cost.usd or 0.0 for cost in self.paid), 0.0), 6)

    @property
    def usd_so_far(self) -> float:
        """The known cost, plus what AWS has billed for the jobs that are still running."""
        return self.known_usd + sum(cost.usd_so_far or 0.0 for cost in self.unknown)

    @property
    def billed_tokens(self) -> int | None:
        return _sum_if_any(cost.billed_tokens for cost in self.paid)

    @property
    def billed_seconds(self) -> int | None:
        return _sum_if_any(cost.billed_seconds for cost in self.paid)

    def to_json(self) -> Json:
        counts: Counter[str] = Counter()
        for cost in self.paid:
            counts.update(cost.billed_token_counts)
        return {
            "usd": self.usd,
            "known_usd": self.known_usd,
            "billed_tokens": self.billed_tokens or 0,
            "billed_token_counts": dict(counts),
            "billed_seconds": self.billed_seconds or 0,
        }


@dataclass(frozen=True)
class EstimateSummary:
    """An `Estimate` as users see it."""

    low: float
    high: float | None
    typical: float | None
    text: str


@dataclass(frozen=True)
class TaskCost(Stored):
    """The XCom `cost`. It covers all tries of one task instance."""

    stored_name = "cost"

    jobs: list[JobCost] = field(default_factory=list)
    max_cost: float | None = None
    max_run_cost: float | None = None
    #: The allowance and the estimate are those of the last job.
    allowance: float | None = None
    estimate: EstimateSummary | None = None

    @property
    def total(self) -> Total:
        return Total.of(self.jobs)

    def to_json(self) -> Json:
        return super().to_json() | self.total.to_json() | {"note": CAVEAT}

    @classmethod
    def migrate(cls, value: Json, version: int) -> Json:
        """Release 0.2 left a job that it had not read out of `jobs`, and only set `usd` to None."""
        match value:
            case {"usd": None, "jobs": [*jobs]} if all(isinstance(j, dict) and j.get("usd") is not None for j in jobs):
                return value | {"jobs": [*jobs, JobCost.unread("an earlier job").to_json()]}
        return value


def price_or_reason(prices: PriceList, job: Job) -> Price | str:
    try:
        return prices.of_job(job)
    except NoPriceError as error:
        return str(error)


def cost_of(job: Job, price: Price | str) -> JobCost:
    """`price` may be the reason why there is none."""
    billed = None if isinstance(price, str) else billed_usd(job, price)
    unknown = None
    if not job.finished:
        unknown = "The job has not ended."
    elif isinstance(price, str):
        unknown = price
    elif billed is None:
        unknown = f"AWS reports no billable {'tokens' if price.hourly is None else 'time'} for the job."
    return JobCost(
        job.name,
        job.arn,
        job.technique,
        job.status,
        usd=billed if job.finished else None,
        unknown=unknown,
        price=None if isinstance(price, str) else price,
        billed_tokens=job.billed_tokens,
        billed_token_counts=job.billed_token_counts,
        billed_seconds=job.billed_seconds,
        usd_so_far=None if job.finished else billed,
    )


def billed_usd(job: Job, price: Price) -> float | None:
    """None if AWS has reported no amount in the price's unit.

    Zero is no amount: AWS reports zero seconds for SFT, and zero tokens for RLVR, because it bills them otherwise.
    """
    if price.hourly is not None and job.billed_seconds:
        return price.hourly * job.billed_seconds / 3600
    if MILLION_TOKENS in price.usd_per and job.billed_tokens:
        return price.usd_per[MILLION_TOKENS] * job.billed_tokens / 1e6
    if any(job.billed_token_counts.values()) and price.usd_per.keys() >= set(map(token_unit, job.billed_token_counts)):
        return tokens_usd(job.billed_token_counts, price)
    never_ran = job.finished and job.transitions and all(each.status in _UNBILLED_STATUSES for each in job.transitions)
    return 0.0 if never_ran or not any(price.usd_per.values()) else None


def tokens_usd(counts: Mapping[str, float], price: Price) -> float:
    """For an agent job. A type of token that the price lacks is free, as `train` is in an evaluation."""
    return sum(price.usd_per.get(token_unit(name), 0) * count for name, count in counts.items()) / 1e6


def _sum_if_any(counts: Iterable[int | None]) -> int | None:
    reported = [count for count in counts if count is not None]
    return sum(reported) if reported else None
