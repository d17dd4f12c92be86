"""What a job has cost: the amounts that AWS reports as billable, at its price."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from airflow_agentrft.jobs.cost.prices import NoPriceError, Price, PriceList
from airflow_agentrft.jobs.cost.products import MILLION_TOKENS, token_unit
from airflow_agentrft.jobs.job import Job

CAVEAT = (
    "Every figure is an estimate in US dollars, at list prices unless you configured your own. "
    "Judge models, Lambda functions, agents, storage and endpoints are left out."
)
_NOT_YET_BILLED = frozenset({"Starting", "Pending", "Stopping", "Stopped", "Failed"})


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

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))


def price_or_reason(prices: PriceList, job: Job) -> Price | str:
    try:
        return prices.of_job(job)
    except NoPriceError as error:
        return str(error)


def cost_of(job: Job, price: Price | str) -> JobCost:
    """`price` may be the reason why there is none."""
    usd = unknown = None
    if not job.finished:
        unknown = "The job has not ended."
    elif isinstance(price, str):
        unknown = price
    elif (usd := billed_usd(job, price)) is None:
        unknown = f"AWS reports no billable {'tokens' if price.hourly is None else 'time'} for the job."
    return JobCost(
        job.name,
        job.arn,
        job.technique,
        job.status,
        usd,
        unknown,
        None if isinstance(price, str) else price,
        billed_tokens=job.billed_tokens,
        billed_token_counts=job.billed_token_counts,
        billed_seconds=job.billed_seconds,
    )


def billed_usd(job: Job, price: Price) -> float | None:
    """None if AWS has reported no amount in the price's unit."""
    if price.hourly is not None and job.billed_seconds is not None:
        return price.hourly * job.billed_seconds / 3600
    if MILLION_TOKENS in price.usd_per and job.billed_tokens is not None:
        return price.usd_per[MILLION_TOKENS] * job.billed_tokens / 1e6
    if job.billed_token_counts and price.usd_per.keys() >= set(map(token_unit, job.billed_token_counts)):
        return tokens_usd(job.billed_token_counts, price)
    never_ran = job.finished and job.transitions and all(each.status in _NOT_YET_BILLED for each in job.transitions)
    return 0.0 if never_ran else None


def tokens_usd(counts: Mapping[str, float], price: Price) -> float:
    """For an agent job. A type of token that the price lacks is free, as `train` is in an evaluation."""
    return sum(price.usd_per.get(token_unit(name), 0) * count for name, count in counts.items()) / 1e6


def total(costs: Sequence[JobCost]) -> dict[str, Any]:
    """`usd` is None unless every job's cost is known, since a part of the sum would pass for the whole."""
    paid = [cost for cost in costs if not cost.reused]
    known = round(sum((cost.usd for cost in paid if cost.usd is not None), 0.0), 6)
    counts: Counter[str] = Counter()
    for cost in paid:
        counts.update(cost.billed_token_counts)
    return {
        "usd": None if any(cost.usd is None for cost in paid) else known,
        "known_usd": known,
        "billed_tokens": sum(cost.billed_tokens or 0 for cost in paid),
        "billed_token_counts": dict(counts),
        "billed_seconds": sum(cost.billed_seconds or 0 for cost in paid),
    }
