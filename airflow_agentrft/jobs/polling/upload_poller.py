"""Looks more often at a job that is uploading its model, so that the next task starts soon after it ends.

In the recorded replies of real jobs, the upload is the last 8 to 39 seconds.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable

from airflow_agentrft.jobs.polling.paced_client import PacedClient
from airflow_agentrft.jobs.polling.periodic_task import PeriodicTask
from airflow_agentrft.jobs.polling.watched_job import WatchedJob

log = logging.getLogger(__name__)

LOOKS_PER_POLL = 5
#: At the default interval these take half of the Describes that a poller may make. Any more jobs wait for the rounds.
MAX_JOBS = 2
#: An upload that takes longer gives no hint of when it will end.
MAX_UPLOAD_SECONDS = 120.0


class UploadPoller(PeriodicTask):
    def __init__(self, client: PacedClient) -> None:
        self._client = client
        self._uploading_since: dict[WatchedJob, float] = {}

    def choose_from(self, watches: Iterable[WatchedJob]) -> None:
        """Called after each round, with all the watched jobs."""
        now, known = time.monotonic(), self._uploading_since
        self._uploading_since = {
            watch: known.get(watch, now) for watch in watches if watch.job.secondary_status == "Uploading"
        }
        if (interval := self.interval()) is not None:
            self.poll_within(interval)

    def forget(self, watch: WatchedJob) -> None:
        self._uploading_since.pop(watch, None)

    def interval(self) -> float | None:
        return min((watch.interval / LOOKS_PER_POLL for watch in self._chosen()), default=None)

    async def poll(self) -> None:
        for watch in self._chosen():
            try:
                job = await self._client.describe(watch.job.name, watch.job.kind)
            except Exception as error:  # AWS may be throttling, so leave these jobs to the rounds.
                log.debug("Could not describe job %s: %r", watch.job.name, error)
                self._uploading_since = dict.fromkeys(self._uploading_since, -MAX_UPLOAD_SECONDS)
                return
            watch.described(job)

    def _chosen(self) -> list[WatchedJob]:
        earliest = time.monotonic() - MAX_UPLOAD_SECONDS
        recent = [watch for watch, since in self._uploading_since.items() if since > earliest and not watch.settled]
        return recent[:MAX_JOBS]
