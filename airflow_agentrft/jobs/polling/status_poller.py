"""Keeps all watched jobs of one kind up to date with as few calls as will do."""

from __future__ import annotations

import asyncio
import heapq
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta

from airflow_agentrft.aws.errors import is_denied, is_invalid_key, is_transient
from airflow_agentrft.jobs.apis import api_of
from airflow_agentrft.jobs.job import Job, JobKind
from airflow_agentrft.jobs.polling.listing import Listing
from airflow_agentrft.jobs.polling.paced_client import PacedClient
from airflow_agentrft.jobs.polling.periodic_task import PeriodicTask
from airflow_agentrft.jobs.polling.watched_job import WatchedJob

log = logging.getLogger(__name__)

#: Up to this many jobs, describing each costs no more than a List and the progress ration.
MAX_JOBS_WITHOUT_LISTING = 3
PROGRESS_DESCRIBES_PER_POLL = 2
EAGER_DESCRIBES_PER_POLL = 5
#: Listings overlap by this much, in case a change shows up late.
OVERLAP = timedelta(seconds=20)
#: How often every watched job is listed again, to catch what no incremental listing shows, such as a deletion.
SWEEP_EVERY = 600.0
_ASK_AGAIN_AFTER_DENIAL = 600.0
MAX_FAILURES_PER_POLL = 3

UPLOAD_LOOKS_PER_POLL = 5
#: At the default interval these take half of the Describes that a poller may make. Any more jobs wait for the rounds.
MAX_UPLOADING_JOBS = 2
#: An upload that takes longer gives no hint of when it will end.
MAX_UPLOAD_SECONDS = 120.0


@dataclass
class _Search:
    """Looks for some watched jobs. Listing the span that they were created in finds 100 a call."""

    wants: Callable[[WatchedJob], bool]
    listing: Listing | None = None
    watches: list[WatchedJob] = field(default_factory=list)


