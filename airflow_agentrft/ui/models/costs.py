"""What a group's jobs have cost, by month and by tag."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache

from airflow_agentrft.hooks.customization import CustomizationHook
from airflow_agentrft.jobs.cost.accounting import JobCost, Total, cost_of, price_or_reason
from airflow_agentrft.jobs.cost.report import EndedJobs, owned_jobs
from airflow_agentrft.jobs.task_instance import TaskInstanceId
from airflow_agentrft.registry.packages import group_of
from airflow_agentrft.ui.models.groups import Group
from airflow_agentrft.ui.readings import Account

MONTHS = 12
FRESH_SECONDS = 300.0
_OWN_TAGS = ("airflow:", "agentrft:", "aws:", "sagemaker")


@dataclass(frozen=True)
class PaidJob:
    task: TaskInstanceId
    created_at: datetime
    #: The ARN, in lower case, of the group whose package it made or scored. None for a job on a base model.
    group: str | None
    tags: dict[str, str]
    cost: JobCost


@dataclass(frozen=True)
class Costs:
    jobs: list[PaidJob]
    #: Jobs of the group's DAGs that may be for this group or for another.
    shared: Total

    @classmethod
    def of(cls, group: Group, jobs: Iterable[PaidJob], all_groups: list[Group]) -> Costs:
        """A job without a package, such as a baseline's evaluation, counts if its run or its DAG has no other group."""
        dag_ids, arn = set(group.dag_ids), group.arn.lower()
        ours = list({job.cost.arn: job for job in jobs if job.task.dag_id in dag_ids}.values())
        of_run: dict[tuple[str, str], set[str]] = defaultdict(set)
        of_dag: dict[str, set[str]] = defaultdict(set)
        for job in ours:
            of_run[job.task.dag_id, job.task.run_id] |= {job.group} if job.group else set()
        for use in (use for each in all_groups for use in each.uses):
            of_dag[use.dag_id].add(use.group.lower())

        def groups_of(job: PaidJob) -> set[str]:
            return {job.group} if job.group else of_run[job.task.dag_id, job.task.run_id] or of_dag[job.task.dag_id]

        shared = Total.of(job.cost for job in ours if groups_of(job) > {arn})
        return cls([job for job in ours if groups_of(job) == {arn}], shared)

    @property
    def total(self) -> Total:
        return Total.of(job.cost for job in self.jobs)

    @property
    def by_month(self) -> dict[str, Total]:
        """The latest first. A job counts in the month in which it was created, in UTC."""
        latest_first = sorted(self.jobs, key=lambda job: job.created_at, reverse=True)
        return _totals((f"{job.created_at.astimezone(UTC):%B %Y}", job) for job in latest_first)

    @property
    def by_tag(self) -> dict[str, dict[str, Total]]:
        """For each key, its values, the most expensive first."""
        found = {}
        for key in sorted({key for job in self.jobs for key in job.tags}):
            totals = _totals((job.tags.get(key, "(not tagged)"), job) for job in self.jobs)
            found[key] = dict(sorted(totals.items(), key=lambda entry: -entry[1].usd_so_far))
        return found


def period_start() -> datetime:
    now = datetime.now(UTC)
    year, month = divmod(now.year * 12 + now.month - MONTHS, 12)
    return datetime(year, month + 1, 1, tzinfo=UTC)


def read_jobs(hook: CustomizationHook, account: Account) -> list[PaidJob]:
    """Every job that Airflow started in this account. Finding one DAG's would need every job's tags anyway."""
    prices, ended = hook.price_list, _ended_jobs(account, datetime.now(UTC).toordinal())
    return [
        PaidJob(
            owner.task,
            job.created_at or datetime.now(UTC),
            (group_of(job.output_model_package_arn or job.source_model_package_arn) or "").lower() or None,
            {key: value for key, value in tags.items() if not key.startswith(_OWN_TAGS)},
            cost_of(job, price_or_reason(prices, job)),
        )
        for owner, job, tags in owned_jobs(hook.aws, lambda _: True, period_start(), None, ended)
    ]


@lru_cache(maxsize=16)
def _ended_jobs(account: Account, day: int) -> EndedJobs:
    """A cache that starts afresh each day, so that edited tags show up."""
    return {}


def _totals(labelled: Iterable[tuple[str, PaidJob]]) -> dict[str, Total]:
    costs = defaultdict(list)
    for label, job in labelled:
        costs[label].append(job.cost)
    return {label: Total.of(each) for label, each in costs.items()}
