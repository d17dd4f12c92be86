"""What Airflow's jobs have cost. It reads AWS alone, so no retry, clear or cleaned database hides a job."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import groupby

from airflow_agentrft.aws.clients import AwsClients
from airflow_agentrft.aws.retry import retry_transient
from airflow_agentrft.formats import Json
from airflow_agentrft.jobs.client import JobClient
from airflow_agentrft.jobs.cost.accounting import CAVEAT, JobCost, Total, cost_of, price_or_reason
from airflow_agentrft.jobs.cost.prices import PriceList
from airflow_agentrft.jobs.job import Job
from airflow_agentrft.jobs.owner import Owner, tags_of
from airflow_agentrft.jobs.requests.step_args import tag_value

#: By ARN, a job's tags, and its description if it was wanted.
EndedJobs = dict[str, tuple[dict[str, str], Job | None]]

RETRY_SECONDS = 120.0
_GENERATED_RUN_ID = re.compile(r"(?:scheduled|manual|backfill|asset_triggered)__(\d{4}-\d\d-\d\d)T")


def cost_report(
    aws: AwsClients,
    prices: PriceList,
    *,
    dag_id: str | None = None,
    run_id: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    installations: Collection[str] = (),
    by_tag: str | None = None,
) -> Json:
    """The jobs that were created in the period, with their total and that of each DAG and run.

    :param installations: The names of the Airflow that is meant. If there are none, every Airflow's jobs count.
    :param by_tag: Adds `tags`, the total for each value of this tag. The value is None for the jobs that lack it.
    """

    def wanted(owner: Owner) -> bool:
        ours = not installations or owner.installation in {None, *installations}
        return ours and _is_id(owner, owner.task.dag_id, dag_id) and _is_id(owner, owner.task.run_id, run_id)

    owned = list(owned_jobs(aws, wanted, since or _earliest_start(run_id), until))[::-1]
    found = [(owner, job, cost_of(job, price_or_reason(prices, job))) for owner, job, _ in owned]

    def totals(*fields: str) -> Iterator[Json]:
        def ids(entry: tuple[Owner, Job, JobCost]) -> list[str]:
            return [getattr(entry[0].task, name) for name in fields]

        for key, entries in groupby(sorted(found, key=ids), ids):
            costs = [cost for _, _, cost in entries]
            yield dict(zip(fields, key, strict=True)) | {"job_count": len(costs)} | Total.of(costs).to_json()

    by_value: dict[str | None, list[JobCost]] = {}
    for (_, _, tags), (_, _, cost) in zip(owned, found, strict=True):
        by_value.setdefault(tags.get(by_tag or ""), []).append(cost)
    tag_totals = [
        {"key": by_tag, "value": value, "job_count": len(by_value[value])} | Total.of(by_value[value]).to_json()
        for value in sorted(by_value, key=lambda value: (value is None, value))
    ]

    return Total.of(cost for _, _, cost in found).to_json() | {
        **({"tags": tag_totals} if by_tag else {}),
        "region": aws.region,
        "dags": list(totals("dag_id")),
        "runs": list(totals("dag_id", "run_id")),
        "jobs": [_row(*entry) for entry in found],
        "note": CAVEAT,
    }


def owned_jobs(
    aws: AwsClients,
    wanted: Callable[[Owner], bool],
    since: datetime | None,
    until: datetime | None,
    ended: EndedJobs | None = None,
) -> Iterator[tuple[Owner, Job, dict[str, str]]]:
    """Newest first. A listing has no tags, so this costs a call for each job of the period.

    :param ended: Is filled with the jobs that have ended. A later call that is given it does not read them again.
    """
    client, ended = JobClient(aws.client), {} if ended is None else ended
    listed = retry_transient(lambda: list(client.list_all(created_after=since, created_before=until)), RETRY_SECONDS)
    for summary in listed:
        tags, job = ended.get(summary.arn) or (retry_transient(partial(tags_of, aws, summary), RETRY_SECONDS), None)
        if (owner := Owner.from_tags(tags)) and wanted(owner):
            job = job or retry_transient(partial(client.find, summary.name, summary.kind), RETRY_SECONDS)
            if job:
                yield owner, job, tags
        if summary.finished:
            ended[summary.arn] = tags, job


def _is_id(owner: Owner, tagged: str, wanted: str | None) -> bool:
    """Without the installation tag, as in release 0.1, an id may have been shortened to fit its tag."""
    return wanted is None or tagged == (wanted if owner.installation else tag_value(wanted))


def _earliest_start(run_id: str | None) -> datetime | None:
    """A generated run id contains a date that the run cannot start before. One day earlier covers time zones."""
    if found := _GENERATED_RUN_ID.match(run_id or ""):
        with suppress(ValueError):
            day = datetime.fromisoformat(found[1]).replace(tzinfo=UTC)
            return day - timedelta(days=1) if day <= datetime.now(UTC) else None
    return None


def _row(owner: Owner, job: Job, cost: JobCost) -> Json:
    task = owner.task.to_json() | {"installation": owner.installation}
    return task | {"created_at": job.created_at and job.created_at.isoformat()} | cost.to_json()