class StatusPoller(PeriodicTask):
    def __init__(self, client: PacedClient, kind: JobKind) -> None:
        self._client = client
        self._kind = kind
        self._watches: dict[str, list[WatchedJob]] = {}
        #: When the last whole listing of changes began, on the monotonic clock. None while jobs are only described.
        self._cursor: float | None = None
        self._changes: Listing | None = None
        self._catch_up = _Search(lambda watch: not watch.seen)
        self._sweep = _Search(lambda watch: watch.unswept)
        self._sweep_at = 0.0
        self._uploads = UploadPoller(client)
        self._list_again_at = 0.0
        self._failure: Exception | None = None

    @contextmanager
    def watching(self, watch: WatchedJob) -> Iterator[None]:
        name = watch.job.name
        self._watches.setdefault(name, []).append(watch)
        self.poll_within(watch.interval)
        try:
            yield
        finally:
            self._uploads.forget(watch)
            self._watches[name].remove(watch)
            if not self._watches[name]:
                del self._watches[name]
            if not self._watches:
                self._cursor = None

    def interval(self) -> float | None:
        return min((watch.interval for watch in self._all()), default=None)

    async def poll(self) -> None:
        try:
            interval = self.interval() or 0
            listed = await self._list(interval)
            await _let_others_run()
            await self._describe(self._due(listed, interval))
            self._uploads.choose_from(self._all())
        finally:
            for watch in self._all():
                watch.check_contact(self._failure)

    def _all(self) -> Iterator[WatchedJob]:
        return (watch for watches in self._watches.values() for watch in watches if not watch.settled)

    async def _list(self, interval: float) -> bool:
        """Whether listing works. Long listings are spread over many polls, so that they never hold up the news."""
        worth_it = len(self._watches) > MAX_JOBS_WITHOUT_LISTING and api_of(self._kind).supports("list_page")
        started = time.monotonic()
        if not worth_it or started < self._list_again_at:
            self._cursor = None
            return False
        if self._cursor is None:
            self._cursor, self._sweep_at = started, started + SWEEP_EVERY
            self._changes = self._catch_up.listing = self._sweep.listing = None
            for watch in self._all():
                watch.seen = False
        elif started >= self._sweep_at:
            self._sweep_at = started + SWEEP_EVERY
            for watch in self._all():
                watch.unswept = watch.seen
        until, changes_are_listed = started + interval, False
        try:
            await self._list_changes(self._cursor, until)
            changes_are_listed = True
            await self._search(self._catch_up, until)
            await self._search(self._sweep, until)
        except Exception as error:
            self._failure = error
            log.warning("Could not list %s jobs: %r", self._kind, error)
            if not is_transient(error):  # A page token may have expired.
                self._changes = self._catch_up.listing = self._sweep.listing = None
            if is_denied(error):
                self._list_again_at = started + _ASK_AGAIN_AFTER_DENIAL
        return changes_are_listed

    async def _list_changes(self, cursor: float, until: float) -> None:
        if not (self._changes and self._changes.pages):
            since = self._client.now() - timedelta(seconds=time.monotonic() - cursor)
            self._changes = Listing(self._client, self._kind, modified_after=since - OVERLAP)
        listing = self._changes
        self._take(await listing.next_page())
        self._failure = None
        while not listing.done and time.monotonic() < until:
            self._take(await listing.next_page())
        if listing.done:
            self._changes, self._cursor = None, listing.began
            for watch in self._all():
                watch.covered_by_listing()

    async def _search(self, search: _Search, until: float) -> None:
        if search.listing is None:
            await _let_others_run()
            search.watches = [watch for watch in self._all() if search.wants(watch) and not watch.urgent]
            created = [watch.job.created_at for watch in search.watches if watch.job.created_at]
            if len(created) > MAX_JOBS_WITHOUT_LISTING:
                margin = timedelta(seconds=2)
                span = {"created_after": min(created) - margin, "created_before": max(created) + margin}
                search.listing = Listing(self._client, self._kind, **span)
        # In a span full of other people's jobs, describing the rest is cheaper than paging on.
        while (listing := search.listing) and not listing.done and listing.pages < len(search.watches):
            self._take(await listing.next_page())
            if not any(map(search.wants, search.watches)):
                break
            if not listing.done and time.monotonic() >= until:
                return
        for watch in search.watches:
            watch.urgent |= search.wants(watch)
        search.listing, search.watches = None, []

    def _take(self, summaries: Iterable[Job]) -> None:
        for summary in summaries:
            for watch in self._watches.get(summary.name, ()):
                watch.listed(summary)

    def _due(self, listed: bool, interval: float) -> list[str]:
        now = time.monotonic()
        ready = [watch for watch in self._all() if watch.retry_at <= now]
        rate = api_of(self._kind).calls_per_second["describe"]
        budget = max(MAX_JOBS_WITHOUT_LISTING, math.floor(min(interval, 5) * rate))

        def stalest(count: int, watches: Iterable[WatchedJob]) -> list[WatchedJob]:
            return heapq.nsmallest(count, watches, key=lambda watch: watch.described_at)

        due = stalest(budget, (watch for watch in ready if watch.urgent))
        if listed:
            due += stalest(EAGER_DESCRIBES_PER_POLL, (watch for watch in ready if watch.eager))
            due += stalest(
                PROGRESS_DESCRIBES_PER_POLL, (watch for watch in ready if not watch.eager and not watch.urgent)
            )
        else:
            due += stalest(budget, ready)
        return list(dict.fromkeys(watch.job.name for watch in due))[:budget]

    async def _describe(self, names: list[str]) -> None:
        waiting, failures = iter(names), 0

        async def work() -> None:
            nonlocal failures
            for name in waiting:
                if failures >= MAX_FAILURES_PER_POLL:  # An outage: more calls would only feed it.
                    return
                try:
                    job = await self._client.describe(name, self._kind)
                except Exception as error:
                    if is_transient(error) or is_invalid_key(error):
                        failures, self._failure = failures + 1, error
                    for watch in self._watches.get(name, ()):
                        watch.describe_failed(error)
                else:
                    failures, self._failure = 0, None
                    for watch in self._watches.get(name, ()):
                        watch.described(job)

        # Two at a time, so that one slow reply does not hold up the rest.
        await asyncio.gather(work(), work())


async def _let_others_run() -> None:
    """A pass over 10,000 jobs takes milliseconds, and several in a row would stall the triggerer's other triggers.

    With `sleep(0)` the next pass would run ahead of the tasks whose timers have come due.
    """
    await asyncio.sleep(0.001)


class UploadPoller(PeriodicTask):
    """Looks more often at a job that is uploading its model, so that the next task starts soon after it ends.

    In the recorded replies of real jobs, the upload is the last 8 to 39 seconds.
    """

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
        return min((watch.interval / UPLOAD_LOOKS_PER_POLL for watch in self._chosen()), default=None)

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
        return recent[:MAX_UPLOADING_JOBS]
