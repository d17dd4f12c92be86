"""Runs many triggers on one event loop, as a triggerer does."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import wraps

from airflow_agentrft import Job
from airflow_agentrft.triggers.job import JobTrigger


def trigger_for(local_job, conn_id=None, **changes):
    kind = "AgentRFT" if local_job.kind == "AgentRFT" else "TrainingJob"
    created = datetime.fromtimestamp(local_job.created, UTC)
    job = Job(local_job.name, kind, local_job.arn, "InProgress", created_at=created).outline()
    aws = {"aws_conn_id": conn_id, "region_name": "us-west-2", "verify": None, "botocore_config": {}}
    return JobTrigger(**{"aws": aws, "job": job, "poll_interval": 0.05, "outage_limit": 60, **changes})


@asynccontextmanager
async def waiting(jobs, **options):
    """Each job's future event, by job."""

    async def event(job):
        return (await anext(trigger_for(job, **options).run())).payload

    events = {job: asyncio.create_task(event(job)) for job in jobs}
    try:
        async with asyncio.timeout(120):
            yield events
    finally:
        for task in events.values():
            task.cancel()
        await asyncio.gather(*events.values(), return_exceptions=True)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


async def more_calls(service, operation, count):
    enough = len(service.calls_to(operation)) + count
    await until(lambda: len(service.calls_to(operation)) >= enough)


async def all_end_well(events):
    for job in events:
        job.complete()
    for job, event in events.items():
        assert (await event)["job"]["output_model_package_arn"] == job.package_arn is not None


def in_a_loop(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run
