"""Whether the shared poller keeps track of many jobs while AWS throttles it.

Giving up on a job takes an hour of silence, so the clock is simulated. The poller, its pacing and the parsing of
replies are real. boto3's client is a stand-in that takes 0.2 s a call and refuses a share of them at random.
"""

import asyncio
import logging
import random
import selectors
import statistics
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from botocore.exceptions import ClientError

from airflow_agentrft.jobs.apis import TRAINING_JOBS
from airflow_agentrft.jobs.polling.paced_client import PacedClient
from airflow_agentrft.jobs.polling.status_poller import StatusPoller
from airflow_agentrft.jobs.polling.watched_job import WatchedJob

ENDS, LATENCY, POLL_INTERVAL = 200, 0.2, 5
START = datetime(2026, 1, 1, tzinfo=UTC)


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Jumps to the next timer instead of sleeping, and runs blocking calls in line."""

    def __init__(self):
        self.seconds, selector = 0.0, selectors.DefaultSelector()
        selector.select = self._jump
        super().__init__(selector)

    def _jump(self, timeout):
        self.seconds += timeout + 1e-6
        return []

    def time(self):
        return self.seconds

    async def run_in_executor(self, executor, call, *arguments):
        await asyncio.sleep(LATENCY)
        return call(*arguments)


class SageMaker:
    """Stands in for `AwsClients` and for its client. Job n was created n seconds into the day before the start."""

    def __init__(self, loop, jobs, ends_at, throttled, chance):
        self.loop, self.jobs, self.ends_at, self.throttled, self.chance = loop, jobs, ends_at, throttled, chance
        self.calls = 0

    def client(self, service, single_try):
        return self

    def summary(self, number):
        created = START - timedelta(days=1) + timedelta(seconds=number)
        ended = self.ends_at.get(number, float("inf")) <= self.loop.time()
        return {
            "TrainingJobName": str(number),
            "TrainingJobArn": f"arn:{number}",
            "TrainingJobStatus": "Completed" if ended else "InProgress",
            "CreationTime": created,
            "LastModifiedTime": START + timedelta(seconds=self.ends_at[number]) if ended else created,
        }

    def describe_training_job(self, **request):
        return self._reply(self.summary(int(request["TrainingJobName"])))

    def list_training_jobs(self, **request):
        if after := request.get("LastModifiedTimeAfter"):
            found = sorted(number for number in self.ends_at if self.summary(number)["LastModifiedTime"] > after)
        else:
            span = (request[f"CreationTime{side}"] - self.summary(0)["CreationTime"] for side in ("After", "Before"))
            first, last = (int(each.total_seconds()) for each in span)
            found = range(max(0, first), min(self.jobs, last))
        start = int(request.get("NextToken", 0))
        end = start + request["MaxResults"]
        page = [self.summary(number) for number in found[::-1][start:end]]
        return self._reply({"TrainingJobSummaries": page, "NextToken": str(end) if end < len(found) else None})

    def _reply(self, body):
        self.calls += 1
        if self.chance.random() < self.throttled:
            raise ClientError({"Error": {"Code": "ThrottlingException"}}, "Call")
        date = START + timedelta(seconds=self.loop.time())
        return body | {"ResponseMetadata": {"HTTPHeaders": {"date": f"{date:%a, %d %b %Y %H:%M:%S} GMT"}}}


@dataclass
class Outcome:
    given_up: int = 0
    calls: int = 0
    #: Seconds from each job's end until its waiter woke.
    delays: list[float] = field(default_factory=list)


def simulate(*, jobs, minutes, throttled, outage_limit=3600, seed=0):
    """`ENDS` of the jobs end at random, from the first second until two minutes before the end."""
    loop, chance, outcome = SimulatedLoop(), random.Random(seed), Outcome()
    ends_at = {number: chance.uniform(1, 60 * (minutes - 2)) for number in chance.sample(range(jobs), ENDS)}
    sagemaker = SageMaker(loop, jobs, ends_at, throttled, chance)

    async def wait(poller, number):
        job = TRAINING_JOBS.read(sagemaker.summary(number))
        watch = WatchedJob(job, POLL_INTERVAL, outage_limit, owned=True, _contact_at=loop.time())
        with poller.watching(watch):
            while not watch.settled:
                await watch.changed(60 * minutes)
        if watch.error:
            outcome.given_up += 1
        else:
            outcome.delays.append(loop.time() - ends_at[number])

    async def watch_all():
        poller = StatusPoller(PacedClient(lambda: sagemaker), TRAINING_JOBS.kind)
        await asyncio.wait([asyncio.create_task(wait(poller, number)) for number in range(jobs)], timeout=60 * minutes)

    with patch("time.monotonic", loop.time), asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(watch_all())
    outcome.calls = sagemaker.calls
    return outcome


def main():
    logging.disable()
    jobs, minutes = 10_000, 70
    print("| Jobs | Calls throttled | Given up on | Ends seen | Median delay | Worst delay | Calls a minute |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for throttled in (0, 0.1, 0.3):
        outcome = simulate(jobs=jobs, minutes=minutes, throttled=throttled)
        print(
            f"| {jobs:,} | {throttled:.0%} | {outcome.given_up} | {len(outcome.delays)} of {ENDS} "
            f"| {statistics.median(outcome.delays):.1f} s | {max(outcome.delays):.1f} s "
            f"| {outcome.calls / minutes:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
